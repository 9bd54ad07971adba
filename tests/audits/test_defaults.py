"""No wrong result under default settings: gross values, unstated tasks, false comfort and harmful fixes."""

import numpy as np
import pandas as pd
import pytest
import shap
import torch
from lime.lime_tabular import LimeTabularExplainer
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from zoo import Custom, inputs, made, small, wrapped

import nullsight as ns

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
MODEL = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, Y > 140)
QUICK = {"explainers": ["ig"], "sweep": False, "fixes": False}


def inferred(rows, reference=None, model=MODEL):
    report = ns.audit(model, rows, reference=reference, rows=4, scopes="any", **QUICK)
    (baseline,) = report.arrays.values()
    return report, torch.stack([report.threat.epsilon, *report.threat.bounds, baseline.double()])


@pytest.mark.parametrize("audited", [False, True])
@pytest.mark.parametrize("fault", ["placeholder", "placeholders", "sum row"])
@pytest.mark.sampled
def test_gross_values_move_no_budget_bound_or_baseline(fault, audited):
    spoiled = X.copy()
    if fault == "sum row":
        spoiled.loc[len(X)] = X.sum()
    else:
        spoiled.loc[5, "bp"] = 999999
    if fault == "placeholders":
        spoiled.loc[[7, 9], "bp"], spoiled.loc[11, "sex"] = -999, 99
    report, found = inferred(spoiled) if audited else inferred(X, spoiled)
    assert torch.allclose(found, inferred(X)[1], rtol=0.03)
    assert any(f" {len(X) if fault == 'sum row' else 5}" in note and "far from all" in note for note in report.notes)


def test_clean_columns_keep_a_quarter_of_their_deviation_and_heavy_tails_get_a_sensible_budget():
    assert np.allclose(inferred(X)[1][0], X.std() / 4)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"tail": 2 + rng.pareto(1.1, 5000), "zeros": rng.lognormal(8, 1, 5000) * (rng.random(5000) < 0.05)}
    )
    tail, zeros = inferred(table, model=small(2, 3, 2))[1][0]
    assert 0.1 < tail / np.subtract(*np.percentile(table["tail"], [75, 25])) <= 0.51
    assert 0.02 < zeros / table.zeros[table.zeros > 0].median() < 1


@pytest.mark.parametrize("reference", [None, X])
def test_rows_that_were_scaled_twice_do_not_pass_a_gate(reference):
    options = QUICK | {"epsilon": ns.Std(0.001), "rows": 80, "reference": reference}
    assert not ns.audit(MODEL, X[Y > 140], **options).failures(0.05)
    report = ns.audit(MODEL, (X - X.mean()) / X.std(), **options)
    assert report.failures(0.5)
    assert "scaled twice" in report.html()


def test_a_side_measure_that_fails_loses_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr("nullsight.audits.conclusions.find_implausible", lambda *_: 1 / 0)
    report = ns.audit(MODEL, X, rows=10, **QUICK)
    assert any("plausibility could not be measured" in note for note in report.notes)
    monkeypatch.setattr(type(report), "html", lambda report: 1 / 0)
    with pytest.warns(UserWarning, match="could not be drawn"):
        report.save(tmp_path)
    assert ns.load_report(tmp_path).findings == report.findings


@pytest.mark.usefixtures("quick_proofs")
@pytest.mark.parametrize("task", [None, "multi-label", "regression"])
@pytest.mark.sampled
def test_outputs_that_are_not_one_class_are_each_held(task):
    model, x = small(6, 12, 2), torch.cat([(inputs(60, 1) * 40).round(), 4 * inputs(60, 5, seed=2)], 1)
    report = ns.audit(ns.adapt(model, task=task), x, goal=ns.Distance(0.1), scopes="any", **QUICK)
    found = report.findings[0].witnesses
    before, after = (model(each).detach() for each in (found.clean_inputs, found.inputs))
    assert len(found) > 10
    assert (after.sigmoid() - before.sigmoid() if task == "multi-label" else after - before).abs().max() <= 1e-3


def test_every_label_of_a_multi_label_model_stays():
    model, x = small(6, 12, 3), 6 * inputs(30, 6) - 3
    result = ns.attack(ns.adapt(model, task="multi-label"), x, "ig", ns.Threat(1.5, keep="label"), ns.Distance())
    assert result.forged.sum() > 20
    assert torch.equal(model(result.inputs) > 0, model(x) > 0)


@pytest.mark.usefixtures("quick_proofs")
def test_the_size_of_an_output_does_not_decide_the_task():
    model = wrapped(small(6, 3, 1), lambda out: 1e4 * out + 5e4)
    assert ns.audit(model, inputs(30, 6), rows=2, **QUICK).subject["task"] is None


def test_one_column_of_a_softmax_is_a_probability():
    inner, x = small(4, 6, 2), 8 * inputs(40, 4) - 4
    inner[-1].bias.data -= inner(x).detach().mean(0)
    model = wrapped(inner, lambda out: out.softmax(1)[:, 1])
    classes = ns.audit(model, x, **QUICK).findings[-1].per_class
    assert sum(classes["1"].values()) == (model(x) > 0.5).sum()


