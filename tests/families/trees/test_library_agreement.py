"""Our reading of a model is its library's, on the user's rows as the user gave them."""

from types import SimpleNamespace

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xgboost
from scipy.sparse import csr_matrix
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from tree_models import MODELS, cat, fitted, lgb, library_shap, xgb

import nullsight as ns
from nullsight.core.models.model import predict
from nullsight.core.models.opening import open_model
from nullsight.families.trees.explainer import library_attributions
from nullsight.families.trees.readers import xgboost as xgboost_reader

pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = {"sweep": False, "fixes": False, "progress": False}
RANDOM = np.random.default_rng(0)
NUMBERS = pd.DataFrame(RANDOM.normal(size=(600, 4)), columns=list("abcd"))
CODES = RANDOM.integers(3, size=600)
SCORE = NUMBERS.a + 0.9 * NUMBERS.b - 0.8 * NUMBERS.c + 0.6 * NUMBERS.a * NUMBERS.d + 0.6 * RANDOM.logistic(size=600)
PLAIN, LABELS = (SCORE > 0) * 1, (SCORE + 2 * CODES - 2 > 0) * 1


def zoned(names, dtype="category"):
    return NUMBERS.assign(zone=pd.Categorical.from_codes(CODES, names).astype(dtype))


def is_read(model, rows, **others):
    with open_model(model, rows, others) as (opened, _):
        return opened.trees is not None


