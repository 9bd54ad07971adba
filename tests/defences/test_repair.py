"""Repairs are checked by fresh attacks on rows that they never saw, and with the libraries' own predictions."""

import copy
import pickle
import sys
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import skops.io
import torch
from captum.attr import Saliency
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils import shuffle
from torch import nn
from zoo import small

import nullsight as ns
from nullsight.audits.measures import alternatives
from nullsight.cli.main import main
from nullsight.core.models.scoring import read_labels
from nullsight.core.models.task import Task
from nullsight.defences.repair.method import Method
from nullsight.experiments.training import mlp, train
from nullsight.families.networks import family
from nullsight.families.networks import repair as networks
from nullsight.files.saving import choose_writer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = torch.randn(500, 6, generator=torch.Generator().manual_seed(0))
Y = (X @ torch.tensor([3, 2, 1, 0.5, 0.2, 0.1]) + 2 * (40 * X[:, 5]).sin() > 0).long()
THREAT = ns.Threat(0.3)


@pytest.fixture(autouse=True)
def _short_training(monkeypatch):
    monkeypatch.setattr(networks, "_STEPS", 80)
    monkeypatch.setattr(networks.Distillation, "strengths", (4.0,))


@pytest.fixture(scope="module")
def model():
    return train(lambda: mlp(6, 16, 16, 2), X[:400], Y[:400], steps=150).requires_grad_(False)


@dataclass
class Given(Method):
    """A method whose candidates the test supplies."""

    candidates: dict
    name = "given"

    @property
    def strengths(self):
        return sorted(self.candidates)

    def applies(self, model, question):
        return True

    def prepare(self, model, spec, x, aim):
        self.fitted = x
        return self.candidates.get


def repair_by(monkeypatch, method):
    monkeypatch.setattr(family, "FAMILY", replace(family.FAMILY, repair=method))


def shifted(model, amount):
    other = copy.deepcopy(model)
    other[-1].bias.data[1] += amount
    return other


