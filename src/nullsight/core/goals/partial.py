"""Goals about a part of an explanation, which a search for a worse forgery or a proof of one reason pursues."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nullsight.core.goals.base import Goal, GoalState, Objective, RowContext, score_scale
from nullsight.core.goals.overtaking import Contest, Overtaking
from nullsight.core.goals.reasons import ReasonCodes


@dataclass(frozen=True, eq=False)
class Partial(Goal):
    """`goal`, met both as it stands and by the change in the state's `counted` attributions alone."""

    goal: Goal

    @property
    def exhaustive(self) -> bool:
        return self.goal.exhaustive

    def at_any_margin(self) -> Goal | None:
        return self.goal.at_any_margin()

    def describe(self) -> str:
        return self.goal.describe()

    def mark(self, clean: Tensor, context: RowContext) -> Tensor:
        return self.goal.mark(clean, context)

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        return torch.minimum(self.goal.score(state, _counted(state, a)), self.goal.score(state, a))

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        return self.goal.best_case(state, lower, upper)

    def follow(self, state: GoalState, a: Tensor) -> Objective:
        return _restricted(state, self.goal.follow(state, _counted(state, a)))

    def starts(self, state: GoalState, lower: Tensor, upper: Tensor) -> Iterator[Objective]:
        for objective in self.goal.starts(state, _counted(state, lower), _counted(state, upper)):
            yield _restricted(state, objective)


def _counted(state: GoalState, a: Tensor) -> Tensor:
    assert state.counted is not None
    return a.where(state.counted, state.clean.to(a))


def _restricted(state: GoalState, objective: Objective) -> Objective:
    """The objective with the attributions that do not count held at their clean values."""
    assert state.counted is not None
    parts = objective.gain, objective.slope, objective.curvature
    gain, slope, curvature = (None if part is None else part * state.counted for part in parts)
    fixed = (objective.terms(state.clean) * ~state.counted).sum(1)
    assert gain is not None
    return Objective(gain, slope, curvature, fixed + (0 if objective.offset is None else objective.offset))


@dataclass(frozen=True, eq=False)
class Removal(Goal):
    """The reason in this `place` of a letter, from 0, leaves it: k others pass it, or it falls to zero."""

    letter: ReasonCodes
    place: int

    def at_any_margin(self) -> Goal:
        return self

    def describe(self) -> str:
        return f"reason {self.place + 1} leaves the letter"

    def mark(self, clean: Tensor, context: RowContext) -> Tensor:
        return self.letter.mark(clean, context)

    def reason(self, state: GoalState) -> Tensor:
        """Its position, [rows, 1]."""
        return self.letter.contributions(state, state.clean).topk(self.place + 1).indices[:, -1:]

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        own, others = self._race(state, a)
        return 1 + (others.values[:, -1] - own[:, 0]) / (score_scale(0) * state.unit)

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        falls = self.letter.reason_of(state) == self.reason(state)
        return torch.where(falls == (self.letter.signs(state) > 0), lower, upper)

    def follow(self, state: GoalState, a: Tensor) -> Objective:
        own, others = self._race(state, a)
        behind = (others.values <= own) | (others.values == others.values[:, -1:])
        weights = a.new_zeros(len(a), a.shape[1] + self.letter.k).scatter(1, others.indices, behind.to(a))
        weights = (weights / behind.sum(1, keepdim=True)).scatter(1, self.reason(state), -1)
        return Objective(
            self.letter.gain(state, weights) / (score_scale(0) * state.unit[:, None]), offset=a.new_ones(len(a))
        )

    def _race(self, state: GoalState, a: Tensor) -> tuple[Tensor, Any]:
        """The reason's contribution, and the k greatest others, with zeros where there are too few above zero."""
        values, reason = functional.pad(self.letter.contributions(state, a), (0, self.letter.k)), self.reason(state)
        return values.gather(1, reason), values.scatter(1, reason, -torch.inf).topk(self.letter.k)


@dataclass(frozen=True, eq=False)
class Overtaken(ReasonCodes):
    """The reason at the state's `counted` position falls to zero, or to a reason that its letter does not give."""

    def contest(self, state: GoalState) -> Contest:
        assert state.counted is not None
        contest = super().contest(state)
        holders, never = functional.pad(state.counted, (0, 1)), torch.zeros_like(contest.tied)
        return replace(contest, holders=holders, tied=never, handicap=0 * contest.handicap)

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        return Overtaking.score(self, state, a)
