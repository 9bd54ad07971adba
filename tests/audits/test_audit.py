import copy
import random

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from zoo import OUTPUT_FORMS, Custom, convnet, graph, inputs, made, small, wrapped

import nullsight as ns
from nullsight.reports.intervals import wilson

IG = ns.IntegratedGradients()
QUICK = {"sweep": False, "fixes": False}


def by_scope(report):
    return {finding.scope: finding for finding in report.findings}


def test_the_defaults(narrow, cancer):
    table = pd.DataFrame(cancer.test_x[:40], columns=cancer.feature_names)
    report = ns.audit(narrow, table)
    assert [(each.explainer, each.scope) for each in report.findings] == [
        (explainer, scope) for explainer in ("ig", "kernel-shap") for scope in ("symmetry", "any")
    ]
    assert torch.allclose(report.threat.epsilon, 0.25 * cancer.test_x[:40].double().std(0))
    assert (report.threat.keep, report.threat.tolerance) == ("logits", 1e-4)
    assert 0 < report.findings[1].smallest_budget <= 2
    for inside, anywhere in zip(report.findings[::2], report.findings[1::2], strict=True):
        assert sum(inside.counts.values()) == sum(sum(each.values()) for each in inside.per_class.values()) == 40
        assert set(inside.rows["forgeable"]) <= set(anywhere.rows["forgeable"])
        forged = [point["forged"] for point in anywhere.sweep]
        assert forged == sorted(forged)
        assert forged[2] == anywhere.counts["forgeable"]
        assert forged[3] > 0


def test_the_inferred_threat_for_a_mixed_table():
    x = inputs(60, 6)
    table = pd.DataFrame(
        {
            "size": x[:, 0],
            "count": (500 * x[:, 1]).round(),
            "flag": x[:, 2] > 0.5,
            "same": 3.0,
            "code": (4 * x[:, 3]).floor(),
            "rate": x[:, 4],
        }
    )
    classifier = ns.adapt(small(6, 12, 2), task="classification")
    report = ns.audit(classifier, table, explainers=[IG], frozen=["rate"], reference=table[:40], **QUICK)
    assert report.threat.frozen == ["flag", "same", "code", "rate"]
    assert report.threat.step[:2].tolist() == [0, 1]
    assert (report.threat.keep, report.threat.tolerance) == ("probabilities", 1e-3)
    assert report.threat.bounds[1][1] == table["count"].max()
    assert ns.attack(small(6, 12, 2), table, IG, report.threat).inputs.shape == (60, 6)


def test_witnesses_are_real(narrow, cancer):
    report = ns.audit(narrow, cancer.test_x[:30], explainers=[IG], threat=ns.Threat(0.2, bounds=(0.0, 1.0)), **QUICK)
    for finding in report.findings:
        kept = finding.witnesses
        assert finding.verdict == "forgeable"
        assert torch.equal(kept.clean_inputs, cancer.test_x[kept.rows])
        assert (narrow(kept.inputs) - narrow(kept.clean_inputs)).abs().max() <= 1e-4
        before, after = IG(narrow, kept.clean_inputs), IG(narrow, kept.inputs)
        top = before.abs().argmax(1, keepdim=True)
        lead = after.abs().scatter(1, top, 0).amax(1) - after.abs().gather(1, top)[:, 0]
        reversal = -(before.sign() * after).gather(1, top)[:, 0]
        assert (torch.maximum(lead, reversal) >= 0.1 * before.abs().sum(1).minimum(2.5 * before.abs().amax(1))).all()
    inside = report.findings[0]
    assert sum(inside.counts[each] for each in ("certified", "restated", "forgeable")) == 30


@pytest.mark.parametrize("goal", [ns.TopK(1), ns.TopK(5), ns.Distance(0.6), ns.Hide([27]), ns.Promote([3])], ids=str)
@pytest.mark.sampled
def test_no_certified_row_is_forged_by_a_thorough_attack(goal, narrow, cancer):
    x, threat = cancer.test_x[:16], ns.Threat(0.01 if goal == ns.TopK(5) else 0.045, bounds=(0.0, 1.0))
    for finding in ns.audit(narrow, x, explainers=[IG], threat=threat, goal=goal, **QUICK).findings:
        certified = x[finding.rows["certified"]]
        assert len(certified)
        result = ns.attack(narrow, certified, IG, threat, goal, scope=finding.scope)
        assert not (result.forged | result.restated).any()


