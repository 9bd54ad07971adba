"""Scorecards, EBMs and other models that are sums of stepwise terms."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from nullsight.core.inputs import thinned
from nullsight.core.models.adapted import Adapted
from nullsight.core.models.adapter import Adapter, Data
from nullsight.core.models.cache import Cache
from nullsight.core.models.links import SCORES_ONLY
from nullsight.core.models.model import Model, evaluate
from nullsight.errors import Caution
from nullsight.families.tables.adapter import original_of, queried
from nullsight.families.tables.opening import schema_of
from nullsight.families.tables.pipelines import flatten
from nullsight.families.trees.ensemble import Ensemble, InverseLink

if TYPE_CHECKING:
    from nullsight.families.trees.additive.terms import Additive

_UNREAD = Caution("The model's bins could not be read exactly, so it is searched by queries, with no proofs.")
_BINNERS = ("BinningProcess", "KBinsDiscretizer")
# The intercept is what the terms leave of the model's own outputs for so many rows.
_ROWS_COMPARED = 64


@dataclass(frozen=True, eq=False)
class BinnedModel(Model):
    """A queried model, with the `Additive` that was read of it."""

    terms: Any = None


@dataclass(frozen=True, eq=False)
class StepwiseModel(BinnedModel):
    """Its one output is `intercept` plus terms that are all looked up in tables."""

    intercept: float = 0.0
    tree_cache: Cache = field(default_factory=Cache, repr=False)

    @property
    def trees(self) -> Ensemble:
        return self.tree_cache("trees", self._as_trees)

    def _as_trees(self) -> Ensemble:
        from nullsight.families.trees.additive.ensemble import as_ensemble

        link: InverseLink = "identity" if self.task.regressor or self.task.link in SCORES_ONLY else "logistic"
        tables = [self.terms.tables[term] for term in range(self.terms.count)]
        return replace(as_ensemble(tables, self.schema.width, link), base=np.array([self.intercept]))


class Stepwise(Adapter):
    def describe(self, subject: Any) -> Adapted | None:
        if not _is_binned(subject):
            return None
        from nullsight.families.tables.estimators import describe_estimator, readers
        from nullsight.families.trees.additive.readers import is_ebm, is_scorecard
        from nullsight.families.trees.preprocessing import is_binning_process

        described, steps = describe_estimator(subject), flatten(subject)
        if is_scorecard(final := steps[-1]):
            own, steps = describe_estimator(final.estimator_), [*steps[:-1], final.binning_process_]
            described = described.changed(task=own.task, link=own.link, class_names=own.class_names)
        if is_binning_process(steps[0]):
            names = list(steps[0].variable_names)
            described = described.changed(feature_names=names, columns=names, input_shape=[len(names)])
        columns, levels = described.columns or (), dict[Any, Any]()
        for step, origins in readers(steps, range(len(columns))):
            known = _ebm_levels(step) if is_ebm(step) else _binned_levels(step) if is_binning_process(step) else {}
            levels |= {
                columns[origin]: known[at] for at, origin in enumerate(origins) if at in known and origin is not None
            }
        return described.changed(categories=described.categories | levels if described.feature_names else {})

    def open(self, described: nn.Module, data: Data) -> Model | None:
        if not isinstance(described, Adapted) or not _is_binned(described.original):
            return None
        from nullsight.families.tables.agreement import find_mismatch
        from nullsight.families.trees.additive.terms import additive_of

        schema = schema_of(data, described.expected(every_column=data.every_column))
        model, x = queried(described, original_of(described, schema), data), schema.encode(data.inputs)
        if (terms := additive_of(model, x)) is None:
            return model
        schema = replace(schema, interactions=terms.reading.interactions)
        model = replace(model, schema=schema).extended(BinnedModel, terms=terms)
        if not (terms.stepwise and terms.reading.adds_up) or model.task.outputs > 1:
            return model
        rows = thinned(x, _ROWS_COMPARED)
        rest = evaluate(model, rows).cpu().numpy() - terms.values(rows.cpu().numpy()).sum(2)
        intercept = float(np.median(rest))
        looked_up = replace(model, module=_Sum(terms, intercept), white_box=True)
        looked_up = looked_up.extended(StepwiseModel, intercept=intercept)
        if find_mismatch(looked_up, data.tables) is None:
            return looked_up
        # Tables that do not give the model's own predictions must not be the ground of a proof.
        unread = replace(terms, reading=replace(terms.reading, cuts={}))
        return replace(model, terms=unread, notes=(*model.notes, _UNREAD))


class _Sum(nn.Module):
    def __init__(self, terms: Additive, intercept: float) -> None:
        super().__init__()
        self.terms, self.intercept = terms, intercept

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self.terms.values(x.detach().cpu().double().numpy()).sum(2) + self.intercept).to(
            x.device
        )


def _is_binned(subject: Any) -> bool:
    """Whether it is an EBM or a scorecard, or a linear model behind steps of which one bins."""
    if not hasattr(subject, "get_params") or not (steps := flatten(subject)):
        return False
    from nullsight.families.trees.additive.readers import is_ebm, is_linear, is_scorecard

    parts = {type(part).__name__ for part in subject.get_params().values()}
    return is_ebm(steps[-1]) or is_scorecard(steps[-1]) or (is_linear(steps[-1]) and not parts.isdisjoint(_BINNERS))


def _ebm_levels(ebm: Any) -> dict[int, list[Any]]:
    """An EBM keeps every category as text, also a number or a truth value."""
    levels = {column: list(bins[0]) for column, bins in enumerate(ebm.bins_) if bins and isinstance(bins[0], dict)}
    for column, names in levels.items():
        if set(names) <= {"False", "True"}:
            levels[column] = [name == "True" for name in names]
        elif all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", name) for name in names):
            levels[column] = list(map(json.loads, names))
    return levels


def _binned_levels(process: Any) -> dict[int, list[Any]]:
    binnings = map(process.get_binned_variable, process.variable_names)
    return {
        at: [level for group in binning.splits for level in np.asarray(group, object).tolist()]
        for at, binning in enumerate(binnings)
        if getattr(binning, "dtype", "") == "categorical"
    }


def terms_fingerprint(described: nn.Module, model: Model | None) -> list[Any] | None:
    """A stepwise model has no weights, and is identified by its tables."""
    if not isinstance(model, StepwiseModel):
        return None
    parts = (part for table in model.terms.tables.values() for part in (*table.cuts, table.values))
    return [round(model.intercept, 6), *(torch.from_numpy(np.array(part, np.float32)) for part in parts)]
