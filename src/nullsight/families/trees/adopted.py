"""shap's TreeExplainer, and the TreeSHAP that another explainer equals or resembles."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.explainer import Explainer
from nullsight.core.inputs import is_sparse
from nullsight.core.models.model import Model
from nullsight.core.schema import Schema
from nullsight.errors import InputError, require
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.explainers.adopted.libraries import Adopted
from nullsight.families.tables.pipelines import flatten
from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.explainer import TreeSHAP
from nullsight.families.trees.model import TreeModel, trees_of

# Few enough for shap's own code on a large forest, and each row lies on a threshold in every column.
_ROWS_ON_THRESHOLDS = 48


@dataclass(frozen=True, eq=False, kw_only=True)
class _ShapTree(Adopted):
    """shap's TreeExplainer of the model, or of its pipeline's last step. If `proved`, its twin equals it."""

    proved: bool = False

    def run(self, model: Model, x: Tensor, target: Any) -> Any:
        if not isinstance(model, TreeModel) or (players := model.players) is None:
            raise InputError(
                "shap's TreeExplainer needs a tree ensemble in which each feature comes from one column. Audit the "
                "ensemble on the features that it takes, or wrap your own call in ns.BlackBox."
            )
        table, final = players.table(x), flatten(model.original and model.original.subject)[-1]
        if type(final).__module__ == "xgboost.core" and "c" in (final.feature_types or ()):
            # shap cannot tell from a booster that it takes categories, so its users pass a matrix that says so.
            table = require("xgboost").DMatrix(table, enable_categorical=True)
        try:
            with warnings.catch_warnings(action="ignore"):
                values = self.theirs.shap_values(table, **{"check_additivity": False} | self.options)
        except Exception as error:
            # shap and the tree libraries each have their own exceptions.
            raise InputError(f"shap's TreeExplainer failed on the rows ({str(error)[:300]}).") from error
        values = np.atleast_3d(values.toarray() if is_sparse(values) else values).transpose(0, 2, 1)
        return players.gather(values, target)

    def candidates(self, model: Model, x: Tensor, reference: Tensor) -> Iterator[Explainer]:
        if self.theirs.data is None or self.theirs.feature_perturbation != "interventional":
            yield TreeSHAP()
        elif isinstance(model, TreeModel) and model.players is not None:
            rows = model.players.rows_behind(self.theirs.data, torch.cat([reference, x]))
            yield TreeSHAP(reference[:100] if rows is None else rows)

    def prepare(self, model: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        prepared: Any = super().prepare(model, x, target, reference)
        if not self.genuine or (trees := trees_of(model)) is None or (twin := tree_twin(prepared)) is None:
            return prepared
        # shap has its own reading of some libraries' comparisons, which shows only on a threshold, a blank or a level.
        rows = _on_thresholds(trees, model.schema, reference)
        classes = torch.arange(len(rows)) % model.task.outputs
        ours, theirs = (explainer.explain(model, rows, classes) for explainer in (twin, prepared))
        return replace(prepared, proved=bool((ours - theirs).abs().max() <= 1e-5 * ours.abs().max()))


def shap_tree_adopter(explainer: Any) -> type[Explainer] | None:
    bases = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(explainer).__mro__}
    return _ShapTree if ("shap", "TreeExplainer") in bases else None


def tree_twin(explainer: Explainer, *, exact: bool = False) -> TreeSHAP | None:
    """The `TreeSHAP` that moves as the explainer does. An `exact` one equals it everywhere, so proofs carry over."""
    if isinstance(explainer, TreeSHAP):
        own = explainer.approximation()
        return None if exact and own is not explainer else own
    if not isinstance(explainer, BlackBox) or (exact and not (isinstance(explainer, _ShapTree) and explainer.proved)):
        return None
    likeness = explainer.behaviour.likeness
    return tree_twin(likeness.explainer) if likeness is not None and likeness.close else None


def _on_thresholds(trees: Ensemble, schema: Schema, reference: Tensor) -> Tensor:
    """Rows like the reference's, with every level and blank, and with numbers on a threshold or just above it."""
    random = np.random.default_rng(0)
    count = max([_ROWS_ON_THRESHOLDS, *(len(levels) + 1 for levels in schema.levels.values())])
    rows = reference.cpu().double().numpy()[random.integers(len(reference), size=count)]
    for column, edges in enumerate(trees.edges):
        if column in schema.levels:
            rows[:-1, column] = np.arange(count - 1) % len(schema.levels[column])
        elif len(edges := edges[np.abs(edges) < 1e30]):
            near = edges[np.searchsorted(edges, rows[:, column]).clip(max=len(edges) - 1)]
            rows[:, column] = np.where(random.random(count) < 0.5, near, np.nextafter(near, np.inf))
    rows[-1, sorted(schema.blanks)] = np.nan
    return torch.from_numpy(rows).to(reference)
