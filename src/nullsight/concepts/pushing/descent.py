"""Projected gradient descent on tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from nullsight.concepts.activations.reader import chunks
from nullsight.concepts.inputs import box, check_count, check_epsilon, in_unit_range
from nullsight.errors import InputError

Loss = Callable[[Tensor], Tensor]


def descend(losses: list[Loss], tokens: Tensor, epsilon: float, steps: int) -> Tensor:
    """Lower each token's loss by sign steps, within `epsilon` of it. Each loss maps [rows, ...] to [rows].

    Several losses (an ensemble) weigh equally: their gradients are scaled to one size before they are added. Steps
    are a quarter of `epsilon`, or longer if few, so that they can always cross the box.
    """
    check_epsilon(epsilon, tokens)
    check_count(steps, "steps", least=0)
    stride = epsilon * min(1.0, max(0.25, 2.5 / max(steps, 1)))
    pushed = tokens.clone()
    bounded = in_unit_range(tokens)
    for rows in chunks(tokens):
        low, high = box(tokens[rows], epsilon, bounded=bounded)
        x = tokens[rows]
        for _ in range(steps):
            x = x.detach().requires_grad_()
            slope = torch.stack([_direction(loss, x) for loss in losses]).sum(0)
            x = (x.detach() - stride * slope.sign()).clamp(low, high)
        pushed[rows] = x
    return pushed


def _direction(loss: Loss, x: Tensor) -> Tensor:
    value = loss(x).sum()
    gradient = torch.autograd.grad(value, x, allow_unused=True)[0] if value.requires_grad else None
    if gradient is None:
        raise InputError("No gradient leads from the layer back to the input. Remove detach or no_grad from the model.")
    return torch.nn.functional.normalize(gradient.nan_to_num().flatten(1), eps=1e-30).view(x.shape)
