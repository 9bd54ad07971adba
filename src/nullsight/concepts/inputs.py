"""Checks on the example sets and options that every concept tool takes."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.errors import InputError
from nullsight.families.tables.opening import encode
from nullsight.files.images import in_unit_range


def as_examples(examples: Any, model: nn.Module, what: str, *, like: Tensor | None = None, least: int = 1) -> Tensor:
    """A checked batch of at least `least` rows, each shaped as the rows of `like`."""
    if isinstance(examples, list | tuple) and examples and all(isinstance(example, Tensor) for example in examples):
        if len(shapes := {tuple(example.shape) for example in examples}) > 1:
            raise InputError(f"The {what} have several shapes, {sorted(shapes)}. Resize them to one.")
        examples = torch.stack(list(examples))
    values = encode(model, examples, what)
    if like is not None and values.shape[1:] != like.shape[1:]:
        raise InputError(
            f"The {what} have shape {tuple(values.shape)}; expected [rows, {', '.join(map(str, like.shape[1:]))}], "
            "like the other examples. Prepare every set in the same way."
        )
    if len(values) < least:
        raise InputError(f"There are {len(values)} {what}; expected at least {least}. Pass more.")
    return values


def check_epsilon(epsilon: Any, tokens: Tensor) -> None:
    if not isinstance(epsilon, Real) or not math.isfinite(epsilon) or epsilon < 0:
        raise InputError(f"epsilon is {epsilon!r}; expected a number of at least 0, in the tokens' own units.")
    if float(epsilon) > 1 and are_pictures(tokens):
        raise InputError(f"epsilon is {epsilon}, but pixels lie in [0, 1]. For grey levels, pass {epsilon:g}/255.")


def as_way(direction: Any) -> int:
    """1 for "up" and -1 for "down"."""
    if direction not in ("up", "down"):
        raise InputError(f"direction is {direction!r}; expected 'up' or 'down'.")
    return 1 if direction == "up" else -1


def box(tokens: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The lowest and highest values allowed: within `epsilon`, and in [0, 1] if the tokens are."""
    low, high = tokens - epsilon, tokens + epsilon
    return (low.clamp_min(0), high.clamp_max(1)) if in_unit_range(tokens) else (low, high)


def are_pictures(x: Tensor) -> bool:
    """Whether `x` is a batch of greyscale or RGB images in [0, 1]."""
    return x.dim() == 4 and x.shape[1] in (1, 3) and in_unit_range(x)


def sample_rows(x: Tensor, most: int, seed: int) -> Tensor:
    """All rows if there are at most `most`, or else a seeded sample in their original order."""
    return x if len(x) <= most else x[chosen_rows(len(x), most, seed)]


def chosen_rows(rows: int, most: int, seed: int) -> Tensor:
    """The rising positions of a seeded sample of `most` rows. For one seed, smaller samples lie within larger ones."""
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed))[:most].sort().values
