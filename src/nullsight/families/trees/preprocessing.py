"""Which of the user's columns each feature of a pipeline comes from, and whether it is monotone in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nullsight.families.tables.pipelines import ENCODERS, branches, flatten, imputed_columns, sklearn_name
from nullsight.families.trees.readers.base import UnreadableError

# XGBoost and scikit-learn refuse what float32 cannot hold.
LARGEST = float(np.finfo(np.float32).max)
_MONOTONE = (
    *("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler"),
    *("QuantileTransformer", "PowerTransformer", "Binarizer"),
)
_FUNCTIONS = (np.exp, np.expm1, np.tanh, np.arctan, np.arcsinh, np.cbrt, np.negative, np.floor, np.ceil, np.sign)
# Functions that are monotone from a least value on, and blank below it.
_DOMAINS = {np.log: 0.0, np.log2: 0.0, np.log10: 0.0, np.sqrt: 0.0, np.log1p: -1.0}


@dataclass(frozen=True)
class Source:
    """Where a feature comes from: a `column`, with `levels` or of numbers.

    A feature of a number is monotone between the `breaks`, which are values of the column. Or it is `stepped`: one of
    several that take few values, and that together tell intervals of the column apart. `plain` says that it still is
    the column's own value, and the column's values lie between `floor` and `ceiling`. If it has `cuts`, it is
    constant from each of those values of the column up to the next.
    """

    column: int
    levels: bool = False
    plain: bool = True
    stepped: bool = False
    breaks: tuple[float, ...] = ()
    floor: float = -LARGEST
    ceiling: float = LARGEST
    cuts: tuple[float, ...] | None = None


def input_sources(categorical: Sequence[bool], places: Sequence[int] | None = None) -> list[Source]:
    """The columns themselves. With `places` they lie there in a wider table, whose other columns no step reads."""
    own = {place: Source(column, categorical[column]) for column, place in enumerate(places or range(len(categorical)))}
    return [own.get(place, Source(-1)) for place in range(max(own) + 1)]


def plain_columns(steps: Sequence[Any], width: int) -> dict[int, int]:
    """The features that still are one of the `width` columns, and which; none if the steps are not known."""
    try:
        sources = trace(steps, input_sources([True] * width))
    except UnreadableError:
        return {}
    return {feature: source.column for feature, source in enumerate(sources) if source.plain}


def trace(steps: Sequence[Any], sources: list[Source]) -> list[Source]:
    """The sources of what `steps` put out, from those of what they take."""
    for step in steps:
        sources = _trace_step(step, sources)
    return sources


def _trace_step(step: Any, sources: list[Source]) -> list[Source]:
    name = sklearn_name(step)
    changed = [replace(source, plain=False) for source in sources]
    if is_binning_process(step):
        return _binned(step, sources)
    if not name:
        raise UnreadableError(f"its {type(step).__name__} step is not scikit-learn's, and may do anything to a row")
    if name in ("ColumnTransformer", "FeatureUnion"):
        joined = []
        for branch, transformer, columns in branches(step):
            made = trace(flatten(transformer), [sources[column] for column in columns])
            joined += (
                [replace(source, plain=False) for source in made]
                if branch in (step.transformer_weights or {})
                else made
            )
        return _kept(joined, sources, name)
    if hasattr(step, "get_support"):
        return _kept([sources[at] for at in step.get_support(indices=True)], sources, name)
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
        flags = [_cut(sources[at], ()) for at in ([] if indicator is None else indicator.features_)]
        if step is indicator:
            return flags
        return [sources[at] for at in imputed_columns(step, len(sources))] + flags
    if name == "KBinsDiscretizer":
        changed = [_cut(source, edges[1:-1]) for source, edges in zip(sources, step.bin_edges_, strict=True)]
        if step.encode == "ordinal":
            return changed
        return [
            replace(source, stepped=True)
            for source, bins in zip(changed, step.n_bins_, strict=True)
            for _ in range(bins)
        ]
    if name in ENCODERS:
        if not all(source.levels for source in sources):
            raise UnreadableError(f"its {name} encodes a column of numbers")
        return [source for source, width in zip(changed, _encoded_widths(step), strict=True) for _ in range(width)]
    raise UnreadableError(f"its {name} step is not known to make each feature from one column, in order")


def is_binning_process(step: Any) -> bool:
    return type(step).__name__ == "BinningProcess" and type(step).__module__.startswith("optbinning.")


def _binned(process: Any, sources: list[Source]) -> list[Source]:
    """optbinning gives each bin of a selected column, and each special code, a value of its own."""
    binned = []
    for at, name in zip(process.get_support(indices=True), process.get_support(names=True), strict=True):
        binning, source = process.get_binned_variable(name), sources[at]
        if "PW" in type(binning).__name__ or not source.plain or (binning.dtype != "numerical" and not source.levels):
            raise UnreadableError(f"its BinningProcess does not cut the column {name!r} itself into bins")
        if not source.levels:
            codes = binning.special_codes or []
            lists = codes.values() if isinstance(codes, dict) else [codes]
            # One list of codes serves all columns, so it may hold categories too.
            codes = [code for part in lists for code in np.array(part, object).ravel() if not isinstance(code, str)]
            source = _cut(replace(source, breaks=(*source.breaks, *codes)), binning.splits)
            source = replace(source, breaks=(*source.breaks, *binning.splits))
        binned.append(replace(source, plain=False))
    return binned


def _cut(source: Source, cuts: Sequence[float]) -> Source:
    """A feature that is constant between these values of its input, and between the jumps that the input has."""
    jumps = (*source.breaks, *np.nextafter(source.breaks, np.inf))
    return replace(source, plain=False, cuts=(*cuts, *jumps) if source.plain else source.cuts)


def _broken(source: Source, at: float, name: str) -> Source:
    """A feature that jumps at one value."""
    if not source.levels and not source.plain:
        raise UnreadableError(f"its {name} step jumps at {at:g} in a column that earlier steps have changed")
    return replace(source, breaks=(*source.breaks, at))


def _kept(selected: list[Source], sources: list[Source], name: str) -> list[Source]:
    if any(source.stepped and not source.levels for source in sources):
        raise UnreadableError(f"its {name} step selects among one-hot bins")
    return selected


def _encoded_widths(step: Any) -> list[int]:
    if type(step).__name__ == "OneHotEncoder":
        return step._n_features_outs
    return [len(step.get_feature_names_out()) // step.n_features_in_] * step.n_features_in_
