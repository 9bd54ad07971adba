"""Replacing the top reasons."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from nullsight.core.goals.base import (
    TIE,
    Goal,
    GoalState,
    Objective,
    RowContext,
    check_margin,
    describe_margin,
    direction,
    score_scale,
    strongest,
    total,
    weakest,
)
from nullsight.core.goals.displacement import Displacement, mark_top, padding_last
from nullsight.errors import InputError, check_count

# Where every outsider is tied with the top, the score is this far off, and not infinitely.
_FAR = 1e3
# Most callers want only the first few rivals, and a graph has too many to sort.
_RIVALS_AT_ONCE = 16


@dataclass(frozen=True)
class TopK(Goal):
    """Half of the top k features are overtaken by others, each by `margin`/k of the clean explanation's unit.

    The unit is Σ|attribution|, or 2.5 times the largest if that is less. With `margin=0` any lead counts. For k = 1 it
    also counts when the top feature's attribution reaches that size with the opposite sign. Features rank by magnitude
    or, if `signed`, by their contribution towards the explained class. A feature that is tied with the top ones is no
    rival, and for k = 1 must be overtaken too.
    """

    k: int = 1
    _: KW_ONLY
    signed: bool = False
    margin: float = 0.1

    def __post_init__(self) -> None:
        check_count("k", self.k)
        check_margin(self.margin)

    @property
    def exhaustive(self) -> bool:
        return self.k == 1

    @property
    def local(self) -> bool:
        return True

    @property
    def half(self) -> int:
        return (self.k + 1) // 2

    def at_any_margin(self) -> Goal:
        if self.k > 1:
            return Displacement(self.k, signed=self.signed, ties_may_trade=True)
        return replace(self, margin=0) if self.margin else self

    def describe(self) -> str:
        size = describe_margin(self.margin / self.k)
        if self.k == 1:
            return f"another feature overtakes the top reason by {size}, or the top reason reverses its sign by as much"
        return f"{self.half} of the top {self.k} reasons are overtaken by other features, each by {size}"

    def mark(self, clean: Tensor, context: RowContext) -> Tensor:
        """±1 on the top k features, with the sign that turns an attribution into a contribution."""
        if self.k > 1 and self.k + self.half > clean.shape[1]:
            raise InputError(
                f"TopK({self.k}) needs {self.k + self.half} features, so that half of the top can be replaced, but the "
                f"explanation has {clean.shape[1]}. Choose a smaller k."
            )
        return mark_top(clean, self.k, context.sign, context.absent, signed=self.signed)

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        rank, inside = self._rank(state, a), state.mark != 0
        tied = self.leaders(state)
        challenger = rank.masked_fill(tied, -torch.inf).topk(self.half).values[:, -1]
        holder = rank.masked_fill(~inside, torch.inf).topk(self.half, largest=False).values[:, -1]
        if self.k > 1:
            lead = (challenger - holder).clamp_min(-_FAR * total(state.clean))
        else:
            # A signed top reason of exactly 0 has no sign to reverse.
            reversal = self._reversal(state)
            reversed_by = (reversal * a).sum(1).where(reversal.any(1), -self._lead(state))
            if (mates := self._mates(state, tied)).any():
                challenger = challenger.maximum((-a * state.clean.sign()).where(mates, -torch.inf).amax(1))
                rank = (a * state.clean.sign()).where(mates, rank)
                reversed_by = reversed_by - rank.where(mates, 0).amax(1).clamp_min(0)
            lead = torch.maximum(challenger - rank.masked_fill(~tied, -torch.inf).amax(1), reversed_by)
        return lead / self._lead(state) + (not self.margin)

    def replaced(self, state: GoalState, a: Tensor) -> Tensor:
        """How many of the top k have left it, by any margin."""
        return (state.mark.gather(1, self._rank(state, a).topk(self.k).indices) == 0).sum(1)

    def merit(self, state: GoalState, a: Tensor) -> Tensor:
        score = self.score(state, a)
        return score if self.k == 1 else self.replaced(state, a) + score / (2 + 2 * score.abs())

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        inside = self.leaders(state)
        if self.signed:
            overtaken = torch.where(inside == (self._sign(state) > 0), lower, upper)
        else:
            overtaken = torch.where(inside, weakest(lower, upper), strongest(lower, upper))
        if self.k > 1:
            return overtaken
        overtaken = torch.where(state.clean < 0, upper, lower).where(self._mates(state, inside), overtaken)
        reversed_ = torch.where(inside, torch.where(state.clean < 0, upper, lower), overtaken)
        return torch.where((self.score(state, reversed_) > self.score(state, overtaken))[:, None], reversed_, overtaken)

    def follow(self, state: GoalState, a: Tensor, width: float = 1.0) -> Objective:
        rank, inside = self._rank(state, a), state.mark != 0
        outsiders = rank.masked_fill(inside, -torch.inf).topk(min(self.k, a.shape[1] - self.k))
        weights = inside.to(a.dtype).scatter(1, outsiders.indices, 1.0)
        if self.k > 1:
            # Effort goes to the features near the edge of the top k, where it changes the count.
            edge = rank.topk(self.k + 1).values[:, -2:].mean(1, keepdim=True)
            scale = width * torch.maximum(self._lead(state)[:, None], 0.25 * edge.abs())
            ahead = torch.where(inside, edge - rank, rank - edge) / scale
            weights = weights / (1 + torch.where(ahead > 0, ahead, ahead / 2).square())
        objective = self._plan(state, direction(a) * weights * ~inside, weights * inside)
        if self.k > 1:
            return objective
        reversal = self._reversal(state) / self._lead(state)[:, None]
        reverse = ((reversal * a).sum(1) > objective.terms(a).sum(1))[:, None]
        slope = None if objective.slope is None else objective.slope * ~reverse
        return replace(objective, gain=reversal.where(reverse, objective.gain), slope=slope)

    def starts(self, state: GoalState, lower: Tensor, upper: Tensor) -> Iterator[Objective]:
        if self.k > 1:
            best_case = self.best_case(state, lower, upper)
            for a, width in (
                (best_case, 1.0),
                (state.clean, 1.0),
                (best_case, 4.0),
                ((best_case + state.clean) / 2, 0.5),
            ):
                yield self.follow(state, a, width)
            return
        lead, features = self._lead(state)[:, None], state.clean.shape[1]
        reversal = self._reversal(state)
        yield Objective(reversal / lead, offset=self._offset(state) * reversal.any(1))
        reach = torch.where(self._sign(state) > 0, upper, -lower) if self.signed else torch.cat([upper, -lower], 1)
        sides = reach.shape[1] // features
        leaders = self.leaders(state)
        opposite = torch.cat([state.clean < 0, state.clean > 0], 1)[:, : sides * features]
        reversed_mates = self._mates(state, leaders).repeat(1, sides) & opposite
        reach = reach.masked_fill(leaders.repeat(1, sides) & ~reversed_mates, -torch.inf)
        # Each start lowers the top reason, and raises one rival on one side.
        lowered = self._plan(state, torch.zeros_like(lower), (state.mark != 0).to(lower))
        for left in range(sides * (features - 1), 0, -_RIVALS_AT_ONCE):
            best = reach.topk(min(left, _RIVALS_AT_ONCE)).indices
            reach.scatter_(1, best, -torch.inf)
            raised = (self._sign(state) if self.signed else 1) * (1 - 2 * (best // features)) / lead
            for rival, gain in zip((best % features).split(1, 1), raised.to(lowered.gain).split(1, 1), strict=True):
                yield replace(lowered, gain=lowered.gain.scatter_add(1, rival, gain))

    def _plan(self, state: GoalState, raised: Tensor, lowered: Tensor) -> Objective:
        lead = self._lead(state)[:, None]
        if self.signed:
            return Objective(self._sign(state) * (raised.abs() - lowered) / lead, offset=self._offset(state))
        return Objective(raised / lead, lowered / lead, offset=self._offset(state))

    def leaders(self, state: GoalState) -> Tensor:
        rank = self._rank(state, state.clean)
        edge = rank.masked_fill(state.mark == 0, torch.inf).amin(1, keepdim=True)
        return rank >= edge - TIE * state.clean.abs().amax(1, keepdim=True)

    def _mates(self, state: GoalState, leaders: Tensor) -> Tensor:
        """The features that tie with the top one in magnitude. With the opposite sign, each is a rival after all."""
        return leaders & (state.mark == 0) & (not self.signed)

    def _lead(self, state: GoalState) -> Tensor:
        return score_scale(self.margin) / self.k * state.unit

    def _offset(self, state: GoalState) -> Tensor:
        """The score where the lead is nil."""
        return torch.full_like(state.clean[:, 0], not self.margin)

    def _sign(self, state: GoalState) -> Tensor:
        return state.mark.sum(1, keepdim=True).sign()

    def _rank(self, state: GoalState, a: Tensor) -> Tensor:
        return padding_last(a * self._sign(state) if self.signed else a.abs(), state.clean, state.absent)

    def _reversal(self, state: GoalState) -> Tensor:
        return -state.mark.abs() * state.clean.sign()
