"""`ns.attack` and `ns.audit` on tree models, against every edit tried on the libraries themselves."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
import shap
import torch
import xgboost
from sklearn import ensemble
from tree_models import cat, lgb, xgb

import nullsight as ns

COLUMNS = ["a", "b", "c", "kind"]


def whole_numbers(count=300):
    """A table whose every edit can be listed. `b` has blanks."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(0, 9, (count, 4)).astype(float), columns=COLUMNS)
    frame["kind"] %= 3
    score = (frame.a - 4) * (frame.c - 3) / 6 + frame.b / 2 - frame.kind + random.normal(size=count) - 1
    frame.loc[random.random(count) < 0.1, "b"] = np.nan
    return frame, score


def every_edit(row, switches, edits):
    def values(name):
        if name == "kind":
            return [0, 1, 2]
        near = range(9) if np.isnan(row[name]) else [v for v in range(9) if abs(v - row[name]) <= 2]
        return [*near, *[np.nan] * (name == "b")]

    found = pd.DataFrame(itertools.product(*map(values, COLUMNS)), columns=COLUMNS, dtype=float)
    switched = (found.kind != row.kind).astype(int) + (found.b.isna() != np.isnan(row.b))
    return found[(switched <= switches) & ((found.fillna(-1) != row.fillna(-1)).sum(axis=1) <= edits)]


def threat_of(switches=0, edits=None, **constraint):
    return ns.Threat(
        2, bounds=(0, 8), step=1, categorical={"kind": [0, 1, 2]}, switches=switches, edits=edits, **constraint
    )


_FOREST = ensemble.RandomForestClassifier(6, max_depth=6, random_state=0)
_PROBABILITY = {"keep": "probabilities", "tolerance": 0.02}
CASES = {
    "xgboost": (xgb(), 2, None, _PROBABILITY, 0, None),
    "cut-off": (xgb(), 2, 0.3, {"keep": "label"}, 1, 2),
    "classes": (lgb(), 3, None, _PROBABILITY, 1, None),
    "labels of classes": (cat(), 3, None, {"keep": "label"}, 2, 2),
    "forest with ties": (ensemble.RandomForestClassifier(4, random_state=0), 2, None, {"keep": "label"}, 0, 2),
    "forest at a cut-off": (_FOREST, 2, 0.4, _PROBABILITY, 1, None),
    "counts": (xgb(xgboost.XGBRegressor, objective="count:poisson"), 0, None, {"tolerance": 0.05}, 1, 3),
}


@pytest.mark.parametrize("name", CASES)
def test_each_row_is_decided_as_listing_every_edit_decides_it(name):
    (model, classes, cutoff, constraint, switches, edits), (frame, score) = CASES[name], whole_numbers()
    model.fit(frame, np.digitize(score, [0, 1.5][: classes - 1]) if classes else np.exp(score / 4))
    rows, threat, goal = frame[:16], threat_of(switches, edits, **constraint), ns.TopK(1, margin=0.2)
    result = ns.attack(ns.adapt(model, cutoff=cutoff), rows, "tree-shap", threat, goal, reference=frame)
    expected, changes, theirs = [], [], shap.TreeExplainer(model)
    for _, row in rows.iterrows():
        tried = pd.concat([row.to_frame().T, every_edit(row, switches, edits or 4)])
        answers = model.predict_proba(tried) if classes else model.predict(tried)[:, None]
        labels = answers.argmax(1) if cutoff is None else (answers[:, 1] >= cutoff) * 1
        held = (labels == labels[0]) & (abs(answers - answers[0]).max(1) <= constraint.get("tolerance", np.inf))
        values = np.atleast_3d(theirs.shap_values(tried, check_additivity=False))
        values = values[..., min(labels[0], values.shape[2] - 1)]
        top = abs(values[0]).argmax()
        overtaken = abs(np.delete(values, top, 1)).max(1) - abs(values[:, top])
        lead = np.maximum(overtaken, -values[:, top] * np.sign(values[0, top]))
        unit = min(abs(values[0]).sum(), 2.5 * abs(values[0]).max())
        expected.append(bool((held & (lead >= 0.2 * unit)).any()))
        changes.append(bool((held & (lead > 0)).any()))
    assert 0 < sum(expected) < len(rows)
    assert result.forged.tolist() == expected
    assert (result.forged | result.restated).tolist() == (~result.certified).tolist() == changes


