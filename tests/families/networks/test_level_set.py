"""The scope `any`. Every witness is checked again here, without the product's verifier."""

import captum.attr as captum
import numpy as np
import pandas as pd
import pytest
import shap
import torch
from lime.lime_tabular import LimeTabularExplainer
from PIL import Image
from torch import nn
from zoo import Custom, attention, convnet, graph, inputs, made, small, wrapped

import nullsight as ns

BOX = ns.Threat(0.1, bounds=(0.0, 1.0))
IG = ns.IntegratedGradients()


def change(explainer, model, x, changed):
    clean = explainer(model, x).flatten(1)
    return (explainer(model, changed).flatten(1) - clean).norm(dim=1) / clean.norm(dim=1)


def assert_valid(model, x, result, epsilon=0.1, tolerance=1e-4):
    assert (result.inputs.double() - x.double()).abs().max() <= epsilon
    assert torch.equal(result.inputs, result.inputs.clamp(0, 1))
    assert (model(result.inputs) - model(x)).abs().max() <= tolerance


@pytest.mark.parametrize(
    "name",
    [
        "gradient",
        "input-x-gradient",
        "ig",
        "deeplift",
        "gradient-shap",
        "smoothgrad",
        "c-lime",
        "occlusion",
        "kernel-shap",
        "lime",
        "path",
        "layer",
        "neuron",
    ],
)
@pytest.mark.sampled
def test_every_explainer_is_moved_with_the_logits_held(name, wide, cancer):
    x, background = cancer.test_x[:6], cancer.train_x[:100]
    explainer = {
        "gradient": ns.Gradient(),
        "input-x-gradient": ns.InputXGradient(),
        "ig": IG,
        "deeplift": ns.DeepLIFT(),
        "gradient-shap": ns.GradientSHAP(background),
        "smoothgrad": ns.SmoothGrad(0.02),
        "c-lime": ns.CLIME(0.02),
        "occlusion": ns.Occlusion(),
        "kernel-shap": ns.KernelSHAP(background[:8], 256),
        "lime": ns.LIME(background, 2000),
        "path": ns.PathMethod(lambda t, start, end: start + t**2 * (end - start)),
        "layer": ns.LayerConductance("1"),
        "neuron": ns.NeuronConductance("1", torch.ones(64)),
    }[name]
    result = ns.attack(wide, x, explainer, BOX, ns.Distance(0.1))
    assert_valid(wide, x, result)
    moved = change(explainer, wide, x, result.inputs)
    assert (moved[result.forged] >= 0.1).all()
    assert moved.median() >= 0.1


@pytest.mark.parametrize(
    "goal",
    [ns.TopK(1), ns.TopK(5, signed=True), ns.Hide([20, 27]), ns.Promote([3]), ns.Match(torch.zeros(30))],
    ids=str,
)
@pytest.mark.sampled
def test_the_wider_scope_and_the_larger_budget_are_never_weaker(goal, narrow, cancer):
    x = cancer.test_x[:8]
    inside = ns.attack(narrow, x, IG, BOX, goal, scope="symmetry")
    anywhere = ns.attack(narrow, x, IG, BOX, goal)
    larger = ns.attack(narrow, x, IG, ns.Threat(0.2, bounds=(0.0, 1.0)), goal)
    assert_valid(narrow, x, anywhere)
    assert (inside.forged <= anywhere.forged).all()
    assert (anywhere.forged <= larger.forged).all()
    assert inside.score.mean() <= anywhere.score.mean() < larger.score.mean()


def test_float64_logits_are_held_to_ten_digits():
    model, x = small(10, 32, 3).double(), inputs(8, 10).double()
    result = ns.attack(model, x, IG, BOX, ns.Distance(0.1))
    assert result.forged.all()
    assert_valid(model, x, result, tolerance=1e-10)


@pytest.mark.parametrize("classes", [1, 4, 200])
@pytest.mark.parametrize("keep", ["probabilities", "label"])
@pytest.mark.sampled
def test_the_looser_ways_to_keep_the_output(keep, classes):
    model, x = wrapped(small(300, 400, classes), lambda out: 20 * out), inputs(4, 300)
    result = ns.attack(model, x, ns.Gradient(), ns.Threat(0.1, bounds=(0.0, 1.0), keep=keep), ns.Distance())
    before, after = (torch.cat([0 * out, out], 1) if classes == 1 else out for out in (model(x), model(result.inputs)))
    assert result.forged.all()
    assert torch.equal(before.argmax(1), after.argmax(1))
    assert ((before.softmax(1) - after.softmax(1)).abs().max() <= 1e-3) == (keep == "probabilities")


@pytest.mark.parametrize(
    ("model", "explainer"),
    [
        (convnet(8, lambda: nn.ReLU(inplace=True)), ns.GradCAM(relu=False)),
        (convnet(8, nn.ReLU6), ns.Gradient(absolute=True)),
        (convnet(8, nn.PReLU), ns.Gradient()),
        (attention(), ns.Gradient()),
    ],
    ids=["grad-cam", "relu6", "prelu", "attention"],
)
@pytest.mark.sampled
def test_forged_images_survive_being_saved(model, explainer, tmp_path):
    x = (inputs(2, 3, 12, 12) * 255).round() / 255
    result = ns.attack(model, x, explainer, ns.Threat(16 / 255, bounds=(0.0, 1.0), step=1 / 255), ns.Distance(0.05))
    assert result.forged.all()
    Image.fromarray((result.inputs[0] * 255).round().byte().permute(1, 2, 0).numpy()).save(tmp_path / "a.png")
    back = torch.tensor(np.array(Image.open(tmp_path / "a.png"))).permute(2, 0, 1)[None] / 255
    assert torch.equal(back, result.inputs[:1])
    assert (back - x[:1]).abs().max() < 16.01 / 255
    assert (model(back).softmax(1) - model(x[:1]).softmax(1)).abs().max() <= 1e-3


