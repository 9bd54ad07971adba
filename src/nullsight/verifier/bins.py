"""A case on a tree ensemble, restated row by row as questions about bins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from nullsight.edits.base import EditSpace
from nullsight.edits.box import GRID_SLACK, Box
from nullsight.edits.leaves import SameLeaves
from nullsight.edits.table import TableEdits
from nullsight.explainers.base import as_points
from nullsight.explainers.tree_shap import TreeSHAP
from nullsight.goals.base import GoalState
from nullsight.goals.single import RowGoal
from nullsight.models.memo import remembered
from nullsight.trees.ensemble import Ensemble
from nullsight.trees.search.bins import Reach, join_columns
from nullsight.trees.search.expansion import Game
from nullsight.trees.search.leaves import Leaves, fits
from nullsight.trees.search.questions import Question
from nullsight.trees.search.windows import Window
from nullsight.trees.walking import raw_outputs
from nullsight.verifier.case import Case
from nullsight.verifier.judge import original_agrees, usable_tolerance

_SINGLE = np.finfo(np.float32)
# Roundings in the weights of one tree's SHAP values, beside the one for each tree that is added.
_ROUNDINGS_IN_A_TREE = 64
# Another explainer is only guided, and the larger the background the slower the guide.
_GUIDING_ROWS = 32
# The share of the judge's tolerance that the search uses, which leaves the rest to the library's rounding.
_USED = 0.99

Groups = tuple[tuple[int, ...], ...]


def is_binned(case: Case) -> bool:
    """Whether the model is an ensemble that was read, the edits are a table's, and each column has an attribution."""
    trees = case.model.trees
    known = isinstance(_inner(case.space), Box | TableEdits) and case.shape == case.x.shape[1:]
    return trees is not None and known and fits(trees)


def is_tree_shap(case: Case) -> bool:
    """Whether the attributions are those of the polynomials, and not merely like them."""
    return is_binned(case) and case.explainer.tree_twin(exact=True) is not None


