"""Serving the letter that was audited."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from enumerated import all_edits, whole_table
from lender import applicants, pipeline
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from tree_models import cat, lgb, library_shap, xgb

import nullsight as ns

TABLE, LABELS = whole_table(0)
GROUPS = {"b or c": ["b", "c"]}
THREAT = ns.Threat({"a": (-2, 0), "b": (0, 2), "d": ns.Percent(25)})
NAMES = np.array(["a", "b or c", "d", "e", "f"])


@pytest.fixture(scope="module")
def model():
    return xgb(n_estimators=30, max_depth=3).fit(TABLE, LABELS)


@pytest.fixture(scope="module")
def served(model):
    return ns.proved_reasons("tree-shap", model, TABLE, THREAT, goal=ns.ReasonCodes(2, groups=GROUPS))


def ordinary_letters(model, rows):
    contributions = library_shap(model, pd.DataFrame(rows, columns=TABLE.columns)) @ np.eye(5)[[0, 1, 1, 2, 3, 4]]
    return [
        [name for name, value in zip(NAMES[np.argsort(-own)][:2], -np.sort(-own), strict=False) if value > 0]
        for own in contributions
    ]


def test_a_proved_reason_is_in_the_letter_of_every_row_that_the_submitted_one_can_have_come_from(model, served):
    rows, proved, possible = TABLE[model.predict(TABLE) == 1][:60], 0, 0
    for row, marked in zip(rows.to_numpy(), served.marked_letters(rows), strict=True):
        honest = all_edits(row, [range(3), range(-2, 1), [0], range(-4, 5), [0], [0]], low=-np.inf, high=np.inf)
        honest = honest[abs(honest[:, 3] - row[3]) <= 0.25 * abs(honest[:, 3])]
        always = set.intersection(*map(set, ordinary_letters(model, honest)))
        assert [reason.name for reason in marked] == ordinary_letters(model, row[None])[0]
        assert {reason.name for reason in marked if reason.proved} <= always
        proved, possible = proved + sum(reason.proved for reason in marked), possible + len(always)
    assert 120 > possible >= proved >= 0.8 * possible


def test_every_form_of_a_row_gets_the_same_letter_also_from_threads_and_from_a_file(model, served, tmp_path):
    rows = TABLE[model.predict(TABLE) == 1][:12]
    letters = [served.letter(rows[at : at + 1]) for at in range(12)]
    records = json.loads(rows.to_json(orient="records"))
    assert any(letters)
    assert [served.letter(row) for _, row in rows.iterrows()] == letters
    assert served.letter(pl.DataFrame(records[:1])) == letters[0]
    served.save(tmp_path / "letters.safetensors")
    for loaded in (
        served,
        ns.load_hardened(tmp_path / "letters.safetensors"),
        ns.load_hardened(tmp_path / "letters.safetensors", model=model),
    ):
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(loaded.letter, records * 3)) == letters * 3
    assert served.marked_letter(TABLE[model.predict(TABLE) == 0].iloc[0]) == []
    with pytest.raises(ns.InputError, match="another model"):
        ns.load_hardened(tmp_path / "letters.safetensors", model=xgb().fit(TABLE, LABELS))
    with pytest.raises(ns.InputError, match="has no 'a'"):
        served.letter({"b": 1})
    with pytest.raises(ns.InputError, match="'a' is not a number"):
        served.letter(records[0] | {"a": "many"})


def test_only_adverse_reasons_are_given_by_default(model):
    rows = TABLE[model.predict(TABLE) == 1][:40]
    given = ns.proved_reasons("tree-shap", model, TABLE, ns.Threat({"a": 1}))(model, rows)
    assert given.min() == 0 < given.max()


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "catboost", "pipeline", "linear"])
def test_nulls_and_unseen_categories_are_read_as_the_model_reads_them(name, tmp_path):
    table, declined = applicants()
    table = table.drop(columns="note").assign(job=table.job.fillna("none").astype("category"))
    model = {
        "xgboost": xgb(enable_categorical=True),
        "lightgbm": lgb(),
        "catboost": cat(cat_features=["job", "home"], max_ctr_complexity=1),
        "pipeline": pipeline(xgb()),
        "linear": pipeline(LogisticRegression()),
    }[name].fit(table, declined)
    explainer = ns.Terms(table) if name == "linear" else ns.TreeSHAP()
    served = ns.proved_reasons(explainer, model, table, ns.Threat({"income": ns.Percent(5)}), k=6)
    served.save(tmp_path / "letters.safetensors")
    loaded = ns.load_hardened(tmp_path / "letters.safetensors", model=model if name == "linear" else None)
    odd = table[:10].assign(
        income=np.nan,
        job=pd.Categorical(
            [None if name == "xgboost" else "pilot"] * 10, [*table.job.cat.categories, *["pilot"] * (name != "xgboost")]
        ),
    )
    values = explainer(model, odd).numpy() * (2 * model.predict(odd)[:, None] - 1)
    for record, own in zip(json.loads(odd.assign(job="pilot").to_json(orient="records")), values, strict=True):
        expected = [table.columns[at] for at in np.argsort(-own) if own[at] > 0]
        assert [reason.name for reason in served.marked_letter(record)] == expected
        assert loaded.marked_letter(record) == served.marked_letter(record)


def test_the_page_offers_proved_letters_with_code_that_runs(model):
    report = ns.audit(model, TABLE, threat=THREAT, goal=ns.ReasonCodes(2), rows=30, sweep=False, progress=False)
    letters = report.worst_first[0].letters
    exec(letters["code"], names := {"ns": ns, "model": model, "inputs": TABLE, "report": report})
    marked = names["served"].marked_letters(TABLE.loc[report.frame()["row"].unique()])
    assert 0 < letters["proved"] == sum(all(reason.proved for reason in letter) for letter in marked) < 30
    assert f"every reason is proved for {letters['proved'] / 30:.0%}" in report.html()


def test_a_truth_value_is_read_in_any_spelling_and_a_declined_row_always_has_a_reason():
    table = TABLE[["a", "b"]].assign(flag=TABLE.c > 5)
    steps = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["flag"]), remainder="passthrough")
    model = ns.adapt(make_pipeline(steps, LogisticRegression()).fit(table, LABELS), cutoff=0.01)
    served = ns.proved_reasons("terms", model, table, ns.Threat({"a": 1}), goal=ns.ReasonCodes(2))
    row = {"a": 5, "b": 5}
    assert [served.letter(row | {"flag": flag}) for flag in (True, 1, "true")] == [["flag"]] * 3
    for flag in (False, 0, "false"):
        assert [reason.proved for reason in served.marked_letter(row | {"flag": flag})] == [False]
    with pytest.raises(ns.InputError, match="neither true nor false"):
        served.letter(row | {"flag": "maybe"})
