"""One row's problem: can these moves take its attributions to the goal, within the output bounds?"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from nullsight.families.trees.search.choices import Choices, Moves
from nullsight.families.trees.search.expansion import ROOMS, Polynomials, ShapGame
from nullsight.families.trees.search.output_bounds import OutputBounds
from nullsight.families.trees.search.problems import Problem, combine, evaluate_all, spans

# Counts are whole, so this admits no further edit, and keeps the bound's own rounding from excluding the limit itself.
_COUNT_SLACK = 1e-6


class RowObjective(NamedTuple):
    """A concave function of the attributions a, [reasons]: offset + Σ gain·a − slope·|a| − ½ curvature·a²."""

    gain: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray
    offset: float

    def ceiling(self, lower: np.ndarray, upper: np.ndarray) -> float:
        """No value between `lower` and `upper` is greater."""
        points = np.array([lower, upper, np.minimum(np.maximum(lower, 0), upper)])
        return self.offset + (self.gain * points - self.slope * abs(points)).max(0).sum()


class BinGoal(Protocol):
    """A goal for one row. It is met at a score of 1."""

    @property
    def exhaustive(self) -> bool:
        """Whether the score is the maximum over the plans from `starts`. After the first, their ceilings fall."""

    def score(self, attributions: np.ndarray) -> float: ...

    def ceiling(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """[boxes, reasons] ranges -> [boxes]: the highest score within each."""

    def starts(self, lower: np.ndarray, upper: np.ndarray) -> Iterator[RowObjective]: ...

    def follow(self, attributions: np.ndarray) -> RowObjective: ...


class Candidate(NamedTuple):
    """A row's `bins`, its attributions' `score`, and whether the output is `held` there."""

    bins: np.ndarray
    attributions: np.ndarray
    score: float
    held: bool

    @property
    def forges(self) -> bool:
        return self.held and self.score >= WITNESS_SCORE


# The judge computes in the library's own precision, and wants a little to spare.
WITNESS_SCORE = 1.002


@dataclass(frozen=True, eq=False)
class BinProblem:
    """A witness must keep within `witness_bounds`, and a proof must cover the wider `proof_bounds`.

    `error` bounds how far the explainer's own arithmetic may put each attribution from the exact one. `shift` is added
    to the polynomials: how far the explainer under attack is from TreeSHAP, and then how far the raw outputs at the
    start of the `moves` are from the clean ones. For bins between the two bounds, such as a tie in a forest's vote,
    `confirms` asks the model itself whether its output is held.
    """

    game: ShapGame
    moves: Moves
    goal: BinGoal
    witness_bounds: OutputBounds
    proof_bounds: OutputBounds
    error: np.ndarray | float = 0.0
    shift: np.ndarray | float = 0.0
    confirms: Callable[[np.ndarray], bool] | None = None
    room: int = ROOMS[-1]

    @cached_property
    def choices(self) -> Choices:
        return self.moves.choices()

    @cached_property
    def expansion(self) -> Polynomials | None:
        expanded = self.game.expand(self.choices, self.room)
        return expanded and expanded._replace(constant=expanded.constant + self.shift)

    @property
    def polynomials(self) -> Polynomials:
        assert self.expansion is not None
        return self.expansion

    @cached_property
    def spans(self) -> np.ndarray:
        """[4, reasons]: lower and upper bounds on the attributions, and then estimates of their least and greatest."""
        return spans(self.choices, self.polynomials)[:, : self.game.reasons]

    @cached_property
    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on the attributions that the explainer itself gives."""
        return self.spans[0] - self.error, self.spans[1] + self.error

    def possible_plans(self) -> Iterator[RowObjective]:
        """The plans of an exhaustive goal that the ranges do not exclude."""

        def possible(plan: RowObjective) -> bool:
            return not plan.ceiling(*self.ranges) < 1

        starts = self.goal.starts(*self.ranges)
        yield from filter(possible, [next(starts)])
        yield from itertools.takewhile(possible, starts)

    @property
    def hopeless(self) -> bool:
        """Whether the ranges exclude the goal, or each of its plans. That is quick, and true of most safe rows."""
        lower, upper = self.ranges
        if self.goal.exhaustive and next(self.possible_plans(), None) is None:
            return True
        return not self.goal.exhaustive and bool(self.goal.ceiling(lower[None], upper[None])[0] < 1)

    def problem(
        self, weights: np.ndarray, offset: np.ndarray, bounds: OutputBounds, edits: int | None = None
    ) -> Problem:
        """The channels `offset` + `weights` @ attributions, and then the room that is left under each constraint."""
        choices, reasons = self.choices, self.game.reasons
        movable = (np.diff(choices.first) > 1).sum(), len(np.unique(choices.column[choices.switched]))
        counts = np.array([choices.edits if edits is None else edits, choices.switches])
        binding = counts < movable
        whole = np.zeros((len(weights) + len(bounds.limits) + binding.sum(), len(self.polynomials.constant) + 2))
        whole[: len(weights), :reasons] = weights
        whole[len(weights) : len(weights) + len(bounds.limits), reasons:-2] = -bounds.normals
        whole[len(weights) + len(bounds.limits) :, -2:] = -np.eye(2)[binding]
        room = np.concatenate([offset, bounds.limits, counts[binding] + _COUNT_SLACK])
        return combine(choices, self.polynomials, whole, room)

    def planned(self, plan: RowObjective, bounds: OutputBounds, edits: int | None = None) -> tuple[Problem, np.ndarray]:
        """A problem of the plan's linear part and the attributions in which it is nonlinear; and their indices."""
        bent = np.flatnonzero(plan.slope + plan.curvature)
        weights = np.vstack([plan.gain, bent[:, None] == np.arange(len(plan.gain))])
        return self.problem(weights, np.append(plan.offset, np.zeros(len(bent))), bounds, edits), bent

    def values(self, taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The attributions, and the raw outputs' move, where each column takes its choice in `taken`."""
        values = evaluate_all(self.choices, self.polynomials, taken)
        return values[: self.game.reasons], values[self.game.reasons :]

    def candidate(self, taken: np.ndarray) -> Candidate:
        attributions, move = self.values(taken)
        return Candidate(
            self.choices.bin[taken], attributions, self.goal.score(attributions), self.witness_bounds.holds(move)
        )
