"""Which of the user's columns each feature of a pipeline comes from, and whether it is monotone in it.

Steps are recognised by class name, which spares importing most of scikit-learn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nullsight.trees.readers.base import UnreadableError

# XGBoost and scikit-learn refuse what float32 cannot hold.
LARGEST = float(np.finfo(np.float32).max)
_MONOTONE = (
    *("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler"),
    *("QuantileTransformer", "PowerTransformer", "Binarizer"),
)
_FUNCTIONS = (np.exp, np.expm1, np.tanh, np.arctan, np.arcsinh, np.cbrt, np.negative, np.floor, np.ceil, np.sign)
# Functions that are monotone from a least value on, and blank below it.
_DOMAINS = {np.log: 0.0, np.log2: 0.0, np.log10: 0.0, np.sqrt: 0.0, np.log1p: -1.0}
_ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")


@dataclass(frozen=True)
class Source:
    """Where a feature comes from: a `column`, with `levels` or of numbers.

    A feature of a number is monotone between the `breaks`, which are values of the column. Or it is `stepped`: one of
    several that take few values, and that together tell intervals of the column apart. `plain` says that it still is
    the column's own value, and `floor` is the least value that the column may have.
    """

    column: int
    levels: bool = False
    plain: bool = True
    stepped: bool = False
    breaks: tuple[float, ...] = ()
    floor: float = -LARGEST


def flatten(step: Any) -> list[Any]:
    """The steps that run in a prediction, from inside pipelines, searches and frozen estimators."""
    if step is None or isinstance(step, str) or hasattr(step, "fit_resample"):
        return []
    if type(step).__name__ == "FrozenEstimator":
        return flatten(step.estimator)
    if hasattr(step, "best_estimator_"):
        return flatten(step.best_estimator_)
    return [inner for _, each in step.steps for inner in flatten(each)] if hasattr(step, "steps") else [step]


def branches(step: Any) -> list[tuple[str, Any, list[int]]]:
    """The name, transformer and input columns of each branch of a ColumnTransformer or FeatureUnion."""
    if type(step).__name__ == "FeatureUnion":
        found = [(name, each, list(range(step.n_features_in_))) for name, each in step.transformer_list]
    else:
        found = [(name, each, step._transformer_to_input_indices[name]) for name, each, _ in step.transformers_]
    return [(name, each, columns) for name, each, columns in found if each != "drop" and len(columns)]


def transform(steps: Sequence[Any], table: Any) -> Any:
    """What the last estimator is given."""
    for step in steps:
        table = step.transform(table)
    return table


def trace(steps: Sequence[Any], sources: list[Source]) -> list[Source]:
    """The sources of what `steps` put out, from those of what they take."""
    for step in steps:
        sources = _trace_step(step, sources)
    return sources


def _trace_step(step: Any, sources: list[Source]) -> list[Source]:
    name = type(step).__name__
    changed = [replace(source, plain=False) for source in sources]
    if not type(step).__module__.startswith("sklearn."):
        raise UnreadableError(f"its {name} step is not one of scikit-learn's, and may do anything to a row")
    if name in ("ColumnTransformer", "FeatureUnion"):
        found = []
        for branch, transformer, columns in branches(step):
            made = trace(flatten(transformer), [sources[column] for column in columns])
            found += (
                [replace(each, plain=False) for each in made] if branch in (step.transformer_weights or {}) else made
            )
        return _kept(found, sources, name)
    if hasattr(step, "get_support"):
        return _kept([sources[at] for at in step.get_support(indices=True)], sources, name)
    if name == "FunctionTransformer" and step.func is None:
        return sources
    if name == "PowerTransformer" and step.method == "box-cox":
        tiny = float(np.finfo(np.float32).tiny)
        return [replace(_broken(source, tiny, name), plain=False, floor=tiny) for source in sources]
    if name in _MONOTONE or (name == "FunctionTransformer" and step.func in _FUNCTIONS):
        return changed
    if name == "FunctionTransformer" and step.func in _DOMAINS:
        return [replace(_broken(source, _DOMAINS[step.func], name), plain=False) for source in sources]
    if name in ("SimpleImputer", "MissingIndicator"):
        marker = step.missing_values
        if isinstance(marker, int | float | np.number) and not np.isnan(marker):
            sources = [_broken(source, float(marker), name) for source in sources]
        indicator = step if name == "MissingIndicator" else step.indicator_
        flags = [replace(sources[at], plain=False) for at in ([] if indicator is None else indicator.features_)]
        if step is indicator:
            return flags
        names = _input_names(step)
        kept = step.get_feature_names_out(names)
        return [sources[names.index(each)] for each in kept[: len(kept) - len(flags)]] + flags
    if name == "KBinsDiscretizer":
        if step.encode == "ordinal":
            return changed
        return [
            replace(each, stepped=True) for each, bins in zip(changed, step.n_bins_, strict=True) for _ in range(bins)
        ]
    if name in _ENCODERS:
        if not all(source.levels for source in sources):
            raise UnreadableError(f"its {name} encodes a column of numbers")
        return [each for each, width in zip(changed, _encoded_widths(step), strict=True) for _ in range(width)]
    raise UnreadableError(f"its {name} step is not known to make each feature from one column, in order")


def _broken(source: Source, at: float, name: str) -> Source:
    """A feature that jumps at one value."""
    if not source.levels and not source.plain:
        raise UnreadableError(f"its {name} step jumps at {at:g} in a column that earlier steps have changed")
    return replace(source, breaks=(*source.breaks, at))


def _kept(found: list[Source], sources: list[Source], name: str) -> list[Source]:
    if any(each.stepped and not each.levels for each in sources):
        raise UnreadableError(f"its {name} step selects among one-hot bins")
    return found


def _input_names(step: Any) -> list[str]:
    return list(getattr(step, "feature_names_in_", [f"x{at}" for at in range(step.n_features_in_)]))


def _encoded_widths(step: Any) -> list[int]:
    if type(step).__name__ == "OneHotEncoder":
        return step._n_features_outs
    return [len(step.get_feature_names_out()) // step.n_features_in_] * step.n_features_in_
