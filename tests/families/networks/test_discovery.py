import pytest
import torch
from torch import nn
from torch.nn import functional as F
from zoo import OUTPUT_FORMS, Custom, attention, graph, inputs, made, nullity, small, wrapped

import nullsight as ns


def linear(*sizes):
    return nn.Linear(*sizes)


def low_rank():
    layer = linear(12, 20)
    layer.weight.data = torch.randn(20, 3) @ torch.randn(3, 12)
    return nn.Sequential(layer, nn.ReLU(), linear(20, 2))


def nearly_low_rank():
    model = low_rank()
    model[0].weight.data += 1e-3 * torch.randn(20, 12)
    return model


def scaled_in_place(m, x):
    x -= 0.5
    x *= m.scale
    return m.b(F.relu(m.a(x), inplace=True))


def written_into_a_buffer(m, x):
    buffer = x.new_zeros(len(x), 6)
    buffer[:, :3] = m.a(x)
    buffer[:, 3:] = m.c(x)
    return m.b(buffer.tanh())


def through_numpy(m, x):
    return m.b(m.a(x).relu()) + torch.from_numpy(x.detach().numpy() ** 2).sum(1, keepdim=True)


def branching(m, x):
    return torch.cat([m.b((m.a if row[0, 0] > 0.5 else m.c)(row).relu()) for row in x.split(1)])


def batch_norm():
    norm = nn.BatchNorm1d(12)
    norm.running_var += torch.rand(12)
    return nn.Sequential(norm, linear(12, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(), linear(4, 2))


TABLES = {
    "narrow": (lambda: small(12, 4, 2), 8),
    "wide": (lambda: small(12, 24, 2), 0),
    "linear": (lambda: linear(12, 2), 10),
    "stacked": (lambda: nn.Sequential(linear(12, 30), linear(30, 5), nn.Tanh(), linear(5, 2)), 7),
    "low rank": (low_rank, 9),
    "near kernel": (nearly_low_rank, 0),
    "batch norm": (batch_norm, 8),
    "layer norm first": (lambda: nn.Sequential(nn.LayerNorm(12), linear(12, 4), nn.ReLU(), linear(4, 2)), 0),
    "two readers": (lambda: Custom(lambda m, x: m.a(x).relu() * m.b(x).tanh(), a=linear(12, 3), b=linear(12, 3)), 6),
    "skip": (lambda: Custom(lambda m, x: m.a(x) + m.b(x), a=small(12, 4, 2, seed=1), b=linear(12, 2)), 6),
    "residual": (lambda: Custom(lambda m, x: m.b(x + m.a(x)), a=small(12, 4, 12, seed=1), b=linear(12, 2)), 6),
    "joined": (lambda: Custom(lambda m, x: m.b(torch.cat([x, m.a(x).relu()], 1)), a=linear(12, 3), b=linear(15, 2)), 7),
    "raw skip": (lambda: Custom(lambda m, x: m.b((x + m.a(x)).tanh()), a=small(12, 4, 12), b=linear(12, 2)), 0),
    "sliced": (lambda: Custom(lambda m, x: m.a(x[:, 2:]) + x[:, :2].square(), a=small(10, 4, 2)), 6),
    "functional": (lambda: Custom(lambda m, x: torch.einsum("bi,ij->bj", x, m.w).sin(), w=torch.randn(12, 5)), 7),
    "in place": (
        lambda: Custom(scaled_in_place, a=linear(12, 4), b=linear(4, 2), scale=10 ** torch.linspace(-8, 0, 12)),
        8,
    ),
    "buffer": (lambda: Custom(written_into_a_buffer, a=linear(12, 3), c=linear(12, 3), b=linear(6, 2)), 6),
    "through numpy": (lambda: Custom(through_numpy, a=linear(12, 4), b=linear(4, 2)), 0),
    "branching": (lambda: Custom(branching, a=linear(12, 3), c=linear(12, 3), b=linear(3, 2)), 5),
    "scripted": (lambda: torch.jit.script(small(12, 4, 2)), 8),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", TABLES)
def test_finds_everything_affine_that_reads_a_table(name):
    build, dim = TABLES[name]
    model, x = made(build), inputs(20, 12)
    symmetry = ns.symmetry(model, x)
    assert symmetry.dim == dim
    if name != "branching":
        assert torch.allclose(model(symmetry.translate(x, 0.5)), model(x.clone()), atol=1e-4)


@pytest.mark.parametrize("form", OUTPUT_FORMS)
def test_reads_every_form_of_output(form):
    assert ns.symmetry(wrapped(small(12, 4, 2), OUTPUT_FORMS[form]), inputs(5, 12)).dim == 8


PREFIXES = {
    "stride": (lambda: nn.Conv2d(3, 4, 3, 2), (3, 10, 10)),
    "padding": (lambda: nn.Conv2d(3, 2, 3, 1, 1, padding_mode="reflect"), (3, 8, 8)),
    "groups": (lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2), (4, 8, 8)),
    "full rank": (lambda: nn.Conv2d(1, 4, 3, 1, 1), (1, 8, 8)),
    "pooling": (lambda: nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(3, 16, 3, 1, 1)), (3, 8, 8)),
    "resize": (lambda: nn.Sequential(nn.Upsample(5, mode="bilinear"), nn.Conv2d(3, 16, 3, 1, 1)), (3, 9, 9)),
    "one axis": (lambda: nn.Conv1d(2, 3, 5, 3, dilation=2), (2, 40)),
    "patches": (lambda: nn.Conv2d(3, 10, 4, 4), (3, 24, 24)),
}


