"""The networks' provers on real models, against the explainers themselves."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from zoo import inputs, made

import nullsight as ns
from nullsight.core.ledger import Effort
from nullsight.families.networks.proofs.intervals import out_of_reach
from nullsight.families.networks.proofs.prover import DualBounds, Propagation, _logit_bounds
from nullsight.request import AuditRequest, resolve_audit

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, IG = 4 * inputs(12, 5) - 2, ns.IntegratedGradients(steps=8)


def network(activation=nn.ReLU, outputs=2):
    layers = lambda: (nn.Linear(5, 12), activation(), nn.Linear(12, 8), activation(), nn.Linear(8, outputs))  # noqa: E731
    return made(lambda: nn.Sequential(*layers()))


def edited(x, epsilon, count=200):
    """Corners of each row's box and points inside it, [count · rows, features]."""
    return (x + epsilon * (4 * inputs(count, *x.shape, seed=3) - 2).clamp(-1, 1)).flatten(0, 1)


@pytest.mark.parametrize(
    ("activation", "explainer"),
    [(nn.Tanh, IG), (nn.Sigmoid, ns.Gradient(absolute=True)), (nn.ReLU, IG), (nn.Tanh, ns.SmoothGrad(0.2, 4))],
)
@pytest.mark.sampled
def test_a_certificate_holds_over_the_whole_box(activation, explainer):
    model = network(activation)
    certificate = ns.certify(model, X, explainer, ns.Threat(0.1), scope="any", target=0, thorough=True)
    found = explainer(model, edited(X, 0.1), 0).view(-1, *X.shape)
    assert ((certificate.lower <= found) & (found <= certificate.upper)).all()
    stays, proved = (found.abs().argmax(2) == certificate.attributions.abs().argmax(1)).all(0), certificate.top_k(1)
    assert not (proved & ~stays).any()
    assert proved.sum() >= 0.6 * stays.sum() > 0


@pytest.mark.parametrize("goal", [ns.TopK(1), ns.TopK(2), ns.Hide([0]), ns.ReasonCodes(2, adverse=0), ns.Distance(0.4)])
@pytest.mark.sampled
def test_no_forged_row_is_proved(goal):
    model, threat = network(outputs=1), ns.Threat(0.15)
    model[-1].bias.data -= 0.5
    result = ns.attack(model, X, IG, threat, goal)
    with resolve_audit(model, X, AuditRequest([IG], threat, goal)) as setup:
        proved = DualBounds().excludes(setup.case(IG).strict(), Effort(proof=0.1))
    assert result.forged.any()
    assert proved.any()
    assert not (proved & (result.forged | result.restated)).any()


@pytest.mark.parametrize("bias", [1, 0])
def test_a_margin_that_an_attack_just_reaches_is_not_proved_and_a_wider_one_is(bias):
    """Without biases, a unit switches at all the points of the path at once."""
    model, threat, x = network(), ns.Threat(0.25), X[:6]
    for layer in model[::2]:
        layer.bias.data *= bias
    reached = ns.attack(model, x, IG, threat, ns.TopK(1, margin=1.0)).score
    row = int(reached.argmax())
    for share in (0.999, 1.8):
        goal = ns.TopK(1, margin=share * float(reached[row]))
        with resolve_audit(model, x[row : row + 1], AuditRequest([IG], threat, goal)) as setup:
            assert DualBounds().excludes(setup.case(IG), Effort(proof=0.03)) == (share > 1)


def test_a_row_that_falls_just_short_is_proved_however_its_halves_begin():
    """Dense sampling reaches 0.987 of the margin here."""
    model = made(lambda: nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 2)))
    model[0].weight.data[:, 2] /= 15
    x = torch.tensor([[0.041326, 6.9310905, 22, 0.4412006, -0.6357418, 1]])
    explainer = ns.IntegratedGradients(baseline=torch.tensor([0.015263, -0.26551, 19.805, 0.0030108, -0.05485, 0.48]))
    threat = ns.Threat([0.2408977, 0.7708938, 2.7022113, 0.2386139, 0.222708, 0.1252134], keep="label")
    with resolve_audit(model, x, AuditRequest([explainer], threat, ns.TopK(1))) as setup:
        assert DualBounds().excludes(setup.case(explainer), Effort(proof=1))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_the_sketch_gives_up_hardly_any_row_that_ranges_prove(activation):
    explainer, prover = ns.IntegratedGradients(), Propagation()
    with resolve_audit(
        network(activation), 4 * inputs(200, 5) - 2, AuditRequest([explainer], ns.Threat(0.06))
    ) as setup:
        case = setup.case(explainer)
        proved, provable = prover.excludes(case, Effort()), out_of_reach(case, *prover.ranges(case, False))
    assert not (proved & ~provable).any()
    assert 0.97 * provable.sum() <= proved.sum() < 190
    assert proved.sum() > 50


