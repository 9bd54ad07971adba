"""Gradients and model evaluations over many points for each input, in bounded memory."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.derivatives import gradient as gradient
from nullsight.core.inputs import as_tensor
from nullsight.core.models.model import rows_per_pass
from nullsight.errors import InputError


def batches(count: int, points: Tensor, most: int | None = None) -> Iterator[slice]:
    """Runs of `count` samples, each short enough for one pass if every sample is a batch like `points`.

    A pass takes `most` rows, or as many as fit in memory.
    """
    size = max(1, (most or rows_per_pass(points)) // len(points))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def along(values: Tensor, like: Tensor) -> Tensor:
    """One number a sample, shaped to multiply [samples, *like.shape]."""
    return values.to(like).reshape(-1, *[1] * like.dim())


@cache
def gauss_legendre(steps: int) -> tuple[Tensor, Tensor]:
    """Nodes and weights on [0, 1]."""
    if steps > 200:
        # NumPy's rule takes memory in proportion to steps², and SciPy's takes a while to import.
        from scipy.special import roots_legendre as rule
    else:
        rule = np.polynomial.legendre.leggauss
    nodes, weights = rule(steps)
    return torch.from_numpy((nodes + 1) / 2), torch.from_numpy(weights / 2)


def as_directions(directions: Any, like: Tensor) -> Tensor:
    """One direction or several, each shaped like a row of `like` or flat, as unit rows [directions, features]."""
    rows = as_tensor(directions, "directions").to(like)
    size = like[0].numel()
    if rows.shape not in (like.shape[1:], (size,)) and rows.shape[1:] not in (like.shape[1:], (size,)):
        raise InputError(f"The directions have shape {tuple(rows.shape)}; expected rows of {size} values.")
    rows = rows.reshape(-1, size)
    lengths = rows.norm(dim=1, keepdim=True)
    if not (lengths > 0).all():
        raise InputError("A direction is zero or NaN; expected vectors that can be scaled to unit length.")
    return rows / lengths


def components(values: Tensor, directions: Any, like: Tensor) -> Tensor:
    """`values`, whose last axes are those of a row of `like`, along each direction; unchanged if there are none."""
    if directions is None:
        return values
    return values.flatten(values.dim() - like.dim() + 1) @ as_directions(directions, like).T
