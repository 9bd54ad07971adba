"""A gate passes only on evidence, and a report's advice asks the report's own question."""

import numpy as np
import pandas as pd
import pytest
import xgboost

import nullsight as ns
from nullsight.reports.wording.remedies import remedies, steps

QUICK = {"scopes": "any", "sweep": False, "fixes": False, "progress": False}
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(size=(1500, 5))).add_prefix("x")
LABELS = (TABLE.sum(axis=1) + RANDOM.normal(size=1500) > 0).astype(int)


def fit(table):
    return xgboost.XGBClassifier(n_estimators=30, max_depth=3, n_jobs=1).fit(table, LABELS)


@pytest.fixture(scope="module")
def model():
    return fit(TABLE)


@pytest.fixture(scope="module")
def rows(model):
    """The positions of rows with each verdict."""
    return ns.audit(model, TABLE[:300], reference=TABLE, **QUICK).findings[0].rows


def test_copies_of_a_row_are_one_trial(model, rows):
    distinct, copies = (TABLE.iloc[each] for each in (rows["certified"][:100], rows["certified"][:10] * 10))
    ns.audit(model, distinct, reference=TABLE, **QUICK).assert_below(0.05)
    report = ns.audit(model, copies, reference=TABLE, **QUICK)
    assert "only 10 distinct" in report.failures(0.05)[0]
    assert report.findings[0].worst_share == pytest.approx(0.2775, abs=1e-4)
    assert ns.verify(report, model, inputs=copies)


@pytest.mark.parametrize(("safe", "verdict"), [(9, "forgeable"), (100, "forgeable"), (120, "rare")])
@pytest.mark.sampled
def test_forgery_is_rare_only_if_the_whole_interval_is_under_a_twentieth(model, rows, safe, verdict):
    report = ns.audit(model, TABLE.iloc[[rows["forgeable"][0], *rows["certified"][:safe]]], reference=TABLE, **QUICK)
    assert (report.findings[0].counts["forgeable"], report.findings[0].total) == (1, safe + 1)
    assert report.verdict == verdict


def test_copies_that_differ_in_a_column_which_the_model_never_reads_are_one_trial():
    model = fit(TABLE.assign(id=0.0))
    copies = TABLE.iloc[[0] * 100].assign(id=np.arange(100.0))
    assert "only 1 distinct" in ns.audit(model, copies, threat=ns.Threat(1e-6), **QUICK).failures(0.05)[0]


def test_restated_rows_pass_the_gate_which_states_them(model, rows):
    report = ns.audit(model, TABLE.iloc[[*rows["restated"][:10], *rows["certified"][:90]]], reference=TABLE, **QUICK)
    assert report.verdict == "restated"
    report.assert_below(0.05)
    assert "10 restated (10.0%)" in report.failures(0.01)[0]


@pytest.mark.parametrize("reference", [TABLE / 5, TABLE.assign(x0=0.0, x1=0.0)], ids=["narrow", "constant"])
@pytest.mark.sampled
def test_a_reference_that_does_not_fit_the_rows_gives_no_pass(model, reference):
    report = ns.audit(model, TABLE, reference=reference, rows=80, **QUICK)
    assert "does not fit" in report.failures(0.5)[0]
    assert not report.findings[0].counts["certified"]
    assert ns.audit(model, TABLE, reference=reference, rows=80, threat=ns.Threat(0.01), **QUICK).findings[0].proof


def test_an_inferred_threat_that_moves_little_of_the_weight_asks_for_a_threat():
    counts = (3 * TABLE + 20).round().astype(int).assign(noise=RANDOM.normal(size=1500))
    model = fit(counts)
    for options in ({}, {"frozen": ["noise"]}, {"frozen": ["x0", "x1", "x2"]}):
        assert "ns.Threat" in ns.audit(model, counts, rows=80, **options, **QUICK).failures(0.5)[0]
    stated = ns.Threat(ns.Std(0.25), frozen=["x0"])
    assert ns.audit(fit(counts[list(TABLE)]), counts, rows=80, threat=stated, **QUICK).verdict == "inconclusive"
    assert ns.audit(model, counts, rows=80, epsilon=1, **QUICK).verdict == "forgeable"
    ns.audit(model, counts, rows=80, frozen=list(TABLE), **QUICK).assert_below(0.1)


def test_a_row_is_safe_if_the_user_locked_all_that_could_move(model):
    for options in ({"frozen": list(TABLE)}, {"threat": ns.Threat(0.3, frozen=list(TABLE))}):
        report = ns.audit(model, TABLE, rows=80, **options, progress=False)
        assert report.verdict == "certified"
        assert ns.verify(report, model, inputs=TABLE)
    assert ns.audit(model, TABLE, rows=80, threat=ns.Threat(0), **QUICK).verdict == "inconclusive"


@pytest.mark.parametrize(
    "options",
    [
        {"goal": ns.ReasonCodes(2, groups={"pair": ["x0", "x1"]}), "epsilon": ns.Std(0.4), "frozen": ["x4"], "seed": 3},
        {"threat": ns.Threat(np.full(5, 0.01), bounds=(-9, None)), "explainers": [ns.TreeSHAP()], "scopes": "symmetry"},
    ],
    ids=["inferred", "stated"],
)
def test_every_piece_of_advice_runs_as_printed_and_asks_the_same_question(model, options):
    model, inputs = ns.adapt(model, cutoff=0.4), TABLE[:200]
    report = ns.audit(model, inputs, reference=TABLE, rows=12, progress=False, **options)
    commands = {each.command for each in (*steps(report), *remedies(report, report.worst_first[0]))} - {""}
    assert commands
    for command in commands:
        names = {"ns": ns, "model": model, "inputs": inputs, "reference": TABLE, "report": report}
        exec(command, names)
        if "served" in names:
            assert names["served"].goal.groups == options["goal"].groups
            continue
        again = names["report"]
        assert again is not report
        assert (again.goal, again.provenance["reference_hash"]) == (report.goal, report.provenance["reference_hash"])
        assert list(again.findings[0].verdict_of) == list(report.findings[0].verdict_of)
        assert np.allclose(again.threat.epsilon, report.threat.epsilon)
        assert set(again.threat.frozen) >= set(report.threat.frozen)
