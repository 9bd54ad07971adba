"""Repairing a tree ensemble: keep the splits, and refit the leaves."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.case import AttackSpec
from nullsight.core.models.model import Model
from nullsight.core.models.opening import open_model
from nullsight.defences.repair.method import Method
from nullsight.errors import InputError
from nullsight.families.tables.pipelines import flatten
from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.model import TreeModel, trees_of
from nullsight.families.trees.readers import reader_for


class Refit(Method):
    """It steadies path-dependent TreeSHAP. Other explainers read the same leaves, and are judged afresh."""

    name = "the leaves were refitted"
    strengths = (0.15, 0.4, 1.0, 2.0, 4.0, 8.0, 20.0, 50.0)
    # The forecast takes the model's noise for signal, so it ran well above the true loss on credit tables.
    auc_cost = 0.0075

    def applies(self, model: Model, spec: AttackSpec) -> bool:
        return trees_of(model) is not None

    def prepare(self, model: Model, spec: AttackSpec, x: Tensor) -> Callable[[float], Any]:
        import cloudpickle

        from nullsight.families.trees.constraints import LeafConstraints
        from nullsight.families.trees.refit import refit_leaves

        assert isinstance(model, TreeModel)
        assert model.trees is not None
        assert model.original is not None
        trees, subject, reference = model.trees, model.original.subject, x.cpu().double().numpy()
        final = flatten(subject)[-1]
        reader: Any = reader_for(final)
        classifies = not model.task.regressor
        constraints = LeafConstraints.of(trees, classifies=classifies, declared=reader.describe(final).monotone)

        def edit(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
            draws = torch.from_numpy(random.uniform(-1, 1, rows.shape))
            return spec.space.sample(torch.from_numpy(rows).to(x), draws.to(x)).cpu().double().numpy()

        def build(strength: float) -> Any:
            fitted = refit_leaves(trees, reference, edit, strength, constraints, classifies=classifies, seed=spec.seed)
            changed = reader.with_leaves(final, np.split(fitted.value, trees.roots[1:]))
            # A tree library pickles a model in its own file format, so this is the model as it will be loaded.
            reloaded = cloudpickle.loads(cloudpickle.dumps(changed))
            # The copy of a pipeline takes the new estimator wherever the original holds the old one.
            repaired = copy.deepcopy(subject, {id(final): reloaded})
            _check_reloaded(repaired, model, fitted, x)
            return repaired

        return build


def _check_reloaded(repaired: Any, original: TreeModel, fitted: Ensemble, x: Tensor) -> None:
    """Opening a model compares its predictions, decisions and SHAP values with those of its own library."""
    schema: Any = original.schema
    rows = schema.decode(torch.cat([schema.specimens(x[0]), x]))
    with open_model(repaired, rows) as (model, _):
        trees, fault = trees_of(model), ""
    if trees is None:
        fault = " ".join(model.notes)
    elif trees.value.shape != fitted.value.shape or not np.allclose(trees.value, fitted.value, rtol=1e-6, atol=1e-12):
        fault = "Its leaves are not those that were fitted."
    elif isinstance(model, TreeModel) and model.batch_dependent > original.batch_dependent:
        fault = "Its library's SHAP values have come to depend on the batch."
    if fault:
        raise InputError(f"The repaired model did not survive being saved and loaded, so it is not returned. {fault}")
