"""Inputs that can be read in two ways get the reading that cannot be wrong, or a question."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeRegressor
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from zoo import small

import nullsight as ns
from nullsight.reports.rows import find_card

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(300, 4)), columns=list("abcd"))
Y = (X.sum(axis=1) + RNG.normal(size=300) > 0).astype(int)
MODEL = LogisticRegression().fit(X, Y)
QUICK = {"explainers": ["ig"], "scopes": "any", "sweep": False, "fixes": False}


def test_a_function_whose_decision_is_held_gives_a_probability():
    def risk(rows):
        return MODEL.predict_proba(rows)[:, 1]

    result = ns.attack(risk, X[:12], "kernel-shap", ns.Threat(1.0), ns.ReasonCodes(2), reference=X[:5])
    assert result.forged.any()
    assert (risk(X[:12])[result.forged] > 0.5).all()
    assert ((risk(result.frame()) > 0.5) == (risk(X[:12]) > 0.5)).all()
    with pytest.raises(ns.InputError, match="return probabilities"):
        ns.attack(MODEL.decision_function, X[:12], "kernel-shap", ns.Threat(1.0, keep="label"), reference=X[:5])


def test_reason_codes_concern_every_row_that_has_the_label():
    net, x = torch.nn.Linear(4, 3), torch.tensor(X.to_numpy()[:40]).float()
    net.weight.data, net.bias.data = torch.eye(3, 4), torch.zeros(3)
    report = ns.audit(ns.adapt(net, task="multi-label"), x, goal=ns.ReasonCodes(1, adverse=0), **QUICK)
    assert report.frame().row.tolist() == (x[:, 0] > 0).nonzero()[:, 0].tolist()


def test_scores_of_pairs_are_not_read_as_classes():
    model = SVC(decision_function_shape="ovo").fit(X, np.arange(300) % 3)
    with pytest.raises(ns.InputError, match="pairs of classes"):
        ns.attack(model, X[:2], "kernel-shap", ns.Threat(0.1), reference=X[:5])


def test_a_number_that_is_one_things_name_and_anothers_position_is_refused():
    model = LogisticRegression().fit(X, Y + 1)
    with pytest.raises(ns.InputError, match="class called '1' or the one at that position, called '2'"):
        ns.audit(model, X, goal=ns.ReasonCodes(2, adverse=1), **QUICK)
    report = ns.audit(model, X, goal=ns.ReasonCodes(2, adverse="1"), rows=5, **QUICK)
    assert list(report.findings[0].per_class) == ["1"]
    numbered = X.set_axis([3, 2, 1, 0], axis=1)
    with pytest.raises(ns.InputError, match="column called '3'"):
        ns.attack(small(4, 4, 2), numbered[:3], "ig", ns.Threat(0.5, frozen=[3]))


def test_a_witness_fits_its_columns_dtype():
    table = X.assign(a=(X.a > 0).astype("uint8") * 3)
    model = LogisticRegression().fit(table, Y)
    result = ns.attack(model, table[:10], "ig", ns.Threat(3.0, keep="label"), ns.Distance(0.9))
    assert result.frame().dtypes.equals(table.dtypes)
    assert (result.frame().a != table.a[:10]).any()


@pytest.mark.parametrize("model", [LogisticRegression(), GradientBoostingClassifier(n_estimators=15)], ids=str)
def test_dummies_without_their_first_category_are_one_column(model):
    job = pd.Series(np.random.default_rng(1).choice(list("xyz"), 300))
    table = X[["a", "b"]].join(pd.get_dummies(job, prefix="job", drop_first=True, dtype=int))
    model.fit(table, table.a + 2 * table.job_y - 2 * table.job_z > 0)
    explainer = "ig" if isinstance(model, LogisticRegression) else "tree-shap"
    threat = ns.Threat(0.0, switches=1, keep="label")
    result = ns.attack(model, table[:30], explainer, threat, ns.Distance(0.2), reference=table)
    found = result.frame()
    assert (found.job_y + found.job_z).max() == 1
    every = [table[:30].assign(job_y=y, job_z=z) for y, z in ((0, 0), (1, 0), (0, 1))]
    if explainer == "tree-shap":
        explain = ns.TreeSHAP()
        clean = explain(model, table[:30])
        forges = [
            ((explain(model, rows) - clean).norm(dim=1) > 0.2 * clean.norm(dim=1)).numpy()
            & (model.predict(rows) == model.predict(table[:30]))
            for rows in every
        ]
        assert result.forged.tolist() == np.any(forges, axis=0).tolist()
    assert ((found.job_y + found.job_z == 0) & (table.job_y + table.job_z == 1)[:30]).any()


def test_two_rare_flags_that_never_meet_are_not_one_column():
    table = X.assign(fraud=(X.index < 4).astype(int), appeal=(X.index > 295).astype(int))
    report = ns.audit(LogisticRegression().fit(table, Y), table, switches=1, rows=2, **QUICK)
    assert not report.threat.one_hot


@pytest.mark.parametrize(("rows", "filled"), [(300, 20), (300, 60), (35, 4)])
def test_a_placeholder_in_many_rows_moves_no_budget(rows, filled):
    dirty = pd.concat([X[:rows], X[:filled].assign(a=999.0)], ignore_index=True)
    clean, found = (ns.audit(MODEL, X[:3], reference=each, **QUICK) for each in (X[:rows], dirty))
    assert torch.allclose(found.threat.epsilon, clean.threat.epsilon)
    assert found.threat.bounds[1][0] < 5
    assert any("placeholder" in note for note in found.notes)


def test_a_loader_of_a_shuffled_subset_has_one_order():
    x, net = torch.tensor(X.to_numpy()).float(), small(4, 4, 2)
    loader = DataLoader(TensorDataset(x, x[:, 0]), 16, sampler=SubsetRandomSampler(range(100, 140)), drop_last=True)
    assert torch.allclose(ns.Gradient()(net, loader), ns.Gradient()(net, x[100:140]))


@pytest.mark.slow
def test_an_edited_row_that_the_model_refuses_is_no_witness():
    table = X.assign(a=X.a.abs() + 0.01)

    def risk(rows):
        if (rows.a <= 0).any():
            raise ValueError("a must be positive")
        return MODEL.predict_proba(rows.assign(a=np.log(rows.a)))

    threat = ns.Threat(1.0, keep="label")
    result = ns.attack(risk, table[:4], "kernel-shap", threat, ns.TopK(1), reference=table[:3])
    assert result.forged.any()
    assert (result.frame().a > 0).all()


def test_a_function_that_reads_the_index_is_refused():
    with pytest.raises(ns.InputError, match="index"):
        ns.attack(lambda rows: rows.a + rows.index, X[5:9], "kernel-shap", ns.Threat(0.1), reference=X[:3])


def test_a_stated_switch_may_flip_a_flag_and_a_mostly_zero_amount_is_no_category():
    table = X.assign(owner=(X.a > 0).astype(int), loss=np.where(X.index < 6, 1369 + 211 * X.index, 0))
    model = LogisticRegression().fit(table.assign(loss=table.loss / 1e3), Y)
    stated = ns.audit(model, table, threat=ns.Threat(ns.Std(0.25), switches=1), rows=2, **QUICK).threat
    assert stated.categorical == {"owner": [0, 1]}
    assert list(ns.audit(model, table, rows=2, **QUICK).threat.frozen) == ["owner"]


def test_rows_that_were_never_scaled_pass_no_gate():
    report = ns.audit(MODEL, X.assign(a=20_000 + 5_000 * X.a), rows=5, **QUICK)
    assert report.verdict == "inconclusive"


@pytest.mark.slow
def test_a_decision_only_search_finds_what_a_grid_finds():
    table = X[["a", "b", "c"]]
    model = SVC(gamma=1).fit(table, table.a * table.b + table.c > 0)
    explainer, rows = ns.KernelSHAP(table[:2]), table[20:44]
    result = ns.attack(model, rows, explainer, ns.Threat(0.4, keep="label"), ns.TopK(1, margin=0.05))
    moves = torch.cartesian_prod(*[torch.linspace(-0.399, 0.399, 5)] * 3).numpy()
    grid = pd.DataFrame((rows.to_numpy()[:, None] + moves).reshape(-1, 3), columns=rows.columns)
    clean, found = explainer(model, rows).abs(), explainer(model, grid).abs().view(len(rows), -1, 3)
    lead = found.amax(2) - found.gather(2, clean.argmax(1)[:, None, None].expand(-1, len(moves), 1))[..., 0]
    held = model.predict(grid).reshape(len(rows), -1) == model.predict(rows)[:, None]
    forgeable = ((lead > 0.06 * clean.sum(1, keepdim=True)).numpy() & held).any(1)
    assert forgeable.sum() > 5
    assert result.forged.numpy()[forgeable].all()


def test_keep_amends_the_inferred_threat():
    held, loose = (ns.audit(MODEL, X, rows=40, **QUICK, keep=keep) for keep in (None, "label"))
    assert (held.threat.keep, loose.threat.keep) == ("logits", "label")
    witnesses = [each.findings[0].witnesses for each in (held, loose)]
    moved = [(each.outputs - each.clean_outputs).abs().max() for each in witnesses]
    assert moved[0] <= 1e-4 < 1e-2 < moved[1]


@pytest.mark.parametrize(
    "threat", [ns.Threat(ns.Std(0.5)), ns.Threat(2.0, keep="label"), None], ids=["std", "2", "none"]
)
@pytest.mark.sampled
def test_a_torch_modules_witnesses_keep_the_tables_dtypes_and_unedited_digits(threat):
    table = X.assign(a=(20 * X.a).astype("int16"), b=X.b > 0, e=pd.array(Y + np.arange(300), "Int64"))[:40]
    table.loc[0, "e"] = 2**24 + 1 if threat and threat.keep else 0
    reference = table.astype(float) + 0.5 * (table.columns == "a")
    result = ns.attack(small(5, 6, 2), table, "ig", threat, ns.Distance(0.02), reference=reference[1:])
    found, edited = result.frame(), result.inputs.numpy() != table.to_numpy(np.float32)
    assert found.dtypes.equals(table.dtypes)
    assert edited[:, 0].any()
    assert np.array_equal(found.to_numpy(np.float32), result.inputs.numpy())
    assert np.array_equal(found.to_numpy(float) != table.to_numpy(float), edited)


def test_a_stated_step_of_zero_allows_fractions_in_an_integer_column():
    result = ns.attack(small(4, 6, 2), (5 * X[:5]).astype(int), "ig", ns.Threat(0.5, step=0), ns.Distance(0.01))
    assert (result.frame() % 1).any(axis=None)


def test_each_output_of_a_regressor_is_held_to_its_own_spread(tmp_path):
    model = LinearRegression().fit(X, np.c_[1e-4 * X.a, 1e4 * (X.b + X.c)])
    ns.audit(model, X, rows=5, **QUICK).save(tmp_path)
    assert ns.load_report(tmp_path).threat.tolerance == pytest.approx(1e-4 * model.predict(X).std(0, ddof=1))
    assert ns.verify(tmp_path, model, inputs=X)
    assert "first output" in ns.load_report(tmp_path).cautions[0]


def test_an_output_of_small_scale_does_not_certify_a_large_one():
    model = DecisionTreeRegressor(max_depth=6, random_state=0).fit(X, np.c_[1e-4 * (X.a > 0), 1e-4 * (X.b + X.c)])
    tight, own = (
        ns.attack(model, X[:20], "tree-shap", ns.Threat(0.3, tolerance=each), target=1) for each in (1e-9, [1e-9, 1e-4])
    )
    moved = abs(model.predict(own.frame()) - model.predict(X[:20])).max(0)
    assert moved[0] <= 1e-9 < moved[1] <= 1e-4
    assert (tight.certified & own.forged).any()


def test_a_functions_dates_are_not_switched_like_categories(tmp_path):
    def risk(rows):
        return 1 / (1 + np.exp(-rows.a - rows.b * (rows.opened.dt.year - 2021)))

    table = X[["a", "b"]].assign(opened=pd.date_range("2020-01-01", periods=300, freq="5D"))
    options = QUICK | {"explainers": ["occlusion"], "rows": 10}
    report = ns.audit(ns.adapt(risk, task="classification"), table, switches=1, keep="label", **options)
    assert report.threat.frozen == ["opened"]
    assert report.findings[0].counts["forgeable"]
    assert not report.frame().edited.str.contains("opened").any()
    report.save(tmp_path)
    assert ns.verify(tmp_path, risk)


DAYS = pd.date_range("2024-03-25", periods=12)
INDEXES = [DAYS, DAYS.tz_localize("Europe/London"), DAYS.to_period(), DAYS - DAYS[0], pd.Index(DAYS.date)]
INDEXES += [pd.CategoricalIndex(DAYS), pd.MultiIndex.from_product([["=x", "y"], DAYS[:3], [7, 0]])]


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: str(index.dtype))
@pytest.mark.sampled
def test_a_reports_row_labels_find_the_rows_again(index, tmp_path, monkeypatch):
    table = X[:12].set_axis(index)
    report = ns.audit(MODEL, table, threat=ns.Threat(2.0), rows=5, **QUICK)
    monkeypatch.setattr(type(report), "html", lambda report: "")
    report.save(tmp_path)
    rows = ns.load_report(tmp_path).frame()
    assert rows.row.tolist() == index[rows.position].tolist()
    assert np.array_equal(table.loc[rows.row], table.iloc[rows.position])
    forged = rows[rows.verdict == "forgeable"].iloc[0]
    assert find_card(report, forged.row, None, None).row == forged.position
    assert ns.verify(report.without_witnesses(), MODEL, inputs=table)
