"""The one way in which a derivative is taken."""

from collections.abc import Callable

import torch
from torch import Tensor


def derivative(value: Tensor, at: Tensor, *, graph: bool, last: bool = False) -> Tensor:
    """d Σvalue / d at, and zero where no gradient flows. With `graph`, the result can be differentiated again.

    The `last` derivative that is taken of a pass frees that pass's activations as it goes.
    """
    if not value.requires_grad:
        return torch.zeros_like(at)
    # A scalar keeps autograd from importing its symbolic shape checks, which takes a second.
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(value.sum(), at, None, graph or not last, graph, allow_unused=True)
    return torch.zeros_like(at) if slope is None else slope


def gradient(function: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    """The gradient of a function with one value a row. It is differentiable if `at` is."""
    graph = at.requires_grad
    with torch.enable_grad():
        at = at if graph else at.detach().requires_grad_()
        return derivative(function(at), at, graph=graph, last=True)