def assert_read_as_library(model, rows, expected=None):
    assert is_read(model, rows)
    expected = library_shap(model, rows) if expected is None else expected
    np.testing.assert_allclose(ns.TreeSHAP()(model, rows), expected, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_the_librarys_own_values_have_our_shape_and_sign(name):
    model, data, _ = fitted(name)
    with open_model(model, data.decode(data.rows[:20])) as (opened, x):
        target = torch.arange(len(x)) % opened.task.classes
        case = SimpleNamespace(model=opened, explainer=ns.TreeSHAP(), target=target)
        theirs, ours = library_attributions(case, x), ns.TreeSHAP().explain(opened, x, target)
    assert (theirs is None) == type(model).__module__.startswith("sklearn")
    if theirs is not None:
        torch.testing.assert_close(theirs, ours, atol=1e-5, rtol=0)


def test_trees_whose_shap_values_differ_from_the_librarys_are_left_to_the_library(monkeypatch):
    model, own = xgb().fit(NUMBERS, PLAIN), xgboost_reader.contributions
    monkeypatch.setattr(xgboost_reader, "contributions", lambda *arguments: 1.01 * own(*arguments))
    assert not is_read(model, NUMBERS)
    np.testing.assert_allclose(ns.TreeSHAP()(model, NUMBERS), 1.01 * library_shap(model, NUMBERS), atol=1e-5)


@pytest.mark.parametrize("model", [lgb(), LogisticRegression()])
def test_a_model_that_decides_by_a_rule_of_its_own_gets_no_certificate(model):
    model.fit(NUMBERS, PLAIN)
    model.predict = lambda rows: (model.predict_proba(rows)[:, 1] > 0.8) * 1
    with open_model(model, NUMBERS) as (opened, _):
        assert not opened.white_box
        assert any("cutoff=" in note for note in opened.notes)


def test_catboost_decides_at_its_own_threshold(tmp_path):
    model = cat().fit(NUMBERS, PLAIN)
    model.set_probability_threshold(0.2)
    model.save_model(str(tmp_path / "m.cbm"))
    piped = make_pipeline(FunctionTransformer().fit(NUMBERS), model)
    for each in model, piped, ns.load_model(tmp_path / "m.cbm"):
        with open_model(each, NUMBERS) as (opened, x):
            assert opened.trees is not None
            np.testing.assert_array_equal(opened.task.labels(predict(opened, x)), model.predict(NUMBERS))


@pytest.mark.parametrize("one_hot", [2, 8])
@pytest.mark.parametrize("form", ["integers", "category", "array", "flags"])
def test_catboost_takes_categories_that_are_not_text(form, one_hot):
    frame = NUMBERS.assign(zone=CODES > 0 if form == "flags" else 10 * CODES - 5)
    rows = {"category": frame.astype({"zone": "category"}), "array": frame.to_numpy(object)}.get(form, frame)
    model = cat(cat_features=[4], max_ctr_complexity=1, one_hot_max_size=one_hot).fit(rows, LABELS)
    assert_read_as_library(model, rows)


@pytest.mark.parametrize("one_hot", [2, 8])
@pytest.mark.parametrize("absent", ["north", "east", "west"])
def test_a_category_that_catboost_knows_and_the_rows_lack_is_noticed(absent, one_hot):
    frame = zoned(["north", "east", "west"], object)
    model = cat(iterations=30, cat_features=["zone"], max_ctr_complexity=1, one_hot_max_size=one_hot).fit(frame, LABELS)
    rows = frame[frame.zone != absent]
    for others, expected in ({}, {4}), ({"reference": frame}, set()):
        with open_model(model, rows, others) as (opened, _):
            assert opened.trees.unnamed_levels == expected


@pytest.mark.parametrize("kind", [catboost.CatBoostRegressor, catboost.CatBoostClassifier])
def test_a_sum_of_catboost_models_is_read(kind, tmp_path):
    parts = [cat(kind, random_seed=seed).fit(NUMBERS, PLAIN) for seed in (0, 1)]
    assert_read_as_library(model := catboost.sum_models(parts, [0.3, 0.7]), NUMBERS)
    model.save_model(path := str(tmp_path / "m.cbm"))
    assert_read_as_library(ns.load_model(path), NUMBERS, library_shap(model, NUMBERS))


@pytest.mark.slow
def test_monotone_catboost_is_explained_by_catboost_and_its_witnesses_stand_alone(tmp_path):
    model = cat(iterations=20, depth=6, monotone_constraints=[1, 1, -1, 0]).fit(NUMBERS, PLAIN)
    rows, threat = NUMBERS[NUMBERS.a > 0], ns.Threat(0.5, keep="label")
    assert_read_as_library(model, rows)
    result = ns.attack(model, rows[:12], "tree-shap", threat)
    assert result.forged.any()
    assert not result.certified.any()
    for row in np.flatnonzero(result.forged):
        before, after = (library_shap(model, each.iloc[[row]])[0] for each in (rows, result.frame()))
        np.testing.assert_allclose(result.attributions[row], after, atol=1e-9)
        assert abs(after).argmax() != (top := abs(before).argmax()) or before[top] * after[top] < 0
    ns.audit(model, rows[:4], threat=threat, **QUICK).save(tmp_path)
    assert ns.verify(tmp_path, model)


@pytest.mark.parametrize("declared", [["owner"], ["owner", "zone"], "auto"])
@pytest.mark.parametrize("plain", [False, True])
def test_lightgbm_takes_ordered_and_integer_categories(declared, plain):
    grade = pd.Categorical.from_codes(np.digitize(NUMBERS.a, [-1, 0, 1]), list("DCBA"), ordered=True)
    frame = NUMBERS.assign(owner=CODES, grade=grade)
    if "zone" in declared:
        frame["zone"] = pd.Categorical.from_codes(1 * (NUMBERS.b > 0), ["y", "x"])
    model = lgb().fit(frame, LABELS, categorical_feature=declared)
    rows = frame.astype({name: str for name in ("grade", "zone") if name in frame}) if plain else frame
    assert_read_as_library(model, rows[frame.grade != "C"], library_shap(model, frame[frame.grade != "C"]))


def test_codes_are_not_taken_for_lightgbms_named_categories():
    model = lgb().fit(zoned(["north", "east", "west"]), LABELS)
    with pytest.raises(ns.InputError, match="form and dtypes of the training data"):
        ns.TreeSHAP()(model, NUMBERS.assign(zone=CODES).to_numpy())


def test_lightgbm_takes_polars_frames():
    model = lgb(n_estimators=40).fit(NUMBERS, (SCORE + 3 * np.sign(NUMBERS.d) > 0) * 1)
    assert_read_as_library(model, pl.from_pandas(NUMBERS), library_shap(model, NUMBERS))
    model = lgb().fit(frame := zoned(["north", "east", "west"]), LABELS)
    assert_read_as_library(model, pl.from_pandas(frame), library_shap(model, frame))


def test_names_with_spaces_reach_lightgbm_inside_a_wrapper():
    frame = NUMBERS.rename(columns={"a": "loan size"})
    model = CalibratedClassifierCV(lgb(), cv=2).fit(frame, PLAIN)
    values = ns.KernelSHAP(frame[:8], 64, output="probability")(model, frame[:3], 1)
    expected = model.predict_proba(frame[:3])[:, 1] - model.predict_proba(frame[:8])[:, 1].mean()
    np.testing.assert_allclose(values.sum(1), expected, atol=1e-6)


@pytest.mark.parametrize("model", [lgb(), cat(nan_mode="Max")])
def test_infinities_are_read_where_the_library_takes_them(model, tmp_path):
    ratio = np.select([CODES == 0, NUMBERS.b > 2, NUMBERS.d > 1], [-np.inf, np.inf, np.nan], NUMBERS.c)
    frame = NUMBERS.assign(ratio=ratio)
    assert_read_as_library(model.fit(frame, LABELS), frame)
    report = ns.audit(model, frame[:12], threat=ns.Threat(0.5, keep="label"), **QUICK)
    assert report.findings[-1].counts["forgeable"]
    report.save(tmp_path)
    assert ns.verify(tmp_path, model)


def test_an_infinity_is_refused_only_if_the_model_refuses_it():
    rows = NUMBERS.copy()
    rows.loc[301, "c"] = np.inf
    with pytest.raises(ns.InputError, match="infinite value in row 301, column 'c'"):
        ns.Occlusion()(LogisticRegression().fit(NUMBERS, PLAIN), rows)
    model = xgb().fit(NUMBERS, PLAIN)
    assert_read_as_library(model, rows, library_shap(model, rows.clip(upper=1e30)))


def own_loss(labels, margins):
    return expit(margins) - labels, expit(margins) * expit(-margins)


@pytest.mark.parametrize(
    "model",
    [
        xgb(xgboost.XGBRegressor, objective="binary:logistic"),
        xgb(objective="binary:logitraw"),
        xgb(objective="reg:squarederror"),
        xgb(objective="reg:logistic"),
        lgb(lightgbm.LGBMRegressor, objective="binary"),
        lgb(objective=own_loss),
        lgb(objective="regression"),
    ],
)
def test_an_estimator_is_held_to_its_own_outputs_whatever_its_objective(model):
    assert_read_as_library(model.fit(NUMBERS, PLAIN), NUMBERS)
    result = ns.attack(model, NUMBERS[:20], "tree-shap", ns.Threat(0.7))
    assert result.forged.any()
    for respond in model.predict, getattr(model, "predict_proba", model.predict):
        np.testing.assert_allclose(respond(result.frame()), respond(NUMBERS[:20]), atol=1.01e-3)


def test_a_classifier_of_margins_has_no_probabilities_to_hold():
    model = xgb(objective="binary:logitraw").fit(NUMBERS, PLAIN)
    with pytest.raises(ns.InputError, match="Probabilities were asked for"):
        ns.attack(model, NUMBERS[:5], "tree-shap", ns.Threat(1e-6, keep="probabilities"))


@pytest.mark.parametrize("names", [["Süd", "east", "north"], ["west", "Île", "Genève"], ["北", "east", "大阪府"]])
def test_xgboost_takes_accented_categories_by_name(names):
    frame = zoned(names)
    model = xgb(enable_categorical=True).fit(frame, LABELS)
    assert_read_as_library(model, frame)
    rows = frame[frame.zone != names[0]]
    assert_read_as_library(model, rows.astype({"zone": str}), library_shap(model, rows))


@pytest.mark.parametrize("model", [xgb(enable_categorical=True), lgb()])
def test_reordered_categories_are_matched_by_name(model):
    frame = zoned(["north", "east", "west"])
    reordered = frame.assign(zone=frame.zone.cat.reorder_categories(["west", "north", "east"]))
    assert_read_as_library(model.fit(frame, LABELS), reordered, library_shap(model, frame))


def test_reordered_categories_are_refused_where_the_model_goes_by_their_order():
    frame = zoned(["Süd", "east", "north"])
    reordered = frame.assign(zone=frame.zone.cat.reorder_categories(["Süd", "north", "east"]))
    coded = make_pipeline(FunctionTransformer(lambda rows: rows.assign(zone=rows.zone.cat.codes)), lgb())
    with pytest.raises(ns.InputError, match="'zone' of the reference data by the order of its categories"):
        ns.attack(coded.fit(frame, LABELS), reordered[:5], "tree-shap", reference=frame)


def test_stored_zeros_are_refused_only_where_the_library_tells_them_from_absent_entries():
    rows = csr_matrix(NUMBERS.to_numpy() * (abs(NUMBERS.to_numpy()) > 0.3))
    stored = rows.copy()
    stored.data[stored.indptr[301] : stored.indptr[302]] = 0
    assert_read_as_library(lgb().fit(rows, PLAIN), stored)
    model = xgb().fit(rows, PLAIN)
    assert_read_as_library(model, rows)
    with pytest.raises(ns.InputError, match="stores zeros"):
        ns.TreeSHAP()(model, stored)


def test_a_model_that_reads_the_index_is_refused():
    step = FunctionTransformer(lambda rows: rows.assign(a=rows.a + (rows.index > 300)))
    with pytest.raises(ns.InputError, match="index"):
        ns.TreeSHAP()(make_pipeline(step, lgb()).fit(NUMBERS, PLAIN), NUMBERS)


def test_a_twin_leaves_none_unimputed_as_scikit_learn_does():
    frame = zoned(["north", "east", "west"], object)
    words = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    frame.loc[CODES == 0, "zone"] = None
    steps = make_column_transformer((words, ["zone"]), remainder="passthrough")
    model = make_pipeline(steps, LogisticRegression()).fit(frame, LABELS)
    with open_model(model, frame) as (opened, x):
        assert opened.gradients
        np.testing.assert_allclose(predict(opened, x)[:, 0], model.decision_function(frame), atol=1e-9)


class OneHotEncoderOfAnotherLibrary(TransformerMixin, BaseEstimator):
    def fit(self, rows, labels=None):
        self.feature_names_in_, self.levels_ = list(rows), sorted(set(rows.zone))
        return self

    def transform(self, rows):
        return rows.drop(columns="zone").assign(**{f"zone_{each}": 1 * (rows.zone == each) for each in self.levels_})


@pytest.mark.parametrize("name", ["OneHotEncoder", "TargetEncoder", "ColumnTransformer", "SimpleImputer", "Other"])
def test_another_librarys_step_is_run_whatever_it_is_called(name):
    frame, step = zoned(["north", "east", "west"], object), type(name, (OneHotEncoderOfAnotherLibrary,), {})()
    model, rows = make_pipeline(step, lgb()).fit(frame, LABELS), frame[frame.zone != "east"]
    values = library_shap(model[-1], step.transform(rows))
    np.testing.assert_allclose(ns.TreeSHAP()(model, rows), np.column_stack([values[:, :4], values[:, 4:].sum(1)]))


class Scorecard:
    """It has no attribute that ends in an underscore, and `steps` that are no pipeline's."""

    steps = 100

    def fit(self, rows, labels):
        self.inner = LogisticRegression().fit(rows, labels)
        return self

    def predict_proba(self, rows):
        return self.inner.predict_proba(rows)

    def predict(self, rows):
        return self.inner.predict(rows)


class ScorecardEstimator(Scorecard, ClassifierMixin, BaseEstimator):
    def __sklearn_is_fitted__(self):
        return hasattr(self, "inner")


@pytest.mark.parametrize(
    "model", [Scorecard(), ScorecardEstimator(), make_pipeline(StandardScaler(), ScorecardEstimator())]
)
def test_another_librarys_estimator_is_queried(model):
    model.fit(NUMBERS, PLAIN)
    values = ns.KernelSHAP(NUMBERS[:8], 64, output="probability")(model, NUMBERS[:3], 1)
    expected = model.predict_proba(NUMBERS[:3])[:, 1] - model.predict_proba(NUMBERS[:8])[:, 1].mean()
    np.testing.assert_allclose(values.sum(1), expected, atol=1e-6)


def test_no_row_is_certified_against_a_switch_to_a_category_without_a_name():
    frame = zoned(["north", "east", "west"], object)
    model = cat(iterations=30, cat_features=["zone"], max_ctr_complexity=1).fit(frame, LABELS)
    rows = frame[frame.zone != "west"][:20]
    for switches, reference, certifies in (1, None, False), (1, frame, True), (0, None, True):
        result = ns.attack(model, rows, "tree-shap", ns.Threat(1e-4, switches=switches), reference=reference)
        assert result.certified.any() == certifies


@pytest.mark.parametrize("explainer", ["tree-shap", "kernel-shap"])
def test_a_threat_is_inferred_from_the_finite_values(explainer):
    frame = NUMBERS.assign(d=NUMBERS.d.where(CODES > 0, np.inf))
    report = ns.audit(lgb().fit(frame, PLAIN), frame, explainers=[explainer], rows=3, **QUICK)
    assert float(report.threat.epsilon[3]) == pytest.approx(0.25 * frame.d[CODES > 0].std())
