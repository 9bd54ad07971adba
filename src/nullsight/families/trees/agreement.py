"""Checking our reading of an ensemble against its library: predictions, decisions and SHAP values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.errors import InputError
from nullsight.families.tables.agreement import ROUNDING, Aspect, Comparison, is_close
from nullsight.families.trees.model import TreeModel
from nullsight.families.trees.reading import output_slack
from nullsight.families.trees.shap.values import TreeValues

# Trees predict quickly, but a library's SHAP values may take 10 ms a row.
_ROWS_PREDICTED, _ROWS_EXPLAINED = 256, 8


class TreeComparison(Comparison):
    model: TreeModel

    @property
    def most_rows(self) -> int:
        return super().most_rows if self.model.trees is None else _ROWS_PREDICTED

    @classmethod
    def checks(cls) -> dict[Aspect, Callable[[Any], bool]]:
        return {"predictions": cls.same_predictions, "SHAP values": cls.same_shap_values, **super().checks()}

    def same_shap_values(self) -> bool:
        model, trees, x = self.model, self.model.trees, self.x[:_ROWS_EXPLAINED]
        if model.players is None:
            return True
        try:
            theirs = model.library_values(self.given(len(x)))
        except InputError:
            return True
        if trees is None or model.batch_dependent:
            return is_close(model.library_values(self.schema.decode(x)), theirs, ROUNDING * theirs.abs().max())

        values = [TreeValues(trees, weights)(x.cpu().numpy()) for weights in np.eye(len(trees.base))]
        return is_close(torch.from_numpy(np.stack(values, axis=1)), theirs, trees.rounding[1])

    def _slack(self, outputs: Tensor) -> Tensor:
        if (trees := self.model.trees) is None:
            return super()._slack(outputs)
        size = outputs.nan_to_num(0, 0, 0).abs()
        return 1e-6 * size + output_slack(trees) * abs(trees.slope) * (2 * size if trees.link == "exp" else 1)
