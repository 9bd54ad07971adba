"""Repairs of networks, judged on test rows that `ns.repair` was never given."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import nullsight as ns
from benchmarks.harness import cpu_timed, data_folder, table
from nullsight.experiments import training

ATTACKED = 200
AS_MODULES = ("Taiwan credit",)


def _tables():
    def read(name):
        return pd.read_csv(data_folder() / "tables" / name, skipinitialspace=True).sample(8000, random_state=0)

    yield "breast cancer", *load_breast_cancer(return_X_y=True, as_frame=True), (128, 64)
    x, y = load_diabetes(return_X_y=True, as_frame=True)
    yield "diabetes", x, y > 140, (16, 16)
    x = read("taiwan_credit.csv")
    yield "Taiwan credit", x.drop(columns=["ID", "default"]), x["default"], (32, 16)
    x = read("california_housing.csv")
    yield "California housing", x.drop(columns="median_house_value"), x["median_house_value"] > 180_000, (32, 16)


def _chance(model, x):
    """Of the second class."""
    return model(x).softmax(1)[:, 1].detach().numpy() if callable(model) else model.predict_proba(x)[:, 1]


def _models():
    """Each one's name, the model, its training rows, and test rows with their labels."""
    for name, x, y, hidden in _tables():
        train, test, labels, truth = train_test_split(x, y.astype(int), test_size=0.3, random_state=1)
        words = make_column_selector(dtype_exclude="number")(x)
        numbers = make_pipeline(SimpleImputer(), StandardScaler())
        steps = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), words), remainder=numbers)
        pipeline = make_pipeline(steps, MLPClassifier(hidden, max_iter=60 if len(x) > 1000 else 200, random_state=1))
        yield f"{name}, pipeline", pipeline.fit(train, labels), train, test, truth
        if name in AS_MODULES:
            train, test = (torch.tensor(steps.transform(each)).float() for each in (train, test))
            build = partial(training.mlp, train.shape[1], *hidden, 2)
            module = training.train(build, train, torch.tensor(labels.to_numpy()), steps=200, seed=1)
            yield f"{name}, torch", module, train, test, truth


def _compare(old, new, train, test, truth):
    results = [ns.attack(each, test[:ATTACKED], "ig", reference=train) for each in (old, new)]
    tops, chances = [each.clean.abs().argmax(1) for each in results], [_chance(each, test) for each in (old, new)]
    return {
        "rows": len(tops[0]),
        "forged": " → ".join(str(int(each.forged.sum())) for each in results),
        "inconclusive": " → ".join(str(sum(map(bool, each.reasons))) for each in results),
        "AUC": " → ".join(f"{roc_auc_score(truth, each):.3f}" for each in chances),
        "decisions kept": f"{np.mean((chances[0] > 0.5) == (chances[1] > 0.5)):.1%}",
        "commonest top reason": " → ".join(f"{each.bincount().max() / len(each):.0%}" for each in tops),
        "same top reason": f"{(tops[0] == tops[1]).double().mean():.0%}",
    }


def _repairs():
    for name, model, train, test, truth in _models():
        found, seconds = cpu_timed(partial(ns.attempt_repair, model, train, "ig"))
        figures = {"forged": found.refusal} if found.refusal else _compare(model, found.model, train, test, truth)
        yield {"model": name, **figures, "CPU seconds": round(seconds)}


def main():
    table("Networks repaired for integrated gradients, under the inferred threat", _repairs())
