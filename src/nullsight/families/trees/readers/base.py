"""What a reader returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from scipy import sparse

from nullsight.families.trees.ensemble import InverseLink


class UnreadableError(Exception):
    """The model is not exactly a sum of trees over bins of its columns. The message is a clause that says why."""


@dataclass(frozen=True)
class Description:
    """What a model says of itself. `levels` has the inputs that are categories, with those that it kept.

    It takes the `typed` ones only as categorical columns, and if `pandas_only`, only from pandas. A classifier with a
    `boundary` gives margins and no probabilities, and the second class above that margin. If `batch_dependent`, its
    library's SHAP values of a row depend on the rows that are explained with it. It declares the `monotone`
    features to be so, though its trees need not quite be.
    """

    task: Literal["classification", "multi-label", "regression"]
    width: int
    names: Sequence[str] | None
    levels: dict[int, list[Any]]
    typed: Sequence[int] = ()
    pandas_only: bool = False
    boundary: float | None = None
    batch_dependent: bool = False
    monotone: Sequence[int] = ()


@dataclass(frozen=True)
class Tree:
    """Arrays over nodes, with parents first and −1 for a leaf's children. `value` is [nodes, width].

    A value goes left if it is at most the float64 `threshold`, or at a node in `categories` if it is listed there.
    """

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    blank_left: np.ndarray
    cover: np.ndarray
    value: np.ndarray
    output: int = 0
    categories: dict[int, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class ParsedTrees:
    """An estimator's trees, with the library's own way in.

    `encode` turns what the estimator takes into the [rows, features] float64 that the splits compare. It is monotone in
    each feature, but for the values near `blanked`, which it may turn into blanks. The features in `looked_up`
    are matched against lists of levels, in no order. The `unnamed` ones have levels that the sample lacks.
    """

    trees: list[Tree]
    base: np.ndarray
    encode: Callable[[Any], np.ndarray]
    link: InverseLink = "identity"
    slope: float = 1.0
    blanked: Sequence[float] = ()
    looked_up: Sequence[int] = ()
    stated_base: np.ndarray | None = None
    unnamed: Sequence[int] = ()


def single_edge(threshold: np.ndarray) -> np.ndarray:
    """The largest float64 that is at most `threshold` once it is rounded to float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        below = threshold.astype(np.float32)
        below = np.where(below > threshold, np.nextafter(below, np.float32(-np.inf)), below)
        middle = (below.astype(float) + np.nextafter(below, np.float32(np.inf)).astype(float)) / 2
        return np.where(middle.astype(np.float32) <= below, middle, np.nextafter(middle, -np.inf))


def numbers(table: Any) -> np.ndarray:
    """Any table of numbers as a new float64 array."""
    if hasattr(table, "iloc"):
        return table.to_numpy(float, copy=True, na_value=np.nan)
    return np.array(table.toarray() if sparse.issparse(table) else table, float)


def category_columns(table: Any) -> list[int]:
    """Where a pandas frame has columns of the dtype `category`."""
    return [at for at, dtype in enumerate(table.dtypes) if dtype == "category"] if hasattr(table, "iloc") else []


def values_of(table: Any, column: int) -> list[Any]:
    """The categories of a frame's column, in the order of its dtype if it has one."""
    cells = table.iloc[:, column]
    return list(cells.cat.categories if cells.dtype == "category" else cells.dropna().unique())


def coded(table: Any, known: Mapping[int, Any]) -> np.ndarray:
    """`numbers`, with the columns in `known` as positions among those levels, and as blanks where not among them."""
    if not known:
        return numbers(table)
    import pandas as pd

    frame = pd.DataFrame(table)
    features = np.empty(frame.shape)
    others = [at for at in range(frame.shape[1]) if at not in known]
    features[:, others] = numbers(frame.iloc[:, others])
    for at, levels in known.items():
        codes = pd.Index(levels, dtype=object).get_indexer(frame.iloc[:, at].astype(object))
        features[:, at] = np.where(codes < 0, np.nan, codes)
    return features


def set_bits(words: np.ndarray) -> np.ndarray:
    """The members of a set that is stored as 32-bit words."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def parents_first(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The nodes that can be reached from node 0, level by level."""
    order, lefts, rights = [0], left.tolist(), right.tolist()
    for node in order:
        if lefts[node] >= 0:
            order += (lefts[node], rights[node])
        if len(order) > len(lefts):
            raise UnreadableError("its nodes do not form a tree")
    return np.array(order)
