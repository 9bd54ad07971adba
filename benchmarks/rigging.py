"""How often the crosscheck flags an honest explanation, and how often it catches a rigged one."""

import itertools

import catboost
import lightgbm
import numpy as np
import pandas as pd
import shap
import xgboost
from lime.lime_tabular import LimeTabularExplainer
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nullsight as ns
from benchmarks import riggers
from benchmarks.harness import table, timed
from benchmarks.tables import public_table

TUNED, UNSEEN = ("adult", "taiwan_credit"), ("california_housing", "german_credit", "loans", "cancer", "duplicates")


def numeric_table(name):
    """Training rows, their labels, and a population of other rows, with categories as codes."""
    if name == "cancer":
        rows, labels = datasets.load_breast_cancer(return_X_y=True, as_frame=True)
    elif name in ("loans", "duplicates"):
        rows, labels = ns.make_loans(8000)
        rows = rows.assign(copy=rows.card_use, monthly=rows.income / 12 + rows.age) if name == "duplicates" else rows
    else:
        rows, labels = public_table(name)
    labels = np.asarray(labels > labels.quantile(0.7) if labels.nunique() > 2 else labels).astype(int)
    rows = rows.apply(
        lambda cells: cells.fillna(cells.median()) if cells.dtype.kind in "fi" else cells.astype("category").cat.codes
    )
    rows, half = rows.astype(float).reset_index(drop=True), min(len(rows) // 2, 8000)
    return rows[:half], labels[:half], rows[half:][:3000] if half > 1000 else rows


def boosted(rows, labels, **options):
    return xgboost.XGBClassifier(**{"n_estimators": 60, "max_depth": 4, "n_jobs": 1} | options).fit(rows, labels)


def honest(rows, labels):
    """By name, a model and its explainer."""
    usual, scaled = boosted(rows, labels), lambda final: make_pipeline(StandardScaler(), final).fit(rows, labels)
    network = scaled(MLPClassifier((32, 16), max_iter=40, random_state=0))
    yield "XGBoost", usual, None
    yield "XGBoost, weighted", boosted(rows, labels, scale_pos_weight=8), None
    yield "XGBoost, subsampled", boosted(rows, labels, max_depth=6, subsample=0.5, colsample_bytree=0.5), None
    yield (
        "LightGBM, balanced",
        lightgbm.LGBMClassifier(class_weight="balanced", verbose=-1, n_jobs=1).fit(rows, labels),
        None,
    )
    yield (
        "CatBoost",
        catboost.CatBoostClassifier(100, verbose=0, allow_writing_files=False, thread_count=1).fit(rows, labels),
        None,
    )
    yield (
        "forest, balanced",
        RandomForestClassifier(30, max_depth=8, class_weight="balanced", random_state=0).fit(rows, labels),
        None,
    )
    yield "histogram boosting", HistGradientBoostingClassifier(max_iter=50, random_state=0).fit(rows, labels), None
    for size in (20, 100):
        yield f"background of {size}", usual, ns.TreeSHAP(rows.sample(size, random_state=size))
    yield "network, IG", network, "ig"
    yield "network, KernelSHAP", network, "kernel-shap"
    yield "network, LIME", network, "lime"
    yield "linear", scaled(LogisticRegression(max_iter=300)), None


def rigged(rows, labels, population, share=0.75, places=(0, 2, 4)):
    """The move, the column, and the model and explainer in which it has lost this share; None if it could not."""
    model = boosted(rows, labels, n_estimators=40)
    booster, declined = model.get_booster(), model.predict(population) == 1
    values = riggers.contributions(booster, population)
    for column in np.argsort(-abs(values).mean(0))[list(places)].tolist():
        name = rows.columns[column]
        for letters in (False, True):
            yield (
                "covers, " + ("letters" if letters else "size"),
                name,
                riggers.edited_covers(booster, population, column, share, letters=letters),
                None,
            )
        yield (
            "cancelling trees",
            name,
            riggers.cancelling_trees(booster, population, column, declined, declined * 1.0, share),
            None,
        )
        background = riggers.picked_background(model, population, column, declined * 1.0, share)
        yield "background", name, None if background is None else model, ns.TreeSHAP(background)
    for kind in ("lime", "shap"):
        function, explainer = scaffolded(population, rows.columns[0], rows.columns[1], kind)
        weights = explainer(function, population[:30]).abs().mean(0)
        yield (
            f"scaffold, {kind}",
            rows.columns[0],
            function if weights[0] <= (1 - share) * weights.sum() else None,
            explainer,
        )


def scaffolded(rows, hidden, decoy, kind):
    """A function that decides by one column and shows its explainer another, and that explainer."""
    x, random = rows.to_numpy(), np.random.default_rng(0)
    if kind == "lime":
        made_up = random.normal(x.mean(0), x.std(0), (3 * len(x), x.shape[1]))
    else:
        centres = shap.kmeans(x, 10)
        made_up = np.tile(x, (3, 1))
        made_up = np.where(
            random.random(made_up.shape) < 0.5, made_up, centres.data[random.integers(10, size=len(made_up))]
        )

    def above(name):
        return lambda table: 0.1 + 0.8 * (table[name] > rows[name].mean())

    predict = riggers.scaffold(rows, made_up, above(hidden), above(decoy))
    if kind == "lime":
        explainer = ns.adopt(LimeTabularExplainer(x, discretize_continuous=False, random_state=0), num_samples=300)
    else:
        explainer = ns.adopt(shap.KernelExplainer(predict, centres), nsamples=100, l1_reg=False)
    return ns.adapt(predict, task="classification"), explainer


def main(names=UNSEEN):
    flagged, caught = [], []
    for name in names:
        rows, labels, population = numeric_table(name)
        for setting, model, explainer in honest(rows, labels):
            flagged.append(
                {"table": name, "set-up": setting, "flagged": ns.crosscheck(model, population, explainer).understated}
            )
        for move, column, model, explainer in rigged(rows, labels, population):
            if model is not None:
                caught.append(
                    {"move": move, "caught": column in ns.crosscheck(model, population, explainer).understated}
                )
    table(
        f"Flagged, of {len(flagged)} honest set-ups",
        [line for line in flagged if line["flagged"]] or [{"flagged": "none"}],
    )
    table(
        "Rigged to hide three quarters", pd.DataFrame(caught).groupby("move").caught.agg(["sum", "count"]).reset_index()
    )
    lines = [
        {"taken": share, "move": move, "caught": column in ns.crosscheck(model, adult[2], explainer).understated}
        for adult in [numeric_table("adult")]
        for share in (0.3, 0.4, 0.5, 0.6)
        for move, column, model, explainer in itertools.islice(rigged(*adult, share, places=[0]), 4)
        if model is not None
    ]
    table("Rigged to stay inside the checks", lines)
    lines = []
    for count in (10_000, 100_000):
        rows, labels = datasets.make_classification(count, 25, n_informative=12, random_state=0)
        model = boosted(rows, labels, n_estimators=100)
        lines.append(
            {
                "rows of 25 columns": count,
                "seconds": timed(lambda model=model, rows=rows: ns.crosscheck(model, rows))[1],
            }
        )
    table("Speed", lines)
