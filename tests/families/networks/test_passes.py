"""The ways in which a model is cut after its first layer, and models that make a pass difficult."""

import captum.attr as captum
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from zoo import Custom, inputs, made, relative, small

import nullsight as ns
from nullsight.core.models.opening import open_model
from nullsight.explainers.prefix import affine_prefix


def photo_model(kernel=7, stride=2, padding=3):
    model = made(
        lambda: nn.Sequential(
            nn.Conv2d(3, 16, kernel, stride, padding),
            nn.BatchNorm2d(16),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.Conv2d(16, 4, 3),
            nn.Tanh(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(16, 3),
        )
    )
    model[1].running_var, model[1].weight.data = 0.5 + inputs(16), inputs(16, seed=2) - 0.3
    return model


def hooked(place):
    model = nn.Sequential(nn.Sequential(nn.Identity(), nn.Linear(6, 4)), nn.ReLU(), nn.Linear(4, 2))
    model.get_submodule(place).register_forward_hook(lambda _, args, out: out * args[0].square().sum(1, keepdim=True))
    return model


def shared():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.Tanh(), layer)


SEQUENCES = {
    "plain": lambda: small(6, 4, 2),
    "one layer": lambda: nn.Sequential(nn.Linear(6, 2)),
    "normalised": lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(6), nn.Dropout(), small(6, 4, 2)),
    "in place": lambda: nn.Sequential(nn.Linear(6, 4), nn.SiLU(inplace=True), nn.Linear(4, 2)),
    "nonlinear first": lambda: nn.Sequential(nn.LayerNorm(6), small(6, 4, 2)),
    "shared layer": shared,
    **{f"hook on {place!r}": lambda place=place: hooked(place) for place in ("", "0", "0.0", "0.1", "2")},
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_is_cut_only_where_that_changes_nothing(name):
    model, x = made(SEQUENCES[name]), 3 * inputs(5, 6)
    expected = captum.IntegratedGradients(model).attribute(x, target=1)
    assert relative(ns.IntegratedGradients()(model, x, 1), expected) < 1e-5
    with open_model(model, x) as (network, _):
        parts = affine_prefix(network, x)
        assert relative(parts.tail(parts.head(x)), model(x)) < 1e-5


@pytest.mark.parametrize("explainer", [ns.Gradient(), ns.Occlusion(), ns.KernelSHAP(), ns.LIME(inputs(9, 6))])
def test_a_faulty_model_or_target_is_named_though_no_pass_is_spent_on_checking(explainer):
    model, x = small(6, 4, 2), inputs(3, 6)
    with pytest.raises(ns.InputError, match="class from 0 to 1"):
        explainer(model, x, [0, 2, 1])
    with pytest.raises(ns.InputError, match="failed on inputs of shape"):
        explainer(small(7, 4, 2), x, 0)
    with pytest.raises(ns.InputError, match="argmax"):
        explainer(Custom(lambda m, at: m.a(at).argmax(1), a=model), x, 0)
    model[2].weight.data[:] = torch.nan
    with pytest.raises(ns.InputError, match="NaN or infinite"):
        explainer(model, x, 0)


@pytest.mark.parametrize("explainer", [ns.Gradient(), ns.IntegratedGradients(), ns.DeepLIFT()])
@pytest.mark.parametrize("rows", [2, 300])
@pytest.mark.sampled
def test_activation_checkpointing_changes_nothing(explainer, rows):
    parts = made(lambda: nn.Sequential(nn.Linear(20, 256), small(256, 256, 256).append(nn.GELU()), nn.Linear(256, 2)))
    model = Custom(lambda m, x: m.a[2](checkpoint(m.a[1], m.a[0](x), use_reentrant=False)), a=parts)
    x = inputs(rows, 20)
    assert relative(explainer(model, x, 1), explainer(parts, x, 1)) < 1e-3
    if rows == 2:
        found, expected = (ns.attack(each, x, explainer, ns.Threat(0.05), ns.Distance()) for each in (model, parts))
        assert found.score.sum() > 0.8 * expected.score.sum() > 0


def test_deeplift_is_complete_through_a_large_pooling():
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 4, 3), nn.ReLU(), nn.Flatten()
    model, x, baseline = (
        made(lambda: nn.Sequential(*layers, nn.Linear(484, 2))),
        inputs(8, 1, 28, 28),
        inputs(1, 1, 28, 28, seed=2),
    )
    found = ns.DeepLIFT(baseline)(model, x, 1)
    assert torch.allclose(found.sum((1, 2, 3)), (model(x) - model(baseline))[:, 1], atol=1e-5)
    assert relative(found[:1], ns.DeepLIFT(baseline)(model, x[:1], 1)) < 1e-4


@pytest.mark.parametrize("alter", [torch.Tensor.detach, lambda x: 2 * x.detach() - x])
def test_explainers_without_gradients_do_not_rely_on_them(alter):
    plain, x = small(6, 4, 2), inputs(5, 6)
    model = Custom(lambda m, at: m.a(alter(at)), a=plain)
    for explainer in (ns.Occlusion(), ns.KernelSHAP(x)):
        assert relative(explainer(model, x, 1), explainer(plain, x, 1)) < 1e-4


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_encoder_pads_as_it_does_on_its_own():
    def forward(m, x):
        padding = (torch.arange(8) >= 6).expand(len(x), -1)
        return m.encoder(x, src_key_padding_mask=padding).mean(1)[:, :2]

    model = made(
        lambda: Custom(
            forward, encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
        )
    )
    explainer, x = ns.Occlusion((1, 16)), inputs(40, 8, 16)
    assert relative(explainer(model, x, 1)[:2], explainer(model, x[:2], 1)) < 1e-3


def test_lazy_layers_and_numpy_strides():
    x = inputs(2, 3, 80, 80)
    model = Custom(
        lambda m, at: m.b(F.conv2d(at, m.a.weight, stride=np.int64(2)).flatten(1)),
        a=nn.Conv2d(3, 2, 3),
        b=nn.LazyLinear(2),
    )
    found = ns.IntegratedGradients()(model, x, 1)
    assert relative(found, captum.IntegratedGradients(model).attribute(x, target=1)) < 1e-4


def test_a_checkpointed_first_layer():
    plain, x = small(6, 4, 2), inputs(5, 6)
    model = Custom(lambda m, at: checkpoint(m.a, at, use_reentrant=False), a=plain)
    assert relative(ns.IntegratedGradients()(model, x, 1), ns.IntegratedGradients()(plain, x, 1)) < 1e-5


def test_a_background_with_blanks_that_the_model_cannot_take_is_named():
    rows = pd.DataFrame(inputs(8, 6).numpy())
    with pytest.raises(ns.InputError, match="NaN for rows of the background"):
        ns.KernelSHAP(rows.mask(rows > 0.9))(small(6, 4, 2), rows)
