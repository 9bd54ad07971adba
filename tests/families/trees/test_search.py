"""The search and the proof over bins, against enumeration and a mixed-integer programme."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from scipy import optimize, sparse, special
from tree_models import MODELS, fitted

import nullsight as ns
from nullsight.core.goals.base import GoalState, RowContext
from nullsight.families.trees.search import expansion
from nullsight.families.trees.search.bin_problem import BinProblem
from nullsight.families.trees.search.bins import Reach, rows_in
from nullsight.families.trees.search.expansion import ShapGame
from nullsight.families.trees.search.forging import forge, forge_by_blocks
from nullsight.families.trees.search.goal import RowGoal
from nullsight.families.trees.search.leaves import Leaves
from nullsight.families.trees.search.output_bounds import OutputBounds
from nullsight.families.trees.search.proving import prove
from nullsight.families.trees.shap.values import TreeValues
from nullsight.families.trees.walking import bins_of, leaves, raw_outputs

CASES = 4
GOALS = [
    ns.TopK(1),
    ns.TopK(1, signed=True),
    ns.TopK(2),
    ns.Distance(),
    ns.Hide([0, 1]),
    ns.Promote([1, 2]),
    ns.Match(np.array([0.3, -0.2, 0.1, 0.0])),
    ns.Region([0, 3]),
]


@dataclass(frozen=True)
class Scaled:
    """A goal whose threshold is moved to `level` of its own score, so that a test can put it next to the optimum."""

    inner: RowGoal
    level: float

    @property
    def exhaustive(self):
        return self.inner.exhaustive

    def score(self, a):
        return self.inner.score(a) + 1 - self.level

    def ceiling(self, lower, upper):
        return self.inner.ceiling(lower, upper) + 1 - self.level

    def starts(self, lower, upper):
        return (plan._replace(offset=plan.offset + 1 - self.level) for plan in self.inner.starts(lower, upper))

    def follow(self, a):
        return self.inner.follow(a)


def for_row(goal, clean):
    clean, one = torch.from_numpy(clean)[None], torch.ones(1, dtype=torch.long)
    return RowGoal(goal, GoalState(clean, goal.mark(clean, RowContext(clean.shape[1:], None, 1, 0 * one, one, one))))


def reach_of(data, row, radius, switches=0, edits=5):
    options = {c: np.arange(len(each), dtype=float) for c, each in enumerate(data.levels) if each}
    low, high = np.where(np.isnan(row), -1, row - radius), np.where(np.isnan(row), 1, row + radius)
    step = np.array([0, 0, 0, 1.0, 0])
    for c, each in options.items():
        low[c], high[c], step[c] = 0, each[-1], 1
    return Reach(row, low, high, step, options, np.zeros(5), np.isnan(data.rows).any(0), switches, edits)


def allowed_bins(moves):
    return [moves.bin[moves.column == c] for c in range(len(moves.start))]


def every_row(moves):
    bins = np.array(list(itertools.product(*allowed_bins(moves))))
    edited = bins != moves.start
    switched = edited & (moves.categorical | (bins == moves.blank) | (moves.start == moves.blank))
    return bins[(edited.sum(1) <= moves.edits) & (switched.sum(1) <= moves.switches)]


def window_of(trees, raw, kind):
    """The window, and the same rule stated on its own for [rows, outputs]."""
    if kind == 0 and len(raw) > 1:
        return OutputBounds.ranked(raw, raw.argmax()), lambda found: found.max(1) <= found[:, raw.argmax()]
    if kind == 1 and trees.link == "softmax":
        clean = special.softmax(raw)
        return OutputBounds.near_softmax(
            raw, 1.0, 0.03
        ), lambda found: abs(special.softmax(found, 1) - clean).max(1) <= 0.03
    size = np.full(len(raw), [0.3, 0.05, 1e-6][kind])
    return OutputBounds.between(-size, size), lambda found: (abs(found - raw) <= size).all(1)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_the_verdict_flips_at_the_enumerated_optimum(name):
    _, data, trees = fitted(name)
    for case in range(CASES):
        number = case + CASES * list(MODELS).index(name)
        random = np.random.default_rng(number)
        weights, row = np.eye(len(trees.base))[-1], data.rows[random.integers(len(data.rows))]
        background = data.rows[:20] if random.random() < 0.4 else None
        reason_of, goal = np.array([0, 1, 2, 3, 1]), GOALS[number % len(GOALS)]
        reach = reach_of(data, row, 1.0, random.choice([0, 1, 2]), random.choice([2, 3, 5]))
        moves = reach.moves(trees)
        few = [
            np.union1d(random.permutation(each)[:4], [own])
            for each, own in zip(allowed_bins(moves), moves.start, strict=True)
        ]
        moves = moves.only(np.concatenate([np.isin(*each) for each in zip(allowed_bins(moves), few, strict=True)]))
        bins = every_row(moves)
        rows = np.vstack([row, rows_in(trees, bins)])
        values, raw = (
            TreeValues(trees, weights, background=background)(rows) @ np.eye(4)[reason_of],
            raw_outputs(trees, rows),
        )
        if not values[0].any():
            continue
        (window, holds), row_goal = window_of(trees, raw[0], random.integers(3)), for_row(goal, values[0])
        scores = np.where(holds(raw), row_goal.ceiling(values, values), -np.inf)[1:]
        game = ShapGame(Leaves.of(trees, background), weights, reason_of[trees.column_of], 4)

        above = BinProblem(game, moves, Scaled(row_goal, scores.max() + 1e-4), window, window.widened(1e-9), 1e-9)
        assert prove(above, effort=1, random=random).proved
        proved, point = prove(replace(above, goal=Scaled(row_goal, scores.max() - 1e-6)), effort=1, random=random)
        assert not proved
        for found in (point, forge(above, effort=1, random=random, greedy=True)):
            (at,) = np.flatnonzero((bins == found.bins).all(1))
            assert found.attributions == pytest.approx(values[1 + at], abs=1e-9)
            assert scores[at] >= (scores.max() - 1e-5 if found is point else -1e30)


def most_by_highs(trees, moves, gain, tolerance):
    """One binary for each allowed bin, and for each tree one weight for each cell of the grid that its splits cut."""
    ends = np.cumsum([0, *map(len, allowed_bins(moves))])
    sides = [(np.arange(ends[c], ends[c + 1]), []) for c in range(len(allowed_bins(moves)))]
    values, outputs, count = [np.zeros(ends[-1])], [np.zeros(ends[-1])], ends[-1]
    for tree in range(len(trees.roots)):
        own = trees.tree_of == tree
        alone, cells = replace(trees, value=trees.value * own[:, None]), []
        for c, allowed in enumerate(allowed_bins(moves)):
            cuts = trees.cut[own & (trees.left >= 0) & (trees.column_of[trees.player] == c)]
            cells.append((allowed[:, None] > cuts).sum(1))
        grid = np.array(list(itertools.product(*map(np.unique, cells))))
        rows = rows_in(
            trees,
            np.stack([a[np.searchsorted(b, c)] for a, b, c in zip(allowed_bins(moves), cells, grid.T, strict=True)], 1),
        )
        values.append(TreeValues(alone)(rows) @ gain)
        outputs.append(raw_outputs(alone, rows)[:, 0] - trees.base)
        for c, each in enumerate(cells):
            sides += [(count + np.flatnonzero(grid[:, c] == k), ends[c] + np.flatnonzero(each == k)) for k in set(each)]
        count += len(grid)
    matrix, sums = sparse.lil_array((len(sides), count)), np.arange(len(sides)) < len(allowed_bins(moves))
    for line, (plus, minus) in enumerate(sides):
        matrix[line, plus], matrix[line, minus] = 1, -1
    clean = raw_outputs(trees, rows_in(trees, moves.start[None]))[0] - trees.base
    rules = [(matrix, sums, sums), (np.concatenate(outputs), clean - tolerance, clean + tolerance)]
    whole = np.arange(count) < ends[-1]
    return -optimize.milp(-np.concatenate(values), constraints=rules, integrality=whole, options={"mip_rel_gap": 0}).fun


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "catboost", "boosting value"])
@pytest.mark.sampled
def test_the_bound_and_the_search_meet_a_mixed_integer_programme(name):
    _, data, trees = fitted(name)
    row, random = data.rows[~np.isnan(data.rows).any(1)][7], np.random.default_rng(0)
    moves = replace(reach_of(data, row, 1.2), blankable=np.zeros(5, bool)).moves(trees)
    row_goal, window = (
        for_row(ns.TopK(1, signed=True), TreeValues(trees)(row[None])[0]),
        OutputBounds.between(*np.c_[[-0.02, 0.02]]),
    )
    plans = list(row_goal.starts(np.zeros(5), np.ones(5)))
    best = max(most_by_highs(trees, moves, plan.gain, 0.02) for plan in plans)
    bin_problem = BinProblem(
        ShapGame(Leaves.of(trees), np.ones(1), trees.column_of, 5), moves, Scaled(row_goal, best + 1e-3), window, window
    )
    assert prove(bin_problem, effort=1, random=random).proved
    bin_problem = replace(bin_problem, goal=Scaled(row_goal, best - 1e-2))
    proved, point = prove(bin_problem, effort=1, random=random)
    assert not proved
    assert point.forges
    assert forge(bin_problem, effort=16, random=random).score == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["lightgbm categories", "lightgbm zero", "catboost categories", "forest"])
def test_shared_bins_are_those_that_reach_the_same_leaves(name):
    _, data, trees = fitted(name)
    for row in data.rows[:10]:
        moves = replace(reach_of(data, row, 9.0), blankable=np.ones(5, bool)).moves(trees)
        bins = np.where(moves.column[:, None] == np.arange(5), moves.bin[:, None], moves.start)
        same = moves.only((leaves(trees, rows_in(trees, bins)) == leaves(trees, row[None])).all(1))
        found = moves.within_leaves(trees)
        assert (found.column.tolist(), found.bin.tolist()) == (same.column.tolist(), same.bin.tolist())
        assert len(found.bin) < len(moves.bin)


@pytest.mark.parametrize("name", ["xgboost categories", "lightgbm", "catboost", "extra trees"])
def test_every_reachable_bin_is_listed_and_has_a_plain_value(name):
    _, data, trees = fitted(name)
    random, lengths = np.random.default_rng(0), []
    for row in data.rows[:15]:
        reach = reach_of(data, row, 1.5, switches=5)
        moves, drawn = reach.moves(trees), random.uniform(reach.low, reach.high, (300, 5))
        drawn = np.where(reach.step > 0, drawn.round().clip(np.ceil(reach.low), np.floor(reach.high)), drawn)
        assert all(
            np.isin(each, allowed).all()
            for each, allowed in zip(bins_of(trees, drawn).T, allowed_bins(moves), strict=True)
        )
        for _ in range(10):
            bins = np.array([random.choice(each) for each in allowed_bins(moves)])
            plain, moved = reach.plain(trees, bins), (bins != moves.start) & (bins != moves.blank)
            assert (bins_of(trees, np.stack([plain, np.where(moved, plain.astype(np.float32), plain)])) == bins).all()
            assert ((reach.low <= plain) & (plain <= reach.high) & ((plain % 1 == 0) | (reach.step == 0)))[moved].all()
            lengths += [len(repr(abs(each))) for each in plain[moved].tolist()]
    assert np.mean(lengths) < 5


def test_an_ensemble_too_large_to_expand_is_searched_a_few_columns_at_a_time(monkeypatch):
    _, data, trees = fitted("forest")
    game, explain, gains = (
        ShapGame(Leaves.of(trees), np.eye(len(trees.base))[-1], trees.column_of, 5),
        TreeValues(trees, np.eye(len(trees.base))[-1]),
        [],
    )
    expand, window = ShapGame.expand, OutputBounds.between(*np.outer([-0.01, 0.01], np.ones(len(trees.base))))

    def only_small(self, choices, room):
        return expand(self, choices, room) if min(choices.edits, (np.diff(choices.first) > 1).sum()) <= 3 else None

    monkeypatch.setattr(expansion.ShapGame, "expand", only_small)
    for row in data.rows[~np.isnan(data.rows).any(1)][:5]:
        reach, random = reach_of(data, row, 1.0), np.random.default_rng(0)
        bin_problem = BinProblem(
            game, reach.moves(trees), for_row(ns.Distance(50), explain(row[None])[0]), window, window
        )
        assert not prove(bin_problem, effort=1, random=random).proved
        found = forge_by_blocks(bin_problem, random)
        rows = np.stack([row, reach.plain(trees, found.bins)])
        assert found.attributions == pytest.approx(explain(rows)[1], abs=1e-9)
        assert abs(np.diff(raw_outputs(trees, rows), axis=0)).max() <= 0.01
        gains.append((found.bins != bin_problem.moves.start).sum())
    assert max(gains) > 3
