"""Proving that no move within a scope meets a goal."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from nullsight.explainers.base import Explainer, Response
from nullsight.goals.base import GoalState
from nullsight.proofs.chains import AffineLayer
from nullsight.proofs.propagation import Interval, attribution_ranges, propagates
from nullsight.symmetries.kernels import Kernel
from nullsight.symmetries.programmes.polytope import Programme, is_dear, maximise
from nullsight.verifier.case import Case
from nullsight.verifier.response import Linear

_ALWAYS_TIGHTENED = 64
_MOST_PLANS = 64
_UNBOUNDED = 1e30


@dataclass(frozen=True, eq=False)
class Prover:
    """Ranges of a case's attributions: over a `kernel`, given the explainer's `response`, or else over the whole box.

    A `budget` is a multiple of the case's own: one number, or one a row as [rows, 1].
    """

    case: Case
    kernel: Kernel | None
    response: Response
    chain: Sequence[AffineLayer] | None

    @property
    def method(self) -> str:
        return proof_method(self.case.explainer, self.kernel, self.response, self.chain)

    @cached_property
    def rounding(self) -> Tensor:
        """How far the model's own arithmetic may put a computed attribution from the exact one, [rows, 1]."""
        case, clean = self.case, self.case.state.clean.double()
        resolution = torch.finfo(case.x.dtype).eps
        # A changed value is rounded at its own size, even where the clean one is 0.
        sizes = case.x.flatten(1).abs() + case.limits.epsilon
        nudged = (case.x + (4 * resolution * sizes * case.noise(4)).view(case.x.shape)).to(case.x)
        seen = (case.explain(nudged) - clean).abs().amax(1, keepdim=True)
        if self.kernel is not None and self.response == "affine":
            clean = torch.maximum(*(end.abs() for end in self.linear.ranges()))
        return 4 * seen + 16 * resolution * clean.abs().amax(1, keepdim=True)

    @cached_property
    def linear(self) -> Linear:
        return Linear.of(self.case)

    def ranges(self, rows: Tensor, budget: Tensor | float = 1.0, *, tight: Tensor | bool = False) -> Interval:
        """Sound for any `tight`, which says which attributions deserve the dearer bounds."""
        case = self.case[rows]
        if self.kernel is None:
            assert self.chain is not None
            lo, hi = case.limits.scaled(budget).moves(case.x)
            slack = 3 * case.limits.slack(case.x.flatten(1).abs() + (hi - lo).to(case.x)) * (hi > lo)
            lower, upper = attribution_ranges(case, self.chain, lo - slack, hi + slack, tight=tight is not False)
        elif self.response == "invariant":
            lower = upper = case.state.clean.double()
        else:
            linear = self._linear(rows, budget)
            lower, upper = (linear if tight is False else self._narrowed(linear, tight)).ranges()
        lower, upper = lower - self.rounding[rows], upper + self.rounding[rows]
        # A range that misses the clean attributions describes some other model, and proves nothing.
        sound = ((lower <= case.state.clean) & (case.state.clean <= upper)).all(1, keepdim=True)
        return lower.where(sound, -_UNBOUNDED), upper.where(sound, _UNBOUNDED)

    def excludes(self, rows: Tensor, budget: Tensor | float = 1.0, *, tight: bool) -> Tensor:
        """For each of `rows`, whether the case's goal is proved out of reach. Cheap bounds come first."""
        if not self.method or not len(rows):
            return torch.zeros_like(rows, dtype=torch.bool)
        if self.kernel is not None and self.response == "invariant":
            return torch.ones_like(rows, dtype=torch.bool)
        goal, state = self.case.goal, self.case.state[rows]
        state = GoalState(state.clean.double(), state.mark.double())
        lower, upper = self.ranges(rows, budget)
        best_case = goal.best_case(state, lower, upper)
        proved = goal.score(state, best_case) < 1
        if not tight or proved.all():
            return proved
        left = ~proved
        rows, state, budget = rows[left], state[left], budget[left] if isinstance(budget, Tensor) else budget
        if self.kernel is not None and goal.exhaustive:
            proved[left] = self._plans_fail(rows, budget, lower[left], upper[left])
            return proved
        objective = goal.follow(state, best_case[left])
        stake = (objective.gain.abs() + (0 if objective.slope is None else objective.slope)) * (upper - lower)[left]
        dear = self.case.large or (self.kernel is not None and is_dear(self.kernel))
        count = min(stake.shape[1], 8 if dear else _ALWAYS_TIGHTENED)
        decisive = torch.zeros_like(stake, dtype=torch.bool).scatter(1, stake.topk(count).indices, True)
        proved[left] = goal.score(state, goal.best_case(state, *self.ranges(rows, budget, tight=decisive))) < 1
        return proved

    def _linear(self, rows: Tensor, budget: Tensor | float) -> Linear:
        lo, hi = self.case.limits.continuous().scaled(budget).moves(self.case.x[rows])
        return replace(self.linear[rows], lo=lo, hi=hi)

    def _narrowed(self, linear: Linear, chosen: Tensor | bool) -> Linear:
        """With each chosen feature's box narrowed to what the kernel lets it reach: two programmes a feature."""
        assert self.kernel is not None
        if not self.kernel.complete:
            return linear
        ends = []
        for sign, end in ((-1, linear.lo), (1, linear.hi)):
            end = end.clone()
            places = (chosen & (end != 0) & (linear.slope != 0)).nonzero()
            for row, column in (part.T for part in places.split(max(1, 2**20 // end.shape[1]))):
                gain = torch.zeros_like(end[row]).scatter(1, column[:, None], sign)
                reach = maximise(self.kernel, Programme(gain), linear.lo[row], linear.hi[row], accuracy=2e-3).bound
                end[row, column] = sign * reach
            ends.append(end)
        return replace(linear, lo=ends[0], hi=ends[1])

    def _plans_fail(self, rows: Tensor, budget: Tensor | float, lower: Tensor, upper: Tensor) -> Tensor:
        """Bound each of an exhaustive goal's objectives by its own programme, which sees how the features are tied."""
        assert self.kernel is not None
        linear = self._linear(rows, budget)
        proved = torch.full_like(rows, self.kernel.complete, dtype=torch.bool)
        for count, objective in enumerate(
            itertools.islice(self.case.goal.starts(linear.state, lower, upper), _MOST_PLANS + 1)
        ):
            open_ = proved & (objective.ceiling(lower, upper) >= 1)
            if count == (4 if self.case.large else _MOST_PLANS) or (count and not open_.any()):
                return proved & ~open_
            if open_.any():
                part, objective = linear[open_], objective[open_]
                gain = maximise(self.kernel, part.programme(objective), part.lo, part.hi).bound
                weight = (objective.gain.abs() + (0 if objective.slope is None else objective.slope)).sum(1)
                proved[open_] = objective.value(part.state.clean) + gain + weight * self.rounding[rows[open_], 0] < 1
        return proved


def proof_method(
    explainer: Explainer, kernel: Kernel | None, response: Response, chain: Sequence[AffineLayer] | None
) -> str:
    """How proofs are made, in words; empty if none can be."""
    if kernel is None:
        able = propagates(explainer, chain)
        return "bounds on the gradient were propagated through every move in the budget" if able else ""
    return {
        "invariant": "this explainer depends only on values that such edits leave identical",
        "affine": "each attribution is an affine function of such an edit, bounded by linear programming",
    }.get(response, "")


def largest_budget(holds: Callable[[Tensor], Tensor], count: int, device: torch.device, *, steps: int) -> Tensor:
    """By bisection, the largest multiple of the budget, from 2⁻¹² to 2⁴, for which `holds` ([count, 1]); 0 if none."""
    low, high = (torch.full((count, 1), end, dtype=torch.float64, device=device) for end in (-12.0, 4.0))
    found = torch.zeros_like(low)
    for _ in range(steps):
        middle = (low + high) / 2
        held = holds(2**middle)[:, None]
        low, high, found = middle.where(held, low), high.where(held, middle), (2**middle).where(held, found)
    return found[:, 0]
