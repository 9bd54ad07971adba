"""XGBoost, from its JSON. A value goes left if it is below the threshold in float32; a listed category goes right."""

import copy
import json
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xgboost
from scipy import sparse, special

from nullsight.families.trees.ensemble import InverseLink
from nullsight.families.trees.readers.base import (
    Description,
    ParsedTrees,
    Tree,
    UnreadableError,
    category_columns,
    coded,
    parents_first,
    single_edge,
)

MODELS = (xgboost.Booster, xgboost.XGBModel)
_LINKS: dict[str, InverseLink] = {
    **dict.fromkeys(["binary:logistic", "reg:logistic"], "logistic"),
    **dict.fromkeys(["multi:softprob", "multi:softmax"], "softmax"),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"], "exp"),
}


def read(model: Any, sample: Any) -> ParsedTrees:
    learner = _export(model)["learner"]
    objective = learner["objective"]["name"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise UnreadableError("its booster is linear")
    if objective == "binary:hinge":
        raise UnreadableError("it predicts a step of its trees' sum")
    stored, weights = _used_trees(model, learner)
    trees = [_tree(*parts) for parts in zip(stored["trees"], stored["tree_info"], weights, strict=False)]
    link, settings = _LINKS.get(objective, "identity"), learner["learner_model_param"]
    outputs = max(int(settings["num_class"]), int(settings["num_target"]))
    guess = np.broadcast_to(np.array(json.loads(settings["base_score"]), np.float32), outputs)
    stated = {"logistic": special.logit, "exp": np.log}.get(link, np.positive)(guess.astype(float))
    # XGBoost takes the odds in single precision, which near a probability of 1 is far from the true ones.
    start = -np.log((1 / guess - 1).astype(float)) if link == "logistic" else stated
    missing, kept = np.float32(_missing(model)), _kept_levels(stored)
    # Where the model did not keep its categories, it reads whatever codes the frame has.
    known = {at: kept.get(at) or sample.iloc[:, at].cat.categories for at in category_columns(sample)}
    categorical = [at for at, kind in enumerate(learner["feature_types"]) if kind == "c"]

    def encode(table: Any) -> np.ndarray:
        features = coded(table, known)
        if sparse.issparse(table):
            held = np.zeros(table.shape, bool)
            held[table.tocoo().row, table.tocoo().col] = True
            features[~held] = np.nan
        features[features.astype(np.float32) == missing] = np.nan
        features[:, categorical] = np.floor(features[:, categorical].astype(np.float32))
        return features

    blanked = [float(missing)] * bool(np.isfinite(missing)) + [0.0] * sparse.issparse(sample)
    unnamed = [at for at, levels in known.items() if sample.iloc[:, at].nunique() < len(levels)]
    return ParsedTrees(trees, start, encode, link, blanked=blanked, stated_base=stated, unnamed=unnamed)


def describe(model: Any, frame: Any = None) -> Description:
    booster = _booster(model)
    learner = json.loads(booster.save_config())["learner"]
    categorical = [at for at, kind in enumerate(booster.feature_types or []) if kind == "c"]
    kept = _kept_levels(_used_trees(model, _export(model)["learner"])[0]) if categorical else {}
    typed = [at for at in categorical if kept.get(at)]
    inputs = booster.num_features(), booster.feature_names, {at: kept.get(at, []) for at in categorical}, typed
    objective = learner["objective"]["name"]
    directions = learner["gradient_booster"].get("tree_train_param", {}).get("monotone_constraints", "")
    monotone = [at for at, sign in enumerate(re.findall(r"-?\d", directions)) if int(sign)]
    # An estimator classifies or regresses as its class says, whatever its objective.
    if not (objective.startswith(("binary:", "multi:")) if model is booster else hasattr(model, "predict_proba")):
        return Description("regression", *inputs, monotone=monotone)
    several = int(learner["learner_model_param"]["num_target"]) > 1
    # An estimator takes a margin for a probability, and so decides at a half.
    boundary = None if objective in (*_LINKS, "binary:hinge") else 0.0 if model is booster else 0.5
    return Description("multi-label" if several else "classification", *inputs, boundary=boundary, monotone=monotone)


def raw_outputs(model: Any, table: Any) -> np.ndarray:
    return _predict(model, table, output_margin=True)


def predict(model: Any, table: Any) -> np.ndarray:
    if json.loads(_booster(model).save_config())["learner"]["objective"]["name"] == "multi:softmax":
        return special.softmax(raw_outputs(model, table), axis=1)
    return _predict(model, table)


def contributions(model: Any, table: Any) -> np.ndarray:
    return _predict(model, table, pred_contribs=True)[:, :, :-1]


def with_leaves(model: Any, values: Sequence[np.ndarray]) -> Any:
    exported = _export(model)
    stored, weights = _used_trees(model, exported["learner"])
    for tree, weight, value in zip(stored["trees"], weights, values, strict=False):
        left = np.array(tree["left_children"])
        for node, leaf in zip(parents_first(left, np.array(tree["right_children"])), value[:, 0], strict=True):
            if left[node] < 0:
                tree["split_conditions"][node] = tree["base_weights"][node] = float(leaf / weight)
    changed = copy.deepcopy(model)
    _booster(changed).load_model(bytearray(json.dumps(exported, ensure_ascii=False).encode()))
    return changed


def _export(model: Any) -> dict:
    return json.loads(_booster(model).save_raw("json"))


def _predict(model: Any, table: Any, **options: bool) -> np.ndarray:
    booster = _booster(model)
    kinds = getattr(model, "feature_types", None)
    matrix = xgboost.DMatrix(table, missing=_missing(model), enable_categorical=True, feature_types=kinds)
    named = matrix.feature_names is not None and booster.feature_names is not None
    rounds = (0, _rounds(model))
    return booster.predict(matrix, iteration_range=rounds, strict_shape=True, validate_features=named, **options)


def _booster(model: Any) -> Any:
    return model if isinstance(model, xgboost.Booster) else model.get_booster()


def _missing(model: Any) -> float:
    return np.nan if getattr(model, "missing", None) is None else model.missing


def _rounds(model: Any) -> int:
    """An estimator stops at its best round, and a booster does not."""
    booster = _booster(model)
    best = None if model is booster else booster.attr("best_iteration")
    return booster.num_boosted_rounds() if best is None else int(best) + 1


def _used_trees(model: Any, learner: dict) -> tuple[dict, list[float]]:
    """The stored trees, and a weight for each of those that predict."""
    stored = learner["gradient_booster"]["model"]
    count = stored["iteration_indptr"][_rounds(model)]
    return stored, stored.get("weight_drop", [1.0] * count)[:count]


def _kept_levels(stored: dict) -> dict[int, list]:
    """The categories that the model kept: numbers, or names whose bytes lie between `offsets`."""
    levels = {}
    for column, kept in enumerate(stored.get("cats", {}).get("enc", [])):
        # XGBoost 3.5 has a key of its own for the bytes.
        levels[column] = kept["utf8_bytes" if "utf8_bytes" in kept else "values"]
        if "offsets" in kept:
            text = np.array(levels[column]).astype(np.uint8).tobytes()
            levels[column] = [text[start:end].decode(errors="replace") for start, end in pairwise(kept["offsets"])]
    return levels


def _tree(stored: dict, output: int, weight: float) -> Tree:
    if int(stored["tree_param"]["size_leaf_vector"]) > 1:
        raise UnreadableError("its leaves hold vectors, for which XGBoost defines no SHAP values")
    left, right = np.array(stored["left_children"]), np.array(stored["right_children"])
    # Pruning leaves dead nodes in the arrays.
    order = parents_first(left, right)
    place = np.full(len(left) + 1, -1)
    place[order] = np.arange(len(order))
    condition = np.array(stored["split_conditions"], np.float32)
    blank_left, categories = np.array(stored["default_left"], bool), {}
    spans = zip(stored["categories_nodes"], stored["categories_segments"], stored["categories_sizes"], strict=True)
    for node, start, size in spans:
        if place[node] >= 0 and left[node] >= 0:
            left[node], right[node], blank_left[node] = right[node], left[node], not blank_left[node]
            categories[int(place[node])] = np.array(stored["categories"][start : start + size])
    return Tree(
        left=place[left[order]],
        right=place[right[order]],
        feature=np.array(stored["split_indices"])[order],
        threshold=single_edge(np.nextafter(condition[order], np.float32(-np.inf))),
        blank_left=blank_left[order],
        cover=np.array(stored["sum_hessian"], np.float32)[order].astype(float),
        value=condition[order, None].astype(float) * weight,
        output=output,
        categories=categories,
    )
