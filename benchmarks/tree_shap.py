"""TreeSHAP beside the libraries' own and Woodelf, on Taiwan credit, and on large models."""

from copy import copy

import catboost
import lightgbm
import numpy as np
import pandas as pd
import shap
import torch
import xgboost
from sklearn.ensemble import RandomForestClassifier
from woodelf import WoodelfExplainer

import nullsight as ns
from benchmarks.harness import data_folder, measured, table, timed
from nullsight.core.models.opening import open_model


def _own(model, rows):
    threads = torch.get_num_threads()
    if isinstance(model, xgboost.XGBModel):
        return model.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True)[:, :-1]
    if isinstance(model, lightgbm.LGBMModel):
        return model.booster_.predict(rows, pred_contrib=True, num_threads=threads)[:, :-1]
    return model.get_feature_importance(catboost.Pool(rows), type="ShapValues", thread_count=threads)[:, :-1]


def _beside_peers(name, model, rows, background):
    """Whole calls. A model is read only once, so a copy stands for one that is new."""
    ours, seconds = timed(lambda: ns.TreeSHAP()(copy(model), rows))
    theirs, own = timed(lambda: _own(model, rows))
    one, target = rows.to_numpy(float)[:1], torch.zeros(1, dtype=torch.long)
    with open_model(model, rows) as (opened, x):
        _, opened_once = timed(lambda: ns.TreeSHAP().explain(opened, x[:1], target))
    found = {"model": name, "ours, s": seconds, "library, s": own, "largest gap": np.abs(ours.numpy() - theirs).max()}
    if name != "CatBoost":
        found["Woodelf, s"] = timed(lambda: WoodelfExplainer(model).shap_values(rows, verbose=False))[1]
        found["ours with a background, s"] = timed(lambda: ns.TreeSHAP(background)(copy(model), rows))[1]
        peer = timed(lambda: WoodelfExplainer(model, background).shap_values(rows, verbose=False))
        found["Woodelf with it, s"] = peer[1]
    booster = model.get_booster().copy() if name == "XGBoost" else None
    if booster is not None:
        # An array is XGBoost's quickest way in, and it takes one only without names.
        booster.feature_names = None
    alone = (lambda: booster.predict(xgboost.DMatrix(one), pred_contribs=True)) if booster else lambda: _own(model, one)
    return found | {
        "one row, model open, ms": 1000 * opened_once,
        "one row, first call, ms": 1000 * timed(lambda: ns.TreeSHAP()(copy(model), rows[:1]))[1],
        "one row, later call, ms": 1000 * timed(lambda: ns.TreeSHAP()(model, rows[:1]))[1],
        "one row, library, ms": 1000 * timed(alone)[1],
    }


def _large(name, model, rows):
    _, seconds, memory = measured(lambda: ns.TreeSHAP()(copy(model), rows))
    with open_model(model, rows) as (opened, _):
        leaves = int((opened.trees.left < 0).sum())
    peer = shap.TreeExplainer(model)
    theirs = timed(lambda: peer.shap_values(rows[:10], check_additivity=False))[1] * len(rows) / 10
    return {"model": name, "leaves": leaves, "s": seconds, "MB": memory, "µs a leaf": 1e6 * seconds / leaves} | {
        "shap, s (from 10 rows)": theirs
    }


def main():
    frame = pd.read_csv(data_folder() / "tables" / "taiwan_credit.csv").drop(columns="ID")
    labels = frame.pop("default")[:20_000]
    train, rows, threads = frame[:20_000], frame[20_000:], torch.get_num_threads()
    size = {"n_estimators": 300, "max_depth": 5, "learning_rate": 0.05}
    models = {
        "XGBoost": xgboost.XGBClassifier(**size, n_jobs=threads),
        "LightGBM": lightgbm.LGBMClassifier(**size, n_jobs=threads, verbose=-1),
        "CatBoost": catboost.CatBoostClassifier(**size, thread_count=threads, verbose=0, allow_writing_files=False),
    }
    # The first call compiles the kernels, or loads them.
    first = models["XGBoost"].fit(train, labels)
    for explainer in ns.TreeSHAP(), ns.TreeSHAP(train[:2]):
        explainer(first, rows[:1]), explainer(first, rows[:9])
    found = (_beside_peers(name, model.fit(train, labels), rows, train[:100]) for name, model in models.items())
    table("TreeSHAP: 10,000 rows, 300 trees of depth 5", found)
    large = {
        "250 trees of depth 8": xgboost.XGBClassifier(n_estimators=250, max_depth=8, learning_rate=0.05),
        "1,000 trees of depth 8": xgboost.XGBClassifier(n_estimators=1000, max_depth=8, learning_rate=0.05),
        "25 unpruned trees": RandomForestClassifier(25, random_state=0),
        "100 unpruned trees": RandomForestClassifier(100, random_state=0),
    }
    table("TreeSHAP: 1,000 rows", (_large(name, each.fit(train, labels), rows[:1000]) for name, each in large.items()))
