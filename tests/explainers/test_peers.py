"""Every explainer against Captum, shap or lime."""

import captum.attr as captum
import numpy as np
import pytest
import shap
import torch
from lime.lime_tabular import LimeTabularExplainer
from torch import nn
from zoo import OUTPUT_FORMS, Custom, convnet, graph, inputs, made, relative, small, wrapped

import nullsight as ns
from nullsight.core.models import model as network

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PAIRS = {
    "gradient": (lambda m: ns.Gradient(), lambda f, m, x, t: captum.Saliency(f).attribute(x, t, abs=False)),
    "saliency": (lambda m: ns.Gradient(absolute=True), lambda f, m, x, t: captum.Saliency(f).attribute(x, t)),
    "input x gradient": (lambda m: ns.InputXGradient(), lambda f, m, x, t: captum.InputXGradient(f).attribute(x, t)),
    "ig": (
        lambda m: ns.IntegratedGradients(0.2, 17),
        lambda f, m, x, t: captum.IntegratedGradients(f).attribute(x, 0.2, t, n_steps=17),
    ),
    "straight path": (
        lambda m: ns.PathMethod(),
        lambda f, m, x, t: captum.IntegratedGradients(f).attribute(x, target=t),
    ),
    "layer conductance": (
        lambda m: ns.LayerConductance("1"),
        lambda f, m, x, t: captum.LayerConductance(f, m[1]).attribute(x, target=t),
    ),
    "neuron conductance": (
        lambda m: ns.NeuronConductance("2", 3 if isinstance(m[0], nn.Linear) else (0, 3, 3)),
        lambda f, m, x, t: captum.NeuronConductance(f, m[2]).attribute(
            x, 3 if x.dim() == 2 else (0, 3, 3), target=t, method="gausslegendre"
        ),
    ),
    "occlusion": (
        lambda m: (
            ns.Occlusion((3,), 0.3, stride=2)
            if isinstance(m[0], nn.Linear)
            else ns.Occlusion((3, 5, 5), 0.3, stride=(3, 3, 3))
        ),
        lambda f, m, x, t: captum.Occlusion(f).attribute(
            x, *(((3,), 2) if x.dim() == 2 else ((3, 5, 5), (3, 3, 3))), 0.3, t
        ),
    ),
}
MODELS = {"mlp": lambda: (small(10, 6, 8, 4), inputs(7, 10)), "cnn": lambda: (convnet(4), inputs(3, 3, 12, 12))}


@pytest.mark.parametrize("output", ["logit", "probability"])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", PAIRS)
def test_equals_captum(name, kind, output):
    model, x = (each.double() for each in MODELS[kind]())
    ours, theirs = PAIRS[name]
    target = torch.arange(len(x)) % 4
    forward = model if output == "logit" else lambda at: model(at).softmax(1)
    explainer = ours(model)
    found = type(explainer)(**vars(explainer) | {"output": output})(model, x, target)
    assert relative(found, theirs(forward, model, x, target)) < 1e-5


@pytest.mark.parametrize("name", [*PAIRS, "smoothgrad", "gradient shap", "kernel shap", "c-lime"])
def test_small_passes_give_the_same_result(name, monkeypatch):
    model, x = (each.double() for each in MODELS["mlp"]())
    others = {
        "smoothgrad": ns.SmoothGrad(),
        "gradient shap": ns.GradientSHAP(x),
        "kernel shap": ns.KernelSHAP(x, 64),
        "c-lime": ns.CLIME(samples=40),
    }
    explainer = others[name] if name in others else PAIRS[name][0](model)
    whole, sizes = explainer(model, x, 1), []
    monkeypatch.setattr(network, "_VALUES_PER_PASS", 8 * 128)
    model[-1].register_forward_hook(lambda _, args, out: sizes.append(len(out)))
    assert relative(explainer(model, x, 1), whole) < 1e-10
    assert max(sizes) <= 8


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.Softplus])
def test_deeplift_equals_captum(activation):
    model, x, baseline = (
        convnet(4, activation).double(),
        inputs(3, 3, 12, 12).double(),
        inputs(1, 3, 12, 12, seed=4).double(),
    )
    # Where two nonlinear modules touch, Captum's hooks drop one rule and its result is no longer complete.
    model.insert(4, Custom(lambda _, at: at.clone()))
    assert relative(ns.DeepLIFT(baseline)(model, x, 2), captum.DeepLift(model).attribute(x, baseline, 2)) < 1e-6


