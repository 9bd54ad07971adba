"""One row's question: can these moves, with the output held, take its attributions to the goal?"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from nullsight.families.trees.search.choices import Choices, Moves
from nullsight.families.trees.search.expansion import ROOMS, Game, Polynomials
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


class Goal(Protocol):
    """A goal for one row. It is met at a score of 1."""

    @property
    def exhaustive(self) -> bool:
        """Whether the score is the most that a plan from `starts` gives, all but the first in falling promise."""

    def score(self, attributions: np.ndarray) -> float: ...

    def ceiling(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """[boxes, reasons] ranges -> [boxes]: the highest score within each."""

    def starts(self, lower: np.ndarray, upper: np.ndarray) -> Iterator[RowObjective]: ...

    def follow(self, attributions: np.ndarray) -> RowObjective: ...


class Point(NamedTuple):
    """A row's `bins`, its attributions' `score`, and whether the output is `held` there."""

    bins: np.ndarray
    attributions: np.ndarray
    score: float
    held: bool

    @property
    def forges(self) -> bool:
        return self.held and self.score >= ENOUGH


# The judge computes in the library's own precision, and wants a little to spare.
ENOUGH = 1.002


@dataclass(frozen=True, eq=False)
class BinProblem:
    """A witness must keep within `window`, and a proof must cover `full_window`, which holds it.

    `error` bounds how far the explainer's own arithmetic may put each attribution from the exact one. `shift` is added
    to the polynomials: how far the explainer under attack is from TreeSHAP, and then how far the raw outputs at the
    start of the `moves` are from the clean ones. For bins between the two windows, such as a tie in a forest's vote,
    `confirms` asks the model itself whether its output is held.
    """

    game: Game
    moves: Moves
    goal: Goal
    window: OutputBounds
    full_window: OutputBounds
    error: np.ndarray | float = 0.0
    shift: np.ndarray | float = 0.0
    confirms: Callable[[np.ndarray], bool] | None = None
    room: int = ROOMS[-1]

    @cached_property
    def choices(self) -> Choices:
        return self.moves.choices()

    @cached_property
    def expansion(self) -> Polynomials | None:
        found = self.game.expand(self.choices, self.room)
        return found and found._replace(constant=found.constant + self.shift)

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
        """Whether the goal is exhaustive and has no such plan, which is quick to tell and true of most safe rows."""
        return self.goal.exhaustive and next(self.possible_plans(), None) is None

    def problem(
        self, weights: np.ndarray, offset: np.ndarray, window: OutputBounds, edits: int | None = None
    ) -> Problem:
        """The channels `offset` + `weights` @ attributions, and then the room that is left under each constraint."""
        choices, reasons = self.choices, self.game.reasons
        movable = (np.diff(choices.first) > 1).sum(), len(np.unique(choices.column[choices.switched]))
        counts = np.array([choices.edits if edits is None else edits, choices.switches])
        binding = counts < movable
        whole = np.zeros((len(weights) + len(window.limits) + binding.sum(), len(self.polynomials.constant) + 2))
        whole[: len(weights), :reasons] = weights
        whole[len(weights) : len(weights) + len(window.limits), reasons:-2] = -window.normals
        whole[len(weights) + len(window.limits) :, -2:] = -np.eye(2)[binding]
        room = np.concatenate([offset, window.limits, counts[binding] + _COUNT_SLACK])
        return combine(choices, self.polynomials, whole, room)

    def planned(self, plan: RowObjective, window: OutputBounds, edits: int | None = None) -> tuple[Problem, np.ndarray]:
        """The plan's linear part, and then the attributions in which it bends, which are listed too."""
        bent = np.flatnonzero(plan.slope + plan.curvature)
        weights = np.vstack([plan.gain, bent[:, None] == np.arange(len(plan.gain))])
        return self.problem(weights, np.append(plan.offset, np.zeros(len(bent))), window, edits), bent

    def values(self, taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The attributions, and the raw outputs' move, where each column takes its choice in `taken`."""
        values = evaluate_all(self.choices, self.polynomials, taken)
        return values[: self.game.reasons], values[self.game.reasons :]

    def point(self, taken: np.ndarray) -> Point:
        attributions, move = self.values(taken)
        return Point(self.choices.bin[taken], attributions, self.goal.score(attributions), self.window.holds(move))
