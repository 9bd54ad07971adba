"""scikit-learn's trees, forests and boosting. A value goes left if it is at most the threshold.

Histogram boosting compares in float64, and the others in float32.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import ensemble, tree
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from nullsight import limits
from nullsight.families.trees.ensemble import InverseLink
from nullsight.families.trees.readers.base import (
    Description,
    ParsedTrees,
    Tree,
    UnreadableError,
    coded,
    numbers,
    set_bits,
    single_edge,
)

_HISTOGRAM = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
_BOOSTING = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_FORESTS = (
    *(ensemble.RandomForestClassifier, ensemble.RandomForestRegressor),
    *(ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor),
)
MODELS = (*_HISTOGRAM, *_BOOSTING, *_FORESTS, tree.DecisionTreeClassifier, tree.DecisionTreeRegressor)


def read(model: Any, sample: Any) -> ParsedTrees:
    if isinstance(model, _HISTOGRAM):
        return _read_histogram(model)
    if isinstance(model, _BOOSTING):
        return _read_boosting(model)
    if is_classifier(model) and model.n_outputs_ > 1:
        raise UnreadableError("it classifies several targets at once")
    members = _members(model)
    limits.check_trees(sum(member.tree_.value.size for member in members))
    trees = [_tree(member.tree_, 1 / len(members)) for member in members]
    return ParsedTrees(trees, np.zeros(trees[0].value.shape[1]), numbers)


def describe(model: Any, frame: Any = None) -> Description:
    task: Any = "multi-label" if getattr(model, "n_outputs_", 1) > 1 else "classification"
    names = getattr(model, "feature_names_in_", None)
    inputs = model.n_features_in_, None if names is None else names.tolist(), _known_levels(model)
    signs = getattr(model, "monotonic_cst", None)
    if isinstance(signs, dict):
        signs = [signs.get(name, 0) for name in inputs[1] or ()]
    monotone = [] if signs is None else np.flatnonzero(signs).tolist()
    return Description(task if is_classifier(model) else "regression", *inputs, monotone=monotone)


def raw_outputs(model: Any, table: Any) -> np.ndarray:
    if isinstance(model, _HISTOGRAM):
        return model._raw_predict(table)
    if not is_classifier(model):
        return model.predict(table)
    return model.decision_function(table) if isinstance(model, _BOOSTING) else model.predict_proba(table)


def _known_levels(model: Any) -> dict[int, list[Any]]:
    if not isinstance(model, _HISTOGRAM) or model.is_categorical_ is None:
        return {}
    categories = model._preprocessor.named_transformers_["encoder"].categories_
    # A blank is listed last among the categories, and is the only value that differs from itself.
    return {
        int(at): own[own == own].tolist()
        for at, own in zip(np.flatnonzero(model.is_categorical_), categories, strict=True)
    }


def with_leaves(model: Any, values: Sequence[np.ndarray]) -> Any:
    changed = copy.deepcopy(model)
    if isinstance(model, _HISTOGRAM):
        for member, value in zip((member for stage in changed._predictors for member in stage), values, strict=True):
            member.nodes = member.nodes.copy()
            member.nodes["value"] = np.where(member.nodes["is_leaf"], value[:, 0], member.nodes["value"])
        return changed
    members = _members(changed)
    scale = model.learning_rate if isinstance(model, _BOOSTING) else 1 / len(members)
    for member, value in zip(members, values, strict=True):
        stored, leaf = member.tree_.value, member.tree_.children_left < 0
        stored[leaf] = (value[leaf] / scale).reshape(-1, *stored.shape[1:])
        _refresh_means(member.tree_)
    return changed


def _refresh_means(stored: Any) -> None:
    """A split's value is the mean of its leaves', and plots and other explainers read it."""
    left, right, cover, value = (
        stored.children_left,
        stored.children_right,
        stored.weighted_n_node_samples,
        stored.value,
    )
    split = np.flatnonzero(left >= 0)
    share = (cover[left[split]] / cover[split])[:, None, None]
    for _ in range(stored.max_depth):
        value[split] = share * value[left[split]] + (1 - share) * value[right[split]]


def _members(model: Any) -> list[Any]:
    if isinstance(model, _BOOSTING):
        return list(model.estimators_.ravel())
    return list(model.estimators_) if isinstance(model, _FORESTS) else [model]


def _link(model: Any, outputs: int) -> InverseLink:
    if is_classifier(model):
        return "logistic" if outputs == 1 else "softmax"
    return "exp" if model.loss in ("poisson", "gamma") else "identity"


def _read_boosting(model: Any) -> ParsedTrees:
    if not isinstance(model.init_, str | DummyClassifier | DummyRegressor):
        raise UnreadableError(f"it starts from the predictions of a {type(model.init_).__name__}")
    outputs = model.estimators_.shape[1]
    trees = [_tree(member.tree_, model.learning_rate, at % outputs) for at, member in enumerate(_members(model))]
    base = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    return ParsedTrees(trees, base, numbers, _link(model, outputs), 2.0 if model.loss == "exponential" else 1.0)


def _tree(stored: Any, scale: float, output: int = 0) -> Tree:
    return Tree(
        left=stored.children_left,
        right=stored.children_right,
        feature=stored.feature,
        threshold=single_edge(stored.threshold),
        blank_left=stored.missing_go_to_left.astype(bool),
        cover=stored.weighted_n_node_samples,
        value=stored.value.reshape(stored.node_count, -1) * scale,
        output=output,
    )


def _read_histogram(model: Any) -> ParsedTrees:
    known = _known_levels(model)
    # The model moves its columns of categories to the front.
    column = np.array([*known, *(at for at in range(model.n_features_in_) if at not in known)])
    trees = []
    for output, member in (pair for stage in model._predictors for pair in enumerate(stage)):
        nodes, leaf = member.nodes, member.nodes["is_leaf"].astype(bool)
        left, right = (np.where(leaf, -1, nodes[side].astype(int)) for side in ("left", "right"))
        listed = np.flatnonzero(nodes["is_categorical"].astype(bool) & ~leaf)
        categories = {int(at): set_bits(member.raw_left_cat_bitsets[nodes["bitset_idx"][at]]) for at in listed}
        splits = column[nodes["feature_idx"]], nodes["num_threshold"], nodes["missing_go_to_left"].astype(bool)
        trees.append(Tree(left, right, *splits, nodes["count"], nodes["value"][:, None], output, categories))
    base = model._baseline_prediction.ravel()
    link = _link(model, len(base))
    return ParsedTrees(trees, base, lambda table: coded(table, known), link, looked_up=list(known))