@pytest.mark.parametrize("output", ["logit", "probability"])
def test_deeplift_is_complete_with_reused_functional_and_in_place_activations(output):
    def forward(m, x):
        return m.c(m.act(m.b(torch.tanh(m.act(m.a(x))))).relu_())

    model = made(
        lambda: Custom(forward, a=nn.Linear(6, 9), b=nn.Linear(9, 9), c=nn.Linear(9, 2), act=nn.LeakyReLU(0.2, True))
    )
    x = 4 * inputs(5, 6)
    value = (lambda at: model(at)[:, 1]) if output == "logit" else (lambda at: model(at).softmax(1)[:, 1])
    assert torch.allclose(ns.DeepLIFT(output=output)(model, x, 1).sum(1), value(x) - value(0 * x), atol=1e-5)


def test_grad_cam_equals_captum():
    model, x = MODELS["cnn"]()
    theirs = captum.LayerGradCam(model, model[3]).attribute(x, 1)
    assert relative(ns.GradCAM("3", relu=False, upsample=False)(model, x, 1), theirs) < 1e-5
    shown = captum.LayerAttribution.interpolate(theirs, (12, 12), "bilinear").expand_as(x)
    assert relative(ns.GradCAM(relu=False)(model, x, 1), shown) < 1e-5


def test_sampled_gradients_agree_with_captum_in_the_limit():
    model, x = small(10, 6, 8, 4), inputs(2, 10)
    background = inputs(5, 10, seed=3)
    torch.manual_seed(0)
    np.random.seed(0)
    tunnel = captum.NoiseTunnel(captum.Saliency(model)).attribute(x, nt_samples=6000, stdevs=0.7, target=1, abs=False)
    assert relative(ns.SmoothGrad(0.7, 6000)(model, x, 1), tunnel) < 0.05
    assert relative(ns.Gradient()(model, x, 1), tunnel) > 0.1
    expected = captum.GradientShap(model).attribute(x, background, n_samples=6000, target=1)
    assert relative(ns.GradientSHAP(background, 6000)(model, x, 1), expected) < 0.05


def test_smoothgrad_with_a_covariance_and_a_direction():
    """For F = Σ(xᵢxⱼ)², the mean gradient under noise depends on the covariance in a known way."""
    model, x = Custom(lambda m, at: (at[:, :1] * at[:, 1:]).square()), torch.tensor([[1.0, 2.0]])
    covariance = torch.tensor([[0.5, 0.4], [0.4, 1.0]])
    expected = 2 * torch.tensor([[1 * (4 + 1.0) + 2 * 2 * 0.4, 2 * (1 + 0.5) + 2 * 1 * 0.4]])
    assert relative(ns.SmoothGrad(samples=200_000, covariance=covariance)(model, x, 0), expected) < 0.01
    along = ns.SmoothGrad(samples=200_000, covariance=covariance, directions=[3.0, 4.0])(model, x, 0)
    assert relative(along, expected @ torch.tensor([[0.6], [0.8]])) < 0.01


def shap_values(model, x, background, samples):
    explainer = shap.KernelExplainer(
        lambda rows: model(torch.tensor(rows).float()).detach().numpy()[:, 1], background.numpy()
    )
    np.random.seed(0)
    return explainer.shap_values(x.numpy(), nsamples=samples, l1_reg=False, silent=True)


@pytest.mark.parametrize("features", [1, 2, 7, 8])
def test_kernel_shap_is_exact_when_it_can_list_every_coalition(features):
    model, x, background = small(features, 16, 8, 2), 3 * inputs(4, features), 3 * inputs(5, features, seed=2)
    assert relative(ns.KernelSHAP(background)(model, x, 1), shap_values(model, x, background, 2048)) < 1e-4


