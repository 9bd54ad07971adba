"""What goals have in common that are met once a single stated reason is overtaken."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.goals.base import Goal, GoalState, Objective

# With more reasons than this, there are too many pairs of a reason and a rival to bound each.
MOST_HOLDERS = 32
# The score of a row in which no reason has a rival.
_UNREACHABLE = -1e3


@dataclass(frozen=True)
class Contest:
    """Masks over a goal's `values`, [rows, values]: the stated reasons, and the rivals that may overtake them.

    A `tied` holder and a `tied` rival may trade places. A rival counts as lower by its `handicap`. The goal is met when
    a rival leads a holder by `margin`, [rows], and the score rises by 1 for each `scale` of that lead.
    """

    holders: Tensor
    rivals: Tensor
    tied: Tensor
    handicap: Tensor
    margin: Tensor
    scale: Tensor


class Overtaking(Goal):
    """Its score is the widest gap between a rival and a holder, and each gap is linear in the attributions."""

    k: int

    @abstractmethod
    def signs(self, state: GoalState) -> Tensor:
        """±1 for each attribution: the sign with which it adds to its reason."""

    @abstractmethod
    def values(self, state: GoalState, a: Tensor) -> Tensor:
        """What competes for a place among the reasons. It is linear in `a`, and the last value is always zero."""

    @abstractmethod
    def gain(self, state: GoalState, weights: Tensor) -> Tensor:
        """The gradient, in the attributions, of the sum of the `values` with these weights."""

    @abstractmethod
    def contest(self, state: GoalState) -> Contest: ...

    def _contest(self, state: GoalState) -> Contest:
        if self not in state.remembered:
            state.remembered[self] = self.contest(state)
        return state.remembered[self]

    @property
    def exhaustive(self) -> bool:
        return self.k <= MOST_HOLDERS

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        contest, values = self._contest(state), self.values(state, a)
        raised = (values - contest.handicap).where(contest.rivals, -torch.inf)
        lowered = values.where(contest.holders, torch.inf)
        lead = torch.maximum(
            raised.masked_fill(contest.tied, -torch.inf).amax(1) - lowered.amin(1),
            raised.amax(1) - lowered.masked_fill(contest.tied, torch.inf).amin(1),
        )
        return (1 + (lead - contest.margin) / contest.scale).clamp_min(_UNREACHABLE)

    def follow(self, state: GoalState, a: Tensor) -> Objective:
        return next(self.starts(state, a, a))

    def starts(self, state: GoalState, lower: Tensor, upper: Tensor) -> Iterator[Objective]:
        """Every gap between a rival and a holder, the one that can get widest first."""
        contest, rising = self._contest(state), self.signs(state) > 0
        ends = self.values(state, lower.where(rising, upper)), self.values(state, upper.where(rising, lower))
        raised = (torch.maximum(*ends) - contest.handicap).where(contest.rivals, -torch.inf)
        count = min(self.k, MOST_HOLDERS, raised.shape[1])
        lowered, holders = torch.minimum(*ends).where(contest.holders, torch.inf).topk(count, largest=False)
        may_trade = contest.tied.gather(1, holders)[..., None] & contest.tied[:, None]
        gaps = (raised[:, None] - lowered[..., None]).masked_fill(may_trade, -torch.inf).flatten(1)
        scale, contested = contest.scale[:, None], gaps.amax(1, keepdim=True) > -torch.inf
        weight, reach = (contested / scale).to(raised), 1 - (contest.margin[:, None] + contest.handicap) / scale
        reach, blank = reach.where(contested, _UNREACHABLE), torch.zeros_like(raised)
        for pair in _widest_first(gaps):
            rival, holder = pair % raised.shape[1], holders.gather(1, pair // raised.shape[1])
            weights = blank.scatter(1, rival, weight).scatter_(1, holder, -weight)
            yield Objective(self.gain(state, weights), offset=reach.gather(1, rival)[:, 0])


def _widest_first(gaps: Tensor) -> Iterator[Tensor]:
    """The places of each row's gaps, [rows, 1] at a time. A row with fewer gaps than others repeats its last."""
    # Most callers want only the first, which needs no sort.
    yield gaps.argmax(1, keepdim=True)
    count, order = (gaps > -torch.inf).sum(1, keepdim=True), gaps.argsort(dim=1, descending=True, stable=True)
    places = torch.arange(1, max(int(count.max()), 1), device=gaps.device)
    if len(places):
        yield from order.gather(1, places.minimum((count - 1).clamp_min(0))).split(1, 1)