@pytest.mark.parametrize("seed", range(0, 30, 3))
def test_saturated_probes_do_not_pass_modified_huber_for_a_sigmoid(seed):
    x = np.random.default_rng(seed).normal(size=(200, 6))
    fitted = make_pipeline(StandardScaler(), SGDClassifier("modified_huber", random_state=seed))
    assert ns.adapt(fitted.fit(x, x[:, 0] + x[:, 1] > 0.5)).link == "unknown"


@pytest.mark.parametrize("goal", [None, ns.Promote([3])], ids=["top reason", "promote"])
def test_pure_noise_is_inconclusive(goal):
    noise = ns.BlackBox(lambda model, x, target: torch.randn(x.shape), budget=2)
    report = ns.audit(
        small(64, 12, 3), inputs(4, 64), **QUICK | {"explainers": [noise]}, threat=ns.Threat(0.3), goal=goal
    )
    assert {finding.verdict for finding in report.findings} == {"inconclusive"}


def test_a_goal_that_nothing_could_meet_is_inconclusive():
    model = small(6, 3, 2)
    model[0].weight.data[:, 2] = 0
    report = ns.audit(model, inputs(30, 6), goal=ns.Hide([2]), **QUICK)
    assert {finding.verdict for finding in report.findings} == {"inconclusive"}


def linear(*weights):
    model = nn.Linear(len(weights), 1, bias=False).double()
    model.weight.data = torch.tensor([weights]).double()
    return model


def test_reasons_that_change_by_less_than_the_margin_are_restated():
    x = torch.tensor([[1.0, 0.99, 0.2], [1.0, 0.5, 0.2]]).double()
    options = QUICK | {"explainers": [ns.InputXGradient()], "threat": ns.Threat(0.02)}
    for finding in ns.audit(linear(1, 1, 1), x, **options).findings:
        assert (finding.verdict, finding.rows["restated"], finding.rows["certified"]) == ("restated", [0], [1])


def test_a_feature_that_is_tied_with_the_leader_is_no_rival():
    x = torch.tensor([[1.0, 1.0, 0.0], [1.0, 0.99, 0.0]]).double()
    result = ns.attack(linear(1, 1, 1), x, ns.InputXGradient(), ns.Threat(0.2))
    assert result.forged.tolist() == [False, True]
    assert result.certified.tolist() == [True, False]


def test_a_column_whose_budget_is_under_a_step_is_not_movable():
    threat = ns.Threat([0.5, 2, 0.1], step=[1, 1, 0])
    assert ns.audit(small(3, 4, 2), (9 * inputs(5, 3)).round(), threat=threat, **QUICK).subject["movable"] == 2


def test_shap_and_lime_get_the_users_own_values_and_columns():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"a": rng.normal(size=90), "unused": rng.normal(size=90), "plan": rng.choice([10, 20, 30], 90)}
    )
    steps = ColumnTransformer([("c", OneHotEncoder(handle_unknown="ignore"), ["plan"]), ("n", "passthrough", ["a"])])
    model = make_pipeline(steps, LogisticRegression()).fit(table, table.a + (table.plan - 20) / 5 > 0)

    def predict(rows):
        return model.predict_proba(pd.DataFrame(rows, columns=table.columns))

    theirs = shap.KernelExplainer(predict, table.to_numpy()[:6])
    expected = theirs.shap_values(table.to_numpy()[10:14], silent=True)[..., 1]
    np.testing.assert_allclose(ns.adopt(theirs)(model, table[10:14], 1), expected, atol=1e-8)
    lime = LimeTabularExplainer(table.to_numpy(), categorical_features=[2], random_state=0)
    found = ns.adopt(lime, num_samples=500)(model, table[10:11], 1)[0]
    weights = dict(lime.explain_instance(table.to_numpy()[10], predict, num_samples=500).local_exp[1])
    np.testing.assert_allclose(found, [weights[column] for column in range(3)], atol=1e-8)


@pytest.mark.parametrize("name", ["ig", "c-lime", "smoothgrad"])
def test_a_column_that_is_looked_up_gets_no_noise(name):
    def forward(m, x):
        return m.out(torch.cat([m.table(x[:, 0].long()), x[:, 1:]], 1).tanh())

    model = made(lambda: Custom(forward, table=nn.Embedding(4, 3), out=nn.Linear(7, 3)))
    x = torch.cat([(torch.arange(40) % 4)[:, None], inputs(40, 4)], 1)
    assert ns.audit(model, x, frozen=[0], rows=4, **QUICK | {"explainers": [name]}).verdict != "inconclusive"


def test_harden_measures_and_never_makes_things_worse(narrow, cancer):
    explainer, threat = ns.IntegratedGradients(cancer.train_x.mean(0)), ns.Threat(ns.Std(0.5))
    with pytest.warns(UserWarning, match="No defence helps.*ns.repair"):
        safe = ns.harden(explainer, narrow, cancer.train_x[:40], threat=threat)
    assert safe.method == "none"
    assert torch.equal(safe(narrow, cancer.test_x), explainer(narrow, cancer.test_x))


def test_a_harden_that_changed_nothing_is_saved_and_loaded(tmp_path):
    model, x = small(6, 3, 2), inputs(30, 6)
    with pytest.warns(UserWarning, match="No defence helps"):
        ns.harden(ns.Gradient(), model, x, threat=ns.Threat(1e-6)).save(tmp_path / "fix.safetensors")
    assert torch.equal(ns.load_hardened(tmp_path / "fix.safetensors", ns.Gradient())(model, x), ns.Gradient()(model, x))
