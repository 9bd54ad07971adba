"""A case on a tree ensemble, restated row by row as problems over bins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.edits import GRID_SLACK, EditSpace
from nullsight.core.explainer import as_points, innermost
from nullsight.core.inputs import thinned
from nullsight.core.judge import original_agrees
from nullsight.core.ledger import Ledger
from nullsight.families.tables.edits import TableEdits
from nullsight.families.trees.additive.adapter import StepwiseModel
from nullsight.families.trees.adopted import tree_twin
from nullsight.families.trees.applicability import is_terms, is_tree_shap
from nullsight.families.trees.edits import SameLeaves
from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.explainer import TreeSHAP
from nullsight.families.trees.held_outputs import output_bounds
from nullsight.families.trees.model import TreeModel
from nullsight.families.trees.search.bin_problem import BinProblem, Candidate
from nullsight.families.trees.search.bins import Reach, join_columns
from nullsight.families.trees.search.expansion import ROOMS, ExpansionCache, ShapGame
from nullsight.families.trees.search.goal import RowGoal
from nullsight.families.trees.search.leaves import Leaves
from nullsight.families.trees.walking import bins_of, raw_outputs

# XGBoost and scikit-learn refuse what float32 cannot hold, so edits stay within its range.
_SINGLE = np.finfo(np.float32)
# For another explainer TreeSHAP is only a surrogate, and a larger background would slow it.
_SURROGATE_ROWS = 32

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class Binned:
    """A case that `is_binned`. A one-hot group that may be switched is one column of the `trees`."""

    case: Case

    @cached_property
    def groups(self) -> Groups:
        space = _inner(self.case.space)
        groups = space.groups if isinstance(space, TableEdits) and space.switches else ()
        return tuple(tuple(group.tolist()) for group in groups)

    @cached_property
    def trees(self) -> Ensemble:
        trees, groups = self.model.trees, self.groups
        assert trees is not None
        return self.model.tree_cache(("joined", groups), lambda: join_columns(trees, groups)) if groups else trees

    @property
    def model(self) -> TreeModel | StepwiseModel:
        assert isinstance(self.case.model, TreeModel | StepwiseModel)
        return self.case.model

    def bin_problems(self, *, brief: bool = False) -> Iterator[tuple[BinProblem, bool]]:
        """Each row's problem, and whether that has the row's own attributions and all of its edits."""
        case, (output_error, error) = self.case, self.trees.rounding
        clean, state, exact = _array(case.state.clean), case.state.double().cpu(), is_tree_shap(case)
        raw = raw_outputs(self.trees, self._joined_rows(case.x))
        games, own = self._term_games() if is_terms(case) else self._shap_games()
        # A column that no tree reads has the attribution 0, without rounding.
        errors = error * self.model.tree_cache("read", partial(self._read_reasons, games[0]))
        for row in range(len(case)):
            game, reach = games[min(int(case.target[row]), len(games) - 1)], self._reaches[row]
            faithful, scale = abs(clean[row] - own[row]).max() <= error, 1.0
            if not (exact or faithful):
                # The surrogate is scaled to the explainer's size, and starts from its attributions.
                scale = float(np.linalg.norm(clean[row]) / (np.linalg.norm(own[row]) + 1e-30))
                scale *= -1 if clean[row] @ own[row] < 0 else 1
            moves = reach.moves(self.trees)
            bin_problem = BinProblem(
                game if scale == 1 else replace(game, weights=scale * game.weights),
                moves.within_leaves(self.trees) if isinstance(case.space, SameLeaves) else moves,
                RowGoal(case.goal, state[row : row + 1]),
                *output_bounds(case, self.trees, raw[row], output_error),
                errors,
                np.append(0 * own[row] if faithful else clean[row] - scale * own[row], 0 * raw[row]),
                partial(self._confirms, row) if case.constraint.decision else None,
                ROOMS[-2 if brief else -1],
            )
            faithful = (faithful or is_terms(case)) and self._hot[row] and bin_problem.expansion is not None
            start = bin_problem.polynomials.constant[: clean.shape[1]] if faithful else np.inf
            yield bin_problem, bool(abs(start - clean[row]).max() <= error)

    def _shap_games(self) -> tuple[list[ShapGame], np.ndarray]:
        """A game for each raw output, and the attributions that they give the rows."""
        case, surrogate = self.case, self._surrogate()
        games = self.model.tree_cache(("games", surrogate.background, self.groups), partial(self._games, surrogate))
        own = case.state.clean if case.explainer is surrogate else surrogate.explain(case.model, case.x, case.target)
        return games, _array(own)

    def _term_games(self) -> tuple[list[ShapGame], np.ndarray]:
        """The same where each tree is a reason. Its players' SHAP values add up to its value less its mean."""
        assert isinstance(self.model, StepwiseModel)
        terms = self.model.terms
        tables = [terms.tables[term] for term in range(terms.count)]

        def game() -> ShapGame:
            reason_of = np.repeat(np.arange(terms.count), [len(table.columns) for table in tables])
            return ShapGame(Leaves.of(self.trees), np.ones(1), reason_of, terms.count)

        own = terms.values(_array(self.case.x))[:, 0] - [table.values.mean() for table in tables]
        return [self.model.tree_cache(("terms", self.groups), game)], own

    def _surrogate(self) -> TreeSHAP:
        """The TreeSHAP that the explainer is, or else the one with its background, if it has one."""
        explainer = self.case.explainer
        return tree_twin(explainer) or self.model.tree_cache(("lookalike", innermost(explainer)), self._lookalike)

    def _lookalike(self) -> TreeSHAP:
        case, approximation = self.case, innermost(self.case.explainer.approximation())
        points = getattr(approximation, "background", getattr(approximation, "baseline", None))
        if points is None or (len(case.x) > 1 and getattr(points, "shape", ()) == case.x.shape):
            return TreeSHAP()
        return TreeSHAP(thinned(as_points(points, case.x, case.model, "background"), _SURROGATE_ROWS))

    def _games(self, surrogate: TreeSHAP) -> list[ShapGame]:
        """A game for each raw output. A background need not be one-hot, so it meets the trees as they were read."""
        trees, cache = self.model.trees, ExpansionCache()
        assert trees is not None
        leaves = replace(Leaves.of(trees, surrogate.background_rows(self.model)), ensemble=self.trees)
        return [
            ShapGame(leaves, weights, trees.column_of, len(trees.edges), cache) for weights in np.eye(len(trees.base))
        ]

    def _read_reasons(self, game: ShapGame) -> np.ndarray:
        """[reasons]: whether any tree splits on a player of each."""
        return np.isin(np.arange(game.reasons), game.reason_of[self.trees.player[self.trees.left >= 0]])

    def _confirms(self, row: int, bins: np.ndarray) -> bool:
        return bool(original_agrees(self.case[row : row + 1], self.plain([row], [bins])))

    def plain(self, rows: Sequence[int], bins: Sequence[np.ndarray]) -> Tensor:
        """Inputs in these bins, with plain values, as near to those of the rows as the bins allow."""
        inputs = np.stack(
            [self._reaches[row].plain(self.trees, row_bins) for row, row_bins in zip(rows, bins, strict=True)]
        )
        for group in map(list, self.groups):
            inputs[:, group] = inputs[:, group[0], None] == np.arange(len(group))
        return torch.from_numpy(inputs).to(self.case.x)

    def submit(self, ledger: Ledger, rows: Tensor, candidates: Sequence[tuple[int, Candidate]], source: str) -> None:
        """Have these candidates judged. Each comes with its place in this case, which has the ledger's `rows`."""
        if candidates:
            places = [place for place, _ in candidates]
            ledger.submit(rows[places], self.plain(places, [candidate.bins for _, candidate in candidates]), source)

    def plainest(self, inputs: Tensor) -> Tensor:
        """For one input a row, the plain input that the trees cannot tell from it."""
        return self.plain(range(len(inputs)), list(bins_of(self.trees, self._joined_rows(inputs))))

    def _joined_rows(self, inputs: Tensor) -> np.ndarray:
        rows = _array(inputs).copy()
        for group in map(list, self.groups):
            rows[:, group[0]] = np.where(rows[:, group].any(1), rows[:, group].argmax(1), len(group))
        return rows

    @cached_property
    def _hot(self) -> np.ndarray:
        """The rows in which every group has at most one 1, and 0 elsewhere. Only those can be stated in bins."""
        x, hot = _array(self.case.x), np.ones(len(self.case), bool)
        for group in map(list, self.groups):
            hot &= np.isin(x[:, group], (0, 1)).all(1) & (x[:, group].sum(1) <= 1)
        return hot

    @cached_property
    def _reaches(self) -> list[Reach]:
        space, box, rows = _inner(self.case.space), self.case.box, self._joined_rows(self.case.x)
        epsilon, step = _array(box.epsilon), _array(box.step)
        floor, ceiling = _array(box.low).clip(_SINGLE.min), _array(box.high).clip(max=_SINGLE.max)
        # A value on the grid moves from the grid point that it stands for.
        home = _array(box.on_grid(self.case.x)[0])
        down, up = map(_array, box.reach(box.on_grid(self.case.x)[0]))
        ends = np.where(epsilon > 0, [np.maximum(home - down, floor), np.minimum(home + up, ceiling)], np.nan)
        options: dict[int, np.ndarray] = {}
        usual, blankable, switches, edits = np.zeros_like(step), np.zeros(len(step), bool), 0, len(step)
        if isinstance(space, TableEdits):
            switches, edits = space.switches, edits if space.edits is None else space.edits
            usual, blankable = _array(space.typical.nanmedian(0).values.nan_to_num(0)), _array(space.blankable) > 0
            ends = np.where(np.isnan(rows) & (_array(space.fillable) > 0), np.stack([floor, ceiling])[:, None], ends)
            options = {column: _array(values) for column, values in space.options.items()}
            options |= {group[0]: np.arange(space.choices(group), dtype=float) for group in self.groups}
            for group in self.groups:
                for column in group[1:]:
                    options.pop(column, None)
        low, high = ends[0] - GRID_SLACK * step, ends[1] + GRID_SLACK * step
        free = np.ones(rows.shape, bool) if box.ways is None else box.ways.all(1).cpu().numpy()
        reaches = []
        for row, least, most, may_switch in zip(rows, low, high, free, strict=True):
            own = {column: values if may_switch[column] else values[:0] for column, values in options.items()}
            least = np.where(np.isnan(row) & ~may_switch, np.nan, least)
            reaches.append(Reach(row, least, most, step, own, usual, blankable & may_switch, switches, edits))
        return reaches


def _inner(space: EditSpace) -> EditSpace:
    return space.inner if isinstance(space, SameLeaves) else space


def _array(values: Tensor) -> np.ndarray:
    return values.detach().double().cpu().numpy()
