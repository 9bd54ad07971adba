"""CatBoost, from its JSON. A value goes left if it is at most the border in float32.

A split on a category compares a hash, or a statistic of the target. The library is asked where it sends each level.
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import catboost
import numpy as np
import pandas as pd

from nullsight.families.trees.ensemble import InverseLink
from nullsight.families.trees.readers.base import Description, ParsedTrees, Tree, UnreadableError, coded, single_edge

MODELS = (catboost.CatBoost,)
_LINKS: dict[str, InverseLink] = {
    **dict.fromkeys(["Logloss", "CrossEntropy", "Focal", "MultiClassOneVsAll"], "logistic"),
    **dict.fromkeys(["MultiLogloss", "MultiCrossEntropy"], "logistic"),
    **dict.fromkeys(["Poisson", "Tweedie"], "exp"),
    "MultiClass": "softmax",
}
# A table of target statistics multiplies a category's hash by this twice, and marks its free slot with all ones.
_MULTIPLIER, _FREE = 0x4906BA494954CB65, 2**64 - 1
# CatBoost takes a leaf's weight or value for zero below this.
_NEGLIGIBLE = 1e-9


def read(model: Any, sample: Any) -> ParsedTrees:
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise UnreadableError("it has text or embedding features")
    position = _positions(model, sample)
    frame = pd.DataFrame(sample.toarray() if hasattr(sample, "toarray") else sample).infer_objects()
    known = {position[at]: frame.iloc[:, position[at]].dropna().unique() for at in model.get_cat_feature_indices()}
    rows = frame.dropna(subset=frame.columns[list(known)])
    # The sample's blank has turned integers into floats, which CatBoost refuses as categories.
    rows = rows.astype({frame.columns[at]: int for at in known if frame.dtypes.iloc[at].kind == "f"})
    pool = _pool(model, rows) if known else None
    stored = _export(model, pool)
    described = stored["features_info"]
    if "oblivious_trees" not in stored:
        raise UnreadableError("its trees are not symmetric, and CatBoost's SHAP values for those follow other rules")
    if any(len(ctr["elements"]) > 1 for ctr in described.get("ctrs", [])):
        raise UnreadableError("its splits combine categorical features with others (max_ctr_complexity is above 1)")
    shapes = [_oblivious(tree) for tree in stored["oblivious_trees"]]
    splits = {split["split_index"]: split for own, *_ in shapes for split in own}

    column, border, blank_left, categories = np.zeros(max(splits, default=0) + 2, int), {}, {}, {}
    for index, split in splits.items():
        if split["split_type"] == "FloatFeature":
            feature = described["float_features"][split["float_feature_index"]]
            border[index], blank_left[index] = split["border"], feature["nan_value_treatment"] != "AsTrue"
        else:
            feature = described["categorical_features"][_category_feature(described, split)]
        column[index] = position[feature["flat_feature_index"]]
    if on_levels := [split for index, split in splits.items() if index not in border]:
        codes = coded(rows, known)
        for split, goes_right in zip(on_levels, _outcomes(stored, on_levels, pool).T, strict=True):
            categories[split["split_index"]] = np.unique(codes[goes_right == 0, column[split["split_index"]]])
    threshold = single_edge(np.array([border.get(index, 0.0) for index in range(len(column))], np.float32))
    blank = np.array([blank_left.get(index, False) for index in range(len(column))])

    scale, bias = model.get_scale_and_bias()
    trees = []
    for _, index, left, right, cover, value in shapes:
        listed = {at: categories[number] for at, number in enumerate(index.tolist()) if number in categories}
        trees.append(Tree(left, right, column[index], threshold[index], blank[index], cover, scale * value, 0, listed))
    base = np.broadcast_to(np.array(bias, float), trees[0].value.shape[1]).copy()
    link = _LINKS.get(_loss(model), "identity")
    hashes = {entry["value"]: entry["hash"] for entry in described.get("cat_features_hash", [])}
    unnamed = []
    for feature in described.get("categorical_features", []):
        at = position[feature["flat_feature_index"]]
        if _knows_others(stored, feature, {hashes.get(str(level), 0) for level in rows.iloc[:, at]}):
            unnamed.append(at)
    return ParsedTrees(trees, base, lambda table: coded(table, known), link, looked_up=list(known), unnamed=unnamed)


def describe(model: Any, frame: Any = None) -> Description:
    names = model.feature_names_
    task: Any = "classification" if len(model.classes_) else "regression"
    if _loss(model) in ("MultiLogloss", "MultiCrossEntropy"):
        task = "multi-label"
    numbered = names == [str(at) for at in range(len(names))]
    levels: dict[int, list] = {at: [] for at in model.get_cat_feature_indices()}
    # A sum of models has no parameters of its own.
    trained = json.loads(dict(model.get_metadata()).get("params") or "{}").get("tree_learner_options", {})
    monotone = [int(at) for at, sign in trained.get("monotone_constraints", {}).items() if sign]
    inputs = len(names), None if numbered else names, levels
    return Description(task, *inputs, batch_dependent=_fills_empty(model), monotone=monotone)


def _fills_empty(model: Any) -> bool:
    """Once a leaf that no training row reached has a value, CatBoost adds the explained rows to the leaves' weights.

    Monotone constraints give such values, and are only for models with one output.
    """
    values = model.get_leaf_values()
    if len(values) != model.get_tree_leaf_counts().sum():
        return False
    return bool((abs(values[model.get_leaf_weights() < _NEGLIGIBLE]) > _NEGLIGIBLE).any())


def raw_outputs(model: Any, table: Any) -> np.ndarray:
    return catboost.CatBoost.predict(model, table, "RawFormulaVal")


def predict(model: Any, table: Any) -> np.ndarray:
    kind = (
        "Probability" if len(model.classes_) else "Exponent" if _LINKS.get(_loss(model)) == "exp" else "RawFormulaVal"
    )
    return catboost.CatBoost.predict(model, table, kind)


def contributions(model: Any, table: Any) -> np.ndarray:
    order = _positions(model, table)
    values = model.get_feature_importance(_pool(model, table), type="ShapValues")
    return values.reshape(len(values), -1, len(order) + 1)[:, :, :-1] @ np.eye(table.shape[1])[order]


def with_leaves(model: Any, values: Sequence[np.ndarray]) -> Any:
    leaves = np.concatenate([value[len(value) // 2 :].ravel() for value in values])
    changed = model.copy()
    # A copy shares its buffer and cannot be changed, but a model that was loaded from a file can.
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(path := f"{folder}/model.cbm")
        changed.load_model(path)
    changed.set_leaf_values(leaves / model.get_scale_and_bias()[0])
    return changed


def _loss(model: Any) -> str:
    """A sum of models has no parameters, but keeps the loss that its parts share."""
    metadata = model.get_metadata()
    loss = json.loads(metadata.get("params") or "{}").get("loss_function")
    return (loss or json.loads(metadata.get("loss_function") or "{}")).get("type", "")


def _pool(model: Any, table: Any) -> catboost.Pool:
    kinds = {"cat_features": model.get_cat_feature_indices(), "text_features": model.get_text_feature_indices()}
    return catboost.Pool(table.iloc[:, _positions(model, table)] if hasattr(table, "iloc") else table, **kinds)


def _export(model: Any, pool: catboost.Pool | None) -> dict:
    """The model as JSON, with the hashes of the pool's categories."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(path := f"{folder}/model.json", "json", pool=pool)
        return json.loads(Path(path).read_bytes())


