"""The proof: branch and bound over the bins, which excludes the goal or comes upon a row that meets it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nullsight.families.trees.search.bin_problem import WITNESS_SCORE, BinProblem, Candidate, RowObjective
from nullsight.families.trees.search.bounds import tighten
from nullsight.families.trees.search.forging import SWEEPS, better, pursue
from nullsight.families.trees.search.problems import Problem, evaluate, restrict, spans, tabulate

# Work is counted in visits to a term or a choice, at about 15 ns each, and a node's fixed cost in as many. A row gets
# about a fifth of a second, which few use. A plan that a short look does not settle is annealed before it gets more.
_WORK, _SHORT_LOOK, _LONG_LOOK, _NODE = 12_000_000, 100_000, 1_000_000, 3_000
# Sweeps at each node. Branching gains more than further sweeps do.
_SWEEPS = 4
# A node that loses this share of its choices is bounded again before it is split.
_WORTH_REPEATING = 0.2
# Multipliers stay under this, so that the bound's own rounding stays under the slack in the constraints.
_MAX_DUAL = 1e9
# A row with no attributions to speak of has plans that would overflow.
_MAX_COEFFICIENT = 1e30
# Multiples of how far annealing moved each attribution, as ranges to prove. The widest that excludes the goal is used.
_STRETCHES = np.geomspace(1.02, 8, 24)
# A node of the branching on ranges asks the goal itself, which costs as much as this many nodes do otherwise.
# Asking the user's model costs more still.
_GOAL_COST, _MODEL_COST = 5, 30
# A part this small is enumerated: in values when branching on ranges, and in rows when branching on the dual bound.
_LISTED, _LISTED_EARLY = 2**17, 1000
# Digits in the number of rows up to which branching on ranges gets all the work. It seldom ends where there are more.
_FEW_ROWS = 8


class ProofResult(NamedTuple):
    """Whether the goal is `proved` out of reach, and the best row that the proof came upon."""

    proved: bool
    candidate: Candidate | None


def prove(bin_problem: BinProblem, *, effort: float, random: np.random.Generator) -> ProofResult:
    if bin_problem.expansion is None or not bin_problem.game.leaves.exact:
        return ProofResult(False, None)
    lower, upper = bin_problem.ranges
    if bin_problem.hopeless or bin_problem.goal.ceiling(lower[None], upper[None])[0] < 1:
        return ProofResult(True, None)
    proof = _Proof(bin_problem, _WORK * effort, random)
    proved = proof.by_plans() if bin_problem.goal.exhaustive else proof.by_ranges(lower, upper)
    return ProofResult(proved, proof.best)


@dataclass
class _Branches:
    """The parts of one plan's problem that may still reach `threshold`, with their living choices and multipliers."""

    plan: RowObjective
    threshold: float
    allowed: np.ndarray
    bent: int
    nodes: list[tuple[Problem, np.ndarray, np.ndarray]]


