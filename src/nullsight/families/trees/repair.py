"""Repairing a tree ensemble: keep the splits, and refit the leaves."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.case import AttackSpec, make_case
from nullsight.core.inputs import thinned
from nullsight.core.models.model import Model
from nullsight.core.models.opening import open_model
from nullsight.core.schema import Schema
from nullsight.defences.repair.method import Aim, Method
from nullsight.errors import InputError
from nullsight.families.tables.pipelines import flatten
from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.model import TreeModel, trees_of
from nullsight.families.trees.readers import reader_for

# The least and the greatest share of a row's reasons that a training edit touches.
_EDITED = (0.15, 0.85)
# In a broad repair, a change that follows its own facts weighs this much beside a fault.
_BROAD = 0.5
# A named direction is checked along the whole column from so many rows.
_ROWS_SWEPT = 20


class Refit(Method):
    """It steadies path-dependent TreeSHAP. Other explainers read the same leaves, and are judged afresh."""

    name = "the leaves were refitted"
    strengths = (1.0, 4.0, 12.0, 25.0, 50.0, 100.0, 250.0)
    # The forecast takes the model's noise for signal, so it ran well above the true loss on credit tables.
    auc_cost = 0.004
    aims_at_faults = True

    def applies(self, model: Model, spec: AttackSpec) -> bool:
        return trees_of(model) is not None

    def prepare(self, model: Model, spec: AttackSpec, x: Tensor, aim: Aim) -> Callable[[float], Any]:
        import cloudpickle

        from nullsight.families.trees.constraints import LeafConstraints
        from nullsight.families.trees.refit import Penalty, refit_leaves

        assert isinstance(model, TreeModel)
        assert model.trees is not None
        assert model.original is not None
        trees, subject, reference = model.trees, model.original.subject, x.cpu().double().numpy()
        final = flatten(subject)[-1]
        reader: Any = reader_for(final)
        classifies = not model.task.regressor
        declared = dict.fromkeys(reader.describe(final).monotone, 0)
        declared |= {
            player: aim.monotone[at] for player, at in enumerate(trees.column_of.tolist()) if at in aim.monotone
        }
        constraints = LeafConstraints.of(trees, classifies=classifies, declared=declared)
        case = make_case(model, spec, x[:1], None, torch.arange(1))
        reasons = case.goal.reason_of(case.state)[0].cpu() if case.lists_columns else torch.arange(x.shape[1])

        def edit(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
            """Each row keeps a share of its reasons as they are, so that what spills over onto them shows."""
            clean, (draws, lots) = torch.from_numpy(rows).to(x), torch.from_numpy(random.random((2, *rows.shape))).to(x)
            free = lots[:, spec.space.units][:, reasons] < torch.from_numpy(
                random.uniform(*_EDITED, (len(rows), 1))
            ).to(x)
            space = spec.space.restricted(torch.stack([free, free], 1))
            return space.sample(clean, 2 * draws - 1).cpu().double().numpy()

        def build(strength: float) -> Any:
            penalty = Penalty(strength, reasons, _BROAD * aim.broad)
            fitted = refit_leaves(trees, reference, edit, penalty, constraints, classifies=classifies, seed=spec.seed)
            changed = reader.with_leaves(final, np.split(fitted.value, trees.roots[1:]))
            # A tree library pickles a model in its own file format, so this is the model as it will be loaded.
            reloaded = cloudpickle.loads(cloudpickle.dumps(changed))
            # The copy of a pipeline takes the new estimator wherever the original holds the old one.
            repaired = copy.deepcopy(subject, {id(final): reloaded})
            _check_reloaded(repaired, model, fitted, x)
            _check_directions(fitted, reference, aim.monotone, model.schema)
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


def _check_directions(trees: Ensemble, reference: np.ndarray, monotone: Mapping[int, int], schema: Schema) -> None:
    """Leaves can be ordered only where the trees split on the column itself, and not on its one-hot bins."""
    from nullsight.families.trees.walking import raw_outputs

    for column, sign in monotone.items():
        values, rows = np.append(trees.edges[column], np.inf), thinned(reference, _ROWS_SWEPT)
        swept = rows.repeat(len(values), 0)
        swept[:, column] = np.tile(values, len(rows))
        if (sign * np.diff(raw_outputs(trees, swept)[:, -1].reshape(len(rows), -1)) < -trees.rounding[0]).any():
            raise InputError(
                f"The model cannot be made monotone in {schema.label(column)!r}, as its steps split it up."
            )
