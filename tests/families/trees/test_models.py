"""Tree models through the public verbs."""

import re
import threading
from dataclasses import replace

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import shap
import skops.io
import torch
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from tree_models import MODELS, cat, fitted, lgb, table, xgb

import nullsight as ns
from nullsight.core.models.model import predict
from nullsight.core.models.opening import open_model
from nullsight.explainers.registry import default_names
from nullsight.families.trees.adopted import tree_twin
from nullsight.request import AuditRequest, resolve_audit

QUICK = {"sweep": False, "fixes": False, "progress": False}


def encoded(final):
    """A fitted pipeline that drops one column, and its rows."""
    data = replace(table("categories"), dtype="object")
    frame = data.decode(data.rows)
    first = make_column_transformer((OneHotEncoder(), ["c4", "c1"]), (StandardScaler(), ["c3", "c0"]))
    return make_pipeline(first, final).fit(frame, data.target("binary")), frame


@pytest.mark.parametrize("name", MODELS)
def test_every_model_opens_with_its_trees_and_its_own_predictions(name):
    model, data, _ = fitted(name)
    rows = data.decode(data.rows)
    with open_model(model, rows) as (opened, x):
        assert opened.trees is not None
        assert default_names(opened, x) == ("tree-shap",)
        logits, task = predict(opened, x), opened.task
    if MODELS[name][2] == "value":
        np.testing.assert_allclose(logits[:, 0], model.predict(rows), atol=1e-5)
    else:
        np.testing.assert_allclose(task.probabilities(logits), model.predict_proba(rows)[:, -task.outputs :], atol=1e-6)
        np.testing.assert_array_equal(task.labels(logits), model.predict(rows).ravel())


def test_boosters_open_and_are_explained_for_the_predicted_class():
    data = table("categories")
    frame, labels = data.decode(data.rows).rename(columns={"c1": "c 1"}), data.target("classes")
    matrix = xgboost.DMatrix(frame, labels, enable_categorical=True)
    first = xgboost.train({"objective": "multi:softmax", "num_class": 3}, matrix, 4)
    second = lightgbm.train(
        {"objective": "multiclass", "num_class": 3, "verbose": -1}, lightgbm.Dataset(frame, labels), 4
    )
    for booster, values, classes in (
        (first, first.predict(matrix, pred_contribs=True), first.predict(matrix).astype(int)),
        (second, second.predict(frame, pred_contrib=True).reshape(-1, 3, 6), second.predict(frame).argmax(1)),
    ):
        expected = values[np.arange(len(frame)), classes, :-1]
        np.testing.assert_allclose(ns.TreeSHAP()(booster, frame[frame.columns[::-1]]), expected, atol=1e-5)


def test_a_pipeline_that_works_in_float32_is_read_with_its_rounding():
    data = table("whole")
    frame = (
        pd.DataFrame(data.rows, columns=list("abcde"), dtype="float32").astype({"d": "int8"}).assign(e=data.score > 1)
    )
    model = make_pipeline(StandardScaler(), xgb(n_estimators=20)).fit(frame, data.score > 0)
    with open_model(model, frame) as (opened, x):
        assert opened.trees is not None
        np.testing.assert_allclose(predict(opened, x)[:, 0], model.predict(frame, output_margin=True), atol=1e-5)


def test_a_background_is_used_whole():
    model, data, _ = fitted("lightgbm")
    background = shap.maskers.Independent(data.rows[:150], max_samples=150)
    expected = shap.TreeExplainer(model, background).shap_values(data.rows[200:220])
    np.testing.assert_allclose(ns.TreeSHAP(data.rows[:150])(model, data.rows[200:220]), expected, atol=1e-5)


def test_a_threshold_classifier_keeps_its_trees_and_its_cutoff():
    data = table()
    model = FixedThresholdClassifier(xgb(), threshold=0.3).fit(data.rows, data.target("binary"))
    with open_model(model, data.rows) as (opened, x):
        assert opened.trees is not None
        np.testing.assert_array_equal(opened.task.labels(predict(opened, x)), model.predict(data.rows))


def test_witnesses_stand_under_the_pipeline_and_the_librarys_own_shap():
    model, frame = encoded(lgb(n_estimators=20))
    threat = ns.Threat(ns.Std(0.5), keep="label", switches=1)
    result = ns.attack(model, frame[:20], "tree-shap", threat, reference=frame)
    assert result.forged.sum() >= 5
    before, after = frame[:20][result.forged.numpy()], result.frame()[result.forged.numpy()]
    np.testing.assert_array_equal(model.predict(before), model.predict(after))
    owners = np.eye(5)[[int(name.split("__c")[1][0]) for name in model[0].get_feature_names_out()]]
    old, new = (model.predict(each, pred_contrib=True)[:, :-1] @ owners for each in (before, after))
    top, rows = abs(old).argmax(1), np.arange(len(old))
    assert ((abs(new).argmax(1) != top) | (old[rows, top] * new[rows, top] < 0)).all()


@pytest.mark.parametrize("final", [lgb(), RandomForestClassifier(3, max_depth=4)])
def test_a_step_of_the_users_own_falls_back_to_queries_with_the_same_values(final):
    data = table("whole")
    unknown = make_pipeline(FunctionTransformer(lambda rows: rows[:, ::-1] * 2), final).fit(data.rows, data.score > 0)
    expected = ns.TreeSHAP()(unknown[-1], data.rows[:, ::-1] * 2).flip(1)
    torch.testing.assert_close(ns.TreeSHAP()(unknown, data.rows), expected)