@pytest.mark.parametrize("keep", ["logits", "probabilities", "label"])
@pytest.mark.parametrize(
    ("outputs", "stated"),
    [(1, {}), (1, {"cutoff": 0.4}), (2, {"cutoff": 0.6}), (3, {}), (3, {"task": "multi-label", "cutoff": 0.45})],
)
def test_the_window_holds_every_output_that_the_judge_accepts(keep, outputs, stated):
    model, threat = ns.adapt(network(outputs=outputs), **stated), ns.Threat(0.1, keep=keep, tolerance=0.1)
    with resolve_audit(model, X, AuditRequest([IG], threat)) as setup:
        case = setup.case(IG)[torch.arange(3000) % len(X)]
    case = replace(case, logits=6 * inputs(3000, outputs, seed=4) - 3)
    logits = case.logits + (2 * inputs(3000, outputs) - 1) * 4 * inputs(3000, 1, seed=2) ** 4
    logit_bounds, valid = _logit_bounds(case), case.drift(logits) <= 0.1
    held = (logit_bounds.mix @ logits.double()[..., None])[..., 0]
    inside = ((logit_bounds.low <= held) & (held <= logit_bounds.high)).all(1)
    assert inside[valid].all()
    assert inside[~valid].double().mean() < 0.5


@pytest.mark.slow
def test_dear_proofs_are_made_when_they_are_read_and_are_verified():
    model, threat = network(), ns.Threat(0.2)
    result, stale = (ns.attack(model, X, IG, threat) for _ in range(2))
    assert (result.certified ^ result.forged ^ result.restated).sum() >= len(X) - 1
    report = ns.audit(
        model, X, explainers=[IG], threat=threat, scopes=["any"], sweep=False, fixes=False, progress=False
    )
    assert report.findings[0].counts["certified"] == result.certified.sum() > stale._standings[0].certified.sum()
    assert ns.verify(report, model)
    model[0].weight.data += 0.01
    with pytest.raises(ns.InputError, match="has changed since"):
        stale.certified  # noqa: B018


def test_a_pipeline_with_categories_and_blanks_is_proved():
    table = pd.DataFrame(inputs(90, 3).double().numpy(), columns=list("abc")).assign(kind=np.resize(list("xyz"), 90))
    table.loc[::4, "b"] = np.nan
    steps = make_column_transformer(
        (OneHotEncoder(), ["kind"]), remainder=make_pipeline(SimpleImputer(), StandardScaler())
    )
    pipeline = make_pipeline(steps, MLPClassifier((8, 8), max_iter=30, random_state=0)).fit(table, table["a"] > 0.5)
    rows, threat = table[:12], ns.Threat(0.03, bounds=(None, None))
    explainer = ns.IntegratedGradients(table[5:6], 8)
    certificate = ns.certify(pipeline, rows, explainer, threat, scope="any", reference=table, thorough=True)
    moved = pd.concat([rows] * 200, ignore_index=True)
    moved[list("abc")] += edited(torch.zeros(12, 3), 0.03).double().numpy()
    found = explainer(pipeline, moved).view(200, 12, 4)
    assert ((certificate.lower <= found) & (found <= certificate.upper)).all()
    stays, proved = (found.abs().argmax(2) == certificate.attributions.abs().argmax(1)).all(0), certificate.top_k(1)
    assert proved.any()
    assert not (proved & ~stays).any()


def test_a_served_reason_of_any_edit_is_a_reason_of_the_honest_row():
    model, threat = network(), ns.Threat(0.1, bounds=(-2, 2))
    served = ns.proved_reasons(IG, model, X, threat, k=2, signed=False)
    submitted = edited(X, 0.1, 3)
    given, plain = (each(model, submitted, 0).view(3, *X.shape) for each in (served, IG))
    honest = IG(model, X, 0)
    top = honest.abs() >= honest.abs().topk(2).values[:, -1:]
    assert ((given == 0) | (top & (given == plain) & (given.sign() == honest.sign()))).all()
    assert (given != 0).sum(2).double().mean() > 1
    assert (plain.abs().topk(2).indices.sort().values != honest.abs().topk(2).indices.sort().values).any()
    with pytest.raises(ns.InputError, match="Nothing can be proved"):
        ns.proved_reasons(IG, network(nn.GELU), X, threat)
