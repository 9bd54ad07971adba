"""The saved files of XGBoost, LightGBM and CatBoost, which hold numbers and no code, and trees from skops files."""

import io
import json
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from nullsight.errors import InputError, require
from nullsight.files.models import archive_members, local_path, open_skops

# skops does not list these as safe, since compiled code follows the indices in their nodes. See `check_nodes`.
SCIKIT_TYPES = {
    "sklearn.tree._tree.Tree",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    # Histogram boosting checks its columns of numbers with these. skops vets what a partial calls.
    "functools.partial",
    "sklearn.utils.validation.check_array",
}
# XGBoost's JSON and its binary form both open with one of these keys.
_XGBOOST = re.compile(rb'\s*\{\s*("|L\x00{7}.)(learner|version)')
_CATBOOST_JSON = re.compile(rb'\s*\{\s*"(ctr_data|features_info|model_info)"')


def load_ensemble(spec: str, trust: bool) -> Any | None:
    """The model in a tree library's own file, whatever its suffix, or in a skops file with trees; else None."""
    if (path := local_path(spec)) is None or not path.is_file():
        return None
    if "schema.json" in archive_members(path) and SCIKIT_TYPES & set(
        require("skops.io").get_untrusted_types(file=path)
    ):
        check_nodes(model := open_skops(path, trust, SCIKIT_TYPES), path)
        return model
    with path.open("rb") as file:
        start = file.read(64)
    if _XGBOOST.match(start):
        return _open_xgboost(path)
    if re.match(rb"tree\r?\nversion=", start):
        return _open_lightgbm(path)
    if start.startswith(b"CBM1") or _CATBOOST_JSON.match(start):
        return _open_catboost(path, "cbm" if start.startswith(b"CBM1") else "json")
    return None


def _open_xgboost(path: Path) -> Any:
    """An estimator's file opens as an estimator, which stops at its best round where a booster does not."""
    xgboost, content = require("xgboost"), bytearray(path.read_bytes())
    booster = xgboost.Booster(model_file=content)
    learner = json.loads(booster.save_raw("json"))["learner"]
    stored = learner["gradient_booster"].get("gbtree", learner["gradient_booster"])["model"]
    for tree in stored.get("trees", ()):
        left, right, feature = (np.array(tree[key]) for key in ("left_children", "right_children", "split_indices"))
        _check_tree(path, booster.num_features(), left, right, left != -1, feature)
    if (saved := booster.attr("scikit_learn")) is None or "ranker" in saved:
        return booster
    estimator = xgboost.XGBClassifier() if "classifier" in saved else xgboost.XGBRegressor()
    estimator.load_model(content)
    return estimator


def _open_lightgbm(path: Path) -> Any:
    text = path.read_text(encoding="utf-8")
    if "\nend of trees" not in text:
        raise InputError(f"{path} is a LightGBM model that has been cut short. Save or copy it again.")
    width = 1 + int(text.partition("max_feature_idx=")[2].split(maxsplit=1)[0])
    lines = (re.findall(rf"(?m)^{key}=(.*)$", text) for key in ("left_child", "right_child", "split_feature"))
    for tree in zip(*lines, strict=True):
        left, right, feature = (np.array(line.split(), int) for line in tree)
        # Leaves are numbered −1, −2 and so on, and here come after the splits.
        nodes = (np.where(left < 0, len(left) + ~left, left), np.where(right < 0, len(left) + ~right, right), feature)
        left, right, feature = (np.pad(array, (0, len(array) + 1)) for array in nodes)
        _check_tree(path, width, left, right, np.arange(len(left)) < len(left) // 2, feature)
    # With the trees' sizes LightGBM parses them in threads, where a damaged tree ends the whole process.
    return require("lightgbm").Booster(model_str=re.sub(r"(?m)^tree_sizes=.*\n", "", text))


def _open_catboost(path: Path, form: str) -> Any:
    catboost = require("catboost")
    model = catboost.CatBoost().load_model(str(path), form)
    return (catboost.to_classifier if len(model.classes_) else catboost.to_regressor)(model)


def check_nodes(model: Any, path: Path) -> None:
    """Refuse scikit-learn trees, anywhere in `model`, whose nodes point outside their arrays or back up the tree."""

    class Visitor(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            for nodes in _trees_of(part):
                _check_tree(path, part.n_features_in_, *nodes)
            return (bool, ()) if type(part).__name__ in ("Tree", "TreePredictor") else NotImplemented

    Visitor(io.BytesIO()).dump(model)


def _trees_of(part: Any) -> list[tuple[np.ndarray, ...]]:
    """Of each tree that an estimator walks: its children, which nodes split, and on what."""
    held = {} if isinstance(part, type) else getattr(part, "__dict__", {})
    trees: list[tuple[np.ndarray, ...]] = []
    members = held.get("estimators_", []) if type(part).__module__.startswith("sklearn.ensemble") else []
    for member in [part, *(members.ravel() if isinstance(members, np.ndarray) else members)] if held else []:
        if hasattr(member, "tree_"):
            tree = member.tree_
            if not 0 < tree.node_count <= tree.capacity:
                return [(np.zeros(0),) * 4]
            trees.append((tree.children_left, tree.children_right, tree.children_left != -1, tree.feature))
    for member in (predictor for stage in held.get("_predictors", []) for predictor in stage):
        nodes = member.nodes
        lost = nodes["is_categorical"].astype(bool) & (nodes["bitset_idx"] >= len(member.raw_left_cat_bitsets))
        trees.append((nodes["left"], nodes["right"], nodes["is_leaf"] == 0, np.where(lost, -1, nodes["feature_idx"])))
    return trees


def _check_tree(
    path: Path, width: int, left: np.ndarray, right: np.ndarray, splits: np.ndarray, feature: np.ndarray
) -> None:
    """The libraries follow these indices unchecked, and would crash or never end."""
    own = np.arange(len(left))
    inside = (
        (np.minimum(left, right) > own) & (np.maximum(left, right) < len(left)) & (feature >= 0) & (feature < width)
    )
    if not len(left) or not inside[splits].all():
        raise InputError(f"{path} holds a damaged tree. Save or copy it again.")
