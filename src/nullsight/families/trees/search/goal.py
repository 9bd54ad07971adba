"""A goal for one row, in NumPy, as the search over an ensemble's bins asks for it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nullsight.core.goals.base import Goal, GoalState, Objective
from nullsight.families.trees.search.bin_problem import RowObjective


@dataclass(frozen=True, eq=False)
class RowGoal:
    """`state` is that of the one row, in float64 on the CPU."""

    goal: Goal
    state: GoalState

    @property
    def exhaustive(self) -> bool:
        return self.goal.exhaustive

    def score(self, attributions: np.ndarray) -> float:
        return float(self.goal.score(self.state, _batch(attributions)))

    def ceiling(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        state = self.state if len(lower) == 1 else self.state[torch.zeros(len(lower), dtype=torch.long)]
        return self.goal.score(state, self.goal.best_case(state, _batch(lower), _batch(upper))).numpy()

    def starts(self, lower: np.ndarray, upper: np.ndarray) -> Iterator[RowObjective]:
        return map(_for_row, self.goal.starts(self.state, _batch(lower), _batch(upper)))

    def follow(self, attributions: np.ndarray) -> RowObjective:
        return _for_row(self.goal.follow(self.state, _batch(attributions)))


def _batch(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.atleast_2d(values))


def _for_row(objective: Objective) -> RowObjective:
    gain = objective.gain[0].numpy()
    bends = (objective.slope, objective.curvature)
    slope, curvature = (np.zeros_like(gain) if bend is None else bend[0].numpy() for bend in bends)
    return RowObjective(gain, slope, curvature, 0.0 if objective.offset is None else float(objective.offset))
