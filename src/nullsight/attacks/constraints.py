"""Holding a model's output, as linear conditions on a small move."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.goals.base import Rows
from nullsight.verifier.case import Case

_LABEL_MARGIN = 0.02


@dataclass(frozen=True)
class Conditions(Rows):
    """low ≤ weights·(outputs − clean outputs) ≤ high. `weights` is [rows, conditions, outputs]."""

    weights: Tensor
    low: Tensor
    high: Tensor


def holds_all(case: Case) -> bool:
    """Whether there are so few outputs that each can have its own condition, at one backward pass each."""
    outputs = case.logits.shape[1]
    return outputs <= (10 if case.large else 128 if case.limits.keep == "logits" else 24)


def on_every_output(case: Case) -> Conditions:
    """Conditions that imply the threat's, and leave a saturated class as free as it really is."""
    clean, keep = case.logits.double(), case.limits.keep
    count, outputs = clean.shape
    identity = torch.eye(outputs).to(clean)
    if keep == "logits":
        return Conditions(identity.expand(count, -1, -1), 0 * clean, 0 * clean)
    if outputs == 1:
        weights = torch.where(clean > 0, -1.0, 1.0)[..., None].to(clean)
    else:
        order = clean.argsort(dim=1, descending=True, stable=True)
        weights = identity[order[:, 1:]] - identity[order[:, :1]]
    # Each condition is on a rival's log-odds against the predicted class.
    odds = (weights @ clean[..., None])[..., 0]
    low, high = torch.full_like(odds, -torch.inf), odds.clamp_min(-_LABEL_MARGIN)
    if keep == "probabilities":
        room = 0.5 * case.limits.tolerance * (1 + odds.exp().sum(1, keepdim=True)) / odds.shape[1]
        low, high = (odds.exp() - room).clamp_min(0).log(), torch.minimum(high, (odds.exp() + room).log())
    return Conditions(weights, low - odds, high - odds)


def on_the_worst(case: Case, logits: Tensor) -> Conditions:
    """One condition, against the way in which the outputs have drifted most. For models with many classes."""
    clean, logits, keep = case.logits.double(), logits.double(), case.limits.keep
    top = torch.zeros_like(clean).scatter(1, clean.argmax(1, keepdim=True), 1.0)
    rival = torch.zeros_like(clean).scatter(1, logits.masked_fill(top > 0, -torch.inf).argmax(1, keepdim=True), 1.0)
    zero = clean.new_zeros(len(clean), 1)
    if keep == "label":
        odds = ((rival - top) * clean).sum(1, keepdim=True)
        return Conditions((rival - top)[:, None], zero - torch.inf, odds.clamp_min(-_LABEL_MARGIN) - odds)
    if keep == "logits":
        weights = logits - clean
    else:
        shares = logits.softmax(1)
        weights = torch.nn.functional.softshrink(shares - clean.softmax(1), 0.2 * case.limits.tolerance)
        weights = weights - clean.softmax(1) * weights.sum(1, keepdim=True)
    length = weights.norm(dim=1, keepdim=True)
    return Conditions(torch.where(length > 0, weights / length, rival - top)[:, None], zero, zero)


def project(wish: Tensor, lo: Tensor, hi: Tensor, jacobian: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """The move nearest to `wish` with lo ≤ d ≤ hi and, as nearly as a few Newton steps allow, below ≤ Jd ≤ above.

    The steps are on the dual, which has one unknown a condition. Everything has rows first.
    """
    count, size = jacobian.shape[1:]
    small = count * size <= 2048
    prices, free = below.new_zeros(below.shape), wish
    identity = torch.eye(count).to(below)
    for step in range(5 if small else 3):
        move = free.clamp(lo, hi)
        if small or not step:
            # A feature at its bound still counts a little, since the step may free it. That damps the step.
            give = torch.where(free == move, torch.where((move == lo) | (move == hi), 0.6, 1.0), 0.15) * (hi > lo)
            gram = ((jacobian * give[:, None]) @ jacobian.mT).double()
            stiffness = gram.diagonal(dim1=1, dim2=2)
        effect = (move[:, None] @ jacobian.mT)[:, 0].double()
        probe = effect + stiffness * prices
        active = (probe <= below) | (probe >= above)
        right = effect - probe.clamp(below, above) + (gram @ prices[..., None])[..., 0]
        ridge = 10 * torch.finfo(jacobian.dtype).eps * stiffness + 1e-30
        system = torch.where(active[:, None] & active[..., None], gram + torch.diag_embed(ridge), identity)
        prices = torch.linalg.solve_ex(system, right * active).result.nan_to_num(0, 0, 0)
        free = wish - (prices.to(wish.dtype)[:, None] @ jacobian)[:, 0]
    return free.nan_to_num(0, 0, 0).clamp(lo, hi)
