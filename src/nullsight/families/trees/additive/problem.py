"""A case on an additive model, as a knapsack for each of its goal's objectives."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.goals.base import GoalState
from nullsight.core.judge import usable_tolerance
from nullsight.families.tables.edits import TableEdits
from nullsight.families.trees.additive.dual import Knapsack, sum_limits
from nullsight.families.trees.additive.explainer import terms_of
from nullsight.families.trees.additive.options import MOVES, SWITCHES, Options, find_options
from nullsight.families.trees.additive.terms import Additive

# Roundings, at the size of the terms, that an attribution or the output may be off by.
_ROUNDINGS, _LEAST_ERROR = 16, 1e-13
# The user's own model may compute in single precision.
_SINGLE = float(np.finfo(np.float32).eps)
# A witness uses this share of the judge's tolerance, aims this much of it inside, and keeps this far from a decision.
_USED, _INSIDE, _CLEARANCE = 0.99, 1e-3, 1e-6
# Steps of false position towards the output's limit. One is exact for linear terms.
_STEPS = 4
# Stands in for infinity in the ranges of a row that has no sound bound.
_UNBOUNDED = 1e30


@dataclass(frozen=True, eq=False)
class TermProblem:
    """`error` is how far rounding may move each row's attributions. If `linked`, the terms add up to the one output."""

    case: Case
    terms: Additive
    options: Options
    error: np.ndarray
    linked: bool

    @classmethod
    def of(cls, case: Case) -> Self:
        terms = terms_of(case.model, case.x)
        options, values = find_options(case, terms), terms.values(case.x.cpu().double().numpy())
        size = (
            abs(values).sum((1, 2))
            + abs(case.state.clean).sum(1).cpu().numpy()
            + abs(options.change[..., MOVES]).max(2).sum(1)
        )
        resolution = max(torch.finfo(part.dtype).eps for part in (case.state.clean, case.logits))
        linked = case.model.task.outputs == 1 and terms.reading.adds_up and case.model.task.link != "identity"
        return cls(case, terms, options, _ROUNDINGS * max(resolution, _LEAST_ERROR) * size, linked)

    @cached_property
    def state(self) -> GoalState:
        return self.case.state.double().cpu()

    @cached_property
    def ranges(self) -> tuple[Tensor, Tensor]:
        """Bounds on each attribution, whatever the output does."""
        ends = np.stack([self.options.change.min(2), self.options.change.max(2)])
        # A term that cannot change is not rounded anew.
        ends += np.where(self.options.covered[:, None], self.error[:, None] * ends.any(0), _UNBOUNDED) * [[[-1]], [[1]]]
        lower, upper = self.state.clean + torch.from_numpy(ends)
        return lower, upper

    def excluded(self) -> Tensor:
        """For each row, whether the goal is proved out of reach."""
        goal = self.case.goal
        excluded = goal.score(self.state, goal.best_case(self.state, *self.ranges)) < 1
        if goal.exhaustive and not excluded.all():
            slack = 2 * self.error + _ROUNDINGS * _SINGLE * (abs(self.case.logits[:, 0].cpu().numpy()) + 1)
            tolerance = self.case.constraint.tolerance + 4 * _SINGLE * (self.case.constraint.keep != "logits")
            bound, _ = self._best(self._limits(tolerance) + np.outer([-1, 1], slack), excluded.numpy())
            excluded |= torch.from_numpy((bound < 1) & self.options.covered)
        return excluded.to(self.case.x.device)

    def best_inputs(self) -> Tensor:
        """For each row, an input on the way between the two choices of its most promising objective."""
        case, x = self.case, self.case.x.cpu().double().numpy()
        limits = self._limits(_USED * usable_tolerance(case))
        # A witness stays clear of the line between two decisions.
        limits -= np.minimum(abs(limits), _CLEARANCE * (case.constraint.keep == "label")) * [[-1], [1]]
        _, sides = self._best(limits, np.zeros(len(x), bool))
        first, second = (
            np.take_along_axis(self.options.inputs, side[:, : x.shape[1], None], 2)[..., 0] for side in sides
        )
        jumps = (sides[:, :, : x.shape[1]] >= SWITCHES.start).any(0)
        first, clean = np.where(jumps, second, first), self.terms.values(x)[:, 0].sum(1)

        def at(share: np.ndarray) -> tuple[Tensor, np.ndarray]:
            wish = torch.from_numpy(np.where(first == second, first, first + share[:, None] * (second - first)))
            inputs = case.space.project(case.x, wish.to(case.x))
            return inputs, self.terms.values(inputs.cpu().double().numpy())[:, 0].sum(1) - clean

        shares = np.stack([np.zeros(len(x)), np.ones(len(x))])
        (best, start), (other, end) = map(at, shares)
        sums, aim = np.stack([start, end]), start.clip(*limits)
        held = aim == start
        for _ in range(_STEPS if not held.all() else 0):
            with np.errstate(invalid="ignore", divide="ignore"):
                part = np.nan_to_num(
                    (aim + _INSIDE * np.sign(aim - start) * np.minimum(np.ptp(limits, axis=0), 1) - sums[0])
                    / (sums[1] - sums[0])
                )
            share = shares[0] + part.clip(0, 1) * (shares[1] - shares[0])
            inputs, total = at(share)
            side = (np.sign(aim - start) * (total - aim) >= 0).astype(int)
            shares[side, np.arange(len(x))], sums[side, np.arange(len(x))] = share, total
            other[side == 1] = inputs[side == 1]
        return best.where(torch.from_numpy(held).to(best.device)[:, None], other)

    def _limits(self, tolerance: float) -> np.ndarray:
        if not self.linked:
            return np.outer([-np.inf, np.inf], np.ones(len(self.case)))
        return np.zeros((2, len(self.case))) if self.case.space.invisible else sum_limits(self.case, tolerance)

    def _best(self, limits: np.ndarray, skipped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The greatest bound over the goal's objectives, and the choices on either side of it."""
        space, clean, columns = (
            getattr(self.case.space, "inner", self.case.space),
            self.state.clean,
            self.case.x.shape[1],
        )
        counts = (space.switches, space.edits) if isinstance(space, TableEdits) else (0, None)
        knapsack = Knapsack(clean.numpy(), self.options.change, limits, columns, *counts)
        bound, sides = np.where(skipped, np.inf, -np.inf), np.zeros((2, *clean.shape), int)
        for place, objective in enumerate(self.case.goal.starts(self.state, *self.ranges)):
            rows = np.flatnonzero(objective.ceiling(*self.ranges).numpy() > bound)
            # After the first, the objectives come in falling promise.
            if not len(rows) and place:
                break
            gain, slope = (
                np.zeros(clean.shape)[rows] if part is None else part.numpy()[rows]
                for part in (objective.gain, objective.slope)
            )
            value, chosen = knapsack.take(rows).solve(gain, slope)
            value += (0 if objective.offset is None else objective.offset.numpy()[rows]) + self.error[rows] * (
                abs(gain) + slope
            ).sum(1)
            better = value > bound[rows]
            bound[rows[better]], sides[:, rows[better]] = value[better], chosen[:, better]
        return bound, sides
