"""Every job with the model on CUDA and the inputs on the CPU. Without a GPU, on a stand-in for one."""

import copy
from contextlib import nullcontext

import pandas as pd
import pytest
import torch
from pretend_cuda import pretend_cuda
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn
from zoo import attention, convnet, graph, inputs, made, relative, small

import nullsight as ns

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("quick_proofs")]
gpu = nullcontext if torch.cuda.is_available() else pretend_cuda
IG, MODEL, X = ns.IntegratedGradients(), small(8, 4, 3), inputs(40, 8)
QUICK = {"sweep": False, "fixes": False}


def moved(model):
    return copy.deepcopy(model).cuda()


def test_mixed_devices_are_noticed():
    with gpu():
        there = X.cuda()
        assert (there + 1).is_cuda
        assert there.new_zeros(3).is_cuda
        for mistake in (lambda: there + X, there.numpy, lambda: X[there > 0], lambda: MODEL(there)):
            with pytest.raises((RuntimeError, TypeError, IndexError)):
                mistake()


@pytest.mark.parametrize(
    "name",
    [
        "ig",
        "gradient",
        "input-x-gradient",
        "deeplift",
        "gradient-shap",
        "smoothgrad",
        "kernel-shap",
        "occlusion",
        "lime",
        "c-lime",
    ],
)
@pytest.mark.sampled
def test_witnesses_from_the_gpu_replay_on_the_cpu(name, tmp_path):
    with gpu():
        options = {} if name == "ig" else QUICK
        report = ns.audit(moved(MODEL), X, explainers=[name], epsilon=0.3, goal=ns.Distance(), rows=8, **options)
        report.save(tmp_path)
        assert ns.verify(tmp_path, moved(MODEL))
    assert report.provenance["device"] == "cuda:0"
    assert report.findings[-1].counts["forgeable"] > 0
    assert ns.verify(tmp_path, MODEL)


def foreign(model, x, target):
    return ns.InputXGradient()(model, x, target).cpu().numpy()


@pytest.mark.parametrize(
    ("explainer", "goal"),
    [
        (IG, ns.TopK(1)),
        (IG, ns.TopK(2, signed=True)),
        (ns.IntegratedGradients(X[4:8]), ns.Hide([0, 1])),
        (ns.PathMethod(), ns.Promote([2])),
        (ns.NeuronConductance("0", torch.ones(4)), ns.Match(X[:4])),
        (ns.LayerConductance("1"), ns.Distance()),
        (ns.LIME(X, 200, features=3, discretize=False), ns.Distance()),
        (ns.SmoothGrad(covariance=torch.eye(8)), ns.Distance()),
        (ns.BlackBox(foreign, budget=20), ns.Distance()),
    ],
)
@pytest.mark.sampled
def test_every_goal_and_other_explainers(explainer, goal):
    with gpu():
        result = ns.attack(moved(MODEL), X[:4], explainer, ns.Threat(0.3, bounds=(0, 1), frozen=[7]), goal)
        assert result.inputs.is_cuda
        assert (MODEL(result.inputs.cpu()) - MODEL(X[:4])).abs().max() < 1e-4
        assert not torch.equal(result.inputs.cpu(), X[:4])


@pytest.mark.parametrize("method", [ns.Ghorbani("mass-centre", 3), ns.Dombrowski(3)])
def test_published_attacks(method):
    with gpu():
        result = ns.attack(moved(MODEL), X[:4], IG, ns.Threat(0.1, keep="label"), ns.TopK(2), method=method)
        assert not torch.equal(result.inputs.cpu(), X[:4])


