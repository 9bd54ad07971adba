"""Explainers that work behind a network's first layer, against Captum and shap, on plain and on awkward networks."""

import captum.attr as captum
import pandas as pd
import pytest
import shap
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.nn import functional as F
from zoo import Custom, inputs, made, relative, small

import nullsight as ns
from nullsight.core.models.opening import open_model
from nullsight.explainers.prefix import AffinePrefix, affine_prefix
from nullsight.families.networks.passes.dispatch import Watch
from nullsight.families.networks.search.smoothing import curved


def custom(function):
    norm = nn.BatchNorm1d(8)
    norm.running_var += 3
    return Custom(function, a=nn.Linear(6, 8), b=nn.Linear(8, 8, bias=False), c=nn.Linear(8, 3), norm=norm)


def scaled():
    norm = nn.BatchNorm1d(6)
    norm.running_mean, norm.running_var = inputs(6), 0.1 + inputs(6, seed=2)
    return nn.Sequential(norm, nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 3))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view(x.shape)

    @staticmethod
    def backward(ctx, slope):
        return -slope


def unseen(h):
    with torch._C.DisableTorchFunction():
        return h.mul_(2)


def hook_on_gradient(h):
    h.register_hook(lambda slope: slope.clamp_min(0))
    return h


PERCEPTRONS = {
    "deep": lambda: small(6, 8, 8, 5, 3),
    "one logit": lambda: small(6, 8, 1),
    "scaled": scaled,
    "class": lambda: custom(lambda m, x: m.c(F.dropout(m.b(F.relu(m.a(x.view(len(x), -1)))).relu_(), training=False))),
}
LOOKALIKES = {
    "skip": lambda m, x: m.c(m.b(h := m.a(x).relu()).relu() + h),
    "unused relu": lambda m, x: m.c(((h := m.a(x)).relu(), h)[1]),
    "two linear layers": lambda m, x: m.c(m.b(m.a(x).relu())),
    "last relu": lambda m, x: m.c(m.a(x).relu()).relu(),
    "leaky": lambda m, x: m.c(F.leaky_relu(m.a(x))),
    "lone row apart": lambda m, x: m.c((m.norm(m.a(x)) if len(x) > 1 else m.a(x)).relu()),
    "own backward": lambda m, x: m.c(Reversed.apply(m.a(x).relu())),
    "hook on gradient": lambda m, x: m.c(hook_on_gradient(h) if (h := m.a(x).relu()).requires_grad else h),
    "unseen write": lambda m, x: m.c(unseen(m.a(x)).relu()),
    "computed weight": lambda m, x: F.linear(m.a(x).relu(), m.c.weight * 2, m.c.bias),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_model_that_does_anything_more_is_explained_as_captum_does(name):
    model, x = made(lambda: custom(LOOKALIKES[name])), 4 * inputs(5, 6) - 2
    expected = captum.IntegratedGradients(model).attribute(x, target=1)
    assert torch.allclose(ns.IntegratedGradients()(model, x, 1), expected, atol=1e-5)


def broadcast(weight, bias):
    model = Custom(
        lambda m, x: F.linear(m.a(x.flatten(1)).relu(), m.weight, m.bias).view(len(x), -1), a=nn.Linear(6, 8)
    )
    model.weight, model.bias = (
        nn.Parameter(torch.randn(weight)),
        None if bias is None else nn.Parameter(torch.randn(bias)),
    )
    return model


UNUSUAL = {
    "a vector of weights": lambda: broadcast((8,), None),
    "one bias for all": lambda: broadcast((3, 8), ()),
    "a row of biases": lambda: broadcast((3, 8), (1, 3)),
    "partly flattened": lambda: nn.Sequential(nn.Flatten(1, 2), small(3, 4, 2), nn.Flatten(), nn.Linear(4, 3)),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_a_linear_layer_that_broadcasts_is_explained(name):
    model, x = made(UNUSUAL[name]), 4 * inputs(5, 1, 2, 3) - 2
    expected = captum.IntegratedGradients(model).attribute(x, target=0)
    assert relative(ns.IntegratedGradients()(model, x, 0), expected) < 1e-4
    out = model(x)[:, 0]
    assert relative(ns.KernelSHAP(x)(model, x, 0).flatten(1).sum(1), out - out.mean()) < 1e-4


def test_a_hook_on_every_module_is_run():
    model, x = made(PERCEPTRONS["deep"]), 4 * inputs(5, 6) - 2
    with nn.modules.module.register_module_forward_hook(lambda _, __, out: 2 * out):
        expected = captum.IntegratedGradients(model).attribute(x, target=1)
        assert relative(ns.IntegratedGradients()(model, x, 1), expected) < 1e-4


@pytest.mark.parametrize(("widths", "rows"), [((6, 512, 3), 1500), ((12, 2, 512, 3), 40), ((200, 512, 3), 200)])
def test_kernel_shap_needs_little_memory_for_a_wide_network(widths, rows):
    model, x, largest = made(lambda: small(*widths)), inputs(rows, widths[0]), []

    def measured(operation, args, kwargs):
        result = operation(*args, **kwargs)
        largest.append(getattr(result, "nbytes", 0))
        return result

    with Watch(measured):
        ns.KernelSHAP(x, samples=2048 if widths[1] == 2 else 64 + 2 * widths[0])(model, x[:1])
    assert max(largest) <= 2**26


@pytest.mark.parametrize("output", ["logit", "probability"])
@pytest.mark.parametrize("name", PERCEPTRONS)
def test_slopes_and_their_smoothed_derivatives_are_autograds(name, output):
    model, x = made(PERCEPTRONS[name]).double(), (4 * inputs(5, 6).double() - 2).requires_grad_()
    with open_model(model, x) as (network, _):
        quick, plain, target = affine_prefix(network, x), AffinePrefix(network), torch.arange(5) % network.task.classes
        assert quick.matrix is not None
        for softplus in (False, True):
            with curved(0.2, softplus=softplus):
                found = quick.pull_back(x, quick.slopes(quick.head(x)[None], target, output)[0])
                expected = plain.slopes(x[None], target, output)[0]
            assert relative(found, expected) < 1e-9
            with curved(0.2, softplus=softplus), torch.no_grad():
                alone = quick.pull_back(x, quick.slopes(quick.head(x)[None], target, output)[0])
            assert relative(alone, expected) < 1e-9
            bends = [torch.autograd.grad(each.square().sum(), x)[0] for each in (found, expected)]
            assert bends[1].any()
            assert relative(*bends) < 1e-9


@pytest.mark.parametrize("output", ["logit", "probability"])
@pytest.mark.parametrize("name", PERCEPTRONS)
def test_kernel_shap_is_shaps_however_the_passes_are_split(name, output, monkeypatch):
    model, x = made(PERCEPTRONS[name]).double(), 4 * inputs(16, 6).double() - 2

    @torch.no_grad()
    def predict(rows):
        logits = model(torch.as_tensor(rows))
        return (logits if output == "logit" else logits.softmax(1) if name != "one logit" else logits.sigmoid())[:, -1]

    peer = shap.KernelExplainer(lambda rows: predict(rows).numpy(), x[:9].numpy())
    expected = torch.from_numpy(peer.shap_values(x[9:].numpy(), l1_reg=False, silent=True))
    for cache in (2**21, 2**17, 2**8):
        monkeypatch.setattr("nullsight.families.networks.prefix._CACHED_BYTES", cache)
        found = ns.KernelSHAP(x[:9], output=output)(model, x[9:], 1 if name == "one logit" else 2)
        assert relative(found, expected) < 1e-9


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("final", [MLPClassifier((8, 4), max_iter=30, random_state=0), LogisticRegression()], ids=str)
def test_a_pipelines_preprocessing_joins_the_head(final):
    rows = pd.DataFrame(1000 + 50 * inputs(60, 3).double().numpy(), columns=["a", "b", "c"])
    rows = rows.assign(a=rows.a.where(rows.index % 7 > 0), kind=[*"xyz"] * 20)
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    fitted = make_pipeline(make_column_transformer((numbers, [*"abc"]), (OneHotEncoder(), ["kind"])), final)
    fitted.fit(rows, rows.b > 1025)
    with open_model(fitted, rows) as (network, x):
        assert affine_prefix(network.body, network.encoder(x)).matrix is not None
    twin, asked = [
        ns.KernelSHAP(rows[:8], output="probability")(model, rows[5:9], 1)
        for model in (fitted, lambda table: fitted.predict_proba(table))
    ]
    assert relative(twin, asked) < 1e-9