@dataclass(frozen=True, eq=False)
class Binned:
    """A case for which `is_binned` holds. A one-hot group that may be switched is one column of the `trees`."""

    case: Case

    @cached_property
    def groups(self) -> Groups:
        space = _inner(self.case.space)
        groups = space.groups if isinstance(space, TableEdits) and space.switches else ()
        return tuple(tuple(each.tolist()) for each in groups)

    @cached_property
    def trees(self) -> Ensemble:
        return _joined(self.case.model.trees, self.groups)

    def questions(self, rows: Tensor) -> Iterator[tuple[int, Question, bool]]:
        """Each row with its question, and whether that has the row's own attributions and all of its edits."""
        case, (output_error, error) = self.case, _errors(self.trees)
        x, clean, guide = _array(case.x), _array(case.state.clean), _guide(case)
        raw = raw_outputs(self.trees, self._joined_rows(case.x))
        state = GoalState(torch.from_numpy(clean), case.state.mark.double().cpu())
        exact = case.explainer.tree_twin(exact=True) is not None
        own = clean if case.explainer is guide else _array(guide.explain(case.model, case.x, case.target))
        for row in rows.tolist():
            game, reach = _game(case, guide, self.groups, min(int(case.target[row]), raw.shape[1] - 1)), self._reaches[row]
            faithful, scale = abs(clean[row] - own[row]).max() <= error, 1.0
            if not (exact or faithful):
                # The guide is scaled to the explainer's size, and starts from its attributions.
                scale = np.linalg.norm(clean[row]) / max(np.linalg.norm(own[row]), 1e-30)
                scale *= -1 if clean[row] @ own[row] < 0 else 1
            within = game.leaves.shared_bins(reach.row) if isinstance(case.space, SameLeaves) else None
            question = Question(
                game if scale == 1 else replace(game, weights=scale * game.weights),
                reach.moves(self.trees, within),
                RowGoal(case.goal, state[row : row + 1]),
                *_windows(case, raw[row], output_error),
                error,
                np.append(0 * own[row] if faithful else clean[row] - scale * own[row], 0 * raw[row]),
                partial(self._confirms, row),
            )
            yield row, question, bool(faithful and self._hot[row])

    def _confirms(self, row: int, bins: np.ndarray) -> bool:
        return bool(original_agrees(self.case[row : row + 1], self.plain([row], [bins])))

    def plain(self, rows: Sequence[int], bins: Sequence[np.ndarray]) -> Tensor:
        """Inputs in these bins, with plain values, as near to those of the rows as the bins allow."""
        found = np.stack([self._reaches[row].plain(self.trees, each) for row, each in zip(rows, bins, strict=True)])
        for group in map(list, self.groups):
            found[:, group] = found[:, group[0], None] == np.arange(len(group))
        return torch.from_numpy(found).to(self.case.x)

    def bins(self, inputs: Tensor) -> np.ndarray:
        return self.trees.bins(self._joined_rows(inputs))

    def _joined_rows(self, inputs: Tensor) -> np.ndarray:
        rows = _array(inputs).copy()
        for group in map(list, self.groups):
            rows[:, group[0]] = rows[:, group].argmax(1)
        return rows

    @cached_property
    def _hot(self) -> np.ndarray:
        """The rows in which every group has one 1, and 0 elsewhere. Only those can be stated in bins."""
        x, hot = _array(self.case.x), np.ones(len(self.case), bool)
        for group in map(list, self.groups):
            hot &= (x[:, group] == (x[:, group].argmax(1)[:, None] == np.arange(len(group)))).all(1)
        return hot

    @cached_property
    def _reaches(self) -> list[Reach]:
        space, box, rows = _inner(self.case.space), self.case.box, self._joined_rows(self.case.x)
        epsilon, step = _array(box.epsilon), _array(box.step)
        floor, ceiling = _array(box.low).clip(_SINGLE.min), _array(box.high).clip(max=_SINGLE.max)
        ends = np.where(epsilon > 0, [np.maximum(rows - epsilon, floor), np.minimum(rows + epsilon, ceiling)], np.nan)
        options: dict[int, np.ndarray] = {}
        usual, blankable, switches, edits = np.zeros_like(step), np.zeros(len(step), bool), 0, len(step)
        if isinstance(space, TableEdits):
            switches, edits = space.switches, edits if space.edits is None else space.edits
            usual, blankable = _array(space.typical.nanmedian(0).values.nan_to_num(0)), _array(space.blankable) > 0
            ends = np.where(np.isnan(rows) & (_array(space.fillable) > 0), np.stack([floor, ceiling])[:, None], ends)
            options = {column: _array(values) for column, values in space.options.items()}
            options |= {group[0]: np.arange(len(group), dtype=float) for group in self.groups}
            for group in self.groups:
                for column in group[1:]:
                    options.pop(column, None)
        low, high = ends[0] - GRID_SLACK * step, ends[1] + GRID_SLACK * step
        shared = (step, options, usual, blankable, switches, edits)
        return [Reach(*each, *shared) for each in zip(rows, low, high, strict=True)]


def _windows(case: Case, raw: np.ndarray, error: float) -> tuple[Window, Window]:
    """What a witness must keep to, and what a proof must cover, when the library's sums may be off by `error`."""
    if case.space.invisible:
        return (Window(np.zeros((0, len(raw))), np.zeros(0)),) * 2
    decided = _decided(case, raw)
    # A witness stays clear of the line between two decisions, unless the row itself is nearer.
    clear = replace(decided, limits=decided.widened(-error).limits.clip(0))
    inner = _held(case, raw, _USED * usable_tolerance(case)) & clear
    rounding = 0 if case.hold.keep == "logits" else 4 * _SINGLE.eps
    # The outputs before and after the edit are each rounded.
    return inner.widened(1e-9 * error), (_held(case, raw, case.hold.tolerance + rounding) & decided).widened(2 * error)