@pytest.mark.slow
def test_a_pipeline_with_categories_and_whole_numbers(tmp_path):
    table = pd.DataFrame(X.numpy()).add_prefix("c").assign(kind=list("ab" * 20), count=range(40))
    encode = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    pipeline = make_pipeline(encode, MLPClassifier([4], max_iter=20, random_state=0)).fit(table, table.c0 > 0.5)
    model = ns.adapt(pipeline)
    with gpu():
        ns.audit(moved(model), table, epsilon=ns.Std(1.0), goal=ns.Distance(), rows=4, **QUICK).save(tmp_path)
    assert ns.load_report(tmp_path).verdict == "forgeable"
    assert ns.verify(tmp_path, pipeline)


def photo_model():
    layers = nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 30)
    return nn.Sequential(*layers)


@pytest.mark.parametrize(("build", "side"), [(convnet, 12), (attention, 12), (lambda: made(photo_model), 40)])
@pytest.mark.sampled
def test_images_are_verified_in_full_precision_and_the_setting_is_restored(build, side, tmp_path):
    model, before = build(), torch.backends.cudnn.conv.fp32_precision
    x = (255 * inputs(2, 3, side, side)).round() / 255
    with gpu():
        assert relative(IG(moved(model), x).cpu(), IG(model, x)) < 1e-4
        report = ns.audit(moved(model), x, explainers=[IG, "grad-cam"], goal=ns.Distance(0.02), **QUICK)
        report.save(tmp_path)
        assert ns.audit(moved(model), x[:1], explainers=["gradient"], scopes=["any"], **QUICK).findings
    assert any(finding.counts["forgeable"] for finding in report.findings)
    assert ns.verify(tmp_path, model)
    assert torch.backends.cudnn.conv.fp32_precision == before


def test_a_graph(tmp_path):
    model, x = graph("GCNConv")
    with gpu():
        options = {"threat": ns.Threat(0.3), "goal": ns.Distance(), "target": ([4], None)}
        ns.audit(moved(model), x, **options, **QUICK).save(tmp_path)
    assert ns.load_report(tmp_path).findings[-1].counts["forgeable"]
    assert ns.verify(tmp_path, model)


def test_the_group_and_the_defences(tmp_path):
    def everything(model):
        symmetry, threat = ns.symmetry(model, X), ns.Threat(0.02)
        ns.harden(IG, model, X, frozen=[0], method="canonical").save(tmp_path / "fix")
        return [
            symmetry.translate(X, 0.1, bounds=(0, 1)),
            symmetry.rotate(X, 0.1),
            symmetry.rotation(X[0], X[1]).exp(0.3)(X),
            ns.certify(model, X, IG, threat).upper,
            ns.certify(model, X[:4], IG, threat, scope="any").radius(1),
            ns.certify(model, X[:4], ns.SmoothGrad(), threat, scope="any").lower,
            torch.as_tensor(ns.lipschitz(model, X).ig_change(0.1)),
            ns.load_hardened(tmp_path / "fix", IG)(model, X),
            ns.harden(IG, model, X, method="smooth")(model, X),
            ns.detector(model, inputs(90, 8))(X),
        ]

    with gpu():
        found = [each.cpu() for each in everything(moved(MODEL))]
    assert max(map(relative, found, everything(MODEL), strict=False)) < 1e-2


@pytest.mark.parametrize("probe", ["ridge", "sgd", "mean"])
@pytest.mark.slow
def test_concepts(probe, world, tmp_path):
    arguments = world.images, 1, world.tokens, world.pool
    expected = ns.tcav(world.model, *arguments, layers="middle", runs=10, probe=probe)["middle"]
    with gpu():
        model = moved(world.model)
        found = ns.tcav(model, *arguments, layers="middle", runs=10, probe=probe)["middle"]
        if probe == "ridge":
            report = ns.audit_concepts(model, world.images, 1, {"a": world.tokens}, world.pool, layers="middle")
            report.save(tmp_path)
            assert report.verdict == "forgeable"
            pushed = ns.push_tokens(model, world.tokens, layer="middle", toward=world.pool, steps=2)
            assert len(ns.screen_tokens(model, pushed, layer="middle")) == len(pushed)
    assert found.magnitude == pytest.approx(expected.magnitude, rel=1e-2)