def _positions(model: Any, table: Any) -> list[int]:
    """Where each feature is in the table: CatBoost finds a frame's columns by name."""
    names = [str(name) for name in getattr(table, "columns", [])]
    if set(model.feature_names_) <= set(names):
        return [names.index(name) for name in model.feature_names_]
    return list(range(len(model.feature_names_)))


def _category_feature(described: dict, split: dict) -> int:
    """Splits are numbered through all borders, then all one-hot values, then the borders of each statistic."""
    if split["split_type"] == "OneHotFeature":
        return split["cat_feature_index"]
    start = sum(len(feature["borders"] or []) for feature in described.get("float_features", []))
    start += sum(len(feature.get("values", [])) for feature in described["categorical_features"])
    ends = start + np.cumsum([len(ctr["borders"]) for ctr in described["ctrs"]])
    return described["ctrs"][np.searchsorted(ends, split["split_index"], "right")]["elements"][0]["cat_feature_index"]


def _knows_others(stored: dict, feature: dict, hashes: set[int]) -> bool:
    """Whether the trees can tell a category of the training rows from all those with these hashes."""
    signed = {(code + 2**31) % 2**32 - 2**31 for code in hashes}
    for key, table in stored.get("ctr_data", {}).items():
        if json.loads(key)["identifier"][0]["cat_feature_index"] == feature["feature_index"]:
            counted = set(map(int, table["hash_map"][:: table["hash_stride"]])) - {_FREE}
            if counted - {_MULTIPLIER**2 * code % 2**64 for code in signed}:
                return True
    one_hot = set(feature.get("values") or ())
    if not one_hot or one_hot != signed:
        return bool(one_hot - signed)
    # Every given category has a split of its own, so the leaves' weights tell whether training rows had yet another.
    shares = {}
    for tree in stored["oblivious_trees"]:
        weights = np.array(tree["leaf_weights"], float)
        for level, split in enumerate(tree["splits"] or ()):
            if split.get("cat_feature_index") == feature["feature_index"]:
                shares[split["value"]] = weights.reshape(-1, 2, 2**level)[:, 1].sum() / weights.sum()
    return sum(shares.values()) < 1 - _NEGLIGIBLE


def _outcomes(stored: dict, splits: list[dict], pool: catboost.Pool) -> np.ndarray:
    """[rows, splits]: 1 where the row goes right, from a copy of the model with one tree for each split."""
    stumps = [{"splits": [split], "leaf_values": [0, 1], "leaf_weights": [1, 1]} for split in splits]
    kept = {key: stored[key] for key in ("ctr_data", "features_info") if key in stored}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stumps.json")
        path.write_text(json.dumps({**kept, "model_info": {}, "oblivious_trees": stumps}))
        return catboost.CatBoost().load_model(str(path), "json").calc_leaf_indexes(pool)


def _oblivious(stored: dict) -> tuple:
    """A tree's splits, and over its nodes: the split's number, the children, the cover and the value.

    The last split is the root's, so the leaves lie in CatBoost's own order.
    """
    splits, weights = stored["splits"] or [], np.array(stored["leaf_weights"], float)
    depth, nodes = len(splits), np.arange(2 * len(weights) - 1)
    index = np.repeat([*(split["split_index"] for split in splits[::-1]), -1], 2 ** np.arange(depth + 1))
    cover = np.concatenate([weights.reshape(2**level, -1).sum(1) for level in range(depth + 1)])
    leaves = np.reshape(stored["leaf_values"], (len(weights), -1))
    value = np.concatenate([np.zeros_like(leaves[1:]), leaves])
    return splits, index, *(np.where(index < 0, -1, 2 * nodes + side) for side in (1, 2)), cover, value
