"""The float64 modules that converted tabular models are built from."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def dense(values: Any) -> np.ndarray:
    """A float64 copy of an array, a DataFrame or a sparse matrix."""
    return np.array(values.toarray() if hasattr(values, "toarray") else values, dtype=np.float64, order="C")


def linear(weight: Any, bias: Any = 0.0) -> nn.Linear:
    """`weight` is [outputs, inputs]."""
    matrix = torch.from_numpy(np.atleast_2d(dense(weight)))
    with torch.random.fork_rng(devices=[]):
        layer = nn.Linear(matrix.shape[1], len(matrix), dtype=torch.float64)
    layer.weight = nn.Parameter(matrix)
    layer.bias = nn.Parameter(torch.from_numpy(dense(bias).ravel()).expand(len(matrix)).clone())
    return layer


class Standardise(nn.Module):
    """`(x - centre) / scale`; either may be None."""

    centre: Tensor
    scale: Tensor

    def __init__(self, centre: Any, scale: Any) -> None:
        super().__init__()
        self.register_buffer("centre", torch.from_numpy(dense(0.0 if centre is None else centre)))
        self.register_buffer("scale", torch.from_numpy(dense(1.0 if scale is None else scale)))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.scale


class Select(nn.Module):
    """Keeps some columns."""

    index: Tensor

    def __init__(self, index: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("index", torch.tensor(index, dtype=torch.long))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.index)


class Fill(nn.Module):
    """Replaces each column's marker for a missing value, such as -1."""

    marker: Tensor
    value: Tensor

    def __init__(self, marker: Any, value: Any) -> None:
        super().__init__()
        self.register_buffer("marker", torch.from_numpy(dense(marker)))
        self.register_buffer("value", torch.from_numpy(dense(value)))

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x == self.marker, self.value, x)


class Branches(nn.ModuleList):
    """Runs each module on the input, and puts the outputs side by side."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


class Apply(nn.Module):
    """A function as a module."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)