def test_an_invariant_explainer_is_certified_in_its_scope_only(narrow, cancer):
    report = ns.audit(
        narrow,
        cancer.test_x[:10],
        explainers=[ns.SmoothGrad(0.01)],
        threat=ns.Threat(0.2),
        goal=ns.Distance(0.1),
        **QUICK,
    )
    assert by_scope(report)["symmetry"].verdict == "certified"
    assert "identical" in by_scope(report)["symmetry"].proof
    assert report.verdict == "forgeable"


def test_without_a_kernel_there_is_no_symmetry_finding(wide, cancer):
    report = ns.audit(wide, cancer.test_x[:30], explainers=[IG], **QUICK)
    assert set(by_scope(report)) == {"any"}
    assert "does not make its explanations safe" in report.html()


UNSEEDED = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("model", "explainer", "threat", "reason"),
    [
        (Custom(lambda m, x: m.a(x + torch.randn_like(x)), a=small(6, 3, 2)), IG, ns.Threat(0.2), "different outputs"),
        (Custom(lambda m, x: m.a(x.sign()), a=small(6, 9, 2)), ns.Gradient(), ns.Threat(0.2), "zero everywhere"),
        (
            Custom(lambda m, x: m.a(x.round()), a=small(6, 9, 2)),
            ns.Occlusion(baseline=3.0),
            ns.Threat(1e-5),
            "nothing to follow",
        ),
        (small(6, 9, 2), IG, ns.Threat(0.0), "no feature can move"),
        (small(6, 9, 2), ns.BlackBox(lambda m, x, t: torch.randn_like(x), budget=5), ns.Threat(0.2), "noise"),
        (
            small(6, 9, 2),
            ns.BlackBox(lambda m, x, t: 1 + UNSEEDED.normal(size=x.shape), budget=20),
            ns.Threat(0.2),
            "noise",
        ),
        (
            wrapped(small(6, 9, 4), lambda out: 1e7 * out),
            IG,
            ns.Threat(0.2, keep="logits", tolerance=1e-12, step=0.013),
            "output too far",
        ),
    ],
    ids=[
        "random model",
        "no attribution",
        "dead gradients",
        "no budget",
        "noisy",
        "noisy and unseedable",
        "unholdable",
    ],
)
@pytest.mark.sampled
def test_a_search_that_cannot_work_is_inconclusive(model, explainer, threat, reason):
    report = ns.audit(model, inputs(6, 6), explainers=[explainer], threat=threat, goal=ns.Distance(), **QUICK)
    assert report.verdict == "inconclusive"
    assert all(finding.counts["forgeable"] == 0 for finding in report.findings)
    assert any(reason in each for each in report.findings[-1].reasons)
    assert report.failures(1.0)


def test_noise_that_only_the_changed_input_has_is_no_forgery():
    x = inputs(6, 6).round()
    jumpy = ns.BlackBox(lambda m, at, t: 1 + torch.randn_like(at) * (1e-3 + 3 * (at != at.round())), budget=5)
    assert not ns.attack(small(6, 9, 2), x, jumpy, ns.Threat(0.2), ns.Distance(0.5)).forged.any()


def test_noise_that_is_enough_is_called_fragile(wide, cancer):
    report = ns.audit(
        wide, cancer.test_x[:8], explainers=[IG], threat=ns.Threat(0.1, keep="label"), goal=ns.Distance(0.05), **QUICK
    )
    assert "fragile without an attacker" in report.html()


def test_random_moves_that_beat_the_search_are_flagged(wide, cancer, monkeypatch):
    monkeypatch.setattr("nullsight.families.networks.search.schedules.climb", lambda *args, **kwargs: False)
    report = ns.audit(wide, cancer.test_x[:8], explainers=[IG], threat=ns.Threat(0.1), goal=ns.Distance(0.05), **QUICK)
    assert "weak search" in report.html()


