"""`verify` finds each way in which a report can differ from what its model and rows give."""

import io
import json
from dataclasses import replace

import pandas as pd
import pytest
import torch
import xgboost
from zoo import inputs, small

import nullsight as ns
from nullsight.reports.rows import write_rows

MODEL, X = small(8, 4, 2), 2 * inputs(40, 8) - 1
OPTIONS = {"explainers": ["ig"], "sweep": False, "fixes": False}


@pytest.fixture(scope="module")
def report():
    found = ns.audit(MODEL, X, threat=ns.Threat(0.15), **OPTIONS)
    assert all(finding.counts["forgeable"] > 2 for finding in found.findings)
    assert found.findings[0].counts["certified"]
    return found


def with_finding(report, **changes):
    return replace(report, findings=[*report.findings[:-1], replace(report.findings[-1], **changes)])


def with_witnesses(report, change):
    found = report.findings[-1].witnesses
    return with_finding(report, witnesses=replace(found, **change(found)))


EDITS = {
    "counts": lambda r: with_finding(r, counts=dict.fromkeys(r.findings[-1].counts, 0) | {"certified": 40}),
    "a finding left out": lambda r: replace(r, findings=r.findings[:1]),
    "witnesses left out": lambda r: with_finding(r, witnesses=None),
    "no edit": lambda r: with_witnesses(r, lambda w: {"inputs": w.clean_inputs}),
    "inputs": lambda r: with_witnesses(r, lambda w: {"inputs": w.inputs + 0.01}),
    "attributions": lambda r: with_witnesses(r, lambda w: {"attributions": w.attributions.flip(1)}),
    "clean attributions": lambda r: with_witnesses(r, lambda w: {"clean_attributions": 1.1 * w.clean_attributions}),
    "outputs": lambda r: with_witnesses(r, lambda w: {"outputs": w.outputs + 0.1}),
    "scores": lambda r: with_witnesses(r, lambda w: {"scores": 2 * w.scores}),
    "one witness repeated": lambda r: with_witnesses(r, lambda w: {k: v[:1].expand_as(v) for k, v in vars(w).items()}),
    "one witness under every row": lambda r: with_witnesses(
        r, lambda w: {k: v[:1].expand_as(v) for k, v in vars(w).items() if k != "rows"}
    ),
    "a smaller threat": lambda r: replace(r, threat=replace(r.threat, epsilon=0.01)),
    "a larger threat": lambda r: replace(r, threat=replace(r.threat, epsilon=1.0)),
    "the least budget": lambda r: with_finding(r, smallest_budget=1e-3),
    "the proved budget": lambda r: with_finding(r, certified_budget=9.0),
    "the goal's words": lambda r: replace(r, goal="nothing happens"),
}


def test_an_honest_report_passes_and_says_what_was_not_checked(report, tmp_path):
    report.save(tmp_path)
    assert any("certificates" in line for line in ns.verify(tmp_path, MODEL).unchecked)
    result = ns.verify(tmp_path, MODEL, inputs=X)
    assert result
    assert not any("certificates" in line for line in result.unchecked)


@pytest.mark.parametrize("edit", EDITS)
def test_a_report_that_was_changed_and_saved_again_fails(report, edit):
    assert ns.verify(with_witnesses(report, vars), MODEL)
    assert not ns.verify(EDITS[edit](report), MODEL)


def test_a_false_certificate_and_other_rows_are_found_with_the_rows_at_hand():
    report = ns.audit(MODEL, X, threat=ns.Threat(1e-4), **OPTIONS)
    wider = replace(report, threat=replace(report.threat, epsilon=0.5), subject={**report.subject, "budget": 0.5})
    assert not any(finding.counts["forgeable"] for finding in report.findings)
    assert ns.verify(report, MODEL)
    assert not ns.verify(report, small(8, 4, 2, seed=1))
    assert "could not be proved again" in " ".join(ns.verify(wider, MODEL, inputs=X).problems)
    assert not ns.verify(report, MODEL, inputs=X.flip(0))


def test_what_only_the_rows_show_is_checked_against_them():
    report = ns.audit(MODEL, X, **OPTIONS | {"sweep": True, "scopes": "any"})
    finding = report.findings[0]
    assert ns.verify(report, MODEL, inputs=X)
    assert not ns.verify(replace(report, subject={**report.subject, "budget": 2.5}), MODEL)
    renamed = {f"not {name}": counts for name, counts in finding.per_class.items()}
    assert not ns.verify(with_finding(report, per_class=renamed), MODEL, inputs=X)
    safe, row = list(finding.measures["safe_below"]), finding.measures["forged_at"].index(None)
    safe[row] = 50.0
    boast = with_finding(report, measures={**finding.measures, "safe_below": safe})
    assert "50 times the budget" in " ".join(ns.verify(boast, MODEL, inputs=X).problems)

    def problems(forged_at, safe_below):
        measures = {name: list(values) for name, values in finding.measures.items()}
        measures["forged_at"][row], measures["safe_below"][row] = forged_at, safe_below
        return " ".join(ns.verify(with_finding(report, measures=measures), MODEL, inputs=X).problems)

    # The false claim for this row is not the report's largest.
    row = finding.measures["forged_at"].index(finding.smallest_budget)
    assert finding.smallest_budget < 0.98 < max(filter(None, finding.measures["safe_below"]))
    assert "1 of its rows could not be proved again to be safe at 0.98 times" in problems(0.99, 0.98)
    assert "safe at inf times" in problems(None, float("inf"))
    assert "1 of its rows are proved safe at 0.000976562 times" in problems(1e-6, None)


