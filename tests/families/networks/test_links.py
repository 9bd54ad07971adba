"""The probabilities that an audit holds are the original model's own."""

import numpy as np
import onnxruntime
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import nullsight as ns
from nullsight.reports.cards.registry import plainest
from nullsight.reports.pages import number

# Two of its columns hold whole numbers, so the default threat holds probabilities where there are any.
X, Y = load_wine(return_X_y=True)
MODELS = {
    "softmax": (LogisticRegression, "probabilities"),
    "one-vs-rest": (lambda: OneVsRestClassifier(LogisticRegression()), "probabilities"),
    "one-vs-rest by SGD": (lambda: SGDClassifier("log_loss", alpha=0.1, random_state=0), "probabilities"),
    "clipped": (lambda: SGDClassifier("modified_huber", alpha=0.5, random_state=0), "logits"),
    "margins": (LinearSVC, "logits"),
    "ridge": (RidgeClassifier, "logits"),
}


def witnesses(model):
    report = ns.audit(
        model, X, explainers=["ig"], scopes=["any"], rows=40, sweep=False, fixes=False, goal=ns.Distance()
    )
    found = report.findings[0].witnesses
    assert len(found) >= 10
    return report, found.clean_inputs.double().numpy(), found.inputs.double().numpy()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_witnesses_hold_the_output_of_the_real_pipeline(name, classes):
    build, keep = MODELS[name]
    pipeline = make_pipeline(StandardScaler(), build()).fit(X, Y % classes)
    report, clean, forged = witnesses(pipeline)
    output = pipeline.predict_proba if keep == "probabilities" else pipeline.decision_function
    assert report.threat.keep == keep
    assert np.abs(output(forged) - output(clean)).max() <= report.threat.tolerance
    row = output(clean[[plainest(report, report.findings[0], 1)[0].index]])
    shown = row.max() if row.size > 1 else np.abs(row).max()
    assert (f"{shown:.2%}" if keep == "probabilities" else number(shown, 6)) in report.html()


def test_a_one_vs_rest_model_in_onnx(tmp_path):
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, Y)
    proto = to_onnx(pipeline, X[:1].astype(np.float32), options={"zipmap": False})
    # This is how liblinear's one-vs-rest models are exported.
    next(each for node in proto.graph.node for each in node.attribute if each.name == "post_transform").s = b"LOGISTIC"
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    report, clean, forged = witnesses(ns.load_model(tmp_path / "m.onnx"))
    before, after = (session.run(["probabilities"], {"X": each.astype(np.float32)})[0] for each in (clean, forged))
    assert report.threat.keep == "probabilities"
    assert np.abs(after - before).max() <= report.threat.tolerance


@pytest.mark.parametrize("explainer", [ns.IntegratedGradients, ns.KernelSHAP])
def test_the_explained_probability_is_the_real_one(explainer):
    pipeline = make_pipeline(StandardScaler(), MODELS["one-vs-rest"][0]()).fit(X, Y)
    found = explainer(X.mean(0), output="probability")(pipeline, X[:5], 1).sum(1)
    expected = pipeline.predict_proba(X[:5])[:, 1] - pipeline.predict_proba(X.mean(0)[None])[:, 1]
    assert torch.allclose(found, torch.from_numpy(expected), atol=1e-6)


def test_probabilities_that_cannot_be_followed_are_refused():
    pipeline = make_pipeline(StandardScaler(), MODELS["clipped"][0]()).fit(X, Y)
    with pytest.raises(ns.InputError, match="decision function"):
        ns.attack(pipeline, X[:2], ns.Gradient(), ns.Threat(0.1, keep="probabilities"))
