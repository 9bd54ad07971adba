"""Moving a reason out of the top k at all: what a certificate of the stated reasons rules out."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from nullsight.core.goals.base import TIE, GoalState, RowContext, direction, score_scale, strongest, total
from nullsight.core.goals.overtaking import Contest, Overtaking

# Padding ranks this many times the total weight below zero.
_PADDING = 1e4


@dataclass(frozen=True)
class Displacement(Overtaking):
    """One of the top `k` reasons, or the one in this `place` (from 0), falls to zero or to a feature outside the top k.

    Features rank by magnitude or, if `signed`, by their contribution towards the explained class. If `ties_may_trade`,
    a reason may give way to what it is tied with in the clean row. Otherwise such a row, or one whose reason is no
    contribution, meets the goal as it stands.
    """

    k: int
    _: KW_ONLY
    place: int | None = None
    signed: bool = False
    ties_may_trade: bool = False

    @property
    def local(self) -> bool:
        return True

    def describe(self) -> str:
        return f"a reason leaves the top {self.k}"

    def mark(self, clean: Tensor, context: RowContext) -> Tensor:
        return mark_top(clean, self.k, context.sign, context.absent, signed=self.signed)

    def signs(self, state: GoalState) -> Tensor:
        return state.mark.sum(1, keepdim=True).sign() if self.signed else direction(state.clean)

    def values(self, state: GoalState, a: Tensor) -> Tensor:
        """Each attribution with the sign that makes it a reason, and then with the other, in which a rival may grow."""
        turned = a * self.signs(state)
        return pad(torch.cat([turned, -turned], 1), (0, 1))

    def gain(self, state: GoalState, weights: Tensor) -> Tensor:
        own, opposite = weights[:, :-1].chunk(2, 1)
        return (own - opposite) * self.signs(state)

    def contest(self, state: GoalState) -> Contest:
        ranks, top = state.clean * self.signs(state), state.mark != 0
        present = torch.ones_like(top) if state.absent is None else ~state.absent
        holders, rivals, zero = top & present, ~top & present, torch.ones_like(top[:, :1])
        tied, zero_is_tied = torch.zeros_like(top), ~zero
        if self.place is not None:
            place = ranks.where(top, -torch.inf).topk(self.place + 1).indices[:, -1:]
            holders = torch.zeros_like(top).scatter(1, place, True)
        if self.ties_may_trade:
            rounding = TIE * state.clean.abs().amax(1, keepdim=True)
            edge = ranks.where(holders, torch.inf).amin(1, keepdim=True)
            tied, zero, zero_is_tied = (ranks - edge).abs() <= rounding, edge >= -rounding, edge <= rounding
        scale = score_scale(0) * state.unit
        return Contest(
            holders=torch.cat([holders, torch.zeros_like(top), torch.zeros_like(zero)], 1),
            rivals=torch.cat([rivals, rivals & (not self.signed), zero], 1),
            tied=torch.cat([tied, tied & zero_is_tied, zero_is_tied], 1),
            handicap=ranks.new_zeros(1).expand(len(ranks), 2 * ranks.shape[1] + 1),
            margin=0 * scale,
            scale=scale,
        )

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        rising = self.signs(state) > 0
        least, raised = lower.where(rising, upper), upper.where(rising, lower)
        if not self.signed:
            # A rival is never tied in the opposite sign, so one that can reverse is given its greatest size there.
            reverses = least * self.signs(state) < 0
            raised = strongest(lower, upper).abs() * self.signs(state) * (1 - 2 * reverses)
        return least.where(state.mark != 0, raised)


def mark_top(clean: Tensor, k: int, towards: Tensor, absent: Tensor | None = None, *, signed: bool) -> Tensor:
    """±1 on each row's top k features, and 0 elsewhere. The sign is `towards`, which is `RowContext.sign`."""
    sign = towards[:, None].to(clean)
    top = padding_last(clean * sign if signed else clean.abs(), clean, absent).topk(min(k, clean.shape[1])).indices
    return torch.zeros_like(clean).scatter(1, top, sign.expand_as(top))


def padding_last(ranks: Tensor, clean: Tensor, absent: Tensor | None) -> Tensor:
    """The ranks, with padding far behind every feature."""
    return ranks if absent is None else ranks.where(~absent, -_PADDING * total(clean)[:, None])
