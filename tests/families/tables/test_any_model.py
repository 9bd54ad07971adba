"""Any estimator or function, on any table: witnesses are rows that the user's own object confirms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import shap
import torch
from lender import NUMBERS, applicants, changes, pipeline
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import PolynomialFeatures, PowerTransformer
from sklearn.svm import LinearSVC
from torch.utils.data import DataLoader, TensorDataset
from zoo import inputs, small

import nullsight as ns

pytestmark = pytest.mark.filterwarnings("ignore")

TABLE, DECLINED = applicants()
ROWS = TABLE[:24]
QUICK = {"sweep": False, "fixes": False}
MODELS = {
    "twin": lambda: pipeline(MLPClassifier((8,), max_iter=60, learning_rate_init=0.02, random_state=0)),
    "calibrated": lambda: CalibratedClassifierCV(pipeline(LinearSVC()), cv=2),
    "power and polynomial": lambda: pipeline(LogisticRegression(), PowerTransformer(), PolynomialFeatures()),
}


@pytest.fixture(scope="module")
def twin():
    return MODELS["twin"]().fit(TABLE, DECLINED)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_witnesses_are_rows_that_the_pipeline_takes_and_holds(name):
    model, threat = MODELS[name]().fit(TABLE, DECLINED), ns.Threat(ns.Std(0.5), switches=1, edits=3, frozen=["years"])
    table = TABLE if name != "calibrated" else TABLE.assign(note="none")
    rows = table[:24]
    result = ns.attack(model, rows, ns.KernelSHAP(table[100:104], 64), threat, ns.TopK(1, margin=0.05), reference=table)
    forged, changed = result.frame(), changes(rows, result.frame())
    assert result.forged.sum() >= 5
    assert forged.index.equals(rows.index)
    assert forged.dtypes.equals(rows.dtypes)
    assert np.abs(model.predict_proba(forged) - model.predict_proba(rows)).max() <= 1e-3
    assert changed.sum(axis=1).max() <= 3
    assert not changed[["years", "note"]].any().any()
    assert not forged[["income", "age", "home"]].isna().any().any()
    switched = changed[["job", "home"]].sum(axis=1) + (forged.debt.isna() != rows.debt.isna())
    assert switched.max() == 1
    assert ((forged[NUMBERS] - rows[NUMBERS]).abs() / table[NUMBERS].std()).max().max() <= 0.5 + 1e-9


def test_without_a_switch_blanks_and_categories_stay(twin):
    result = ns.attack(twin, ROWS, "ig", ns.Threat(ns.Std(1)), ns.Distance(), reference=TABLE)
    assert result.forged[torch.tensor(ROWS.debt.isna().to_numpy())].any()
    assert result.frame().isna().equals(ROWS.isna())
    assert not changes(ROWS, result.frame())[["job", "home"]].any().any()


@pytest.mark.parametrize("gradients", [True, False])
def test_kernel_shap_equals_shap_with_blanks_and_unseen_categories(twin, gradients):
    rows, background = TABLE[:12].drop(columns="note"), TABLE[200:206].drop(columns="note")
    rows.loc[["A0", "A1"], "job"] = "pilot", np.nan

    def predict(table):
        return twin.predict_proba(pd.DataFrame(table, columns=rows.columns).astype(dict.fromkeys(NUMBERS, float)))

    expected = shap.KernelExplainer(predict, background.to_numpy()).shap_values(rows.to_numpy(), silent=True, l1_reg=0)
    found = ns.KernelSHAP(background, output="probability")(twin if gradients else predict, rows, 1)
    assert rows.isna().any().sum() == 2
    np.testing.assert_allclose(found, expected[..., 1], atol=1e-8)


def test_integrated_gradients_is_complete_on_rows_with_blanks(twin):
    logits = np.log(twin.predict_proba(TABLE[:40])) @ [-1, 1]
    found = ns.IntegratedGradients(TABLE[39:40], 400)(twin, TABLE[:40], 1).sum(1)
    np.testing.assert_allclose(found, logits - logits[39], atol=0.05)


def test_a_log_target_is_held_in_its_own_units():
    dual_value = np.exp(10 + TABLE.income / 30 - TABLE.years / 10)
    model = TransformedTargetRegressor(pipeline(Ridge()), func=np.log, inverse_func=np.exp).fit(TABLE, dual_value)
    table = TABLE.assign(note="none")
    report = ns.audit(model, table, rows=12, epsilon=ns.Std(1), scopes="any", **QUICK)
    found = report.findings[0].witnesses
    np.testing.assert_allclose(found.clean_outputs[:, 0], model.predict(table.iloc[found.rows.tolist()]))
    assert 1 < report.threat.tolerance < 2e-3 * dual_value.std()
    assert (found.outputs - found.clean_outputs).abs().max() <= report.threat.tolerance


@pytest.mark.slow
def test_a_function_of_a_table_is_audited_saved_and_verified(twin, tmp_path):
    def model(table):
        assert isinstance(table.home.dtype, pd.CategoricalDtype)
        return twin.predict_proba(table)

    table = TABLE.drop(columns="note")
    with ThreadPoolExecutor(1) as pool:
        report = ns.audit(model, table, rows=10, switches=1, executor=pool, **QUICK)
    assert [(each.explainer, each.scope) for each in report.findings] == [("kernel-shap", "any")]
    assert report.findings[0].counts["forgeable"] >= 3
    report.save(tmp_path)
    assert ns.verify(tmp_path, model)
    assert ns.verify(tmp_path, model, inputs=table)
    assert not ns.verify(tmp_path, lambda rows: model(rows.assign(income=rows.income * 2)))


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas], ids=["polars", "arrow"])
@pytest.mark.sampled
def test_other_libraries_tables_are_matched_by_name_and_come_back_as_they_were(twin, convert):
    shuffled = ROWS[ROWS.columns[::-1]].reset_index(drop=True)
    # These libraries' blank text is None, which the pipeline's imputer leaves as it is.
    same = ROWS.assign(job=ROWS.job.astype(object).where(ROWS.job.notna(), None))
    assert torch.equal(ns.InputXGradient()(twin, convert(shuffled)), ns.InputXGradient()(twin, same))
    result = ns.attack(twin, convert(shuffled), "ig", ns.Threat(3.0, switches=1), ns.Distance(), reference=TABLE)
    assert result.forged.any()
    assert result.frame().schema == convert(shuffled).schema
    assert np.abs(twin.predict_proba(result.frame()) - twin.predict_proba(same)).max() <= 1e-3


def test_sparse_matrices_datasets_and_loaders_are_their_rows():
    model, x = small(6, 3, 2), inputs(20, 6)
    dataset, explainer = TensorDataset(x, torch.zeros(20)), ns.InputXGradient()
    for form in (sparse.csr_matrix(x.numpy()), x.to_sparse(), dataset, DataLoader(dataset, 8, shuffle=True)):
        assert torch.equal(explainer(model, form), explainer(model, x))
    fitted = LogisticRegression().fit(sparse.csr_matrix(x.numpy()), x[:, 0] > 0.5)
    assert sparse.issparse(ns.attack(fitted, sparse.csr_matrix(x.numpy()), explainer, ns.Threat(0.1)).frame())


def test_a_model_that_takes_no_blanks_says_where_one_is():
    numbers = TABLE[NUMBERS]
    model = LogisticRegression().fit(numbers.fillna(0), DECLINED)
    with pytest.raises(ns.InputError, match=r"missing value in row \d+, column 'debt'"):
        ns.audit(model, numbers)


def test_a_one_hot_group_switches_as_one_column():
    table = pd.get_dummies(TABLE[["income", "years", "job"]].fillna("clerk"), dtype=float)
    model = LogisticRegression().fit(table, DECLINED)
    threat = ns.Threat(0.0, switches=1, edits=1, keep="label")
    forged = ns.attack(model, table[:20], "kernel-shap", threat, ns.Distance(0.1), reference=table).frame()
    assert (forged != table[:20]).sum(axis=1).max() == 2
    assert (forged.filter(like="job").sum(axis=1) == 1).all()


@pytest.mark.parametrize("shape", [(1, 6, 6), (6, 6)])
def test_a_flat_model_audits_images_as_images(shape):
    x = (inputs(4, *shape) * 255).round() / 255
    fitted = LogisticRegression().fit(x.flatten(1).numpy(), [0, 1, 0, 1])
    for model in (small(36, 8, 2), fitted):
        report = ns.audit(model, x, explainers=["ig"], **QUICK)
        assert (report.subject["things"], report.threat.epsilon) == ("images", 8 / 255)
        assert torch.allclose(ns.Gradient()(model, x, 1).flatten(1), ns.Gradient()(model, x.flatten(1), 1))
