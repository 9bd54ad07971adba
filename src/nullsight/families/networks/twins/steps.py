"""scikit-learn's preprocessing steps as modules."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.linalg import block_diag
from torch import nn

from nullsight.errors import InputError
from nullsight.families.networks.twins.blocks import Apply, Branches, Fill, Select, Standardise, dense, linear
from nullsight.families.tables.estimators import IMPUTERS
from nullsight.families.tables.pipelines import ENCODERS, branches, flatten, imputed_columns, sklearn_name

_PROJECTIONS = (
    *("PCA", "IncrementalPCA", "TruncatedSVD", "FastICA", "FactorAnalysis", "LinearDiscriminantAnalysis"),
    *("GaussianRandomProjection", "SparseRandomProjection", "PLSRegression"),
)
_FUNCTIONS = {np.log1p: torch.log1p, np.log: torch.log, np.sqrt: torch.sqrt, np.tanh: torch.tanh}


def as_input(step: Any, columns: Sequence[np.ndarray]) -> Any:
    """Columns as the kind of table that `step` was fitted on."""
    if (names := getattr(step, "feature_names_in_", None)) is not None:
        return pd.DataFrame(
            {name: pd.Series(column, dtype=column.dtype) for name, column in zip(names, columns, strict=True)}
        )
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
    match sklearn_name(step):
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
    raise InputError(f"The pipeline's {type(step).__name__} has no differentiable copy.")


@dataclass(frozen=True)
class Wire:
    """A column between two steps, as slots: one for each of its `values` if it is a category, and else its number.

    A number that may be `blank` has a second slot, which says so. An `ignored` column has none.
    """

    values: np.ndarray | None = None
    blank: bool = False
    ignored: bool = False

    @property
    def width(self) -> int:
        return 0 if self.ignored else 1 + self.blank if self.values is None else len(self.values)


Converted = tuple[list[nn.Module], list[Wire]]


def convert(steps: Sequence[Any], wires: list[Wire]) -> Converted:
    """The modules for `steps`, and the columns that they put out."""
    modules: list[nn.Module] = []
    for step in steps:
        more, wires = _step(step, wires)
        modules += more
    return modules, wires


def as_numbers(wires: Sequence[Wire]) -> list[nn.Module]:
    """Turns the slots of categories back into their values, for a step that takes numbers."""
    if all(wire == Wire() for wire in wires if wire.values is None):
        if all(wire.values is None for wire in wires):
            return []
        blocks = [[1.0] if wire.values is None else pd.to_numeric(wire.values, errors="coerce") for wire in wires]
        if all(np.isfinite(block).all() for block in blocks):
            return [linear(block_diag(*blocks))]
    raise InputError("A blank or a category reaches a step of the pipeline that takes numbers.")


def _step(step: Any, wires: list[Wire]) -> Converted:
    name = sklearn_name(step)
    if name in ("ColumnTransformer", "FeatureUnion"):
        return _branch(step, wires)
    if name in ENCODERS:
        return _encode(step, wires)
    if name in IMPUTERS:
        return _impute(step, wires)
    if name and hasattr(step, "get_support"):
        return _select(step.get_support(indices=True), wires)
    modules = convert_numeric(step)
    width = modules[0].out_features if isinstance(modules[0], nn.Linear) else len(wires)
    return [*as_numbers(wires), *modules], [Wire()] * width


def _select(columns: Sequence[int], wires: list[Wire]) -> Converted:
    edges = np.cumsum([0, *(wire.width for wire in wires)])
    index = [position for column in columns for position in range(edges[column], edges[column + 1])]
    return [] if index == list(range(edges[-1])) else [Select(index)], [wires[column] for column in columns]


def _branch(step: Any, wires: list[Wire]) -> Converted:
    parts, joined = Branches(), list[Wire]()
    for name, transformer, columns in branches(step):
        select, chosen = _select(columns, wires)
        modules, chosen = convert(flatten(transformer), chosen)
        if name in (step.transformer_weights or {}):
            modules += [*as_numbers(chosen), Standardise(None, 1 / step.transformer_weights[name])]
            chosen = [Wire()] * len(chosen)
        parts.append(nn.Sequential(*select, *modules))
        joined += chosen
    return [parts], joined


def _encode(step: Any, wires: list[Wire]) -> Converted:
    levels = [wire.values for wire in wires if wire.values is not None]
    if len(levels) < len(wires):
        raise InputError(f"The pipeline's {type(step).__name__} encodes numbers, so its output jumps as they move.")
    # The encoder itself says what each category becomes, whatever it drops, merges, ignores or learnt.
    tables = []
    for column, values in enumerate(levels):
        rows = [values if other == column else theirs[:1].repeat(len(values)) for other, theirs in enumerate(levels)]
        tables.append(dense(step.transform(as_input(step, rows))))
    owned = [np.ptp(table, axis=0) != 0 for table in tables]
    weight = np.vstack([np.where(mine, table, 0) for mine, table in zip(owned, tables, strict=True)]).T
    return [linear(weight, np.where(np.any(owned, axis=0), 0, tables[0][0]))], [Wire()] * len(weight)


def _impute(step: Any, wires: list[Wire]) -> Converted:
    kept, flagged = imputed_columns(step, len(wires)), list(getattr(step.indicator_, "features_", ()))
    marker, simple = step.missing_values, type(step).__name__ == "SimpleImputer"
    if not pd.isna(marker):
        return _impute_marker(step, wires, kept, plain=simple and not flagged)
    # For each column, which of its slots mean that it is blank.
    blanks = [np.arange(wire.width) > 0 if wire.values is None else _is_blank(wire.values, marker) for wire in wires]
    if not any(blank.any() for blank in blanks):
        modules, wires = _select(kept, wires)
        return [*modules, *[nn.ZeroPad1d((0, len(flagged)))] * bool(flagged)], [*wires, *[Wire()] * len(flagged)]
    if not simple:
        raise InputError(f"The pipeline's {type(step).__name__} fills blanks from other columns.")
    edges = np.cumsum([0, *map(len, blanks)])
    slots = [np.eye(len(blank), edges[-1], start) for blank, start in zip(blanks, edges, strict=False)]
    rows, filled = [], []
    for column in kept:
        values, blank, statistic = wires[column].values, blanks[column], step.statistics_[column]
        rows.append(
            np.where(blank, statistic, 1).astype(float)[None] @ slots[column] if values is None else slots[column]
        )
        filled.append(Wire(None if values is None else np.where(blank, np.array(statistic, values.dtype), values)))
    rows += [blanks[column][None] @ slots[column] for column in flagged]
    return [linear(np.vstack(rows))], [*filled, *[Wire()] * len(flagged)]


def _is_blank(values: np.ndarray, marker: Any) -> np.ndarray:
    """An imputer of NaN leaves None as it is, and one of None leaves NaN."""
    return pd.isna(values) & [marker is pd.NA or (value is None) == (marker is None) for value in values]


def _impute_marker(step: Any, wires: list[Wire], kept: list[int], *, plain: bool) -> Converted:
    """For an imputer of a placeholder, such as −1."""
    if not plain or any(wire.width != 1 or wire.values is not None for wire in wires):
        raise InputError(f"The pipeline's {type(step).__name__} treats {step.missing_values!r} as missing.")
    modules, wires = _select(kept, wires)
    return [*modules, Fill(step.missing_values, step.statistics_[kept])], wires
