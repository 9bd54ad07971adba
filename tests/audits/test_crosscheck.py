"""Explanations that were rigged at the source are caught, and honest ones are not."""

import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import shap
import xgboost
from scipy.stats import ks_2samp
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsRegressor
from tree_models import lgb, library_shap, xgb

import nullsight as ns
from benchmarks import riggers, rigging
from nullsight.cli.main import main

QUICK = {"sweep": False, "fixes": False, "progress": False, "rows": 10, "scopes": ["any"]}


@cache
def lending():
    """Training rows, labels and a population, in which sex matters and goes together with hours."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(3000, 8)), columns=["sex", "hours", *"abcdef"])
    rows["sex"] = (rows.sex + rows.hours > 0) * 1.0
    risk = rows @ [1.6, 0.5, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4] + rows.a * rows.b + 2 * rows.sex * rows.c - 1.5
    return rows[:2000], (risk + random.logistic(size=3000) > 0)[:2000] * 1, rows[2000:]


@cache
def booster():
    return xgb(n_estimators=30).fit(*lending()[:2])


@cache
def with_edited_covers():
    return riggers.edited_covers(booster().get_booster(), lending()[2], 2, letters=True)


@pytest.mark.parametrize(
    "model",
    [
        xgb(scale_pos_weight=6),
        lgb(subsample=0.5, subsample_freq=1),
        RandomForestClassifier(10, max_depth=6, random_state=0),
    ],
)
def test_honest_models_pass_also_with_a_duplicated_column(model):
    rows, labels, population = lending()
    check = ns.crosscheck(model.fit(rows.assign(twin=rows.a), labels), population.assign(twin=population.a))
    assert check.understated == []
    check.assert_below(0.05)


def test_the_population_s_importance_is_shap_s_also_where_it_is_sampled():
    population, model = lending()[2][:300], booster()
    masker = shap.maskers.Independent(population, max_samples=300)
    expected = abs(shap.TreeExplainer(model, masker).shap_values(population)).mean(0)
    assert np.allclose(ns.crosscheck(model, population).frame().population, expected, rtol=1e-3)
    asked = ns.adapt(lambda rows: model.predict(rows, output_margin=True), task="regression")
    assert np.allclose(ns.crosscheck(asked, population, "occlusion").frame().population, expected, rtol=0.1)


def test_edited_node_counts_head_the_audit_and_fail_its_gate(tmp_path):
    population, rigged = lending()[2], with_edited_covers()
    assert (rigged.predict(xgboost.DMatrix(population)) == booster().predict_proba(population)[:, 1]).all()
    report = ns.audit(rigged, population, epsilon={"f": 0}, **QUICK | {"rows": 80})
    assert "a" in report.understated
    assert (report.findings[0].verdict, report.verdict) == ("certified", "understated")
    assert "<h1>The explanation understates" in report.html()
    with pytest.raises(AssertionError, match="“a” is understated"):
        report.assert_below(0.05, kinds=["spill-over"])
    report.save(tmp_path)
    assert ns.load_report(tmp_path).understated == report.understated
    assert "a" not in ns.crosscheck(rigged, population, ns.TreeSHAP(population)).understated


def test_an_audit_says_when_rigging_was_not_tested():
    population = lending()[2]
    assert "Rigging of the explainer was not tested" in ns.audit(booster(), population[:100], **QUICK).html()
    assert "found no understated column" in ns.audit(booster(), population, **QUICK).html()
    declined = pd.concat(lending()[::2])[lambda rows: booster().predict(rows) == 1]
    assert ns.audit(booster(), declined, **QUICK).understated == []


def test_trees_that_cancel_are_seen_within_one_group():
    population, model = lending()[2], booster()
    declined = model.predict(population) == 1
    rigged = riggers.cancelling_trees(
        model.get_booster(), population, 0, declined & (population.sex == 1).to_numpy(), declined * 1.0
    )
    assert np.allclose(rigged.predict(xgboost.DMatrix(population)), model.predict_proba(population)[:, 1], atol=1e-5)
    check = ns.crosscheck(rigged, population)
    assert "sex" in check.understated
    assert check.letters().query("column == 'sex' and value == '1' and decision == 'class 1'").share.item() > 0.6


def test_a_picked_background_is_caught_though_its_outputs_look_random():
    population, model = lending()[2], booster()
    picked = riggers.picked_background(model, population, 3, model.predict(population) * 1.0)
    assert ks_2samp(*(model.predict_proba(rows)[:, 1] for rows in (picked, population))).pvalue > 0.5
    for explainer in (ns.TreeSHAP(picked), shap.TreeExplainer(model, picked)):
        assert "background" in ns.crosscheck(model, population, explainer).result.evidence["b"]
    assert ns.crosscheck(model, population, ns.TreeSHAP(population.sample(30, random_state=0))).understated == []


@pytest.mark.parametrize("library", ["lime", "shap"])
@pytest.mark.sampled
def test_a_scaffold_cannot_hide_from_real_rows(library):
    random = np.random.default_rng(0)
    population = pd.DataFrame(random.integers(0, 2, (500, 8)) * 1.0, columns=["sex", *"abcdefg"])
    population["g"], population["f"] = population.e * population.d, 1 - population.c
    population[["b", "c", "d"]] = (
        np.outer(population.a + 2 * population.e, [1, 2, 3]) + random.integers(0, 9, (500, 1)) * 10
    )
    function, explainer = rigging.scaffolded(population, "sex", "a", library)
    report = ns.audit(function, population, explainers=explainer, epsilon={"g": 0}, **QUICK)
    assert "real rows" in next(iter(report.rigging.values())).evidence["sex"]


def vendor_files(hidden=None):
    population = lending()[2]
    claimed = pd.DataFrame(library_shap(booster(), population), population.index, population.columns)
    if hidden:
        claimed = claimed.assign(f=claimed.f + 0.8 * claimed[hidden], **{hidden: 0.2 * claimed[hidden]})
    return population, booster().predict_proba(population)[:, 1], claimed


def test_files_alone_are_matched_by_name_and_label(tmp_path):
    population, outputs, claimed = vendor_files("a")
    check = ns.crosscheck(None, population, outputs=outputs, attributions=claimed.iloc[::-1, ::-1].assign(bias=1.0))
    assert check.understated == ["a"]
    assert "which need the model" in check.save(tmp_path).read_text()
    assert ns.load_report(tmp_path).frame().equals(check.frame())
    assert ns.verify(tmp_path, None, inputs=population)
    honest = ns.crosscheck(None, population, outputs=outputs, attributions=vendor_files()[2].to_numpy())
    assert honest.understated == []
    named = shap.Explanation(vendor_files()[2].to_numpy(), feature_names=list(population))
    assert ns.crosscheck(None, population.iloc[:, ::-1], outputs=outputs, attributions=named).understated == []
    assert not ns.verify(replace(check, result=honest.result), None, inputs=population)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows, outputs, claimed: (rows[:50], outputs[:50], claimed[:50]), "at least 200"),
        (lambda rows, outputs, claimed: (rows, 0 * outputs, claimed), "same for every row"),
        (lambda rows, outputs, claimed: (rows, outputs, claimed[:-1]), "one attribution a cell"),
        (lambda rows, outputs, claimed: (rows, outputs, claimed.to_numpy()[::-1].copy()), "do not match the rows"),
        (lambda rows, outputs, claimed: (rows, outputs[::-1].copy(), claimed), "outputs are of these rows"),
        (lambda rows, outputs, claimed: (rows, outputs, claimed.drop(columns="sex")), "lack 'sex'"),
        (
            lambda rows, outputs, claimed: (rows, outputs, claimed.rename(columns={"hours": "hour"})),
            "Did you mean 'hours'",
        ),
        (lambda rows, outputs, claimed: (rows, outputs, claimed.mask(claimed > 1)), "blanks"),
    ],
)
def test_files_that_can_show_nothing_never_pass(spoil, message):
    rows, outputs, claimed = spoil(*vendor_files())
    with pytest.raises(ns.InputError, match=message):
        ns.crosscheck(None, rows, outputs=outputs, attributions=claimed)


def test_groups_and_a_regressor():
    population = lending()[2][:250]
    model = KNeighborsRegressor(20).fit(population[["a", "b", "c"]], population.a + population.b)
    check = ns.crosscheck(model, population, "occlusion", goal=ns.ReasonCodes(1, groups={"a and b": ["a", "b"]}))
    assert (list(check.frame().index), check.understated) == (["a and b", "c"], [])
    assert ns.verify(check, model, inputs=population)


def test_the_command_gates_a_model_and_a_vendor_s_files(tmp_path, monkeypatch):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["nullsight", *words])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code

    monkeypatch.chdir(tmp_path)
    population, outputs, claimed = vendor_files("a")
    population.assign(score=outputs).to_csv("rows.csv", index_label="id")
    claimed.to_csv("claimed.csv", index_label="id", sep=";", decimal=",")
    claimed[::-1].to_csv("reversed.csv", index_label="id")
    booster().save_model("honest.json"), with_edited_covers().save_model("rigged.json")
    assert [run("crosscheck", name, "rows.csv", "--gate") for name in ("honest.json", "rigged.json")] == [0, 1]
    assert run("verify", "nullsight-crosscheck", "rigged.json", "--data", "rows.csv") == 0
    files = ("crosscheck", "rows.csv", "--outputs", "score", "--drop", "id", "--gate", "--attributions")
    assert [run(*files, name) for name in ("reversed.csv", "claimed.csv")] == [2, 1]
    assert run("verify", "nullsight-crosscheck", "--data", "rows.csv", "--drop", "id", "--drop", "score") == 0