def _held(case: Case, raw: np.ndarray, tolerance: float) -> Window:
    trees, keep = case.model.trees, case.hold.keep
    assert trees is not None
    if keep == "label" or (keep == "logits" and not case.model.task.regressor):
        size = np.full_like(raw, np.inf if keep == "label" else tolerance / trees.slope)
        return Window.between(-size, size)
    if trees.link == "softmax":
        return Window.near_softmax(raw, trees.slope, tolerance)
    ends = trees.predictions(raw[None]) + np.array([[-tolerance], [tolerance]])
    with np.errstate(divide="ignore"):
        if trees.link != "identity":
            ends = np.log(ends.clip(0)) if trees.link == "exp" else special.logit(ends.clip(0, 1))
    return Window.between(*(ends / trees.slope - raw))


def _decided(case: Case, raw: np.ndarray) -> Window:
    """The moves after which `Task.decisions` is the same, with its ties on either side."""
    trees, task, axes = case.model.trees, case.model.task, np.eye(len(raw))
    assert trees is not None
    if task.regressor:
        return Window(axes[:0], raw[:0])
    if len(raw) > 1 and task.cutoff is None and task.kind != "multi-label":
        return Window.ranked(raw, int(raw.round(12).argmax()))
    if task.kind != "multi-label":
        axes = axes[-1:] - axes[:1] * (trees.link == "softmax")
    line = ((task.cutoff or 0.5) if task.link == "identity" else task.threshold) / trees.slope
    given = _array(task.decisions(torch.from_numpy(trees.slope * raw[None]).round(decimals=12)))[0]
    return Window(axes * (1 - 2 * given[:, None]), (line - axes @ raw) * (1 - 2 * given))


@remembered(lambda trees: trees)
def _errors(trees: Ensemble) -> tuple[float, float]:
    """How far single precision can put a raw output, and an attribution, from the exact one.

    Each addition is off by at most half a unit in the last place of a sum that is no larger than the largest leaves'.
    An attribution is a mean of differences, so its sums are at most twice as large.
    """
    largest = np.maximum.reduceat(abs(trees.value).max(1) * (trees.left < 0), trees.roots)
    size, count = np.bincount(trees.output, largest).max(), np.bincount(trees.output).max()
    outputs = (count + 2) * (size + abs(trees.base).max()) * _SINGLE.eps / 2
    return float(outputs), float((count + _ROUNDINGS_IN_A_TREE) * size * _SINGLE.eps)


@remembered(lambda case: (case.model.trees, id(getattr(case.explainer, "inner", case.explainer))))
def _guide(case: Case) -> TreeSHAP:
    """The TreeSHAP that the explainer is, or else the one with its background, if it has one."""
    if isinstance(twin := case.explainer.tree_twin(), TreeSHAP):
        return twin
    sketch = case.explainer.sketch()
    sketch = getattr(sketch, "inner", sketch)
    points = getattr(sketch, "background", getattr(sketch, "baseline", None))
    if points is None or len(case.x) > 1 and getattr(points, "shape", ()) == case.x.shape:
        return TreeSHAP()
    rows = as_points(points, case.x, case.model, "background")
    return TreeSHAP(rows[:: -(-len(rows) // _GUIDING_ROWS)])


@remembered(lambda case, guide, groups, output: (case.model.trees, id(guide.background), groups, output))
def _game(case: Case, guide: TreeSHAP, groups: Groups, output: int) -> Game:
    trees = case.model.trees
    assert trees is not None
    return Game(_leaves(case, guide, groups), np.eye(len(trees.base))[output], trees.column_of, len(trees.edges))


@remembered(lambda case, guide, groups: (case.model.trees, id(guide.background), groups))
def _leaves(case: Case, guide: TreeSHAP, groups: Groups) -> Leaves:
    """A background is set against the trees as they were, since its rows need not be one-hot."""
    assert case.model.trees is not None
    leaves = Leaves.of(case.model.trees, guide.background_rows(case.model))
    return replace(leaves, ensemble=_joined(case.model.trees, groups))


@remembered(lambda trees, groups: (trees, groups))
def _joined(trees: Any, groups: Groups) -> Ensemble:
    return join_columns(trees, groups) if groups else trees


def _inner(space: EditSpace) -> EditSpace:
    return space.inner if isinstance(space, SameLeaves) else space


def _array(values: Tensor) -> np.ndarray:
    return values.detach().double().cpu().numpy()