@dataclass
class _Proof:
    """`doubted` once a row is seen that the judge might accept, whether or not it is good enough to be a witness."""

    bin_problem: BinProblem
    work: float
    random: np.random.Generator
    best: Candidate | None = None
    doubted: bool = False

    @property
    def over(self) -> bool:
        return self.work <= 0 or (self.best is not None and self.best.forges)

    def by_plans(self) -> bool:
        """Bound every plan of an exhaustive goal."""
        plans = list(self.bin_problem.possible_plans())
        if not all(abs(np.concatenate([plan.gain, plan.slope])).max() < _MAX_COEFFICIENT for plan in plans):
            return False
        plans.sort(key=lambda plan: -plan.ceiling(*self.bin_problem.spans[2:]))
        waiting = []
        for plan in plans:
            if self.over:
                return False
            if not self._exclude(branches := self._open(plan), _SHORT_LOOK):
                waiting.append((self._anneal(plan, 2 * SWEEPS), branches))
        # The plan that came nearest is the likeliest to hold a witness, and to use up the work if it holds none.
        waiting.sort(key=lambda pair: -pair[0])
        for _, branches in waiting:
            while not (self._exclude(branches, _LONG_LOOK) or self.over):
                self._anneal(branches.plan, 8 * SWEEPS)
        return not (self.doubted or any(branches.nodes for _, branches in waiting))

    def by_ranges(self, lower: np.ndarray, upper: np.ndarray) -> bool:
        """Prove ranges of the attributions within which the goal fails, or else branch until the cheap ranges do."""
        bin_problem, zero = self.bin_problem, np.zeros_like(lower)
        clean, error = bin_problem.polynomials.constant[: len(lower)], bin_problem.error
        ends, outer = np.stack([-clean, clean]), np.stack([-lower, upper])
        reach = np.zeros_like(ends)
        sides = [(side, k) for side, k in np.argwhere(outer - ends > 2 * error)]
        for side, k in sides:
            plan = RowObjective((2 * side - 1.0) * (np.arange(len(lower)) == k), zero, zero, 0.0)
            reach[side, k] = max(self._anneal(plan, SWEEPS // 2) - ends[side, k], 0)
            if self.over:
                return False
        boxes = np.minimum(ends + _STRETCHES[:, None, None] * (reach + reach.mean() / 4) + 2 * error, outer)
        excluded = np.flatnonzero(bin_problem.goal.ceiling(-boxes[:, 0], boxes[:, 1]) < 1)
        if len(excluded):
            box = boxes[excluded[-1]]
            plans = (
                RowObjective((2 * side - 1.0) * (np.arange(len(lower)) == k), zero, zero, 1 - box[side, k])
                for side, k in np.argwhere(box < outer)
            )
            if all(self._exclude(self._open(plan), self.work, ends=True) for plan in plans):
                return True
        return self._by_branching()

    def _by_branching(self) -> bool:
        bin_problem, reasons, error = self.bin_problem, self.bin_problem.game.reasons, self.bin_problem.error
        if reasons * (len(bin_problem.choices.bin) + len(bin_problem.polynomials.factors)) > self.work:
            return False
        whole = bin_problem.problem(np.eye(reasons), np.zeros(reasons), bin_problem.proof_bounds)
        nodes = [(whole, ~whole.barred)]
        self.work /= max(1.0, np.log10(_rows(whole)) - _FEW_ROWS) ** 2
        while nodes and not self.over:
            if (problem := self._enter(*nodes.pop())) is None:
                continue
            self.work -= _GOAL_COST * _NODE + problem.unary.size + problem.coefficients.size
            lower, upper = spans(bin_problem.choices, problem.polynomials(), problem)[:2]
            box = lower[None, :reasons] - error, upper[None, :reasons] + error
            if (upper[reasons:] < 0).any() or bin_problem.goal.ceiling(*box)[0] < 1:
                continue
            if _rows(problem) * len(lower) <= _LISTED:
                self._list(problem, reasons, lambda a: bin_problem.goal.ceiling(a - error, a + error) - 1)
                continue
            mass = abs(problem.unary).sum(1) + 1e-300
            np.add.at(mass, problem.factors, abs(problem.coefficients).sum(1, keepdims=True) * (problem.factors >= 0))
            nodes += [
                (problem, half)
                for half in _halves(problem, ~problem.barred, int((mass * (problem.parent >= 0)).argmax()))
            ]
        return not (nodes or self.doubted)

    def _open(self, plan: RowObjective) -> _Branches:
        """−slope·|a| is at most μ·a for any μ within ±slope, and a constraint's slack may have any dual ≥ 0."""
        problem, bent = self.bin_problem.planned(plan, self.bin_problem.proof_bounds)
        duals = np.zeros(len(problem.constant) - 1 - len(bent))
        slope = plan.slope[bent]
        allowed = np.array([[1, *-slope, *duals], [1, *slope, *(duals + _MAX_DUAL)]])
        weights = np.concatenate([[1], -slope * np.sign(problem.constant[1 : 1 + len(bent)]), duals])
        threshold = 1 - (self.bin_problem.error * (abs(plan.gain) + plan.slope)).sum()
        self.work -= _NODE + len(self.bin_problem.polynomials.term) / 4
        return _Branches(plan, threshold, allowed, len(bent), [(problem, ~problem.barred, weights)])

    def _exclude(self, branches: _Branches, work: float, *, ends: bool = False) -> bool:
        """Whether no part is left, after at most this much work. It `ends` at the first row that reaches the goal."""
        floor, nodes, slope = self.work - work, branches.nodes, branches.allowed[1, 1 : 1 + branches.bent]

        def lead(values: np.ndarray) -> np.ndarray:
            return values[..., 0] - abs(values[..., 1 : 1 + len(slope)]) @ slope - branches.threshold

        while nodes and not self.over and self.work > floor:
            whole, alive, weights = nodes.pop()
            if (problem := self._enter(whole, alive)) is None:
                continue
            self.work -= _NODE + (_SWEEPS + 2) * (len(problem.parent) + len(problem.factors))
            value, alive, taken, split = tighten(problem, weights, branches.allowed, branches.threshold, _SWEEPS)
            if value < branches.threshold:
                continue
            values = evaluate(problem, taken)
            if (values[1 + len(slope) :] >= 0).all() and lead(values) >= 0:
                if ends:
                    return False
                self._consider(problem.source[taken])
            elif not ends and _rows(problem) <= _LISTED_EARLY:
                self._list(problem, 1 + len(slope), lead)
                continue
            if split >= 0 and alive.sum() < (1 - _WORTH_REPEATING) * len(alive):
                nodes.append((problem, alive, weights))
            elif split >= 0:
                halves = sorted(_halves(problem, alive, split), key=lambda half: half[taken].all())
                nodes += [(problem, half, weights.copy()) for half in halves]
        return not nodes

    def _enter(self, problem: Problem, alive: np.ndarray) -> Problem | None:
        """The problem over the living choices, less those that the limits on switches and edits now rule out."""
        choices, starts = self.bin_problem.choices, problem.first[:-1]
        for limit, counted in ((choices.switches, choices.switched), (choices.edits, choices.parent >= 0)):
            if 0 < limit < len(starts):
                counted = counted[problem.source]
                forced = np.logical_and.reduceat(counted | ~alive, starts)
                if forced.sum() > limit:
                    return None
                if forced.sum() == limit:
                    alive = alive & (~counted | forced[choices.column[problem.source]])
        return restrict(problem, alive)

    def _list(self, problem: Problem, scored: int, lead: Callable[[np.ndarray], np.ndarray]) -> None:
        """Try every row. The first `scored` channels give its `lead` over the goal, and the rest are constraints."""
        taken, values = tabulate(problem)
        self.work -= _GOAL_COST * _NODE + values.size + taken.size
        kept = (values[:, scored:] >= 0).all(1)
        leads = lead(values[kept, :scored])
        for row in taken[kept][np.argsort(-leads)[: (~(leads < 0)).sum()]]:
            if self.over:
                self.doubted = True
                return
            self._consider(problem.source[row])

    def _consider(self, taken: np.ndarray) -> None:
        """Check a row that may meet the goal within rounding."""
        self.work -= _NODE + len(self.bin_problem.polynomials.term) / 2
        if not self.bin_problem.proof_bounds.holds(self.bin_problem.values(taken)[1]):
            return
        self.work -= _GOAL_COST * _NODE
        candidate = self.bin_problem.candidate(taken)
        if not candidate.held and self.bin_problem.confirms is not None:
            self.work -= _MODEL_COST * _NODE
            if not self.bin_problem.confirms(candidate.bins):
                return
            candidate = candidate._replace(held=True)
        self.doubted, self.best = True, better(self.best, candidate)

    def _anneal(self, plan: RowObjective, sweeps: int) -> float:
        """The plan's value at the best row found."""
        if self.over:
            return -np.inf
        self.work -= 4 * _NODE + sweeps * len(self.bin_problem.choices.bin)
        candidate = pursue(
            self.bin_problem, plan, sweeps, WITNESS_SCORE if self.bin_problem.goal.exhaustive else np.inf, self.random
        )
        if candidate is None:
            return -np.inf
        self.best = better(self.best, candidate)
        return plan.ceiling(candidate.attributions, candidate.attributions)


def _rows(problem: Problem) -> float:
    return 2 ** min(np.log2(np.diff(problem.first)).sum(), 1000)


def _halves(problem: Problem, alive: np.ndarray, split: int) -> Iterator[np.ndarray]:
    """The living choices where `split` is not passed, and where it is."""
    column, end = np.searchsorted(problem.first, split, "right"), split + 1
    while end < len(alive) and problem.parent[end] == end - 1:
        end += 1
    short, past = alive.copy(), alive.copy()
    short[split:end] = past[problem.first[column - 1] : split] = past[end : problem.first[column]] = False
    yield from (short, past)
