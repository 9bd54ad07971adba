"""Where somebody waits: one row's SHAP values, one served letter, additive models, and an audit on two cores."""

import json
from functools import partial

import xgboost
from interpret.glassbox import ExplainableBoostingClassifier
from optbinning import BinningProcess, Scorecard
from sklearn.linear_model import LogisticRegression

import nullsight as ns
from benchmarks.harness import table, timed
from benchmarks.tables import mixed_pipeline, public_table

GOAL = ns.ReasonCodes(4)


def _one_row(train, labels, test):
    model = xgboost.XGBClassifier(n_estimators=100, max_depth=4, learning_rate=0.1).fit(train, labels)
    rows, adapted = test[model.predict(test) == 1][:50], ns.adapt(model)
    singles, records = [rows[at : at + 1] for at in range(len(rows))], json.loads(rows.to_json(orient="records"))
    named = ns.Threat({"LIMIT_BAL": ns.Percent(10), "PAY_AMT1": ns.Percent(20), "BILL_AMT1": (-5000, 0)})
    jobs = {
        "XGBoost's own": (lambda row: model.get_booster().predict(xgboost.DMatrix(row), pred_contribs=True), singles),
        "ns.TreeSHAP": (partial(ns.TreeSHAP(), adapted), singles),
        "a letter, 3 columns": (ns.proved_reasons("tree-shap", model, train, named, goal=GOAL).letter, records),
        "a letter, 14 columns": (ns.proved_reasons("tree-shap", model, train, goal=GOAL).letter, records),
    }
    for name, (job, given) in jobs.items():
        yield {"job": name, "seconds for 50 rows": timed(lambda job=job, given=given: list(map(job, given)))[1]}


def _additive(train, labels, test):
    boosting = {
        "outer_bags": 1,
        "max_rounds": 100,
        "learning_rate": 0.1,
        "smoothing_rounds": 20,
        "interaction_smoothing_rounds": 10,
    }
    models = {
        "scorecard": Scorecard(BinningProcess(list(train)), LogisticRegression()),
        "linear": mixed_pipeline(train, LogisticRegression()),
        "EBM": ExplainableBoostingClassifier(interactions=0, n_jobs=1, **boosting),
        "EBM, 10 pairs": ExplainableBoostingClassifier(interactions=10, n_jobs=1, **boosting),
    }
    for name, model in models.items():
        rows = test[model.fit(train, labels).predict(test) == 1][:500]
        result, seconds = timed(partial(ns.attack, model, rows, "terms", goal=GOAL, reference=train))
        yield {
            "model": name,
            "decided of 500": int((result.forged | result.restated | result.certified).sum()),
            "seconds": seconds,
        }


def _workers(train, labels, test):
    model = xgboost.XGBClassifier(n_estimators=100, max_depth=4, learning_rate=0.1).fit(train, labels)
    for workers in (1, 2):
        yield {"workers": workers, "seconds": timed(partial(ns.audit, model, test, workers=workers, progress=False))[1]}


def main():
    rows, labels = public_table("taiwan_credit")
    parts = rows[:10_000], labels[:10_000], rows[20_000:]
    table("One row at a time", _one_row(*parts))
    table("Attacking 500 letters of an additive model", _additive(*parts))
    table("A default audit of 1,000 rows", _workers(*parts))
