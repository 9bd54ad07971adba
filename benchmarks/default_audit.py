"""Default audits of tables, as a call and as a command, and the memory that sampling a long file takes."""

import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import safetensors.torch
import torch
import xgboost
from sklearn.datasets import make_classification

import nullsight as ns
from benchmarks import factory
from benchmarks.harness import command, table, timed
from nullsight.experiments import training


def _models(folder):
    """Rows of 20 features, and each model with the arguments that name it to the command."""
    x, y = make_classification(1500, 20, n_informative=8, random_state=0)
    rows = pd.DataFrame(x).astype("float32").add_prefix("c")
    network = training.train(factory.twenty_features, torch.tensor(x).float(), torch.tensor(y), steps=200)
    safetensors.torch.save_model(network, folder / "weights.safetensors")
    trees = xgboost.XGBClassifier(n_estimators=100, max_depth=4).fit(rows, y)
    trees.save_model(folder / "trees.json")
    return rows, {
        "network": (network, "benchmarks.factory:twenty_features", "--weights", folder / "weights.safetensors"),
        "XGBoost": (trees, folder / "trees.json"),
    }


def _audit(file, model, *options):
    return command("-m", "nullsight", "audit", model[0], file, *model[1:], "--out", file.parent / "report", *options)


def _calls_and_commands(folder, rows, models):
    for model, *_ in models.values():
        # The first audit imports what it needs, and the first of trees ever also compiles, for some 15 seconds.
        ns.audit(model, rows[:30], progress=False)
    for count in (50, 1000):
        rows[:count].to_csv(folder / "rows.csv", index=False)
        for name, (model, *words) in models.items():
            report, seconds = timed(partial(ns.audit, model, rows[:count], progress=False))
            _, whole, memory = _audit(folder / "rows.csv", words)
            forged = ", ".join(f"{each.counts['forgeable']}" for each in report.findings if each.scope == "any")
            found = {"model": name, "rows": count, "forged": forged, "call, s": seconds}
            yield found | {"command, s": whole, "peak MB": round(memory)}


def _long_files(folder, rows, words):
    for count in (1500, 2_000_000):
        header, body = rows.to_csv(index=False).split("\n", 1)
        (file := folder / "long.csv").write_text(f"{header}\n{body * (count // len(rows))}")
        _, seconds, memory = _audit(file, words, "--rows", 200, "--explainer", "ig")
        yield {"rows": count, "file, MB": file.stat().st_size >> 20, "seconds": seconds, "peak MB": round(memory)}


def main():
    with tempfile.TemporaryDirectory() as name:
        rows, models = _models(folder := Path(name))
        table("Default audits of 20 features", _calls_and_commands(folder, rows, models))
        table("200 rows sampled from a file", _long_files(folder, rows, models["network"][1:]))
