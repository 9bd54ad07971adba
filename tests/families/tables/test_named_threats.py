"""Threats by name: what they allow, and that searches and proofs keep to it."""

import html
import re
import tomllib

import numpy as np
import pytest
from enumerated import all_edits, changes_letter, whole_table
from lender import applicants, changes, pipeline
from sklearn.linear_model import LogisticRegression
from tree_models import library_shap, xgb
from xgboost import XGBRegressor

import nullsight as ns

QUICK = {"sweep": False, "fixes": False, "progress": False}
TABLE, DECLINED = applicants()
NAMED = {"income": ns.Percent(10), "debt": (-5, 0), "age": 2, "years": ns.Std(0.1), "job": ns.Switch()}


@pytest.mark.parametrize("final", [xgb(n_estimators=30), LogisticRegression()])
@pytest.mark.sampled
def test_witnesses_keep_to_each_column_s_own_limit(final):
    model, rows = pipeline(final).fit(TABLE, DECLINED), TABLE[:40]
    explainer = "ig" if isinstance(final, LogisticRegression) else "tree-shap"
    result = ns.attack(model, rows, explainer, ns.Threat(NAMED, keep="label"), reference=TABLE)
    edited = result.frame()
    moved = edited[["income", "debt", "age", "years"]] - rows[["income", "debt", "age", "years"]]
    assert result.forged.sum() > 5
    assert set(rows.columns[changes(rows, edited).any()]) <= set(NAMED)
    assert changes(rows, edited)["job"].any()
    assert (moved.income.abs() <= 0.1 * rows.income * (1 + 1e-9)).all()
    assert -5 - 1e-9 <= moved.debt.min() < moved.debt.max() <= 0
    assert edited.debt.isna().equals(rows.debt.isna())
    assert moved.age.abs().max() <= 2
    assert moved.years.abs().max() <= 0.1001 * TABLE.years.std()


def test_proofs_under_one_way_and_percentage_changes_agree_with_enumeration():
    table, labels = whole_table(0)
    model = xgb(n_estimators=30, max_depth=3).fit(table, labels)
    rows, threat = table[model.predict(table) == 1][:60], {"a": (-2, 0), "b": (0, 3), "c": ns.Percent(30)}
    report = ns.audit(model, rows, epsilon=threat, reference=table, goal=ns.ReasonCodes(2), scopes=["any"], **QUICK)
    expected = []
    for row in rows.to_numpy():
        most = int(0.3 * row[2] + 1e-9)
        edits = all_edits(row, [range(-2, 1), range(4), range(-most, most + 1), [0], [0], [0]])
        edits = table[:0].reindex(range(len(edits))).fillna(0) + edits
        clean, after = (
            library_shap(model, table[:1] * 0 + row)[0],
            library_shap(model, edits[model.predict(edits) == 1]),
        )
        forged, changed = (changes_letter(clean, after, 2, margin).any() for margin in (0.05, 0))
        expected.append("forgeable" if forged else "restated" if changed else "certified")
    assert len(set(expected)) == 3
    assert list(report.frame()["verdict"]) == expected


def test_counts_with_blanks_stay_whole_and_never_go_negative():
    table, labels = whole_table(1)
    table = table.mask(np.random.default_rng(0).random(table.shape) < 0.1)
    model = xgb(n_estimators=30).fit(table, labels)
    edited = ns.attack(model, table[:40], "tree-shap", ns.Threat(2.5, keep="label"), reference=table).frame()
    assert changes(table[:40], edited).any(axis=None)
    assert (edited.fillna(0) % 1 == 0).all(axis=None)
    assert edited.min(axis=None) >= 0


def test_an_inferred_threat_is_printed_by_name_and_asks_the_same_question(tmp_path):
    model = pipeline(xgb(n_estimators=20)).fit(TABLE, DECLINED)
    report = ns.audit(model, TABLE, rows=30, keep="label", **QUICK)
    assert "were inferred from the data" in report.html()
    code, settings = map(
        html.unescape, re.findall(r"<pre>(.*?)</pre>", report.html().split('id="threat"')[1], re.DOTALL)[:2]
    )
    exec(code, names := {"ns": ns, "model": model, "inputs": TABLE})
    assert names["report"].frame()["verdict"].equals(report.frame()["verdict"])
    assert tomllib.loads(settings)["epsilon"] == names["epsilon"]
    assert "were inferred" not in names["report"].html()
    names["report"].save(tmp_path)
    assert ns.load_report(tmp_path).threat == names["report"].threat
    assert ns.verify(tmp_path, model, inputs=TABLE)


def test_a_column_that_the_model_does_not_read_may_be_named():
    model = pipeline(xgb()).fit(TABLE, DECLINED)
    report = ns.audit(model, TABLE.assign(bonus=1.5), epsilon={"income": 5, "bonus": 1}, rows=5, **QUICK)
    assert "income by 5" in report.html()


def test_a_regressor_s_reasons_are_what_raises_its_prediction():
    table, _ = whole_table(2)
    model = xgb(XGBRegressor, n_estimators=30).fit(table, table.a + table.b - table.c)
    report = ns.audit(model, table, goal=ns.ReasonCodes(2), epsilon={"a": 2, "c": 2}, tolerance=1, rows=30, **QUICK)
    witnesses = report.worst_first[0].witnesses
    assert 0 < (witnesses.outputs - witnesses.clean_outputs).abs().max() <= 1
    for before, after in zip(witnesses.clean_attributions.numpy(), witnesses.attributions.numpy(), strict=True):
        assert changes_letter(before, after[None], 2, 0.0499)


@pytest.mark.parametrize(
    ("threat", "message"),
    [
        ({"incme": 1}, "Did you mean 'income'"),
        ({"income": (1, 5)}, "with 0 between them"),
        ({"income": "much"}, "expected a number"),
        ({"income": ns.Switch()}, "no categories or blanks"),
        ({"job": 1}, "holds categories"),
    ],
)
def test_a_threat_that_cannot_be_meant_is_refused(threat, message):
    with pytest.raises(ns.InputError, match=message):
        ns.audit(pipeline(xgb()).fit(TABLE, DECLINED), TABLE, epsilon=threat, **QUICK)
