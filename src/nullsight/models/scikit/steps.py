"""scikit-learn's preprocessing steps as modules.

Steps are recognised by class name, which spares importing most of scikit-learn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import nn

from nullsight.errors import InputError
from nullsight.models.scikit.blocks import Apply, Branches, Fill, Select, Standardise, dense, linear

# For each column between two steps: which of the user's columns it still is, or None once it has been changed.
Origins = Sequence[int | None]

_ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
_IMPUTERS = ("SimpleImputer", "KNNImputer", "IterativeImputer")
_PROJECTIONS = (
    *("PCA", "IncrementalPCA", "TruncatedSVD", "FastICA", "FactorAnalysis", "LinearDiscriminantAnalysis"),
    *("GaussianRandomProjection", "SparseRandomProjection", "PLSRegression"),
)
_FUNCTIONS = {np.log1p: torch.log1p, np.log: torch.log, np.sqrt: torch.sqrt, np.tanh: torch.tanh}


def flatten(step: Any) -> list[Any]:
    """The steps that really run, from inside pipelines, searches and frozen estimators."""
    if step is None or isinstance(step, str):
        return []
    if type(step).__name__ == "FrozenEstimator":
        return flatten(step.estimator)
    if hasattr(step, "best_estimator_"):
        return flatten(step.best_estimator_)
    if hasattr(step, "steps"):
        return [inner for _, each in step.steps for inner in flatten(each)]
    return [] if type(step).__name__ == "FunctionTransformer" and step.func is None else [step]


def branches(step: Any) -> list[tuple[str, Any, list[int]]]:
    """The name, transformer and input columns of each branch of a ColumnTransformer or FeatureUnion."""
    if type(step).__name__ == "FeatureUnion":
        found = [(name, each, list(range(step.n_features_in_))) for name, each in step.transformer_list]
    else:
        found = [(name, each, step._transformer_to_input_indices[name]) for name, each, _ in step.transformers_]
    return [(name, each, columns) for name, each, columns in found if each != "drop" and len(columns)]


def as_input(step: Any, columns: Sequence[np.ndarray]) -> Any:
    """Columns as the kind of table that `step` was fitted on."""
    if (names := getattr(step, "feature_names_in_", None)) is not None:
        import pandas as pd

        return pd.DataFrame(dict(zip(names, columns, strict=True)))
    numeric = all(column.dtype.kind in "fiub" for column in columns)
    return np.column_stack([column if numeric else column.astype(object) for column in columns])


def _measure_projection(step: Any) -> nn.Linear:
    # The map is affine, so any stride is exact, and a long one is not lost beside a large mean.
    width, stride = step.n_features_in_, 2.0**30
    bias = dense(step.transform(as_input(step, list(np.zeros((width, 1))))))
    blocks = (stride * np.eye(min(1024, width - start), width, start) for start in range(0, width, 1024))
    moved = np.vstack([dense(step.transform(as_input(step, list(block.T)))) for block in blocks])
    return linear((moved - bias).T / stride, bias)


def convert_numeric(step: Any) -> list[nn.Module]:
    """A step that takes numbers and changes them."""
    match type(step).__name__:
        case "StandardScaler":
            return [Standardise(step.mean_ if step.with_mean else None, step.scale_)]
        case "RobustScaler":
            return [Standardise(step.center_, step.scale_)]
        case "MinMaxScaler":
            clip = [nn.Hardtanh(step.feature_range[0], step.feature_range[1])] if step.clip else []
            return [Standardise(-dense(step.min_) / step.scale_, 1 / dense(step.scale_)), *clip]
        case "MaxAbsScaler":
            return [Standardise(None, step.scale_), *([nn.Hardtanh()] if getattr(step, "clip", False) else [])]
        case "Normalizer":
            return [Apply(partial(nn.functional.normalize, p={"l1": 1, "l2": 2, "max": np.inf}[step.norm]))]
        case "FunctionTransformer" if step.func in _FUNCTIONS:
            return [Apply(_FUNCTIONS[step.func])]
        case name if name in _PROJECTIONS:
            return [_measure_projection(step)]
    raise InputError(
        f"The pipeline has a {type(step).__name__} step, which has no differentiable copy here. Scalers, PCA, "
        "imputers, feature selectors, category encoders and ColumnTransformer do. Audit the steps after it, on its "
        "output."
    )


@dataclass
class Converter:
    """Converts steps in order, and collects the `levels` of the user's columns that reach a category encoder.

    Until then such a column travels one-hot, as `Adapted` passes it in. `unused` columns do not travel at all.
    """

    levels: dict[int | None, np.ndarray] = field(default_factory=dict)
    unused: frozenset[int] = frozenset()

    def convert(self, steps: Sequence[Any], origins: Origins) -> tuple[list[nn.Module], Origins]:
        """The modules for `steps`, and the origins of the columns that they put out."""
        modules: list[nn.Module] = []
        for step in steps:
            more, origins = self._step(step, origins)
            modules += more
        return modules, origins

    def as_numbers(self, origins: Origins) -> list[nn.Module]:
        """Turns one-hot columns back into their values, for a column that is used both ways."""
        if not any(origin in self.levels for origin in origins):
            return []
        return [linear(block_diag(*(dense(self.levels.get(origin, [1.0])) for origin in origins)))]

    def _widths(self, origins: Origins) -> list[int]:
        return [0 if origin in self.unused else len(self.levels.get(origin, [0])) for origin in origins]

    def _select(self, columns: Sequence[int], origins: Origins) -> tuple[list[nn.Module], Origins]:
        edges = np.cumsum([0, *self._widths(origins)])
        index = [position for column in columns for position in range(edges[column], edges[column + 1])]
        return [] if index == list(range(edges[-1])) else [Select(index)], [origins[column] for column in columns]

    def _step(self, step: Any, origins: Origins) -> tuple[list[nn.Module], Origins]:
        name = type(step).__name__
        if name in ("ColumnTransformer", "FeatureUnion"):
            return self._branch(step, origins)
        if name in _ENCODERS:
            return self._encode(step, origins)
        if name in _IMPUTERS:
            return self._impute(step, origins)
        if hasattr(step, "get_support"):
            return self._select(step.get_support(indices=True), origins)
        modules = convert_numeric(step)
        width = modules[0].out_features if isinstance(modules[0], nn.Linear) else len(origins)
        return [*self.as_numbers(origins), *modules], [None] * width

    def _branch(self, step: Any, origins: Origins) -> tuple[list[nn.Module], Origins]:
        parts, joined = Branches(), list[int | None]()
        for name, transformer, columns in branches(step):
            select, chosen = self._select(columns, origins)
            modules, chosen = self.convert(flatten(transformer), chosen)
            if name in (step.transformer_weights or {}):
                modules += [*self.as_numbers(chosen), Standardise(None, 1 / step.transformer_weights[name])]
                chosen = [None] * len(chosen)
            parts.append(nn.Sequential(*select, *modules))
            joined += chosen
        return [parts], joined

    def _encode(self, step: Any, origins: Origins) -> tuple[list[nn.Module], Origins]:
        if None in origins:
            raise InputError(
                f"The pipeline's {type(step).__name__} encodes columns that earlier steps have computed, so its "
                "output jumps as the inputs move. Audit the steps after it, on its output."
            )
        levels = [self.levels.setdefault(*pair) for pair in zip(origins, step.categories_, strict=True)]
        # The encoder itself says what each category becomes, whatever it drops, merges or learnt.
        tables = []
        for column, values in enumerate(levels):
            rows = [values if other == column else each[:1].repeat(len(values)) for other, each in enumerate(levels)]
            tables.append(dense(step.transform(as_input(step, rows))))
        owned = [np.ptp(table, axis=0) != 0 for table in tables]
        weight = np.vstack([np.where(mine, table, 0) for mine, table in zip(owned, tables, strict=True)]).T
        return [linear(weight, np.where(np.any(owned, axis=0), 0, tables[0][0]))], [None] * len(weight)

    def _impute(self, step: Any, origins: Origins) -> tuple[list[nn.Module], Origins]:
        # Inputs never hold NaN, so an imputer only drops columns that were empty, and adds indicators that are 0.
        names = list(getattr(step, "feature_names_in_", [f"x{column}" for column in range(len(origins))]))
        out = step.get_feature_names_out(names)
        kept = [names.index(name) for name in out if name in names]
        modules, origins = self._select(kept, origins)
        marker, added = step.missing_values, len(out) - len(kept)
        if isinstance(marker, int | float | np.number) and not np.isnan(marker):
            if added or type(step).__name__ != "SimpleImputer":
                raise InputError(
                    f"The pipeline's {type(step).__name__} treats {marker} as missing, which only a SimpleImputer "
                    "without indicators may. Audit the steps after it, on its output."
                )
            markers = dense([np.nan if origin in self.levels else marker for origin in origins])
            widths = self._widths(origins)
            modules.append(Fill(np.repeat(markers, widths), np.repeat(step.statistics_[kept], widths)))
        return [*modules, *([nn.ZeroPad1d((0, added))] if added else [])], [*origins, *[None] * added]
