from dataclasses import replace

import lightgbm
import numpy as np
import pytest
import xgboost
from scipy.sparse import csr_matrix
from sklearn import preprocessing as steps
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union
from tree_models import COLOURS, MODELS, cat, fitted, lgb, table, xgb

import nullsight as ns
from nullsight import limits
from nullsight.families.trees.readers import reader_for
from nullsight.families.trees.readers.base import UnreadableError
from nullsight.families.trees.reading import read
from nullsight.families.trees.shap.values import TreeValues
from nullsight.families.trees.walking import raw_outputs

NUMBERS, WORDS = ["c0", "c2", "c3"], ["c1", "c4"]


def assert_same_predictions(model, data, trees, rows=None):
    rows = data.on_edges(trees, 200) if rows is None else rows
    ours = trees.predictions(raw_outputs(trees, rows))
    theirs = getattr(model, "predict_proba", model.predict)(data.decode(rows)).reshape(len(rows), -1)
    np.testing.assert_allclose(ours, theirs[:, -ours.shape[1] :], atol=2e-6)


@pytest.mark.parametrize("name", MODELS)
def test_the_ensemble_predicts_as_the_model_does(name):
    assert_same_predictions(*fitted(name))


@pytest.mark.parametrize("name", MODELS)
def test_leaves_are_written_back_into_a_copy(name):
    model, data, trees = fitted(name)
    value = trees.value[:, ::-1] if trees.link == "identity" and hasattr(model, "classes_") else 0.5 * trees.value
    changed = reader_for(model).with_leaves(model, np.split(value, trees.roots[1:]))
    assert type(changed) is type(model)
    assert_same_predictions(changed, data, replace(trees, value=value))
    assert_same_predictions(model, data, trees)


def test_an_estimator_stops_at_its_best_round_and_an_xgboost_booster_does_not():
    data = table()
    rows, labels = data.rows, data.target("binary")
    held = [(rows[300:], labels[300:])]
    model = xgb(n_estimators=60, learning_rate=1, early_stopping_rounds=3).fit(
        rows[:300], labels[:300], eval_set=held, verbose=False
    )
    assert len(data.read(model).roots) == model.best_iteration + 1 == len(data.read(model.get_booster()).roots) - 3
    stop = [lightgbm.early_stopping(3, verbose=False)]
    model = lgb(n_estimators=60, learning_rate=1).fit(rows[:300], labels[:300], eval_set=held, callbacks=stop)
    assert len(data.read(model).roots) == model.best_iteration_ < 60


@pytest.mark.parametrize("name", ["xgboost categories", "lightgbm categories", "histogram categories"])
def test_levels_are_matched_by_name(name):
    model, data, _ = fitted(name)
    other = replace(data, levels=[None, COLOURS[::-1], None, None, data.levels[4]])
    assert_same_predictions(model, other, other.read(model))


def test_codes_of_categories_may_be_a_column_of_numbers():
    data = table("whole")
    rows, labels = data.rows + np.eye(5)[3], data.target("binary")
    tried = np.column_stack([rows[:45, :3], np.arange(-2.5, 8.75, 0.25), rows[:45, 4]])
    first = lgb().fit(rows, labels, categorical_feature=[3])
    for model in first, xgb(enable_categorical=True, feature_types=list("qqqcq")).fit(rows, labels):
        assert_same_predictions(model, data, data.read(model), tried)


def test_a_sparse_matrix_keeps_each_librarys_own_zeros():
    data = table("whole")
    rows = data.rows * (abs(data.rows) > 0.5)
    for model in lgb(), lgb(zero_as_missing=True), xgb():
        trees = read(model.fit(csr_matrix(rows), data.score > 0), data.levels, csr_matrix)
        found = trees.predictions(raw_outputs(trees, rows))
        np.testing.assert_allclose(found, model.predict_proba(csr_matrix(rows))[:, 1:], atol=2e-6)


def columns(numbers, words, **options):
    return make_column_transformer((make_pipeline(*numbers), NUMBERS), (make_pipeline(*words), WORDS), **options)


def one_hot(**options):
    return steps.OneHotEncoder(handle_unknown="ignore", **options)


def fill(**options):
    return SimpleImputer(**options)


