"""The one way in which a derivative is taken."""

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
        (found,) = torch.autograd.grad(value.sum(), at, None, graph or not last, graph, allow_unused=True)
    return torch.zeros_like(at) if found is None else found