def test_sampled_kernel_shap_is_as_near_the_truth_as_shap(narrow, cancer):
    x, background = cancer.test_x[:3], cancer.train_x[:10]
    truth = ns.KernelSHAP(background, 60_000, seed=1)(narrow, x, 1)
    theirs = relative(shap_values(narrow, x, background, 2048), truth)
    assert theirs < 0.05
    assert relative(ns.KernelSHAP(background)(narrow, x, 1), truth) < 1.5 * theirs


@pytest.mark.parametrize("features", [3, 7, 10])
@pytest.mark.parametrize("discretize", [True, False])
def test_lime_equals_the_package(discretize, features):
    model, x, background = small(10, 16, 2), 6 * inputs(1, 10), 6 * inputs(200, 10, seed=2)
    theirs = LimeTabularExplainer(background.numpy(), discretize_continuous=discretize, random_state=0)
    seen, fit = [], theirs.base.explain_instance_with_data
    theirs.base.explain_instance_with_data = lambda *args, **kwargs: seen.append(args) or fit(*args, **kwargs)
    found = theirs.explain_instance(
        x[0].numpy(),
        lambda rows: model(torch.tensor(rows).float()).softmax(1).detach().numpy(),
        num_features=features,
        num_samples=30_000,
    )
    expected = torch.zeros(10).double()
    for feature, weight in found.local_exp[1]:
        expected[feature] = weight
    ours = ns.LIME(background, 30_000, features=features, discretize=discretize)
    # On the package's own samples the fit is the same; with our samples it is the same up to sampling.
    assert relative(ours.fit(torch.tensor(seen[0][0]), torch.tensor(seen[0][1][:, 1])), expected) < 1e-4
    if features == 10:
        assert relative(ours(model, x, 1)[0], expected) < 0.08


def test_path_methods_are_complete_on_any_path_and_in_any_basis():
    model, x = (
        made(lambda: nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))).double(),
        3 * inputs(4, 5).double(),
    )
    basis = torch.linalg.qr(inputs(5, 5).double()).Q
    bent = ns.PathMethod(lambda t, start, end: start + t ** torch.arange(1, 6) * (end - start), directions=basis)
    found = bent(model, x, 0)
    assert torch.allclose(found.sum(1), model(x)[:, 0] - model(0 * x)[:, 0])
    assert relative(found, ns.PathMethod(directions=basis)(model, x, 0)) > 0.01


@pytest.mark.parametrize("form", OUTPUT_FORMS)
@pytest.mark.parametrize("output", ["logit", "probability"])
def test_the_form_of_the_output_does_not_matter(form, output):
    model, x, explainer = small(10, 6, 4), 300 * inputs(5, 10), ns.IntegratedGradients(output=output)
    assert relative(explainer(wrapped(model, OUTPUT_FORMS[form]), x), explainer(model, x)) < 1e-5


def test_integration_after_the_first_layer_is_not_used_where_it_would_be_wrong():
    x = inputs(5, 6) + 1
    models = [
        Custom(lambda m, at: m.a(at.clamp(min=0.5)), a=small(6, 4, 2)),
        Custom(lambda m, at: m.a(at) + at[:, :2] ** 2, a=small(6, 4, 2)),
        Custom(lambda m, at: m.a(at).view(at.size(0), -1), a=small(6, 4, 2)),
        Custom(lambda m, at: m.a(at) * m.a(at.flip(1)), a=small(6, 4, 2)),
    ]
    for model in models:
        assert (
            relative(ns.IntegratedGradients()(model, x, 1), captum.IntegratedGradients(model).attribute(x, target=1))
            < 1e-5
        )


@pytest.mark.parametrize("layer", ["GCNConv", "GATConv", "SAGEConv"])
def test_a_node_of_a_graph(layer):
    model, x = graph(layer)
    batched = captum.IntegratedGradients(lambda graphs: torch.stack([model(each)[4] for each in graphs]))
    assert relative(ns.IntegratedGradients()(model, x, (4, 2)), batched.attribute(x[None], target=2)[0]) < 1e-5
