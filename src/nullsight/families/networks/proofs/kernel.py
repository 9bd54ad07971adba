"""Proofs over the moves in a network's kernel."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.edits import Box
from nullsight.core.goals.base import Objective
from nullsight.core.ledger import Effort
from nullsight.core.steps import Stage
from nullsight.families.networks.proofs.activations import Interval
from nullsight.families.networks.proofs.intervals import IntervalProver, out_of_reach, rounding
from nullsight.families.networks.response import Linear
from nullsight.families.networks.symmetry.edits import KernelMoves
from nullsight.families.networks.symmetry.kernels import Kernel
from nullsight.families.networks.symmetry.programmes.polytope import Programme, is_expensive, maximise

# The programmes that one row may cost: two for each of so many features, or one for each of so many objectives.
_MOST_TIGHTENED, _MOST_OBJECTIVES = 64, 64


class Invariance(IntervalProver):
    method = "this explainer depends only on values that such edits leave identical"
    spaces: tuple[type, ...] = (KernelMoves, Box)
    bounds_the_goal = False
    any_budget = True

    def applies(self, case: Case) -> bool:
        return isinstance(case.space, KernelMoves) and case.space.response == "invariant"

    def exact_ranges(self, case: Case, tight: Tensor | bool) -> Interval:
        return case.state.clean.double(), case.state.clean.double()

    def excludes(self, case: Case, effort: Effort) -> Tensor:
        return torch.ones_like(case.noise_dominated)


@dataclass(frozen=True)
class AffineBounds(IntervalProver):
    """The cheap form ignores how the kernel ties features together; the expensive one solves programmes for that."""

    stage: Stage = Stage.QUICK_PROOF
    method = "each attribution is an affine function of such an edit, bounded by linear programming"
    spaces = (KernelMoves, Box)

    def applies(self, case: Case) -> bool:
        return isinstance(case.space, KernelMoves) and case.space.response == "affine"

    def exact_ranges(self, case: Case, tight: Tensor | bool) -> Interval:
        linear = Linear.of(case)
        return (linear if tight is False else _narrowed(_kernel(case), linear, tight)).ranges()

    def excludes(self, case: Case, effort: Effort) -> Tensor:
        lower, upper = self.ranges(case, False)
        if not self.expensive:
            return out_of_reach(case, lower, upper)
        if case.goal.exhaustive:
            return _objectives_fail(case, lower, upper)
        state = Linear.of(case).state
        stake = _weights(case.goal.follow(state, case.goal.best_case(state, lower, upper))) * (upper - lower)
        count = min(stake.shape[1], 8 if case.large or is_expensive(_kernel(case)) else _MOST_TIGHTENED)
        decisive = torch.zeros_like(stake, dtype=torch.bool).scatter(1, stake.topk(count).indices, True)
        return out_of_reach(case, *self.ranges(case, decisive))


def _kernel(case: Case) -> Kernel:
    assert isinstance(case.space, KernelMoves)
    return case.space.kernel


def _weights(objective: Objective) -> Tensor:
    return objective.gain.abs() + (0 if objective.slope is None else objective.slope)


def _narrowed(kernel: Kernel, linear: Linear, chosen: Tensor | bool) -> Linear:
    """With each chosen feature's box narrowed to what the kernel lets it reach: two programmes a feature."""
    if not kernel.complete:
        return linear
    ends = []
    for sign, end in ((-1, linear.lo), (1, linear.hi)):
        end = end.clone()
        places = (chosen & (end != 0) & (linear.slope != 0)).nonzero()
        for row, column in (part.T for part in places.split(max(1, 2**20 // end.shape[1]))):
            gain = torch.zeros_like(end[row]).scatter(1, column[:, None], sign)
            reach = maximise(kernel, Programme(gain), linear.lo[row], linear.hi[row], accuracy=2e-3).bound
            end[row, column] = sign * reach
        ends.append(end)
    return replace(linear, lo=ends[0], hi=ends[1])


def _objectives_fail(case: Case, lower: Tensor, upper: Tensor) -> Tensor:
    """Bound each of an exhaustive goal's objectives by its own programme, which sees how the features are tied."""
    kernel, linear = _kernel(case), Linear.of(case)
    error = rounding(case, torch.maximum(*(end.abs() for end in linear.ranges())))[:, 0]
    proved = torch.full_like(case.noise_dominated, kernel.complete)
    objectives = itertools.islice(case.goal.starts(linear.state, lower, upper), _MOST_OBJECTIVES + 1)
    for count, objective in enumerate(objectives):
        open_ = proved & (objective.ceiling(lower, upper) >= 1)
        if count == (4 if case.large else _MOST_OBJECTIVES) or (count and not open_.any()):
            return proved & ~open_
        if open_.any():
            part, objective = linear[open_], objective[open_]
            gain = maximise(kernel, part.programme(objective), part.lo, part.hi).bound
            proved[open_] = objective.value(part.state.clean) + gain + _weights(objective).sum(1) * error[open_] < 1
    return proved
