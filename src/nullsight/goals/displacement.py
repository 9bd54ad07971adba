"""Moving a reason out of the top k at all: what a certificate of the stated reasons rules out."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from nullsight.goals.base import Goal, GoalState, Objective, RowContext, direction, strongest, total
from nullsight.goals.topk import TopK

_HOLDER, _RIVAL = 2, 1
# The score's unit, as a share of the clean Σ|attribution|. It is that of the default goal, which provers are tuned for.
_UNIT = 0.1


@dataclass(frozen=True)
class Displacement(Goal):
    """One of the top `k` reasons, or the one in this `place` (from 0), falls to zero or to a feature outside the top k.

    Features rank by magnitude or, if `signed`, by their contribution towards the explained class. A row whose reason is
    tied with an outsider, or is no contribution, meets it as it stands.
    """

    k: int
    _: KW_ONLY
    place: int | None = None
    signed: bool = False

    @property
    def exhaustive(self) -> bool:
        return True

    def describe(self) -> str:
        return f"a reason leaves the top {self.k}"

    def mark(self, clean: Tensor, context: RowContext) -> Tensor:
        return self.marks(clean, context.sign)

    def marks(self, clean: Tensor, towards: Tensor) -> Tensor:
        """Holders and their rivals, with the sign that makes each a reason. `towards` is `RowContext.sign`."""
        sign = towards[:, None].to(clean) if self.signed else direction(clean)
        top = (clean * sign).topk(min(self.k, clean.shape[1])).indices
        holders = top if self.place is None else top[:, self.place, None]
        return sign * torch.full_like(clean, _RIVAL).scatter(1, top, 0).scatter(1, holders, _HOLDER)

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        kind, turned = state.mark.abs(), a * state.mark.sign()
        challenger = (turned if self.signed else a.abs()).where(kind == _RIVAL, 0).amax(1).clamp_min(0)
        return 1 + (challenger - turned.where(kind == _HOLDER, torch.inf).amin(1)) / (_UNIT * total(state.clean))

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        raised = torch.where(state.mark > 0, upper, lower) if self.signed else strongest(lower, upper)
        return torch.where(state.mark.abs() == _HOLDER, torch.where(state.mark > 0, lower, upper), raised)

    def follow(self, state: GoalState, a: Tensor) -> Objective:
        return next(self.starts(state, a, a))

    def starts(self, state: GoalState, lower: Tensor, upper: Tensor) -> Iterator[Objective]:
        """Every gap between a rival in either sign, or zero, and a holder, the widest first."""
        kind, sign, width = state.mark.abs(), state.mark.sign(), lower.shape[1]
        allowed = (kind == _RIVAL).repeat(1, 2) & (torch.cat([sign > 0, sign < 0], 1) | (not self.signed))
        reach = torch.cat([torch.cat([upper, -lower], 1).where(allowed, -torch.inf), torch.zeros_like(lower[:, :1])], 1)
        holders = (kind == _HOLDER).nonzero()[:, 1].view(len(lower), -1)
        gaps = reach[:, None] - torch.where(sign > 0, lower, -upper).gather(1, holders)[..., None]
        order = gaps.flatten(1).argsort(dim=1, descending=True, stable=True)
        for pair in order.split(1, 1)[: holders.shape[1] * (int(allowed[0].sum()) + 1)]:
            raised = torch.zeros_like(reach).scatter(1, pair % reach.shape[1], 1)
            lowered = torch.zeros_like(lower).scatter(1, holders.gather(1, pair // reach.shape[1]), 1)
            gain = raised[:, :width] - raised[:, width:-1] - sign * lowered
            yield Objective(gain / (_UNIT * total(state.clean))[:, None], offset=torch.ones_like(gain[:, 0]))


def necessary_gaps(goal: TopK, state: GoalState, lower: Tensor, upper: Tensor) -> Iterator[Objective]:
    """Objectives of which one at least reaches 1 wherever `goal` is met, for k above 1.

    If h of the top k are overtaken by h others, then one of any k − h + 1 of them is overtaken, by a feature outside
    any h − 1 that are set aside. So the firmest reasons are kept, and the likeliest rivals are set aside.
    """
    inside = state.mark != 0
    sign = state.mark.sum(1, keepdim=True).sign() if goal.signed else direction(state.clean)
    likely = torch.where(sign > 0, upper, -lower) if goal.signed else strongest(lower, upper).abs()
    holders = (state.clean * sign).masked_fill(~inside, -torch.inf).topk(goal.k - goal.half + 1).indices
    aside = likely.masked_fill(inside, -torch.inf).topk(goal.half - 1).indices
    marks = sign * (_RIVAL * ~inside).to(lower).scatter(1, aside, 0).scatter(1, holders, _HOLDER)
    for gap in Displacement(goal.k, signed=goal.signed).starts(GoalState(state.clean, marks), lower, upper):
        yield Objective(gap.gain, offset=torch.full_like(lower[:, 0], 1 - goal.margin / goal.k / _UNIT))