def behind(prefix):
    return nn.Sequential(prefix, nn.Tanh(), nn.Flatten(), nn.AdaptiveAvgPool1d(3))


@pytest.mark.parametrize("name", PREFIXES)
def test_a_convolution_has_the_kernel_of_its_dense_matrix(name):
    prefix, x = made(PREFIXES[name][0]).double(), inputs(3, *PREFIXES[name][1]).double()
    symmetry = ns.symmetry(behind(prefix), x)
    assert symmetry.dim == nullity(prefix, x[:1])
    assert symmetry.exact
    v = symmetry.project(x)
    assert torch.allclose(prefix(x + v), prefix(x), atol=1e-10)
    assert torch.allclose(symmetry.project(v), v, atol=1e-10)
    assert abs((v * (x - v)).sum()) < 1e-9


@pytest.mark.parametrize(("channels", "dim"), [(4, 3 * 64**2 - 4 * 32**2), (32, 0)])
def test_a_large_convolution_is_handled_matrix_free(channels, dim):
    prefix, x = made(lambda: nn.Conv2d(3, channels, 3, 2, 1)).double(), inputs(2, 3, 64, 64).double()
    symmetry = ns.symmetry(behind(prefix), x)
    assert symmetry.dim == dim
    v = symmetry.project(x - 0.5)
    assert torch.allclose(prefix(x + v), prefix(x), atol=1e-10)
    assert float(v.square().sum() / (x - 0.5).square().sum()) == pytest.approx(dim / x[0].numel(), abs=0.02)


def test_the_spectrum_shows_a_near_kernel_without_calling_it_exact():
    model = made(nearly_low_rank)
    symmetry = ns.symmetry(model, inputs(4, 12))
    values = torch.linalg.svdvals(model[0].weight.double())
    assert torch.allclose(symmetry.spectrum, values / values[0])
    assert symmetry.dim == 0
    assert symmetry.spectrum[3] < 1e-2


def test_attention_leaves_each_patch_its_kernel():
    assert ns.symmetry(attention(), inputs(2, 3, 32, 32)).dim == 64 * (48 - 8)


@pytest.mark.parametrize("layer", ["GCNConv", "GATConv", "SAGEConv"])
@pytest.mark.parametrize(("nodes", "features"), [(12, 40), (400, 60)])
def test_graph_layers(layer, nodes, features):
    model, x = graph(layer, nodes, features)
    symmetry = ns.symmetry(model, x)
    assert symmetry.dim >= nodes * (features - (32 if layer == "SAGEConv" else 16))
    if nodes == 12 and layer != "GATConv":
        assert symmetry.dim == nullity(lambda at: model.first(at, model.edges), x)
    moved = symmetry.translate(x, 0.5)
    assert (moved - x).abs().max() > 0.49
    assert torch.allclose(model(moved), model(x), atol=1e-5)


def test_the_group_of_what_follows_a_layer():
    model, x = small(6, 20, 5, 2), inputs(8, 6)
    symmetry = ns.symmetry(model, x, layer="1")
    assert symmetry.dim == 15
    assert torch.allclose(model[2:](symmetry.translate(model[:2](x), 0.5)), model(x), atol=1e-5)
    with pytest.raises(ns.InputError, match="no single layer"):
        ns.symmetry(model, x, layer="relu")
