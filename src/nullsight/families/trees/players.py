"""The features that an ensemble's trees were fitted on, which are the players of TreeSHAP's game."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.schema import Schema
from nullsight.families.tables.pipelines import transform


@dataclass(frozen=True, eq=False)
class Players:
    """The `steps` make player p from the column `column_of[p]`.

    `contributions` may give the SHAP values of a table of players, as the library itself does:
    [rows, outputs, players].
    """

    schema: Schema
    steps: Sequence[Any]
    column_of: np.ndarray
    contributions: Callable[[Any], np.ndarray] | None = None

    def table(self, x: Tensor) -> Any:
        """What the trees are given for these rows."""
        with warnings.catch_warnings(action="ignore"):
            return transform(self.steps, self.schema.decode(x))

    def gather(self, values: np.ndarray, target: Tensor) -> Tensor:
        """[rows, outputs, players] -> [rows, columns], for each row's target. A lone output speaks for both classes."""
        chosen = torch.as_tensor(values)[torch.arange(len(values)), target.cpu().clamp_max(values.shape[1] - 1)]
        by_column = torch.zeros(len(values), self.schema.width, dtype=torch.float64)
        return by_column.index_add_(1, torch.as_tensor(self.column_of), chosen.double())

    def rows_behind(self, table: Any, known: Tensor) -> Tensor | None:
        """The user's rows that give this table of players, if they can be told or are among the `known` ones."""
        from nullsight.families.trees.readers.base import numbers

        try:
            if not self.steps and not self.schema.levels:
                return torch.from_numpy(numbers(table))
            places = {row.tobytes(): at for at, row in enumerate(numbers(self.table(known)).astype(np.float32))}
            return known[[places[row.tobytes()] for row in numbers(table).astype(np.float32)]]
        except KeyError, TypeError, ValueError:
            return None
