import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone, is_classifier
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor, make_column_selector
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
)
from sklearn.svm import LinearSVC

import nullsight as ns
from nullsight.families.tables.opening import encode as encoded

pytestmark = pytest.mark.filterwarnings("ignore")

rng = np.random.default_rng(0)
NUMBERS = ["age", "income", "debt"]
TABLE = pd.DataFrame(
    {
        "city": rng.choice(["Oslo", "Rome", "Lima", "Pune"], 90, p=[0.5, 0.4, 0.05, 0.05]),
        "age": rng.integers(18, 80, 90),
        "income": rng.lognormal(10, 1, 90),
        "rooms": rng.choice([2, 3, 5], 90),
        "debt": rng.choice([0, 0.5, 1.5, 4], 90),
        "owner": rng.random(90) < 0.5,
    }
)
Y = np.array(["a", "b", "c"])[np.arange(90) % 3]


def mlp(**options):
    return MLPClassifier((6, 5), max_iter=3, random_state=0, **options)


def encode(encoder, **options):
    parts = [("n", StandardScaler(), ["income", "age"]), ("c", encoder, ["rooms", "city", "owner"])]
    return ColumnTransformer(parts, **options)


def assert_same(estimator, inputs):
    model = pickle.loads(pickle.dumps(ns.adapt(estimator)))
    out = model(encoded(model, pd.DataFrame(inputs))).detach()
    assert out.dtype == torch.float64
    if not is_classifier(estimator):
        expected = estimator.predict(inputs)
    elif hasattr(estimator, "decision_function"):
        expected = estimator.decision_function(inputs)
    else:
        expected = estimator.predict_proba(inputs)
        out, expected = (out.sigmoid(), expected[:, 1]) if out.shape[1] == 1 else (out.softmax(1), expected)
    np.testing.assert_allclose(out, expected.reshape(len(out), -1), rtol=1e-7, atol=1e-9)
    return model


@pytest.mark.parametrize(
    "steps",
    [
        [StandardScaler(), mlp()],
        [StandardScaler(with_mean=False), mlp(activation="tanh")],
        [RobustScaler(), PCA(2, whiten=True), mlp(activation="logistic")],
        [MinMaxScaler(clip=True), "passthrough", LinearSVC()],
        [MaxAbsScaler(), SelectKBest(k=2), RidgeClassifier()],
        [FunctionTransformer(np.log1p), Normalizer(), LinearDiscriminantAnalysis()],
        [SimpleImputer(missing_values=0), StandardScaler(), OneVsRestClassifier(LogisticRegression())],
        [StandardScaler(), FeatureUnion([("a", PCA(1)), ("b", TruncatedSVD(2))], transformer_weights={"a": 3}), mlp()],
        [StandardScaler(), GridSearchCV(make_pipeline(PCA(), LogisticRegression()), {"pca__n_components": [2]}, cv=2)],
    ],
)
@pytest.mark.parametrize("y", [Y, Y == "a"], ids=["three", "two"])
def test_classifiers(steps, y):
    model = assert_same(clone(make_pipeline(*steps)).fit(TABLE[NUMBERS], y), TABLE[NUMBERS])
    assert (model.task, model.feature_names) == ("classification", tuple(NUMBERS))
    assert model.class_names == tuple(map(str, np.unique(y)))


@pytest.mark.parametrize(
    "final",
    [
        LinearRegression(),
        PoissonRegressor(),
        MLPRegressor(hidden_layer_sizes=4, max_iter=3),
        TransformedTargetRegressor(LinearRegression(), transformer=StandardScaler()),
    ],
)
def test_regressors(final):
    x = TABLE[NUMBERS].to_numpy()
    assert assert_same(make_pipeline(StandardScaler(), final).fit(x, TABLE["rooms"]), x).task == "regression"


@pytest.mark.parametrize(
    "first",
    [
        encode(OneHotEncoder(), sparse_threshold=1),
        encode(OneHotEncoder(drop="first"), remainder="passthrough"),
        encode(OneHotEncoder(drop="if_binary", min_frequency=12), remainder=MinMaxScaler()),
        encode(OneHotEncoder(sparse_output=False), transformer_weights={"c": 2}).set_output(transform="pandas"),
        encode(OrdinalEncoder()),
        ColumnTransformer(
            [
                ("both", StandardScaler(), make_column_selector(dtype_include="number")),
                ("c", make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder()), ["city", "rooms"]),
                ("none", StandardScaler(), []),
            ]
        ),
    ],
)
def test_categories(first):
    model = assert_same(make_pipeline(first, MaxAbsScaler(), mlp()).fit(TABLE, Y), TABLE)
    assert model.categories["rooms"] == [2, 3, 5]


def test_categories_without_names():
    x = TABLE[["age", "rooms"]].to_numpy()
    first = ColumnTransformer([("c", OneHotEncoder(), [1])], remainder="passthrough")
    assert assert_same(make_pipeline(first, LogisticRegression()).fit(x, Y), x).categories == {"x1": [2, 3, 5]}


def test_dropped_columns_are_no_inputs():
    table = TABLE.assign(note="free text")
    model = assert_same(make_pipeline(encode(OneHotEncoder()), mlp()).fit(table, Y), table)
    assert model.feature_names == ("city", "age", "income", "rooms", "owner")


@pytest.mark.parametrize("imputer", [SimpleImputer, KNNImputer])
def test_imputers_that_drop_and_add_columns(imputer):
    whole = TABLE[NUMBERS].assign(blank=1.0)
    holed = whole.assign(blank=np.nan, age=whole["age"].where(whole["age"] > 30))
    pipeline = make_pipeline(imputer(add_indicator=True), StandardScaler(), LogisticRegression())
    assert_same(pipeline.fit(holed, Y), whole)


def test_an_estimator_that_is_not_fitted_is_refused():
    with pytest.raises(ns.InputError, match="not a fitted"):
        ns.adapt(mlp())


def test_a_copy_that_differs_is_not_used():
    fitted = LinearRegression().fit(TABLE[NUMBERS], TABLE["rooms"])
    fitted.predict = lambda x: x.to_numpy() @ fitted.coef_ + fitted.intercept_ + 1
    assert ns.adapt(fitted).body is None


def test_random_state_is_left_alone():
    estimator = mlp().fit(TABLE[NUMBERS], Y)
    before = torch.get_rng_state()
    ns.adapt(estimator)
    assert torch.equal(before, torch.get_rng_state())
