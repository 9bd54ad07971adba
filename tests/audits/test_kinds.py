"""The kinds of forgery, against enumeration."""

import json
import re
from dataclasses import replace
from functools import cache

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from enumerated import KINDS, all_edits, kinds_of, trends_of, whole_table
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tree_models import cat, lgb, library_shap, xgb

import nullsight as ns

TABLE, LABELS = whole_table(4)
THREAT = ns.Threat(1, bounds=(0, 11), step=1)
QUICK = {"reference": TABLE, "sweep": False, "fixes": False, "progress": False, "scopes": ["any"]}
GROUPS = {"b and c": ["b", "c"], "e and f": ["e", "f"]}


def frame(rows):
    return pd.DataFrame(rows, columns=TABLE.columns)


@cache
def fitted(name):
    """A model, its explainer, and the same explanation by other code."""
    if name == "network":
        network = MLPClassifier((16,), activation="tanh", max_iter=300, random_state=0)
        model, explainer = (
            make_pipeline(StandardScaler(), network).fit(TABLE, LABELS),
            ns.IntegratedGradients(baseline=TABLE[:1] * 0 + 5.5),
        )
        return model, explainer, lambda rows: np.asarray(explainer(model, frame(rows), target=1))
    model = {
        "noisy": xgboost.XGBClassifier(n_estimators=60, max_depth=2, learning_rate=0.8, n_jobs=1),
        "deep": lightgbm.LGBMClassifier(n_estimators=30, num_leaves=12, n_jobs=1, verbose=-1),
        "stumps": xgb(n_estimators=60, max_depth=1, monotone_constraints=(1,) * 6),
    }[name].fit(TABLE, LABELS)
    return model, ns.TreeSHAP(), lambda rows: library_shap(model, frame(rows))


@cache
def audited(name, *, grouped=False):
    model, explainer, _ = fitted(name)
    rows, goal = TABLE[model.predict(TABLE) == 1][:60], ns.ReasonCodes(2, groups=GROUPS if grouped else None)
    return rows, ns.audit(model, rows, explainers=explainer, threat=THREAT, goal=goal, **QUICK)


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize(("name", "grouped"), [("noisy", False), ("deep", False), ("deep", True), ("network", False)])
@pytest.mark.sampled
def test_each_row_gets_the_worst_kind_that_enumeration_shows_and_a_witness_of_that_kind(name, grouped):
    (model, _, explain), (rows, report) = fitted(name), audited(name, grouped=grouped)
    groups = np.eye(4)[[0, 1, 1, 2, 3, 3]] if grouped else None
    trends = trends_of(TABLE.to_numpy(), explain(TABLE.to_numpy()))

    def kinds(row, edits):
        return kinds_of(
            row, edits, explain, lambda rows: model.predict_proba(frame(rows))[:, 1], trends, k=2, groups=groups
        )

    worst = np.array([kinds(row, all_edits(row, [(-1, 0, 1)] * 6)).min() for row in rows.to_numpy()])
    (finding,), stated = report.findings, np.array([KINDS.index(kind) for kind in report.frame()["kind"]])
    assert (worst == 0).sum() >= 3
    assert (stated > worst).sum() <= 0.05 * (worst < 4).sum()
    assert sum(finding.kinds.values()) == finding.counts["forgeable"]
    for at, witness in zip(finding.witnesses.rows.tolist(), finding.witnesses.inputs.double().numpy(), strict=True):
        assert kinds(rows.to_numpy()[at], witness[None])[0] == stated[at]


def test_a_queried_model_shows_its_spill_over_and_an_additive_one_has_none():
    def audit(score):
        model = ns.adapt(lambda rows: score(rows).to_numpy(), task="regression")
        explainer, threat = ns.KernelSHAP(TABLE[:1] * 0), replace(THREAT, epsilon=3, tolerance=100)
        return ns.audit(model, TABLE[:20], explainers=explainer, threat=threat, goal=ns.TopK(1, margin=0.02), **QUICK)

    additive, product = (
        audit(lambda rows: rows.a + rows.b + rows.c),
        audit(lambda rows: rows.a * rows.b / 2 + 2 * rows.c),
    )
    assert additive.findings[0].kinds["spill-over"] == additive.findings[0].kinds["wrong-way"] == 0
    assert additive.findings[0].counts["forgeable"] > 0
    assert product.findings[0].kinds["spill-over"] > 0