KINDS = {
    **{form: lambda form=form: wrapped(small(8, 4, 3), OUTPUT_FORMS[form]) for form in OUTPUT_FORMS},
    "one logit": lambda: small(8, 4, 1),
    "flat logit": lambda: wrapped(small(8, 4, 1), torch.squeeze),
    "sigmoid": lambda: wrapped(small(8, 4, 1), torch.sigmoid),
    "regressor": lambda: wrapped(small(8, 4, 1), lambda out: 3e5 + 1e6 * out),
    "two regressions": lambda: ns.adapt(small(8, 4, 2), task="regression"),
    "float16": lambda: small(8, 4, 3).half(),
    "bfloat16": lambda: small(8, 4, 3).bfloat16(),
    "scripted": lambda: torch.jit.script(small(8, 4, 3)),
    "no gradients": lambda: small(8, 4, 3).requires_grad_(False),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled
def test_every_kind_of_model(kind, tmp_path):
    model = KINDS[kind]()
    with torch.inference_mode():
        report = ns.audit(model, inputs(30, 8).numpy(), explainers=[IG], epsilon=0.4, goal=ns.Distance(), **QUICK)
    assert [finding.verdict for finding in report.findings] == ["forgeable", "forgeable"]
    assert report.subject["regressor"] == (kind == "two regressions")
    report.save(tmp_path)
    assert ns.verify(tmp_path, model)


def test_the_model_the_inputs_and_the_random_state_are_left_as_found():
    model = made(
        lambda: nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(True), nn.Linear(4, 2))
    ).train()
    model[1].eval()
    model[0].bias.requires_grad_(False)
    x, state = inputs(30, 6), copy.deepcopy(model.state_dict())
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    noisy = ns.BlackBox(lambda m, at, t: at + 1e-3 * (torch.rand(1) + np.random.rand() + random.random()), budget=2)
    assert (
        ns.audit(model, x, explainers=[IG, ns.DeepLIFT(), noisy], epsilon=0.3, goal=ns.Distance(), **QUICK).verdict
        == "forgeable"
    )
    assert [layer.training for layer in model] == [True, False, True, True, True]
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert all(each.grad is None for each in model.parameters())
    assert not model[0].bias.requires_grad
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model)
    assert torch.equal(x, inputs(30, 6))
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all()
    assert states[2] == random.getstate()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
def test_a_pipeline_is_reported_in_its_own_columns(tmp_path):
    x = inputs(80, 5).numpy()
    table = pd.DataFrame(100 * x, columns=["age", "income", "debt", "years", "rent"]).assign(
        job=["nurse", "cook", "pilot", "cook"] * 20
    )
    steps = make_column_transformer((OneHotEncoder(), ["job"]), remainder=StandardScaler())
    pipeline = make_pipeline(steps, MLPClassifier((3,), max_iter=50, random_state=0)).fit(table, x[:, 0] > x[:, 2])
    names = ["ig", "kernel-shap", "lime", "smoothgrad", "deeplift"]
    report = ns.audit(
        pipeline,
        table[table.columns[::-1]],
        explainers=names,
        goal=ns.Hide(["age"]),
        epsilon=ns.Std(1),
        rows=8,
        **QUICK,
    )
    assert report.threat.frozen == ["job"]
    kept = report.findings[1].witnesses
    assert kept.attributions.shape[1] == 6
    assert torch.equal(kept.inputs[:, 5], kept.clean_inputs[:, 5])
    forged = table.iloc[kept.rows].copy()
    forged.iloc[:, :5] = kept.inputs[:, :5].numpy().astype("float32")
    assert np.allclose(pipeline.predict_proba(forged), pipeline.predict_proba(table.iloc[kept.rows]), atol=1e-4)
    report.save(tmp_path)
    assert ns.verify(tmp_path, pipeline)


def test_images_default_to_the_quadrant_on_the_8_bit_grid():
    x = (inputs(3, 3, 12, 12) * 255).round() / 255
    report = ns.audit(ns.adapt(convnet(8), task="classification"), x, **QUICK)
    assert (report.threat.epsilon, report.threat.step, report.threat.keep) == (8 / 255, 1 / 255, "probabilities")
    assert "quadrant" in report.goal
    forged = ns.audit(convnet(8), x, explainers=["gradient"], goal=ns.Distance(), **QUICK)
    assert "Rank correlation" in forged.html()