def test_combined_categories_are_audited_with_catboosts_own_shap_and_a_note():
    data = table("text")
    frame, words = data.decode(data.rows), ["c1", "c4"]
    model = cat(cat_features=words, iterations=60, one_hot_max_size=1, max_ctr_complexity=3).fit(frame, data.score > 0)
    expected = model.get_feature_importance(catboost.Pool(frame[:5], cat_features=words), type="ShapValues")
    np.testing.assert_allclose(ns.TreeSHAP()(model, frame[:5]), expected[:, :-1])
    report = ns.audit(model, frame[:5], reference=frame, **QUICK)
    assert {finding.explainer for finding in report.findings} == {"tree-shap"}
    assert any("combine categorical" in note for note in report.notes)
    assert "certified" not in set(report.frame().verdict)


def test_mixed_columns_have_no_tree_shap():
    data = table("whole")
    model = make_pipeline(PCA(3), lgb()).fit(data.rows, data.score > 0)
    with open_model(model, data.rows) as (opened, x):
        assert default_names(opened, x) == ("kernel-shap",)
    with pytest.raises(ns.InputError, match="PCA"):
        ns.TreeSHAP()(model, data.rows)


class Rounded(shap.TreeExplainer):
    def shap_values(self, *arguments, **options):
        return super().shap_values(*arguments, **options).round(9)


def test_only_shaps_own_equal_explainer_has_a_twin_for_proofs():
    model, frame = encoded(lgb())
    background = model[0].transform(frame[:30])
    for explainer, exact in (
        (shap.TreeExplainer(model[-1]), True),
        (shap.TreeExplainer(model[-1], background, model_output="probability"), False),
        (ns.adopt(shap.TreeExplainer(model[-1]), tree_limit=7), False),
        (Rounded(model[-1]), False),
    ):
        with resolve_audit(model, frame[:4], AuditRequest([explainer], reference=frame)) as setup:
            ready = setup.case(explainer).explainer
        assert isinstance(tree_twin(ready), ns.TreeSHAP)
        assert (tree_twin(ready, exact=True) is not None) == exact


@pytest.mark.parametrize("name", ["kernel-shap", "lime"])
def test_explainers_of_any_model_work_on_trees(name):
    model, data, _ = fitted("xgboost categories")
    frame = data.decode(data.rows)
    with resolve_audit(model, frame[:8], AuditRequest([name], reference=frame)) as setup:
        found = setup.case(name).state.clean
    # The two columns of categories weigh most in the labels.
    assert set(found.abs().mean(0).topk(2).indices.tolist()) == {1, 4}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("xgboost categories", "m.json"),
        ("xgboost poisson", "m.ubj"),
        ("lightgbm categories", "m.model"),
        ("catboost categories", "m.cbm"),
        ("forest", "m.skops"),
        ("histogram categories", "m.skops"),
    ],
)
def test_saved_files_open_without_trust_and_damaged_ones_are_refused(name, file, tmp_path):
    model, data, _ = fitted(name)
    path, rows = tmp_path / file, data.decode(data.rows)
    if file == "m.skops":
        skops.io.dump(model, path)
    else:
        getattr(model, "booster_", model).save_model(str(path))
    torch.testing.assert_close(ns.TreeSHAP()(ns.load_model(path), rows), ns.TreeSHAP()(model, rows))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ns.InputError):
        ns.load_model(path)


def test_a_skops_tree_that_points_outside_itself_is_refused(tmp_path):
    data = table()
    model = RandomForestClassifier(2, max_depth=2).fit(data.rows, data.score > 0)
    model.estimators_[1].tree_.children_left[0] = 10**6
    skops.io.dump(make_pipeline(model), tmp_path / "m.skops")
    with pytest.raises(ns.InputError, match="damaged tree"):
        ns.load_model(tmp_path / "m.skops")


@pytest.mark.parametrize("value", [0, 10**8])
@pytest.mark.parametrize(("name", "key"), [("xgboost", '"left_children":['), ("lightgbm", "left_child=")])
def test_a_file_whose_tree_loops_or_points_outside_itself_is_refused(name, key, value, tmp_path):
    model, path = fitted(name)[0], tmp_path / "m.json"
    getattr(model, "booster_", model).save_model(str(path))
    path.write_text(re.sub(re.escape(key) + r"-?\d+", f"{key}{value}", path.read_text(), count=1))
    with pytest.raises(ns.InputError, match="damaged tree"):
        ns.load_model(path)


def test_a_report_verifies_against_its_own_trees_only(tmp_path):
    model, data, _ = fitted("lightgbm categories")
    frame = pd.DataFrame(data.decode(data.rows))
    report = ns.audit(model, frame[:10], reference=frame, **QUICK)
    assert ns.verify(report, model).same_model
    other = lgb(learning_rate=0.2).fit(frame, data.target("classes"))
    assert not ns.verify(report, other).same_model


@pytest.mark.parametrize("callback", [None, threading.Lock()])
def test_a_model_is_read_again_only_if_it_may_have_changed(callback):
    data = table()
    model, rows = xgb().fit(data.rows, data.target("binary")), data.rows[:1]
    model.callback = callback

    def opened():
        with open_model(model, rows) as (found, _):
            return found.trees

    first = opened()
    assert (opened() is first) == (callback is None)
    model.fit(data.rows[:200], data.target("binary")[:200])
    own = model.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True)[:, :-1]
    np.testing.assert_allclose(ns.TreeSHAP()(model, rows), own, atol=1e-5)
    assert opened().digest() != first.digest()