def test_the_highest_removable_reason_is_the_one_that_enumeration_shows():
    (model, _, explain), (rows, report) = fitted("deep"), audited("deep")
    places = []
    for row in rows.to_numpy():
        edits, clean = all_edits(row, [(-1, 0, 1)] * 6), explain(row[None])[0]
        after = explain(edits[model.predict(frame(edits)) == 1])
        kept = ((-after).argsort(1).argsort(1) < 2) & (after > 0)
        letter = [at for at in np.argsort(-clean)[:2] if clean[at] > 0]
        places.append(next((TABLE.columns[at] for at in letter if not kept[:, at].all()), ""))
    assert len(set(places)) > 2
    assert (report.frame()["removable"] == places).mean() >= 0.95


@pytest.mark.parametrize(
    "model",
    [
        xgb(monotone_constraints={"e": -1}, n_estimators=30),
        lgb(monotone_constraints=[0, 0, 0, 0, -1, 0], n_estimators=60, num_leaves=31),
        cat(monotone_constraints={"e": -1}, iterations=30),
        HistGradientBoostingClassifier(max_iter=30, monotonic_cst={"e": -1}),
    ],
)
@pytest.mark.sampled
def test_a_declared_direction_is_the_trend_where_the_correlation_is_weak(model):
    table = TABLE.assign(e=np.where(np.arange(len(TABLE)) % 8, 5, 11 - TABLE.e))
    report = ns.audit(model.fit(table, LABELS), table, rows=2, **QUICK | {"reference": table})
    assert report.findings[0].trends[-1][4] == -1


def test_attack_gives_each_witness_its_kind():
    rows, report = audited("deep")
    result = ns.attack(fitted("deep")[0], rows[:20], "tree-shap", THREAT, ns.ReasonCodes(2), reference=TABLE)
    assert list(result.kinds) == list(report.frame()["kind"][:20])


def test_a_gate_counts_every_forgery_unless_it_is_told_the_kinds():
    sound, faulty, faults = audited("stumps")[1], audited("deep")[1], ["spill-over", "wrong-way"]
    sound.assert_below(0.07, kinds=faults)
    with pytest.raises(AssertionError, match="forged share"):
        sound.assert_below(0.07)
    with pytest.raises(AssertionError, match="counting spill-over and wrong-way"):
        faulty.assert_below(0.07, kinds=faults)
    with pytest.raises(ns.InputError, match="Did you mean 'spill-over'"):
        sound.assert_below(0.07, kinds=["spillover"])
    unfinished = replace(sound, findings=[replace(sound.findings[0], kinds_searched=False)])
    assert unfinished.failures(0.07, kinds=faults)
    assert "follows the facts" not in unfinished.html()


def test_the_page_blames_the_model_only_for_its_faults():
    def first_screen(report):
        return re.search(r'<section id="summary">.*?</section>', report.html(), re.DOTALL)[0]

    sound, faulty = first_screen(audited("stumps")[1]), first_screen(audited("deep", grouped=True)[1])
    assert "Verify “" in sound
    assert not re.search("headline forgeable|not rely|is at fault", sound)
    assert all(words in faulty for words in ("headline forgeable", "The model is at fault", "Repair the model"))
    assert "<code>" not in sound + faulty
    cards = audited("deep", grouped=True)[1].html()
    assert cards.count("<h3>Spill-over forgery of row") == 2
    assert "<small>b and c</small>" in cards


def test_verify_sees_a_kind_that_was_made_milder(tmp_path):
    (rows, report), model = audited("deep"), fitted("deep")[0]
    report.save(tmp_path)
    assert ns.verify(tmp_path, model, inputs=rows)
    assert ns.load_report(tmp_path).frame().equals(report.frame())
    (finding,) = report.findings
    kinds = dict.fromkeys(finding.kinds, 0) | {"direct": finding.counts["forgeable"]}
    counted = replace(finding, kinds=kinds, distinct_kinds=kinds)
    listed = replace(
        counted, measures={**finding.measures, "kind": [kind and "direct" for kind in finding.measures["kind"]]}
    )
    for altered in (counted, listed):
        assert "kinds" in json.dumps(ns.verify(replace(report, findings=[altered]), model).problems)


def test_a_linear_model_has_no_faults():
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(TABLE, LABELS)
    (finding,) = ns.audit(
        model, TABLE, explainers="ig", threat=THREAT, goal=ns.ReasonCodes(2), rows=60, **QUICK
    ).findings
    assert finding.worst_kind in ("offset", "direct")
