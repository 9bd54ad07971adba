"""LightGBM, from its model text. A value goes left if it is at most the threshold in float64, or a listed category."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import lightgbm
import numpy as np

from nullsight.errors import InputError
from nullsight.families.trees.ensemble import InverseLink
from nullsight.families.trees.readers.base import (
    Description,
    ParsedTrees,
    Tree,
    UnreadableError,
    category_columns,
    coded,
    numbers,
    set_bits,
    values_of,
)

MODELS = (lightgbm.Booster, lightgbm.LGBMModel)
_LINKS: dict[str, InverseLink] = {
    **dict.fromkeys(["binary", "cross_entropy", "multiclassova"], "logistic"),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], "exp"),
    "multiclass": "softmax",
}
# LightGBM takes every value this small for zero, if it comes in an array or a pandas frame.
_ZERO = float(np.float32(1e-35))
# The bits of a node's `decision_type`: its kind, where a blank goes, and what counts as a blank.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_IS_BLANK, _NAN_IS_BLANK = 1, 2, 4, 8


def read(model: Any, sample: Any) -> ParsedTrees:
    booster = _booster(model)
    header, *blocks = map(_entries, _parts(booster)[:-1])
    objective, *options = header.get("objective", "custom").split()
    if objective == "cross_entropy_lambda" or "sqrt" in options:
        raise UnreadableError(f"its objective, {header['objective']}, has a link of its own")
    outputs = int(header["num_tree_per_iteration"])
    trees = [_tree(block, at % outputs) for at, block in enumerate(blocks)]
    slope = next((float(option.split(":")[1]) for option in options if option.startswith("sigmoid:")), 1.0)
    if "average_output" in header:
        slope *= outputs / len(trees)
    features, kinds = (
        _array(" ".join(block[key] for block in blocks), int) for key in ("split_feature", "decision_type")
    )
    categorical, zeroed = (np.unique(features[kinds & bit > 0]) for bit in (_CATEGORICAL, _ZERO_IS_BLANK))
    if np.isin(features[kinds & _ZERO_IS_BLANK == 0], zeroed).any():
        raise UnreadableError("only some of its trees take zero for a blank")
    columns = category_columns(sample)
    levels = booster.pandas_categorical or [sample.iloc[:, at].cat.categories for at in columns]
    known = dict(zip(columns, levels, strict=False))

    def encode(table: Any) -> np.ndarray:
        values = coded(table, known)
        if isinstance(table, np.ndarray) or hasattr(table, "iloc"):
            values[np.abs(values) <= _ZERO] = 0
        values[:, categorical] = np.trunc(values[:, categorical])
        values[:, zeroed] = np.where(np.abs(values[:, zeroed]) <= _ZERO, np.nan, values[:, zeroed])
        return values

    link = _LINKS.get(objective, "identity")
    return ParsedTrees(trees, np.zeros(outputs), encode, link, slope, blanked=[0.0] * bool(len(zeroed)))


def describe(model: Any, frame: Any = None) -> Description:
    booster = _booster(model)
    header, names = _entries(booster.model_to_string(1).partition("\nTree=")[0]), booster.feature_name()
    ranges = enumerate(header["feature_infos"].split())
    codes = {at: _array(info.replace(":", " "), int) for at, info in ranges if info[0] not in "[n"}
    levels = {at: np.sort(used[used >= 0]).tolist() for at, used in codes.items()}
    if kept := booster.pandas_categorical:
        named = dict(zip(_category_places(kept, levels, frame), kept, strict=False))
        levels = levels | named if named else {at: [] for at in codes}
    objective = header.get("objective", "custom").split()[0]
    classifies = objective.startswith(("binary", "multiclass")) if model is booster else hasattr(model, "classes_")
    # An estimator takes the margin of a built-in objective for a probability, and so decides at a half.
    boundary = None if objective in (*_LINKS, "cross_entropy_lambda") else 0.0 if objective == "custom" else 0.5
    return Description(
        "classification" if classifies else "regression",
        len(names),
        None if names[0] == "Column_0" else names,
        levels,
        typed=list(named) if kept else (),
        pandas_only=True,
        boundary=boundary if classifies else None,
        # Its "advanced" method can leave a few leaves out of order.
        monotone=np.flatnonzero(_array(header.get("monotone_constraints", ""), int)).tolist(),
    )


def _category_places(kept: list[list], codes: dict[int, list[int]], frame: Any) -> list[int]:
    """The columns that had the dtype `category` in training, of which LightGBM keeps only the levels, in order.

    They need not be the features that it splits by `codes`: an ordered one counts as a number, and a column of integers
    may be declared a category. Without a `frame` to tell, there may be no answer.
    """
    if frame is None:
        fit = all(max(own, default=0) < len(levels) for own, levels in zip(codes.values(), kept, strict=False))
        return list(codes) if fit and len(codes) == len(kept) else []
    if len(typed := category_columns(frame)) == len(kept):
        return typed
    text = {at for at, dtype in enumerate(frame.dtypes) if dtype.kind not in "fiub"}
    for places in map(sorted, (text, text | set(codes))):
        given = [set(values_of(frame, at)) for at in places]
        if len(places) == len(kept) and all(
            not own or own & set(levels) for own, levels in zip(given, kept, strict=True)
        ):
            return places
    raise InputError(
        f"LightGBM was fitted on {len(kept)} column(s) of the dtype 'category', and it is not clear which they are. "
        "Pass a DataFrame in which they have that dtype."
    )


def raw_outputs(model: Any, table: Any) -> np.ndarray:
    return _booster(model).predict(table, raw_score=True)


def predict(model: Any, table: Any) -> np.ndarray:
    return _booster(model).predict(table)


def contributions(model: Any, table: Any) -> np.ndarray:
    if _booster(model).params.get("linear_tree"):
        raise UnreadableError("LightGBM has no SHAP values for linear leaves")
    values = _booster(model).predict(table, pred_contrib=True)
    # Sparse rows get one matrix a class.
    values = np.hstack(list(map(numbers, values))) if isinstance(values, list) else numbers(values)
    return values.reshape(len(values), -1, table.shape[1] + 1)[:, :, :-1]


def with_leaves(model: Any, values: Sequence[np.ndarray]) -> Any:
    header, *blocks, rest = _parts(_booster(model))
    for at, value in enumerate(values):
        leaves = " ".join(map(repr, value[len(value) // 2 :, 0].tolist()))
        blocks[at] = re.sub(r"(?m)^leaf_value=.*$", f"leaf_value={leaves}", blocks[at])
    # The header lists the length of each tree's text, which is optional.
    header = re.sub(r"(?m)^tree_sizes=.*\n", "", header)
    booster = lightgbm.Booster(model_str="\nTree=".join([header, *blocks]) + rest)
    if isinstance(model, lightgbm.Booster):
        return booster
    changed = copy.deepcopy(model)
    changed._Booster = booster
    return changed


def _booster(model: Any) -> Any:
    return model if isinstance(model, lightgbm.Booster) else model.booster_


def _parts(booster: Any) -> list[str]:
    """The text of the header, of each tree up to the best round, and of what follows them."""
    trees, end, rest = booster.model_to_string().partition("\nend of trees")
    return [*trees.split("\nTree="), end + rest]


def _entries(text: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in text.split("\n"))


def _array(text: str, dtype: type = float) -> np.ndarray:
    return np.array(text.split(), dtype)


def _tree(block: dict[str, str], output: int) -> Tree:
    """The splits come first, and then the leaves."""
    if block.get("is_linear") == "1":
        raise UnreadableError("its leaves hold linear models")
    leaves, threshold, kind = (
        _array(block["leaf_value"]),
        _array(block["threshold"]),
        _array(block["decision_type"], int),
    )
    categories = {}
    for node in np.flatnonzero(kind & _CATEGORICAL):
        start, end = _array(block["cat_boundaries"], int)[int(threshold[node]) :][:2]
        categories[int(node)] = set_bits(_array(block["cat_threshold"], int)[start:end])
    blank_left = np.where(kind & (_ZERO_IS_BLANK | _NAN_IS_BLANK), kind & _DEFAULT_LEFT > 0, threshold >= 0)

    def padded(of_splits: np.ndarray, filler: int = 0) -> np.ndarray:
        return np.concatenate([of_splits, np.full(len(leaves), filler, of_splits.dtype)])

    left, right = (_array(block[key], int) for key in ("left_child", "right_child"))
    return Tree(
        left=padded(np.where(left < 0, len(kind) + ~left, left), -1),
        right=padded(np.where(right < 0, len(kind) + ~right, right), -1),
        feature=padded(_array(block["split_feature"], int)),
        threshold=padded(threshold),
        blank_left=padded(blank_left & (kind & _CATEGORICAL == 0)),
        cover=_array(f"{block['internal_count']} {block['leaf_count']}") if len(kind) else np.ones(1),
        value=np.concatenate([np.zeros(len(kind)), leaves])[:, None],
        output=output,
        categories=categories,
    )
