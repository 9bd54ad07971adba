"""Lowering dual bounds by Adam, with each row leaving as soon as its bound is below 1."""

import torch
from torch import Tensor

from nullsight.proofs.networks.dual import Dual

# A hundred steps proved no more rows than forty, on the benchmark's networks.
STEPS = 32
# The multipliers are scaled to move by about 1. From half to twice this rate, the same rows were proved.
_RATE = 0.25
# Short memories, since there are so few steps.
_MOMENTUM, _MEMORY = 0.5, 0.9
# In units of the threshold: how far the top eigenvalue is rounded off at first, so that its rivals fall with it.
_SOFTNESS = 0.1


def minimise(dual: Dual) -> tuple[Tensor, Tensor]:
    """Each row's least bound, and how many steps it took."""
    multipliers = dual.start()
    means, squares = ({name: torch.zeros_like(value) for name, value in multipliers.items()} for _ in range(2))
    best = torch.full_like(dual.lower[:, 0], torch.inf)
    rows, steps = torch.arange(len(best), device=best.device), torch.zeros_like(best)
    for step in range(1, STEPS + 1):
        left = 1 - (step - 1) / STEPS
        with torch.enable_grad():
            values = [value.requires_grad_() for value in multipliers.values()]
            exact, soft = dual.bound(multipliers, _SOFTNESS * left)
            best[rows], steps[rows] = best[rows].fmin(exact.detach()), step
            going = best[rows] >= 1
            if step == STEPS or not going.any():
                break
            slopes = torch.autograd.grad(soft.sum(), values, materialize_grads=True)
        # torch.optim cannot drop rows from its state.
        rate = _RATE * left * (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)
        for name, slope in zip(multipliers, slopes, strict=True):
            mean, square = means[name].lerp_(slope, 1 - _MOMENTUM), squares[name].lerp_(slope.square(), 1 - _MEMORY)
            multipliers[name] = multipliers[name].detach().addcdiv(mean, square.sqrt().add_(1e-12), value=-rate)
        dual.confine(multipliers)
        if not going.all():
            rows, dual = rows[going], dual[going]
            multipliers, means, squares = (
                {name: value[going] for name, value in part.items()} for part in (multipliers, means, squares)
            )
    return best, steps
