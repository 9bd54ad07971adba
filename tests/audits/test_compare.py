"""Comparing models, and gating a retrained one."""

import numpy as np
import pytest
from enumerated import whole_table
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from tree_models import xgb
from xgboost import XGBRegressor

import nullsight as ns

TRAIN, TRAINED = whole_table(0, 3000)
TABLE, LABELS = whole_table(1)
OPTIONS = {"goal": ns.ReasonCodes(2), "epsilon": 2, "scopes": ["any"], "progress": False}


@pytest.fixture(scope="module")
def models():
    depths = {"stumps": 1, "<b>deep</b>": 4}
    return {name: xgb(n_estimators=30, max_depth=depth).fit(TRAIN, TRAINED) for name, depth in depths.items()}


@pytest.fixture(scope="module")
def comparison(models):
    return ns.compare(models, TABLE, labels=LABELS, rows=80, **OPTIONS)


def test_models_meet_the_same_rows_which_all_of_them_decline(models, comparison):
    frame, (one, other) = comparison.frame(), (report.frame() for report in comparison.reports.values())
    assert one["row"].equals(other["row"])
    assert np.allclose(frame[["spill-over", "wrong-way", "offset", "direct"]].sum(axis=1), frame["forged"])
    assert frame.loc["stumps", "spill-over"] == 0 < frame.loc["<b>deep</b>", "spill-over"]
    for name, model in models.items():
        assert model.predict(TABLE.loc[one["row"]]).all()
        assert frame.loc[name, "accuracy"] == pytest.approx(model.score(TABLE, LABELS))
        assert frame.loc[name, "AUC"] == pytest.approx(roc_auc_score(LABELS, model.predict_proba(TABLE)[:, 1]))
    worse, better = (
        (first.verdict == "forgeable") > (second.verdict == "forgeable")
        for first, second in ((one, other), (other, one))
    )
    expected = binomtest(int(worse.sum()), int(worse.sum() + better.sum())).pvalue
    assert comparison.test("stumps", than="<b>deep</b>").p_value == pytest.approx(expected)


def test_the_gate_fails_a_model_with_more_faults(comparison):
    comparison.assert_no_worse("stumps", than="<b>deep</b>")
    with pytest.raises(AssertionError, match="worse than stumps in spill-over forgeries"):
        comparison.assert_no_worse("<b>deep</b>", than="stumps")
    with pytest.raises(ns.InputError, match="Did you mean 'stumps'"):
        comparison.assert_no_worse("stump", than="stumps")


@pytest.mark.slow
def test_five_honest_retrains_pass_and_copies_of_a_row_do_not():
    models = {
        str(seed): xgb(n_estimators=30, max_depth=3, subsample=0.7, random_state=seed).fit(TRAIN, TRAINED)
        for seed in range(6)
    }
    comparison = ns.compare(models, TABLE, rows=30, **OPTIONS)
    assert not [failure for name in "12345" for failure in comparison.failures(name, than="0")]
    copies = ns.compare(
        {name: models[name] for name in "01"},
        TABLE[TABLE.sum(axis=1) > 50][:1].sample(40, replace=True),
        reference=TABLE,
        **OPTIONS,
    )
    with pytest.raises(AssertionError, match="too few"):
        copies.assert_no_worse("1", than="0")


def test_a_saved_comparison_opens_whole_and_its_reports_verify(models, comparison, tmp_path):
    page = comparison.save(tmp_path).read_text()
    assert "<b>deep" not in page
    assert ns.load_report(tmp_path).frame().equals(comparison.frame())
    assert ns.verify(tmp_path / "1-stumps", models["stumps"], inputs=TABLE)
    assert len(comparison.plot().axes) == 4
    with pytest.raises(ns.InputError, match="Verify each"):
        ns.verify(tmp_path, models["stumps"])


def test_a_smooth_model_and_trees_are_held_to_one_threat(models):
    table = TABLE + np.random.default_rng(0).random(TABLE.shape)
    pair = {"linear": LogisticRegression().fit(TRAIN, TRAINED), "trees": models["stumps"]}
    one, other = ns.compare(pair, table, explainers={"linear": "ig"}, rows=5, progress=False).reports.values()
    assert one.threat == other.threat


def test_what_cannot_be_compared_is_refused(models):
    with pytest.raises(ns.InputError, match="two or more"):
        ns.compare({"stumps": models["stumps"]}, TABLE)
    with pytest.raises(ns.InputError, match="Did you mean 'epsilon'"):
        ns.compare(models, TABLE, epsilom=1)
    with pytest.raises(ns.InputError, match="same question"):
        ns.compare({**models, "amounts": xgb(XGBRegressor).fit(TRAIN, TRAINED)}, TABLE)