PIPELINES = {
    "scaled": [columns([fill(add_indicator=True), steps.StandardScaler()], [one_hot(drop="first")]), xgb()],
    "sparse": [columns([steps.MaxAbsScaler()], [one_hot()], sparse_threshold=1), xgb()],
    "sparse zeros": [columns([steps.MaxAbsScaler()], [one_hot()], sparse_threshold=1), lgb()],
    "ranked": [columns([steps.QuantileTransformer(n_quantiles=50)], [steps.TargetEncoder()]), lgb()],
    "falling": [columns([steps.FunctionTransformer(np.negative)], [steps.OrdinalEncoder()]), lgb()],
    "logarithm": [columns([steps.FunctionTransformer(np.log1p), fill()], [one_hot()]), lgb()],
    "binned": [columns([fill(), steps.KBinsDiscretizer(6)], [one_hot(max_categories=3)]), RandomForestClassifier(3)],
    "marker": [columns([fill(), fill(missing_values=2.0), steps.RobustScaler()], [one_hot()]), xgb()],
    "selected": [
        columns([fill(), make_union(steps.PowerTransformer(), steps.Binarizer())], [one_hot()]),
        SelectKBest(k=7),
        GridSearchCV(GradientBoostingClassifier(n_estimators=5), {"max_depth": [3]}, cv=2),
    ],
    "filled": [
        columns([fill()], [fill(strategy="constant")], verbose_feature_names_out=False).set_output(transform="pandas"),
        cat(cat_features=WORDS, max_ctr_complexity=1),
    ],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.sampled
def test_a_pipelines_splits_are_exact_on_the_users_columns(name):
    data = replace(table("categories"), dtype="object")
    rows = data.rows.copy()
    rows[:, 3] = np.maximum(rows[:, 3], 0)
    model = make_pipeline(*PIPELINES[name]).fit(data.decode(rows), data.target("binary"))
    trees = data.read(model)
    edges = data.on_edges(trees, 200)
    assert_same_predictions(model, data, trees, np.vstack([rows, edges[(edges != -1).all(1)]]))


def test_a_pipelines_values_are_the_librarys_summed_by_column():
    data = replace(table("categories"), dtype="object")
    model = make_pipeline(columns([steps.StandardScaler()], [one_hot()]), lgb())
    frame = data.decode(data.rows)
    found = model.fit(frame, data.target("binary")).predict(frame, pred_contrib=True)[:, :-1]
    owners = np.array([int(name.split("__c")[1][0]) for name in model[0].get_feature_names_out()])
    np.testing.assert_allclose(TreeValues(data.read(model))(data.rows), found @ np.eye(5)[owners], atol=1e-12)


@pytest.mark.parametrize(
    ("model", "kind", "reason"),
    [
        (lgb(linear_tree=True), "whole", "linear models"),
        (xgboost.XGBClassifier(booster="gblinear", n_estimators=2), "whole", "linear"),
        (cat(cat_features=WORDS, iterations=60, max_ctr_complexity=3, one_hot_max_size=1), "text", "combine"),
        (cat(grow_policy="Lossguide"), "whole", "not symmetric"),
        (GradientBoostingClassifier(n_estimators=2, init=LogisticRegression()), "whole", "LogisticRegression"),
        (make_pipeline(PCA(3), lgb()), "whole", "PCA"),
        (make_pipeline(KNNImputer(), lgb()), "numbers", "KNNImputer"),
        (make_pipeline(steps.FunctionTransformer(np.sin), lgb()), "whole", "FunctionTransformer"),
    ],
)
def test_what_is_not_a_sum_over_bins_is_refused_with_the_reason(model, kind, reason):
    data = table(kind)
    with pytest.raises(UnreadableError, match=reason):
        data.read(model.fit(data.decode(data.rows), data.target("binary")))


@pytest.mark.parametrize("unit", [1, 1e6])
def test_a_reading_that_differs_from_the_model_is_refused(unit):
    data = table()
    model = xgb().fit(unit * data.rows, data.target("binary"))
    with pytest.raises(UnreadableError, match="differ"):
        read(model, data.levels, predict=lambda rows: model.predict_proba(rows, iteration_range=(0, 7)))


def test_xgboosts_own_rounding_is_no_misreading():
    data = table()
    many = xgboost.XGBRegressor(n_estimators=2000, max_depth=1, learning_rate=0.002).fit(data.rows, 300 + data.score)
    nearly_sure = xgb(base_score=0.99987).fit(data.rows, data.target("binary"))
    for model in many, nearly_sure:
        found = raw_outputs(data.read(model), data.rows)[:, 0]
        np.testing.assert_allclose(found, model.predict(data.rows, output_margin=True), rtol=1e-5, atol=1e-5)


def test_a_model_past_the_limit_is_refused(monkeypatch):
    model, data, trees = fitted("forest")
    monkeypatch.setattr(limits, "TREE_VALUES", trees.value.size - 1)
    with pytest.raises(ns.InputError, match="the limit is"):
        data.read(model)
