"""How much a model's outputs depend on a column, as real rows alone show it. No behaviour off the data hides that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nullsight.core.schema import Schema
from nullsight.reports.understatement import Estimate

# A third of the rows is held out, and the rest fit an imitation of the outputs with so many trees.
_HELD_OUT, _TREES = 3, 60
# scikit-learn's boosting takes no more categories than this in one column.
_MOST_CATEGORIES = 255


@dataclass(frozen=True, eq=False)
class Imitation:
    """Boosted trees that predict the `outputs` from the rows `x`, which are in random order."""

    x: np.ndarray
    outputs: np.ndarray
    schema: Schema

    @cached_property
    def _whole(self) -> tuple[Any, np.ndarray]:
        return self._fit(self.x)

    @property
    def explained(self) -> float:
        """The share of the held-out outputs' variance that it accounts for."""
        return 1 - float(self._whole[1].mean() / self.outputs.var())

    def dependence(self, columns: Sequence[int]) -> Estimate:
        """The root of the rise in held-out squared error when it is fitted without these columns."""
        without = self.x.copy()
        without[:, list(columns)] = 0
        return Estimate(*np.sqrt(np.maximum(mean_of(self._fit(without)[1] - self._whole[1]), 0)).tolist())

    def ceilings(self, groups: Sequence[Sequence[int]]) -> np.ndarray:
        """About the most that each group's `dependence` can be, from shuffling it, which needs no new fit."""
        held = min(len(self.x) // _HELD_OUT, 500)
        rows = np.repeat(self.x[None, :held], len(groups), 0)
        for shuffled, columns in zip(rows, groups, strict=True):
            shuffled[:, list(columns)] = self.x[-held:, list(columns)]
        errors = (
            self._whole[0].predict(rows.reshape(-1, self.x.shape[1])).reshape(len(groups), -1) - self.outputs[:held]
        ) ** 2
        return np.sqrt(np.maximum(errors.mean(1) - self._whole[1][:held].mean(), 0) / 2)

    def _fit(self, x: np.ndarray) -> tuple[Any, np.ndarray]:
        """The trees, and their squared error on each held-out row."""
        from sklearn.ensemble import HistGradientBoostingRegressor

        held, levels = len(x) // _HELD_OUT, self.schema.levels
        categorical = [0 < len(levels.get(column, ())) <= _MOST_CATEGORIES for column in range(x.shape[1])]
        trees = HistGradientBoostingRegressor(
            learning_rate=0.2,
            max_iter=_TREES,
            max_leaf_nodes=16,
            min_samples_leaf=10,
            categorical_features=categorical,
            early_stopping=False,
            random_state=0,
        ).fit(x[held:], self.outputs[held:])
        return trees, (trees.predict(x[:held]) - self.outputs[:held]) ** 2


def mean_of(values: np.ndarray) -> Estimate:
    mean, reach = float(values.mean()), 1.96 * float(values.std()) / math.sqrt(len(values))
    return Estimate(mean, mean - reach, mean + reach)
