"""Projected gradient descent on tokens."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nullsight.concepts.activations.reader import chunks
from nullsight.concepts.inputs import box, check_epsilon
from nullsight.errors import InputError

# [rows, ...] -> [rows]
Loss = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Schedule:
    """The length of each sign step, as a share of ε, and how much of the earlier gradients each step keeps."""

    strides: tuple[float, ...]
    momentum: float = 0.0

    @classmethod
    def constant(cls, steps: int) -> Self:
        """The paper's: a quarter of ε, or longer if the steps are few, so that they can always cross the box."""
        return cls((min(1.0, max(0.25, 2.5 / max(steps, 1))),) * steps)

    @classmethod
    def decaying(cls, steps: int, momentum: float = 0.5) -> Self:
        """Long steps first. On ResNet-18, 4 and 8 of these go as far as 5 and 20 constant ones."""
        return cls(tuple(torch.linspace(1, min(1, 1.6 / max(steps, 1)), steps).tolist()), momentum)


def descend(losses: list[Loss], tokens: Tensor, epsilon: float, schedule: Schedule) -> Tensor:
    """Lower each token's loss by sign steps, within `epsilon` of it."""
    check_epsilon(epsilon, tokens)
    last = deque(iterates(losses, tokens, epsilon, schedule), maxlen=1)
    return last[0] if last else tokens.clone()


def iterates(
    losses: list[Loss], tokens: Tensor, epsilon: float, schedule: Schedule, first: Tensor | None = None
) -> Iterator[Tensor]:
    """The tokens after each step. `first` is `gradient(losses, tokens)`, which descents at every ε can share."""
    low, high = box(tokens, epsilon)
    x, velocity = tokens, torch.zeros_like(tokens)
    for stride in schedule.strides:
        slope = first if x is tokens and first is not None else gradient(losses, x)
        velocity = slope.add(velocity, alpha=schedule.momentum)
        x = x.add(velocity.sign(), alpha=-stride * epsilon).clamp_(low, high)
        yield x


def gradient(losses: list[Loss], tokens: Tensor) -> Tensor:
    """Several losses (an ensemble) weigh equally: each token's gradients have unit length when they are added."""
    total = torch.zeros_like(tokens)
    for rows in chunks(tokens):
        for loss in losses:
            x = tokens[rows].detach().requires_grad_()
            value = loss(x).sum()
            slope = torch.autograd.grad(value, x, allow_unused=True)[0] if value.requires_grad else None
            if slope is None:
                raise InputError(
                    "No gradient leads from the layer back to the input. Remove detach or no_grad from the model."
                )
            total[rows] += torch.nn.functional.normalize(slope.nan_to_num().flatten(1), eps=1e-30).view(x.shape)
    return total
