"""The search: annealing on each of the goal's plans, over all columns or, in a large ensemble, a few at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nullsight.families.trees.search.annealing import anneal
from nullsight.families.trees.search.bin_problem import WITNESS_SCORE, BinProblem, Candidate, RowObjective
from nullsight.families.trees.search.bins import rows_in
from nullsight.families.trees.search.choices import Choices
from nullsight.families.trees.walking import raw_outputs

# One sweep takes about 15 µs on 300 trees of depth 5. Forty come within a few per cent of what four hundred find.
SWEEPS = 40
# Plans tried. The bound looks at all of an exhaustive goal's, and anneals those that it cannot exclude.
_PLANS = 4
# A goal that is not exhaustive gets this many more plans for each one tried, made around the best row so far.
_FOLLOW_UPS = 4
# A shaken plan sees each attribution moved by this share of its range, and weighs it by about a half to two.
_SHIFT, _STRESS = 0.25, 0.7
# Runs for single switches. A table with more columns of categories has a random few tried on each plan.
_SWITCH_RUNS = 16
# Linear sides only enclose curved output bounds, so they shrink by these factors until a row is inside.
_NARROWINGS = (1.0, 0.7, 0.4)
# In a large ensemble: the columns that move together, which is what the expansion can afford, and the turns taken.
_BLOCK, _TURNS = 3, 10
# Limits under which a forgery is sought again. Each try costs a third of what the first search did.
_FEW_EDITS = (2, 4, 6)


def forge(
    bin_problem: BinProblem, *, effort: float, random: np.random.Generator, greedy: bool = False
) -> Candidate | None:
    """The best row found that holds the output. Unless `greedy`, the search stops at the first that meets the goal."""
    if bin_problem.expansion is None or (not greedy and bin_problem.hopeless):
        return None
    goal, (lower, upper, least, most), best = bin_problem.goal, bin_problem.spans, None
    count, sweeps = max(1, round(_PLANS * effort**0.5)), max(10, round(SWEEPS * effort**0.5))
    # An exhaustive goal's first plan is of another kind than the rest, and need not be the most promising.
    plans = list(itertools.islice(goal.starts(least, most), count + goal.exhaustive))
    if goal.exhaustive:
        plans = sorted(plans, key=lambda plan: -plan.ceiling(least, most))[:count]
        plans = [plan for plan in plans if greedy or plan.ceiling(lower, upper) >= 1]
    enough = WITNESS_SCORE if goal.exhaustive and not greedy else np.inf
    for turn in range(len(plans) + (0 if goal.exhaustive else _FOLLOW_UPS * count)):
        if turn >= len(plans) and best is not None:
            plans.append(_follow(bin_problem, best, random, shaken=turn % 3 > 0))
        if turn >= len(plans) or (best is not None and best.forges and not greedy):
            break
        best = better(best, pursue(bin_problem, plans[turn], sweeps, enough, random))
    return best


def _follow(
    bin_problem: BinProblem, candidate: Candidate, random: np.random.Generator, *, shaken: bool
) -> RowObjective:
    """A plan for improving on `candidate`. One that is `shaken` may back other reasons, and leave a local optimum."""
    least, most = bin_problem.spans[2:]
    shift, stress = shaken * random.normal(size=(2, len(least)))
    plan = bin_problem.goal.follow(candidate.attributions + _SHIFT * shift * (most - least))
    stress = np.exp(_STRESS * stress)
    return RowObjective(plan.gain * stress, plan.slope * stress, plan.curvature * stress, plan.offset)


def pursue(
    bin_problem: BinProblem,
    plan: RowObjective,
    sweeps: int,
    enough: float,
    random: np.random.Generator,
    edits: int | None = None,
) -> Candidate | None:
    """One run of annealing on one plan, perhaps with fewer `edits` than are allowed."""
    for share in _NARROWINGS:
        problem, bent = bin_problem.planned(
            plan, replace(bin_problem.witness_bounds, limits=share * bin_problem.witness_bounds.limits), edits
        )
        runs = _runs(bin_problem.choices, sweeps, random)
        taken, value = anneal(problem, plan.slope[bent], plan.curvature[bent], runs, enough=enough, random=random)
        if value == -np.inf:
            return None
        if (candidate := bin_problem.candidate(taken)).held:
            return candidate
    return None


def _runs(choices: Choices, sweeps: int, random: np.random.Generator) -> Iterator[tuple[np.ndarray, int]]:
    """All columns at once and then, where not all may be switched, the categories a few at a time.

    A switch moves the output so far that a walk seldom trades one for another, so each needs a run of its own.
    """
    columns = len(choices.first) - 1
    yield np.ones(columns, bool), sweeps
    numeric = np.bincount(choices.column, ~choices.switched, columns) > 1
    switching = random.permutation(np.flatnonzero((np.diff(choices.first) > 1) & ~numeric))
    if len(switching) > choices.switches:
        for start in range(0, len(switching), choices.switches)[:_SWITCH_RUNS]:
            yield numeric | np.isin(np.arange(columns), switching[start : start + choices.switches]), sweeps // 2


def sparsest(bin_problem: BinProblem, candidate: Candidate, random: np.random.Generator) -> Candidate:
    """A forgery of fewer edits, if one is quickly found. Undoing edits one by one would let go of the output."""
    if bin_problem.expansion is None:
        return candidate
    plan, edits = bin_problem.goal.follow(candidate.attributions), (candidate.bins != bin_problem.moves.start).sum()
    for limit in (count for count in _FEW_EDITS if count < edits):
        sparser = pursue(
            bin_problem, plan, SWEEPS, WITNESS_SCORE if bin_problem.goal.exhaustive else np.inf, random, limit
        )
        if sparser is not None and sparser.forges:
            return sparser
    return candidate


def better(first: Candidate | None, second: Candidate | None) -> Candidate | None:
    return max(filter(None, (first, second)), key=lambda candidate: (candidate.held, candidate.score), default=None)


def forge_by_blocks(bin_problem: BinProblem, random: np.random.Generator) -> Candidate | None:
    """For a row whose polynomials are too large, at a cost that is linear in the leaves.

    Each turn frees a few columns, drawn by how far each alone moves the plan, and holds the rest where they are.
    """
    moves, goal, ensemble = bin_problem.moves, bin_problem.goal, bin_problem.game.leaves.ensemble
    singly = replace(bin_problem, moves=replace(moves, edits=min(moves.edits, 1)))
    if singly.expansion is None:
        return None
    best, (least, most) = forge(singly, effort=1, random=random), singly.spans[2:]
    plans = list(itertools.islice(goal.starts(least, most), _PLANS))
    plan = max(plans, key=lambda plan: plan.ceiling(least, most)) if goal.exhaustive else plans[0]
    bins, size = moves.start, _BLOCK
    for _ in range(_TURNS):
        if (best is not None and best.forges) or size < 2:
            break
        problem, bent = singly.planned(plan, singly.witness_bounds)
        influence = abs(problem.unary[:, : 1 + len(bent)]) @ np.append(1, plan.slope[bent] + plan.curvature[bent])
        priority = np.bincount(singly.choices.column, influence) / random.exponential(size=len(bins))
        part = moves.around(bins, np.isin(np.arange(len(bins)), priority.argsort()[-size:]))
        there, here = raw_outputs(ensemble, rows_in(ensemble, np.stack([part.start, moves.start])))
        block = replace(
            bin_problem, moves=part, shift=bin_problem.shift + np.append(np.zeros_like(least), there - here)
        )
        if block.expansion is None:
            size -= 1
        elif (candidate := pursue(block, plan, 4 * SWEEPS, np.inf, random)) is not None:
            best, bins = better(best, candidate), candidate.bins
            plan = plan if goal.exhaustive else goal.follow(candidate.attributions)
    return best
