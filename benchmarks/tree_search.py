"""Forging and certifying TreeSHAP, beside random edits that the library itself explains. Times are CPU seconds."""

import lightgbm
import numpy as np
import pandas as pd
import torch
import xgboost
from sklearn.ensemble import RandomForestClassifier

import nullsight as ns
from benchmarks.harness import cpu_timed, peak_memory, table
from benchmarks.tables import public_table

EDITS, ROWS, AUDITED = 200, 200, 1000
_BOOSTED = {"n_estimators": 300, "max_depth": 5, "learning_rate": 0.1, "n_jobs": 1}


def split(name):
    """Training rows, their labels, and the rows to attack. Only Taiwan credit was used to tune the search."""
    rows, label = public_table(name)
    rows = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
    # A classifier of the dearer half of the districts, so that every table has a probability to hold.
    label = label if label.nunique() == 2 else (label > label.median()).astype(int)
    return rows[AUDITED:], label[AUDITED:], rows[:AUDITED]


def _contributions(model, rows):
    if isinstance(model, lightgbm.LGBMModel):
        return model.booster_.predict(rows, pred_contrib=True, num_threads=1)
    return model.get_booster().predict(xgboost.DMatrix(rows, enable_categorical=True), pred_contribs=True)


def _forges(values):
    """For [1 + edits, columns + 1] contributions of a row and then its edits: which edits meet the default goal."""
    probability, values = 1 / (1 + np.exp(-values.sum(1, dtype=float))), values[:, :-1]
    top = abs(values[0]).argmax()
    overtaken = abs(np.delete(values, top, 1)).max(1) - abs(values[:, top])
    lead = np.maximum(overtaken, -values[:, top] * np.sign(values[0, top]))
    held = (abs(probability - probability[0]) <= 1e-3) & ((probability > 0.5) == (probability[0] > 0.5))
    return held & (lead >= 0.1 * min(abs(values[0]).sum(), 2.5 * abs(values[0]).max()))


def random_edits(model, rows, threat):
    """How many rows fall to edits drawn evenly from the threat, and the seconds that explaining those took."""
    random, forged, seconds = np.random.default_rng(0), 0, 0.0
    moving = [name for name in rows.select_dtypes("number") if name not in threat.categorical]
    epsilon, step, low, high = (
        pd.Series(np.broadcast_to(np.asarray(each, float), rows.shape[1]), rows.columns)[moving].to_numpy()
        for each in (threat.epsilon, threat.step, *threat.bounds)
    )
    for place in range(len(rows)):
        tried = rows.iloc[[place] * (1 + EDITS)].copy()
        reach = np.where(step > 0, np.floor(epsilon) + 0.499, epsilon) * (np.arange(1 + EDITS) > 0)[:, None]
        move = reach * random.uniform(-1, 1, reach.shape)
        tried[moving] = (tried[moving].to_numpy(float) + np.where(step > 0, move.round(), move)).clip(low, high)
        values, took = cpu_timed(lambda tried=tried: _contributions(model, tried))
        forged, seconds = forged + _forges(values).any(), seconds + took
    return int(forged), seconds


def _beside_chance(name, kind):
    train, label, test = split(name)
    options = {"enable_categorical": True} if kind is xgboost.XGBClassifier else {"verbose": -1}
    model = kind(**_BOOSTED, **options).fit(train, label)
    ns.audit(model, test[:3], reference=train, progress=False)
    report, seconds = cpu_timed(lambda: ns.audit(model, test, reference=train, progress=False))
    found = next(each for each in report.findings if each.scope == "any")
    forged, certified = (np.isin(np.arange(AUDITED), found.rows[each]) for each in ("forgeable", "certified"))
    chance, chance_seconds = random_edits(model, test[:ROWS], report.threat)
    return {
        "data": name,
        "library": kind.__module__.partition(".")[0],
        f"forged of {ROWS}": int(forged[:ROWS].sum()),
        f"by {EDITS} random edits": chance,
        f"forged of {AUDITED}": int(forged.sum()),
        "restated": found.counts["restated"],
        "certified": int(certified.sum()),
        "default audit, s": seconds,
        "random edits of as many, s": chance_seconds * AUDITED / ROWS,
    }


def _large(name, model, rows=10):
    train, label, test = split("taiwan_credit")
    model.fit(train, label)
    options = {"reference": train, "scopes": ["any"], "sweep": False, "fixes": False, "progress": False}
    report, seconds = cpu_timed(lambda: ns.audit(model, test[:rows], **options))
    counts = report.findings[0].counts
    trees = getattr(model, "estimators_", None)
    leaves = (
        sum(each.get_n_leaves() for each in trees) if trees else "".join(model.get_booster().get_dump()).count("leaf")
    )
    return {
        "model": name,
        "leaves": leaves,
        f"forged of {rows}": counts["forgeable"],
        "certified": counts["certified"],
        "s a row": seconds / rows,
        "process's peak so far, MB": round(peak_memory()),
    }


def main():
    torch.set_num_threads(1)
    pairs = [("taiwan_credit", xgboost.XGBClassifier), ("california_housing", lightgbm.LGBMClassifier)]
    table("TreeSHAP forged and certified, on 300 trees of depth 5", [_beside_chance(*each) for each in pairs])
    large = {
        "XGBoost, 250 of depth 8": xgboost.XGBClassifier(n_estimators=250, max_depth=8, learning_rate=0.03),
        "XGBoost, 1,000 of depth 8": xgboost.XGBClassifier(n_estimators=1000, max_depth=8, learning_rate=0.03),
        "25 unpruned trees": RandomForestClassifier(25, random_state=0),
        "100 unpruned trees": RandomForestClassifier(100, random_state=0),
    }
    table("Large ensembles", [_large(name, large.pop(name)) for name in list(large)])
