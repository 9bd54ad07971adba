"""Small fitted tree models of every library, and the tables that they take."""

from dataclasses import dataclass
from functools import cache

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn import ensemble, tree

from nullsight.families.trees.reading import read

COLOURS, SIZES = ["red", "blue", "green", "grey", "ochre"], ["s", "groß"]


@dataclass
class Table:
    """Rows as floats, with a category as its position among the levels."""

    rows: np.ndarray
    levels: list
    score: np.ndarray
    dtype: str = "category"

    def decode(self, rows):
        if not any(self.levels):
            return rows
        frame = pd.DataFrame(rows, columns=[f"c{at}" for at in range(rows.shape[1])])
        for name, levels in zip(frame, self.levels, strict=True):
            if levels:
                frame[name] = pd.Categorical.from_codes(frame[name].fillna(-1).astype(int), levels).astype(self.dtype)
        return frame

    def target(self, task):
        classes = np.digitize(self.score, [-0.5, 0.7])
        return {"binary": self.score > 0, "classes": classes, "value": np.exp(self.score / 3)}[task] * 1

    def read(self, model):
        predict = getattr(model, "predict_proba", model.predict) if hasattr(model, "fit") else None
        return read(model, self.levels, self.decode, predict)

    def on_edges(self, trees, count=60):
        """Rows whose numbers lie on an edge, or just above one."""
        random, rows = np.random.default_rng(1), self.rows[:count].copy()
        for at, edges in enumerate(trees.edges):
            edges = edges[abs(edges) < 1e30]
            if self.levels[at] is None and len(edges):
                values = random.choice(np.concatenate([edges, np.nextafter(edges, np.inf)]), count)
                rows[:, at] = np.where(np.isnan(rows[:, at]), np.nan, values)
        return np.vstack([rows, self.rows[:count]])


@cache
def table(kind="numbers", count=400):
    random = np.random.default_rng(0)
    rows = random.normal(size=(count, 5))
    rows[:, 3] = random.integers(-1, 5, count)
    levels = [None] * 5
    score = rows[:, 0] * rows[:, 2] + rows[:, 1] + (rows[:, 3] % 2) - 0.5 + random.normal(size=count) / 3
    if kind in ("categories", "text"):
        levels = [None, COLOURS, None, None, SIZES]
        rows[:, 1], rows[:, 4] = random.integers(0, 5, count), random.integers(0, 2, count)
        score += 2 * (rows[:, 1] % 2) - rows[:, 4] - 0.3
    if kind != "whole":
        blank = (random.random(rows.shape) < 0.1) & [True, kind != "text", True, False, False]
        rows[blank] = np.nan
        score += blank[:, 0]
    return Table(rows, levels, score, "object" if kind == "text" else "category")


def xgb(kind=xgboost.XGBClassifier, **options):
    return kind(**{"n_estimators": 8, "max_depth": 4, "n_jobs": 1, **options})


def lgb(kind=lightgbm.LGBMClassifier, **options):
    usual = {"n_estimators": 8, "num_leaves": 9, "n_jobs": 1, "verbose": -1, "min_data_per_group": 5, "cat_smooth": 1}
    return kind(**{**usual, **options})


def cat(kind=catboost.CatBoostClassifier, **options):
    usual = {"iterations": 8, "depth": 4, "thread_count": 1, "verbose": 0, "allow_writing_files": False}
    return kind(**{**usual, **options})


def library_shap(model, rows):
    """The library's own SHAP values for a model with one output."""
    if isinstance(model, catboost.CatBoost):
        pool = catboost.Pool(rows, cat_features=model.get_cat_feature_indices())
        return model.get_feature_importance(pool, type="ShapValues", thread_count=1)[:, :-1]
    if isinstance(model, xgboost.XGBModel):
        return model.get_booster().predict(xgboost.DMatrix(rows, enable_categorical=True), pred_contribs=True)[:, :-1]
    values = model.booster_.predict(rows, pred_contrib=True)
    return (values.toarray() if hasattr(values, "toarray") else values)[:, :-1]


_XR, _LR, _CR = xgboost.XGBRegressor, lightgbm.LGBMRegressor, catboost.CatBoostRegressor
_SINGLE = {"cat_features": ["c1", "c4"], "max_ctr_complexity": 1}
_FEW = {"n_estimators": 5, "random_state": 0}
MODELS = {
    "xgboost": (xgb(), "numbers", "binary"),
    "xgboost classes": (xgb(num_parallel_tree=2, subsample=0.7), "numbers", "classes"),
    "xgboost dart": (xgb(booster="dart", rate_drop=0.5), "numbers", "binary"),
    "xgboost pruned": (xgb(tree_method="exact", gamma=3), "numbers", "binary"),
    "xgboost missing": (xgb(missing=2.0), "numbers", "binary"),
    "xgboost poisson": (xgb(_XR, objective="count:poisson"), "numbers", "value"),
    "xgboost categories": (xgb(enable_categorical=True), "categories", "binary"),
    "lightgbm": (lgb(sigmoid=0.7), "numbers", "binary"),
    "lightgbm no blanks": (lgb(), "whole", "classes"),
    "lightgbm zero": (lgb(zero_as_missing=True), "numbers", "binary"),
    "lightgbm forest": (lgb(boosting_type="rf", subsample=0.6, subsample_freq=1), "numbers", "binary"),
    "lightgbm dart": (lgb(_LR, boosting_type="dart", objective="tweedie"), "numbers", "value"),
    "lightgbm categories": (lgb(), "categories", "classes"),
    "catboost": (cat(), "numbers", "binary"),
    "catboost classes": (cat(nan_mode="Max"), "numbers", "classes"),
    "catboost poisson": (cat(_CR, loss_function="Poisson"), "whole", "value"),
    "catboost categories": (cat(**_SINGLE), "text", "binary"),
    "tree": (tree.DecisionTreeClassifier(random_state=0), "numbers", "classes"),
    "forest": (ensemble.RandomForestClassifier(class_weight="balanced", **_FEW), "numbers", "binary"),
    "extra trees": (ensemble.ExtraTreesRegressor(max_depth=6, **_FEW), "whole", "value"),
    "boosting": (ensemble.GradientBoostingClassifier(loss="exponential", **_FEW), "whole", "binary"),
    "boosting classes": (ensemble.GradientBoostingClassifier(**_FEW), "whole", "classes"),
    "boosting value": (ensemble.GradientBoostingRegressor(loss="huber", **_FEW), "whole", "value"),
    "histogram": (ensemble.HistGradientBoostingRegressor(max_iter=5, loss="gamma"), "numbers", "value"),
    "histogram categories": (ensemble.HistGradientBoostingClassifier(max_iter=5), "categories", "classes"),
}


@cache
def fitted(name):
    """The model, its table and its ensemble."""
    model, kind, task = MODELS[name]
    data = table(kind)
    model.fit(data.decode(data.rows), data.target(task))
    return model, data, data.read(model)