@pytest.mark.parametrize("whole", [5, 12])
@pytest.mark.sampled
def test_whole_numbers_and_one_hot_groups_survive_a_csv(whole, tmp_path):
    values = inputs(30, 12) * 100
    values[:, :whole] = values[:, :whole].round()
    x = torch.cat([values, torch.eye(3).repeat(10, 1)], 1)
    model = Custom(lambda m, at: 10 * m.inner(at / 50 - 1), inner=small(15, 40, 2))
    step = torch.tensor([1.0] * whole + [0.0] * (12 - whole) + [1.0] * 3)
    result = ns.attack(model, x, IG, ns.Threat(10, step=step), ns.Distance(0.1))
    pd.DataFrame(result.inputs.double()).to_csv(tmp_path / "a.csv", index=False)
    back = torch.tensor(pd.read_csv(tmp_path / "a.csv").to_numpy()).float()
    assert result.forged.all()
    assert torch.equal(back[:, :whole], back[:, :whole].round())
    assert torch.equal(back[:, 12:], x[:, 12:])
    assert (model(back).softmax(1) - model(x).softmax(1)).abs().max() <= 1e-3


def test_a_later_layers_symmetry_is_realised_by_a_real_input(monkeypatch):
    monkeypatch.setattr("nullsight.families.networks.search.schedules.climb", lambda *args, **kwargs: False)
    model, x = (
        made(lambda: nn.Sequential(nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 4), nn.Tanh(), nn.Linear(4, 2))),
        inputs(4, 20),
    )
    result = ns.attack(model, x, ns.LayerConductance("1"), BOX, ns.Distance(0.1))
    assert set(result.sources) == {"later layer's symmetry"}
    assert result.forged.all()
    assert (model[:3](result.inputs) - model[:3](x)).abs().max() < 1e-5


def test_a_nodes_gradient_is_moved():
    model, x = graph("GCNConv")
    result = ns.attack(model, x, ns.Gradient(), ns.Threat(0.2), ns.Distance(), target=(3, None))
    assert result.forged.all()
    assert (model(result.inputs) - model(x))[3].abs().max() <= 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_opaque_function_is_moved_nearly_as_far_as_its_twin(wide, cancer):
    x = cancer.test_x[:6]
    opaque = ns.BlackBox(lambda model, at, target: captum.IntegratedGradients(model).attribute(at, target=target))
    assert (
        ns.attack(wide, x, opaque, BOX, ns.Distance()).score.mean()
        > 0.95 * ns.attack(wide, x, IG, BOX, ns.Distance()).score.mean()
    )


def test_queries_move_an_explainer_that_resembles_nothing(wide, cancer):
    x, calls = cancer.test_x[:4], []
    odd = ns.BlackBox(lambda model, at, target: calls.append(len(at)) or (9 * at.flip(1)).sin(), budget=40)
    result = ns.attack(wide, x, odd, BOX, ns.Distance())
    assert_valid(wide, x, result)
    assert result.forged.all()
    assert sum(calls) <= 4 * (40 + 50)


@pytest.mark.parametrize("library", ["captum", "shap", "lime"])
@pytest.mark.sampled
def test_the_users_own_object_is_the_judge(library, narrow, cancer):
    x, background = cancer.test_x[:1], cancer.train_x[:60].numpy()

    def predict(rows):
        return narrow(torch.tensor(rows).float()).softmax(1).detach().numpy()

    theirs = {
        "captum": lambda: ns.adopt(captum.DeepLift(narrow), baselines=0.3),
        "shap": lambda: ns.adopt(shap.KernelExplainer(predict, background[:4]), nsamples=300),
        "lime": lambda: ns.adopt(LimeTabularExplainer(background, random_state=1), num_samples=600),
    }[library]()
    result = ns.attack(narrow, x, theirs, ns.Threat(0.2, bounds=(0.0, 1.0)), ns.Distance(), scope="symmetry")
    assert result.score.min() > 1
    assert torch.allclose(result.attributions, theirs(narrow, result.inputs), atol=1e-5)


@pytest.mark.parametrize(
    "method",
    [ns.Ghorbani(steps=20), ns.Ghorbani("mass-centre", 20), ns.Ghorbani("region", 20), ns.Dombrowski(60)],
    ids=lambda m: m.name,
)
def test_published_attacks_work_when_only_the_label_is_kept(method):
    model, x = convnet(8), inputs(3, 3, 12, 12)
    result = ns.attack(
        model, x, ns.Gradient(), ns.Threat(0.2, bounds=(0.0, 1.0), keep="label"), ns.Region(), method=method
    )
    assert result.score.mean() > 0.05
    assert method.name in result.sources
    assert not ns.attack(
        model, x, ns.Gradient(), ns.Threat(0.2, tolerance=1e-7), ns.Region(), method=method
    ).forged.any()


def test_a_time_budget_stops_the_search(wide, cancer):
    result = ns.attack(wide, cancer.test_x[:4], IG, BOX, ns.Distance(), time_budget=0)
    assert torch.equal(result.inputs, cancer.test_x[:4])
    assert all("time budget" in reason for reason in result.reasons)
