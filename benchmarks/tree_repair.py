"""Refitting the leaves, judged by a fresh attack on rows that neither the model nor the repair has seen."""

import lightgbm
import pandas as pd
import xgboost
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import nullsight as ns
from benchmarks.harness import cpu_timed, data_folder, table

ATTACKED = 200


def _tables():
    def read(name):
        frame = pd.read_csv(data_folder() / "tables" / f"{name}.csv", skipinitialspace=True)
        return frame.astype({column: "category" for column in frame if frame[column].dtype.kind == "O"})

    taiwan, adult, german, housing = map(read, ("taiwan_credit", "adult", "german_credit", "california_housing"))
    return {
        "Taiwan credit": (taiwan.drop(columns=["ID", "default"]), taiwan["default"]),
        "Adult": (adult.drop(columns="income"), adult["income"] == ">50K"),
        "German credit": (german.drop(columns="risk"), german["risk"] == 2),
        "Breast cancer": load_breast_cancer(return_X_y=True, as_frame=True),
        "California housing": (housing.drop(columns="median_house_value"), housing["median_house_value"] > 200_000),
    }


def _repaired(name, frame, labels):
    train, test, known, truth = train_test_split(frame, labels.astype(int), test_size=0.3, random_state=0)
    size = {"n_estimators": 300, "max_depth": 5, "learning_rate": 0.05}
    model = (
        lightgbm.LGBMClassifier(**size, verbose=-1)
        if name == "Adult"
        else xgboost.XGBClassifier(**size, enable_categorical=True)
    )
    model.fit(train, known)
    repair, seconds = cpu_timed(lambda: ns.attempt_repair(model, train, "tree-shap"))
    found = {"table": name, "CPU s": seconds, "strength": repair.strength, "refusal": repair.refusal}
    if repair.model is None:
        return found
    found["decisions kept"] = (model.predict(test) == repair.model.predict(test)).mean()
    for when, each in ("before", model), ("after", repair.model):
        top = ns.TreeSHAP()(each, test).abs().argmax(1)
        found[f"forged {when}"] = int(ns.attack(each, test[:ATTACKED], "tree-shap", reference=train).forged.sum())
        found[f"AUC {when}"] = f"{roc_auc_score(truth, each.predict_proba(test)[:, 1]):.4f}"
        found[f"commonest {when}"] = int(top.bincount().max()) / len(top)
    return found


def main():
    table(
        f"Repairing trees: up to {ATTACKED} unseen rows", [_repaired(name, *data) for name, data in _tables().items()]
    )
