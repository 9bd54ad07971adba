"""The output constraint, as linear conditions on a small move."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.goals.base import Rows
from nullsight.core.models.links import log_weights

# In log-odds: how far an edit stays from the decision boundary, unless the clean row is nearer.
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
    return outputs <= (10 if case.large else 128 if case.constraint.keep == "logits" else 24)


def on_every_output(case: Case) -> Conditions:
    """Conditions that imply the threat's, and leave a saturated class as free as it really is."""
    clean, keep, task = held_values(case, case.logits.double()), case.constraint.keep, case.model.task
    count, outputs = clean.shape
    identity = torch.eye(outputs).to(clean)
    if keep == "logits":
        return Conditions(identity.expand(count, -1, -1), 0 * clean, 0 * clean)
    if task.kind == "multi-label":
        slack = case.constraint.tolerance if keep == "probabilities" else 2.0
        low, high = ((clean.sigmoid() + way * slack).clamp(0, 1).logit() for way in (-0.5, 0.5))
        given = clean >= task.threshold
        low = torch.where(given, low.maximum(clean.clamp_max(task.threshold + _LABEL_MARGIN)), low)
        high = torch.where(given, high, high.minimum(clean.clamp_min(task.threshold - _LABEL_MARGIN)))
        return Conditions(identity.expand(count, -1, -1), low - clean, high - clean)
    labels = task.labels(case.logits)[:, None]
    if outputs == 1:
        weights = torch.where(labels > 0, -1.0, 1.0)[..., None].to(clean)
    else:
        order = clean.scatter(1, labels, torch.inf).argsort(dim=1, descending=True, stable=True)
        weights = identity[order[:, 1:]] - identity[order[:, :1]]
    # Each condition is on a rival's log-odds against the predicted class.
    odds = (weights @ clean[..., None])[..., 0]
    low, high = (
        torch.full_like(odds, -torch.inf),
        odds.maximum((1 - 2 * labels) * task.threshold - _LABEL_MARGIN + 0 * odds),
    )
    if keep == "probabilities":
        room = 0.5 * case.constraint.tolerance * (1 + odds.exp().sum(1, keepdim=True)) / odds.shape[1]
        low, high = (odds.exp() - room).clamp_min(0).log(), torch.minimum(high, (odds.exp() + room).log())
    return Conditions(weights, low - odds, high - odds)


def held_values(case: Case, logits: Tensor) -> Tensor:
    """What conditions are stated on: what enters the softmax or, with many classes, log probabilities."""
    if case.constraint.keep == "logits":
        return logits
    values = log_weights(logits, case.model.task.link)
    if holds_all(case) or not case.model.gradients:
        return values
    return torch.nn.functional.logsigmoid(values) if case.model.task.link == "independent" else values.log_softmax(1)


def on_the_worst(case: Case, logits: Tensor, singled_out: int) -> Conditions:
    """For models with many classes: the few worst classes' own conditions, and one weighted sum of the others'.

    Every input with the clean output meets them, so earlier ones stay true and can be kept, as cutting planes are.
    """
    clean = held_values(case, case.logits.double())
    change, nothing = held_values(case, logits.double()) - clean, torch.zeros_like(clean)
    low, high, stake = nothing, nothing, nothing + 1
    if case.constraint.keep == "label":
        top = clean.argmax(1, keepdim=True)
        rival = logits.scatter(1, top, -torch.inf).argmax(1, keepdim=True)
        weights = nothing.scatter(1, rival, 1.0).scatter(1, top, -1.0)
        odds = (weights * clean).sum(1, keepdim=True)
        return Conditions(weights[:, None], odds - torch.inf, odds.clamp_min(-_LABEL_MARGIN) - odds)
    if case.constraint.keep == "probabilities":
        shares = clean.exp()
        lead = shares.amax(1, keepdim=True) - shares
        room = (
            torch.where(lead > 0, lead, -shares.topk(2).values.diff(dim=1))
            .div(3)
            .clamp_max(0.3 * case.constraint.tolerance)
        )
        low, high = (shares - room).clamp_min(0).log() - clean, (shares + room).log() - clean
        stake = torch.maximum(shares, (clean + change).exp())
    edge = change.clamp(low, high)
    worst = ((change - edge).abs() * stake).topk(singled_out).indices
    weights = torch.nn.functional.normalize(((change - edge) * stake.sqrt()).scatter(1, worst, 0), dim=1, eps=1e-300)
    limit = (weights * edge).sum(1, keepdim=True)
    return Conditions(
        torch.cat(
            [torch.zeros(*worst.shape, clean.shape[1]).to(clean).scatter(2, worst[..., None], 1.0), weights[:, None]], 1
        ),
        torch.cat([low.gather(1, worst), limit - torch.inf], 1),
        torch.cat([high.gather(1, worst), limit], 1),
    )


@torch.inference_mode()
def project(
    wish: Tensor,
    lo: Tensor,
    hi: Tensor,
    jacobian: Tensor,
    below: Tensor,
    above: Tensor,
    damping: Tensor | float,
    steps: int,
) -> Tensor:
    """The move nearest to `wish` with lo ≤ d ≤ hi and, as nearly as a few Newton steps allow, below ≤ Jd ≤ above.

    The steps are on the dual, which has one variable a condition. `damping` (Marquardt's) gives up on conditions that
    only a huge move could meet. Everything has rows first.
    """
    below, above, columns = below.to(jacobian), above.to(jacobian), jacobian.mT

    def effect_of(move: Tensor) -> Tensor:
        return torch.bmm(move[:, None], columns)[:, 0]

    # Signs stand in for masks throughout, since torch compares and selects ten times as slowly as it multiplies.
    duals, free, movable = below.new_zeros(below.shape), wish, (hi - lo).sign()
    for step in range(steps):
        move = free.clamp(lo, hi)
        # A feature at its bound still counts a little, since the step may free it.
        give = torch.minimum(move - lo, hi - move).sign_().lerp_(movable, 0.03 if step else 0.3)
        effect, gram = effect_of(move), torch.bmm(jacobian * give[:, None], columns)
        stiffness = gram.diagonal(dim1=1, dim2=2)
        if not step:
            ridge = (damping + 4 * torch.finfo(jacobian.dtype).eps) * stiffness + 1e-30
        probe = torch.addcmul(effect, stiffness, duals)
        aim, active = probe.clamp(below, above), 1 - torch.minimum(probe - below, above - probe).relu_().sign_()
        right = (effect - aim + torch.bmm(duals[:, None], gram)[:, 0]) * active
        gram.mul_(active[:, None] * active[..., None])
        stiffness.add_(ridge + (1 - active))
        # The solver's strides would send the next product through a loop over the rows.
        solved = torch.linalg.solve_ex(gram, right).result.clone(memory_format=torch.contiguous_format)
        change = solved.nan_to_num_(0, 0, 0).sub_(duals)
        shift = torch.bmm(change[:, None], jacobian)[:, 0]
        # Where the dual's slope along the step turns negative, a secant step finds its top.
        damped_aim, along = torch.addcmul(aim, ridge, duals), change * active
        rise = ((effect - damped_aim) * along).sum(1, keepdim=True)
        fall = ((effect_of((free - shift).clamp(lo, hi)) - damped_aim - ridge * change) * along).sum(1, keepdim=True)
        length = torch.where(torch.minimum(rise, -fall) > 0, rise / (rise - fall), 1)
        duals, free = torch.addcmul(duals, length, change), torch.addcmul(free, length, shift, value=-1)
    return free.nan_to_num(0, 0, 0).clamp(lo, hi)