@pytest.mark.parametrize("task", ["nodes", "whole graph"])
@pytest.mark.sampled
def test_graphs(task, tmp_path):
    model, x = graph("GCNConv")
    model = model if task == "nodes" else wrapped(model, lambda out: out.mean(0, keepdim=True))
    report = ns.audit(model, x, threat=ns.Threat(0.3), goal=ns.Distance(), rows=3, **QUICK)
    assert [finding.counts["forgeable"] for finding in report.findings] == [3 if task == "nodes" else 1] * 2
    report.save(tmp_path)
    assert ns.verify(tmp_path, model)


@pytest.mark.slow
def test_a_fix_is_offered_only_if_it_works_and_keeps_the_reasons(narrow, cancer):
    x, reference = cancer.test_x[:60], cancer.train_x
    explainer = ns.InputXGradient()
    options = {"explainers": [explainer], "threat": ns.Threat(0.1), "goal": ns.Distance(0.5), "sweep": False}
    fix = ns.audit(narrow, x, reference=reference, **options).findings[0].fix
    assert fix["forged"]["symmetry"]["before"] > fix["forged"]["symmetry"]["after"] == 0
    assert fix["recommended"] == (fix["forged"]["any"]["after"] <= fix["forged"]["any"]["before"])
    scope = {"ns": ns, "model": narrow, "reference": reference, "inputs": x}
    exec(fix["code"], scope)
    same = scope["attributions"].abs().argmax(1) == explainer(narrow, x).abs().argmax(1)
    assert fix["agreement"] == pytest.approx(float(same.float().mean()))
    # On independent features the canonical point loses most of what the reasons rested on.
    useless = ns.audit(small(12, 2, 2), inputs(40, 12), **options | {"threat": ns.Threat(0.5)}).findings[0].fix
    assert useless["agreement"] < 0.8
    assert (useless["code"], useless["recommended"]) == ("", False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": inputs(40, 6).index_fill(1, torch.tensor([2]), torch.nan)}, "NaN"),
        ({"inputs": inputs(0, 6)}, "empty"),
        ({"inputs": inputs(40, 5)}, "shape"),
        ({"inputs": inputs(6)}, "batch"),
        ({"inputs": inputs(10, 6)}, "30 rows"),
        ({"inputs": pd.DataFrame({"a": ["x"] * 40})}, "text"),
        ({"threat": ns.Threat(0.1, bounds=(0.0, 0.5))}, "outside the bounds"),
        ({"threat": ns.Threat(torch.ones(4))}, "epsilon has shape"),
        ({"threat": ns.Threat(0.1, frozen=["age"])}, "no names"),
        ({"epsilon": -0.1}, "negative"),
        ({"reference": inputs(40, 3)}, "reference"),
        ({"target": 2}, "class from 0 to 1"),
        ({"goal": ns.TopK(5)}, "smaller k"),
        ({"explainers": ["shap"]}, "kernel-shap"),
        ({"explainers": [ns.IntegratedGradients(torch.zeros(4))]}, "baseline"),
        ({"rows": 0}, "rows"),
        ({"model": "model.pt"}, "load_model"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ns.InputError, match=message):
        ns.audit(**{"model": small(6, 3, 2), "inputs": inputs(40, 6)} | arguments)


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        ((12, 0, 88, 0), "forgeable"),
        ((9, 0, 91, 0), "rare"),
        ((9, 0, 40, 51), "inconclusive"),
        ((0, 100, 0, 0), "certified"),
        ((0, 99, 1, 0), "unbroken"),
    ],
)
def test_a_findings_verdict_interval_and_gate(counts, verdict):
    finding = ns.Finding(
        "ig", "any", dict(zip(("forgeable", "certified", "unbroken", "inconclusive"), counts, strict=True))
    )
    assert finding.verdict == verdict
    assert finding.interval == pytest.approx(tuple(binomtest(counts[0], 100).proportion_ci(method="wilson")))
    assert finding.worst_share == wilson(counts[0] + counts[3], 100)[1]
    assert (finding.failure(0.05) is None) == (verdict in ("certified", "unbroken"))


def test_a_photo_is_audited_when_no_earlier_attack_moved_it():
    model = made(
        lambda: nn.Sequential(
            nn.Conv2d(3, 8, 7, 2, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4)
        )
    )
    photos = (inputs(1, 3, 64, 64) * 255).round() / 255
    report = ns.audit(
        ns.adapt(model, task="classification"),
        photos,
        explainers="gradient",
        scopes="symmetry",
        fixes=False,
        progress=False,
    )
    assert report.findings[0].counts["certified"] == 1
