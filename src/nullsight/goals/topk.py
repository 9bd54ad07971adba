"""Replacing the top reasons."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import torch
from torch import Tensor

from nullsight.errors import InputError, check_count
from nullsight.goals.base import (
    ANY_MARGIN,
    TIE,
    Goal,
    GoalState,
    Objective,
    RowContext,
    check_share,
    direction,
    strongest,
    total,
    weakest,
)

# Where every outsider is tied with the top, the score is this far off, and not infinitely.
_FAR = 1e3
# Most callers want only the first few rivals, and a graph has too many to sort.
_RIVALS_AT_ONCE = 16


@dataclass(frozen=True)
class TopK(Goal):
    """Half of the top k features are overtaken by others, each by `margin`/k of the clean Σ|attribution|.

    For k = 1 it also counts when the top feature's attribution reaches that size with the opposite sign. Features rank
    by magnitude or, if `signed`, by their contribution towards the explained class. A feature that is tied with the top
    ones is no rival, and for k = 1 must be overtaken too.
    """

    k: int = 1
    _: KW_ONLY
    signed: bool = False
    margin: float = 0.1

    def __post_init__(self) -> None:
        check_count("k", self.k)
        check_share("margin", self.margin)

    @property
    def exhaustive(self) -> bool:
        return self.k == 1

    @property
    def local(self) -> bool:
        return True

    @property
    def half(self) -> int:
        return (self.k + 1) // 2

    def at_any_margin(self) -> Self:
        return replace(self, margin=ANY_MARGIN)

    def describe(self) -> str:
        size = f"{100 * self.margin / self.k:.3g}% of the original explanation's total weight"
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
        sign = context.sign[:, None].to(clean)
        top = _last(clean * sign if self.signed else clean.abs(), clean, context.absent).topk(self.k).indices
        return torch.zeros_like(clean).scatter(1, top, sign.expand(-1, self.k))

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        rank, inside = self._rank(state, a), state.mark != 0
        tied = self.leaders(state)
        challenger = rank.masked_fill(tied, -torch.inf).topk(self.half).values[:, -1]
        holder = rank.masked_fill(~inside, torch.inf).topk(self.half, largest=False).values[:, -1]
        if self.k > 1:
            return (challenger - holder).clamp_min(-_FAR * total(state.clean)) / self._lead(state)
        lead = challenger - rank.masked_fill(~tied, -torch.inf).amax(1)
        return torch.maximum(lead, (self._reversal(state) * a).sum(1)) / self._lead(state)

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
        reverse = ((reversal * a).sum(1) > objective.value(a))[:, None]
        return Objective(
            reversal.where(reverse, objective.gain), None if objective.slope is None else objective.slope * ~reverse
        )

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
        yield Objective(self._reversal(state) / lead)
        reach = torch.where(self._sign(state) > 0, upper, -lower) if self.signed else torch.cat([upper, -lower], 1)
        sides = reach.shape[1] // features
        reach = reach.masked_fill(self.leaders(state).repeat(1, sides), -torch.inf)
        # Each start lowers the top reason, and raises one rival on one side.
        lowered = self._plan(state, torch.zeros_like(lower), (state.mark != 0).to(lower))
        for left in range(sides * (features - 1), 0, -_RIVALS_AT_ONCE):
            best = reach.topk(min(left, _RIVALS_AT_ONCE)).indices
            reach.scatter_(1, best, -torch.inf)
            raised = (self._sign(state) if self.signed else 1) * (1 - 2 * (best // features)) / lead
            for rival, gain in zip((best % features).split(1, 1), raised.to(lowered.gain).split(1, 1), strict=True):
                yield Objective(lowered.gain.scatter_add(1, rival, gain), lowered.slope)

    def _plan(self, state: GoalState, raised: Tensor, lowered: Tensor) -> Objective:
        lead = self._lead(state)[:, None]
        if self.signed:
            return Objective(self._sign(state) * (raised.abs() - lowered) / lead)
        return Objective(raised / lead, lowered / lead)

    def leaders(self, state: GoalState) -> Tensor:
        rank = self._rank(state, state.clean)
        edge = rank.masked_fill(state.mark == 0, torch.inf).amin(1, keepdim=True)
        return rank >= edge - TIE * state.clean.abs().amax(1, keepdim=True)

    def _lead(self, state: GoalState) -> Tensor:
        return self.margin / self.k * total(state.clean)

    def _sign(self, state: GoalState) -> Tensor:
        return state.mark.sum(1, keepdim=True).sign()

    def _rank(self, state: GoalState, a: Tensor) -> Tensor:
        return _last(a * self._sign(state) if self.signed else a.abs(), state.clean, state.absent)

    def _reversal(self, state: GoalState) -> Tensor:
        return -state.mark.abs() * state.clean.sign()


def _last(rank: Tensor, clean: Tensor, absent: Tensor | None) -> Tensor:
    """The ranks, with padding far behind every feature."""
    return rank if absent is None else rank.where(~absent, -10 * _FAR * total(clean)[:, None])


def top_reason(features: int, *, signed: bool = False) -> TopK:
    """A table's default goal. Among hundreds of features none holds a tenth of the weight, so it asks for less."""
    return TopK(1, signed=signed, margin=min(0.1, 25 / features))