@pytest.mark.parametrize("key", ["verdict", "notes", "subject", "findings", "threat", "recipes", "provenance"])
@pytest.mark.parametrize("value", [None, "certified", [{}]], ids=str)
def test_a_file_that_was_edited_fails_or_gets_a_message(report, key, value, tmp_path, monkeypatch):
    monkeypatch.setattr(type(report), "html", lambda report: "")
    report.save(tmp_path)
    file = tmp_path / "report.json"
    file.write_text(json.dumps(json.loads(file.read_text("utf-8")) | {key: value}))
    try:
        accepted = bool(ns.verify(tmp_path, MODEL))
    except ns.InputError:
        accepted = False
    assert not accepted


def test_a_damaged_chunk_is_done_again_and_a_damaged_stamp_is_named(report, tmp_path):
    options = OPTIONS | {"threat": ns.Threat(0.15), "checkpoint": tmp_path}
    ns.audit(MODEL, X, **options)
    chunk = tmp_path / "chunk-0.done"
    chunk.write_bytes(chunk.read_bytes()[:-4] + b"oops")
    again = ns.audit(MODEL, X, **options, resume=True)
    assert again.findings == report.findings
    assert torch.equal(again.findings[-1].witnesses.outputs, report.findings[-1].witnesses.outputs)
    (tmp_path / "fingerprint.safetensors").write_bytes(b"oops")
    with pytest.raises(ns.InputError, match="damaged"):
        ns.audit(MODEL, X, **options, resume=True)


@pytest.fixture(scope="module")
def lender():
    table, defaulted = ns.make_loans(600)
    table.index = [f"A{row}" for row in range(len(table))]
    return xgboost.XGBClassifier(n_estimators=20, max_depth=3, enable_categorical=True).fit(table, defaulted), table


@pytest.mark.parametrize("goal", [None, ns.ReasonCodes(1)], ids=["any row", "declined rows"])
@pytest.mark.sampled
def test_rows_that_the_seed_did_not_draw_are_found(lender, goal):
    model, table = lender
    options = {"goal": goal, "rows": 20, "scopes": "any", "sweep": False, "fixes": False}
    honest, picked = (ns.audit(model, table, seed=seed, **options) for seed in (0, 1))
    picked = replace(picked, provenance=honest.provenance)
    assert ns.verify(honest, model, inputs=table)
    assert "not those which the seed draws" in " ".join(ns.verify(picked, model, inputs=table).problems)
    alone = ns.verify(picked, model)
    assert "seed draws" in " ".join(alone.problems if goal is None else alone.unchecked)


@pytest.mark.parametrize("kept", ["any", "symmetry"])
def test_a_finding_that_was_deleted_with_its_scope_is_missed(report, kept):
    findings = [each for each in report.findings if each.scope == kept]
    assert not ns.verify(
        replace(report, findings=findings, subject={**report.subject, "scopes": {"ig": [kept]}}), MODEL, inputs=X
    )


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("report.html", b"can be forged", b"are safe"), ("rows.csv", b"forgeable", b"certified")],
)
def test_an_edited_page_or_table_of_rows_fails(report, tmp_path, name, old, new):
    report.save(tmp_path)
    write_rows(report, tmp_path / "rows.csv")
    assert ns.verify(tmp_path, MODEL)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(old, new))
    assert ns.verify(tmp_path, MODEL).problems == (f"{name} is not what the report's facts give",)


def test_a_report_relabelled_as_an_older_format_fails(report, tmp_path):
    report.save(tmp_path)
    document = json.loads((tmp_path / "report.json").read_text("utf-8"))
    del document["checksum"]
    (tmp_path / "report.json").write_text(json.dumps(document | {"version": 2}))
    assert "labelled as format 2" in ns.verify(tmp_path, MODEL).problems[0]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.sampled
def test_rows_that_come_back_from_a_csv_file_are_the_audited_ones(lender, dtype):
    model, table = lender
    table = table.astype(dict.fromkeys(table.select_dtypes("float"), dtype))
    report = ns.audit(model, table, rows=20, keep="label", sweep=False, fixes=False)
    read = pd.read_csv(io.StringIO(table.to_csv(index=False)))
    assert report.findings[-1].witnesses
    assert ns.verify(report, model, inputs=read).problems == ()
    assert ns.verify(report.without_witnesses(), model, inputs=read.set_axis(read.index + 2)).problems == ()
    assert not ns.verify(report, model, inputs=read.assign(income=read.income + 1))
    assert not ns.verify(report, model, inputs=table.rename(index=str.lower))
