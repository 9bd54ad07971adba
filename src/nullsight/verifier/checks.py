"""Whether a changed input stays inside the threat, on the user's real model in its own dtype."""

import torch
from torch import Tensor

from nullsight.models.model import Model
from nullsight.symmetries.kernels import Kernel
from nullsight.threats.limits import GRID_SLACK, Limits


def within_budget(limits: Limits, x: Tensor, changed: Tensor) -> Tensor:
    """For each row: inside the budget and the bounds, on the grid, and with its one-hot groups still valid."""
    before, after = x.flatten(1).double(), changed.flatten(1).double()
    fine, slack = after.isfinite(), GRID_SLACK * limits.step
    if limits.step.any():
        (before, _), (after, fine) = limits.on_grid(x.flatten(1)), limits.on_grid(changed.flatten(1))
        fine |= limits.step == 0
    move = after - before
    fine &= (move.abs() <= limits.epsilon + slack) & (after >= limits.low - slack) & (after <= limits.high + slack)
    allowed = (fine | (move == 0)).all(1)
    if len(limits.groups):
        grouped = after[:, limits.groups.any(0)]
        allowed &= (move @ limits.groups.T == 0).all(1) & ((grouped == 0) | (grouped == 1)).all(1)
    return allowed


def drift(network: Model, limits: Limits, clean: Tensor, logits: Tensor) -> Tensor:
    """How far each row's output moved, in the terms of `limits.keep`; infinite if its label changed."""
    clean, logits = clean.double(), logits.double()
    if limits.keep == "label":
        moved = (logits * 0).sum(1)
    elif limits.keep == "probabilities":
        moved = (network.probabilities(logits) - network.probabilities(clean)).abs().amax(1)
    else:
        moved = (logits - clean).abs().amax(1)
    return moved.nan_to_num(torch.inf, torch.inf).where(network.labels(logits) == network.labels(clean), torch.inf)


def in_kernel(kernel: Kernel, x: Tensor, changed: Tensor) -> Tensor:
    """For each row: the move is in the kernel, but for the rounding of storing it."""
    after = changed.flatten(1).double()
    move = after - x.flatten(1).double()
    rounding = torch.finfo(x.dtype).eps * (after * (move != 0)).norm(dim=1) + 1e-6 * move.norm(dim=1)
    return kernel.leak(move) <= rounding + torch.finfo(x.dtype).eps * after.norm(dim=1)
