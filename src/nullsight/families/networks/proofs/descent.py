"""Lowering dual bounds by Adam, with each row leaving as soon as its bound is below 1."""

import torch
from torch import Tensor

from nullsight.families.networks.proofs.dual import Dual, Multipliers

# Short memories, since there are so few steps.
_MOMENTUM, _MEMORY = 0.5, 0.9
# In units of the threshold, for a rate of 1: how far the top eigenvalue is rounded off, so that its rivals fall too.
_SOFTNESS = 0.4
# A lean has twice as far to go as the other multipliers, and the bound is most sensitive to the quadratic ones.
_SPEEDS = {"lean": 2.5, "quadratic": 0.5}
# Taking finished rows out copies the whole problem, so it waits until only this share is left.
_THINNED = 0.7


def minimise(dual: Dual, steps: int, rate: float, start: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's least bound, how many steps it took, and its last multipliers, flat, to `start` from another time."""
    first = dual.start()

    def named(flat: Tensor) -> Multipliers:
        parts = flat.split([multiplier[0].numel() for multiplier in first.values()], 1)
        return {name: part.view(-1, *first[name].shape[1:]) for name, part in zip(first, parts, strict=True)}

    last = torch.cat([multiplier.flatten(1) for multiplier in first.values()], 1) if start is None else start.clone()
    multipliers, mean, size = last.clone(), torch.zeros_like(last), torch.zeros_like(last)
    speeds = torch.cat(
        [multiplier.new_full((multiplier[0].numel(),), _SPEEDS.get(name, 1)) for name, multiplier in first.items()]
    )
    best = torch.full_like(dual.lower[:, 0], torch.inf)
    rows, taken = torch.arange(len(best), device=best.device), torch.zeros_like(best)
    for step in range(1, steps + 1):
        dual.confine(named(multipliers))
        pace = rate * (1 - (step - 1) / steps)
        with torch.set_grad_enabled(step < steps):
            exact, soft = dual.bound(named(multipliers.requires_grad_()), _SOFTNESS * pace)
            taken[rows] += best[rows] >= 1
            best[rows] = best[rows].fmin(exact)
            going = best[rows] >= 1
            if step == steps or not going.any():
                break
            (slope,) = torch.autograd.grad(soft.sum(), multipliers)
        # torch.optim cannot drop rows from its state. The mean size does as well as the root mean square, for less.
        mean.lerp_(slope, 1 - _MOMENTUM)
        size.lerp_(slope.abs_().add_(1e-12), 1 - _MEMORY)
        pace *= (1 - _MEMORY**step) / (1 - _MOMENTUM**step)
        multipliers = multipliers.detach().addcmul_(mean / size, speeds, value=-pace)
        if going.sum() <= _THINNED * len(going):
            dual, rows, multipliers, mean, size = (
                dual[going],
                *(tensor[going] for tensor in (rows, multipliers, mean, size)),
            )
    last[rows] = multipliers.detach()
    return best, taken, last