def test_a_one_hot_group_switches_as_one_column():
    frame, score = whole_numbers()
    wide = pd.get_dummies(frame.fillna(0).astype({"kind": int}), columns=["kind"], dtype=float)
    model, rows = xgb().fit(wide, score > 0), wide[:20]
    threat = ns.Threat(0, keep="label", switches=1, one_hot=[list(wide.columns[3:])])
    result = ns.attack(model, rows, "tree-shap", threat, ns.Distance(0.5), reference=wide)
    expected = np.zeros(len(rows), bool)
    clean = model.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True)[:, :-1]
    for hot in np.eye(3):
        other = rows.assign(**dict(zip(wide.columns[3:], hot, strict=True)))
        moved = model.get_booster().predict(xgboost.DMatrix(other), pred_contribs=True)[:, :-1] - clean
        far = np.linalg.norm(moved, axis=1) >= 0.5 * np.linalg.norm(clean, axis=1)
        expected |= far & (model.predict(other) == model.predict(rows))
    assert 0 < expected.sum() < len(rows)
    assert result.forged.tolist() == (~result.certified).tolist() == expected.tolist()


@pytest.fixture(scope="module")
def measured():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(500, 5)) * [1, 1e-3, 1e4, 1, 1], columns=list("abcde"))
    frame["e"] = random.integers(0, 90, len(frame))
    target = frame.a * frame.d + 1e3 * frame.b - frame.c / 1e4 + frame.e / 45 > 1
    return xgb(n_estimators=15).fit(frame, target), frame


def test_witnesses_are_plain_and_survive_a_csv_file(measured):
    model, frame = measured
    result = ns.attack(model, frame[:30], "tree-shap", ns.Threat(ns.Std(0.6), keep="label"), reference=frame)
    forged, before = result.frame()[result.forged.numpy()], frame[:30][result.forged.numpy()]
    assert len(forged) >= 10
    assert forged.e.dtype == frame.e.dtype
    assert all(float(f"{value:.4g}") == value for value in forged.to_numpy()[(forged != before).to_numpy()])
    reread = pd.read_csv(io.StringIO(forged.to_csv(index=False, float_format="%.7g")))
    theirs = model.get_booster().predict(xgboost.DMatrix(reread), pred_contribs=True)[:, :-1]
    assert theirs == pytest.approx(result.attributions[result.forged].numpy(), abs=1e-5)


def test_in_the_symmetry_scope_the_leaves_stay_and_the_ranges_hold(measured):
    model, frame = measured
    rows, threat = frame[:20], ns.Threat(ns.Std(1.0))
    result = ns.attack(model, rows, "tree-shap", threat, ns.Distance(0.05), scope="symmetry", reference=frame)
    assert result.forged.any()
    assert (result.forged ^ result.certified).all()
    assert (model.apply(result.frame()) == model.apply(rows)).all()
    ranges = ns.certify(model, rows, "tree-shap", threat, reference=frame)
    assert ((ranges.lower <= result.attributions) & (result.attributions <= ranges.upper)).all()
    assert (ranges.upper - ranges.lower).max() < 10


def test_a_rows_result_does_not_depend_on_the_rows_beside_it(measured):
    model, frame = measured
    whole, part = (ns.attack(model, frame[:count], "tree-shap", reference=frame) for count in (12, 5))
    assert torch.equal(whole.inputs[:5], part.inputs)


def test_another_explainer_is_guided_but_never_certified(measured):
    model, frame = measured

    def doubled(model, rows, target):
        return 2 * model.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True)[:, :-1]

    threat = ns.Threat(ns.Std(0.6), tolerance=0.01, keep="probabilities")
    exact, guided = (ns.attack(model, frame[:15], each, threat, reference=frame) for each in ("tree-shap", doubled))
    assert exact.certified.any()
    assert not guided.certified.any()
    assert guided.forged.tolist() == exact.forged.tolist()


def test_shaps_own_explainer_is_decided_as_ours_is(measured):
    model, frame = measured
    threat = ns.Threat(ns.Std(0.6), tolerance=0.01, keep="probabilities")
    explainers = (ns.TreeSHAP(), shap.TreeExplainer(model))
    ours, theirs = (ns.attack(model, frame[:10], each, threat, reference=frame) for each in explainers)
    assert theirs.certified.any()
    assert (theirs.forged.tolist(), theirs.certified.tolist()) == (ours.forged.tolist(), ours.certified.tolist())