@pytest.mark.slow
def test_a_module_is_repaired_and_the_original_is_untouched(capsys):
    x, y = shuffle(*load_breast_cancer(return_X_y=True), random_state=0)
    (seen, unseen), labels = torch.tensor(StandardScaler().fit_transform(x)).float().split(470), torch.tensor(y[:470])
    model, threat = train(lambda: mlp(30, 16, 16, 2), seen, labels, steps=40).requires_grad_(False), ns.Threat(0.35)
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    repaired = ns.repair(model, seen, "ig", threat, labels=labels, agreement=0.9)
    assert torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(each, weights[name]) for name, each in model.state_dict().items())
    assert b"nullsight" not in pickle.dumps(repaired)
    assert not any(each.requires_grad for each in repaired.parameters())
    before, after = (ns.attack(each, unseen, "ig", threat, reference=seen).forged.sum() for each in (model, repaired))
    assert after <= 0.8 * before
    assert (repaired(unseen).argmax(1) == model(unseen).argmax(1)).float().mean() >= 0.9
    assert "AUC" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_repairs_a_pipeline_with_categories_and_blanks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(1000 * X.double().numpy(), columns=list("abcdef")).assign(kind=np.resize(list("xyz"), len(X)))
    table.loc[::9, "b"], paid = np.nan, np.where(Y, "yes", "no")
    steps = make_column_transformer(
        (OneHotEncoder(), ["kind"]), remainder=make_pipeline(SimpleImputer(), StandardScaler())
    )
    pipeline = make_pipeline(steps, MLPClassifier((16, 16), learning_rate_init=0.02, max_iter=40, random_state=0))
    skops.io.dump(pipeline.fit(table, paid), "model.skops")
    table.assign(paid=paid).to_csv("data.csv", index=False)
    for out, status in (("model.skops", 2), ("new.skops", 0)):
        arguments = ["model.skops", "data.csv", "--label", "paid", "--agreement", "0.85", "--out", out]
        monkeypatch.setattr(sys, "argv", ["nullsight", "repair", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        assert stopped.value.code == status
    assert "Accuracy" in capsys.readouterr().out
    repaired = skops.io.load("new.skops", trusted=skops.io.get_untrusted_types(file="new.skops"))
    assert (repaired.predict(table) == pipeline.predict(table)).mean() >= 0.85
    assert np.array_equal(repaired[0].transform(table), pipeline[0].transform(table))
    assert not np.allclose(repaired[-1].coefs_[0], pipeline[-1].coefs_[0])


@pytest.mark.slow
def test_a_regressor_keeps_its_predictions(monkeypatch):
    monkeypatch.setattr(networks.Distillation, "strengths", (1.0,))
    x, y = X.double().numpy(), (X[:, :5].sum(1) + X[:, 5].abs()).double().numpy()
    regressor = MLPRegressor(hidden_layer_sizes=(16,), learning_rate_init=0.02, max_iter=30, random_state=0).fit(x, y)
    found = ns.attempt_repair(regressor, x, "gradient", THREAT, labels=y, agreement=0.8, rows=40)
    assert found.after.forged <= found.before.forged / 2
    assert np.abs(found.model.predict(x) - regressor.predict(x)).mean() < 0.15 * y.std()
    assert found.before.scores["R²"] == pytest.approx(regressor.score(x, y), abs=0.03)


def test_the_strongest_that_keeps_the_decisions_is_chosen_and_refused_if_it_does_not_help(model, monkeypatch):
    method = Given({strength: shifted(model, amount) for strength, amount in ((1, 1e-3), (2, 2e-3), (3, 30), (4, 60))})
    method.candidates[2][-1].weight.data *= 1.001
    repair_by(monkeypatch, method)
    found = ns.attempt_repair(model, X, "ig", THREAT, rows=30)
    assert (found.strength, found.model, len(method.fitted), found.rows) == (2, None, 300, 100)
    assert "does not clearly lower" in found.refusal
    del method.candidates[1], method.candidates[2]
    with pytest.raises(ns.InputError, match="even the weakest repair changes"):
        ns.repair(model, X[:150], "ig", THREAT)


def test_one_reason_for_everyone_is_refused(model, monkeypatch):
    """Adding the same multiple of a feature to both logits changes no decision, and makes it everybody's reason."""

    class Loud(nn.Module):
        def forward(self, x):
            return model(x) + 1e4 * x[:, :1]

    repair_by(monkeypatch, Given({1: Loud()}))
    assert "the same top reason" in ns.attempt_repair(model, X, "ig", THREAT, rows=30).refusal


def test_a_rare_decision_may_not_be_wiped_out(model, monkeypatch):
    lead = model(X).diff()[:, 0]
    rare = shifted(model, -float(lead.quantile(0.98)))
    repair_by(monkeypatch, Given({1: shifted(rare, -100)}))
    assert "even the weakest repair changes" in ns.attempt_repair(rare, X, "ig", THREAT, rows=30).refusal


def test_an_explainer_that_holds_the_old_model_does_not_judge_the_new_one(model, monkeypatch):
    repair_by(monkeypatch, Given({1: train(lambda: mlp(6, 16, 2), X, Y, steps=60)}))
    options = {"rows": 12, "agreement": 0.7, "goal": ns.Distance(0.05)}
    assert "gradient stood in" in str(ns.attempt_repair(model, X, Saliency(model), THREAT, **options))
    closed = ns.BlackBox(lambda _, x, target: ns.Gradient()(model, x, target), budget=4)
    assert "still explaining the old one" in ns.attempt_repair(model, X, closed, THREAT, **options).refusal


def test_bad_requests_are_named(model):
    for arguments, options, words in (
        ((model, X[:50]), {}, "needs 100"),
        ((model, X), {"agreement": 97}, "agreement is 97"),
        ((model, X), {"labels": Y[:5]}, "one for each of the 500"),
        ((model, X), {"labels": Y + 1}, "The labels hold 2"),
        ((LogisticRegression().fit(X.numpy(), Y), X.numpy()), {}, "no repair for this model"),
    ):
        with pytest.raises(ns.InputError, match=words):
            ns.repair(*arguments, "ig", THREAT, **options)
    with pytest.raises(ns.InputError, match="nothing to repair"):
        ns.repair(model, X, "ig", ns.Threat(1e-6))


def test_a_changed_model_is_written_as_the_original_was(tmp_path):
    old, new = small(6, 4, 2), small(6, 4, 2, seed=1)
    torch.save(old, tmp_path / "old.pt")
    choose_writer(str(tmp_path / "old.pt"), old)[0](new, tmp_path / "new.pt")
    assert torch.equal(torch.load(tmp_path / "new.pt", weights_only=False)(X), new(X))
    write, suffix = choose_writer("zoo:small", old)
    write(new, tmp_path / f"new{suffix}")
    safetensors.torch.load_model(old, tmp_path / "new.safetensors")
    assert torch.equal(old(X), new(X))
    (tmp_path / "old.onnx").write_bytes(b"\x08")
    with pytest.raises(ns.InputError, match="cannot be written back"):
        choose_writer(str(tmp_path / "old.onnx"), old)


def test_an_audit_with_all_fixes_advises_a_repair_whose_code_works(monkeypatch):
    """The model's one reason for being forgeable is a wrinkle, which the candidate lacks."""

    class Wrinkled(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.depth * (100 * x).sin().sum(1, keepdim=True)

    model, smooth = Wrinkled(6, 1), Wrinkled(6, 1)
    for each, depth in ((model, 0.002), (smooth, 0.0)):
        each.weight.data, each.bias.data, each.depth = torch.ones(1, 6), torch.zeros(1), depth
    repair_by(monkeypatch, Given({1: smooth}))
    monkeypatch.setattr(alternatives, "_EXPLAINERS", ("ig", "tree-shap"))
    names = {"ns": ns, "model": model, "inputs": X[:12], "reference": X[:150], "goal": ns.Distance(0.1)}
    options = {"explainers": ["input-x-gradient"], "goal": names["goal"], "reference": X[:150], "sweep": False}
    names["report"] = ns.audit(model, X[:12], threat=ns.Threat(0.03), scopes=["any"], fixes="all", **options)
    advice = {each["kind"]: each for each in names["report"].findings[0].advice}
    assert advice["explainer"]["flags"] == "--explainer ig"
    assert advice["repair"]["after"] == 0 < advice["repair"]["before"]
    exec(advice["repair"]["code"], names)
    assert not any(each.counts["forgeable"] for each in names["report"].findings)


def test_labels_may_be_positions_only_where_no_class_is_named_by_a_number():
    named = Task(2, "classification", class_names=("approved", "declined"))
    for labels in ([1, 0], [True, False], ["declined", "approved"]):
        assert read_labels(named, labels, 2).tolist() == [[1], [0]]
    with pytest.raises(ns.InputError, match="The labels hold 0"):
        read_labels(Task(2, "classification", class_names=("1", "2")), [1, 0], 2)
