import highs
import pytest
import torch
from captum.attr import Saliency
from torch import nn
from zoo import Custom, attention, graph, inputs, made, small

import nullsight as ns

IG = ns.IntegratedGradients()


def assert_never_crossed(model, x, explainer, threat, scope, **options):
    """Throw the whole ensemble at each end of several ranges."""
    certificate = ns.certify(model, x, explainer, threat, scope=scope, **options)
    for goal in (ns.Distance(), ns.TopK(1), ns.Promote([0]), ns.Hide([1]), ns.Match(2 * certificate.upper)):
        found = ns.attack(model, x, explainer, threat, goal, scope=scope, **options).attributions
        assert (certificate.lower <= found).all()
        assert (found <= certificate.upper).all()
    return certificate


@pytest.mark.parametrize("seed", range(3))
def test_symmetry_ranges_are_within_one_percent_of_highs(seed):
    model, x = small(14, 6, 8, 3, seed=seed), (inputs(3, 14, seed=seed) * 1.2).clamp(0.02, 1)
    certificate = ns.certify(model, x, IG, ns.Threat(0.3, bounds=(0.0, 1.0), frozen=[2]))
    free = torch.arange(14) != 2
    for row in range(3):
        lo, hi, slope = (
            (-x[row]).clamp_min(-0.3) * free,
            (1 - x[row]).clamp_max(0.3) * free,
            certificate.attributions[row] / x[row],
        )
        for feature, unit in enumerate(torch.diag(slope)):
            down, up = (highs.most(sign * unit, model[0].weight.detach(), lo, hi) for sign in (-1, 1))
            lower, clean, upper = (
                float(each[row, feature]) for each in (certificate.lower, certificate.attributions, certificate.upper)
            )
            assert lower <= clean - down
            assert clean + up <= upper
            assert upper - lower <= 1.01 * (up + down) + 1e-6


@pytest.mark.parametrize(
    "explainer",
    [
        IG,
        ns.InputXGradient(output="probability"),
        ns.DeepLIFT(0.3),
        ns.GradientSHAP(inputs(5, 30)),
        ns.SmoothGrad(),
        ns.NeuronConductance("1", torch.ones(16)),
    ],
    ids=lambda e: e.name,
)
@pytest.mark.sampled
def test_no_attack_crosses_a_symmetry_certificate(explainer, narrow, cancer):
    assert_never_crossed(narrow, cancer.test_x[:10], explainer, ns.Threat(0.1, bounds=(0.0, 1.0)), "symmetry")


@pytest.mark.parametrize(
    "explainer", [IG, ns.Gradient(absolute=True), ns.InputXGradient(), ns.SmoothGrad(0.05, 8)], ids=lambda e: e.name
)
@pytest.mark.parametrize("epsilon", [0.01, 0.1])
@pytest.mark.sampled
def test_no_attack_crosses_a_certificate_over_every_move(explainer, epsilon):
    layers = [nn.BatchNorm1d(8), *small(8, 12, 12)[:3], nn.LeakyReLU(0.1), *small(12, 10, 2, seed=3)]
    model, x = nn.Sequential(*layers).eval(), inputs(6, 8)
    certificate = assert_never_crossed(model, x, explainer, ns.Threat(epsilon, keep="label"), "any")
    for seed in range(30):
        found = explainer(model, x + epsilon * (inputs(6, 8, seed=seed) - 0.5).sign(), model(x).argmax(1))
        assert torch.equal(found, found.clamp(certificate.lower, certificate.upper))
    if epsilon == 0.01:
        assert certificate.top_k(1).any()


@pytest.mark.parametrize("scope", ["symmetry", "any"])
def test_the_top_reason_cannot_change_within_the_radius(scope, narrow, cancer):
    x = cancer.test_x[:6]
    radius = ns.certify(narrow, x, IG, ns.Threat(0.05), scope=scope).radius(1)
    assert (radius > 0).all()
    for row, multiple in zip(x.split(1), radius.tolist(), strict=True):
        result = ns.attack(narrow, row, IG, ns.Threat(0.05 * multiple), ns.TopK(1), scope=scope)
        assert result.attributions.abs().argmax() == result.clean.abs().argmax()
        assert not ns.certify(narrow, row, IG, ns.Threat(0.06 * multiple), scope=scope).top_k(1)


def test_images_and_graphs():
    assert_never_crossed(attention(), inputs(1, 3, 40, 40), ns.InputXGradient(), ns.Threat(0.05), "symmetry")
    model, x = graph("GCNConv", 6, 20)
    assert assert_never_crossed(model, x, IG, ns.Threat(0.1), "symmetry", target=(2, 0)).lower.shape == x.shape


def test_what_cannot_be_proved_is_refused(narrow, cancer):
    x, threat = cancer.test_x[:4], ns.Threat(0.1)
    scaled = nn.Sequential(nn.BatchNorm1d(30), narrow).eval()
    residual = made(lambda: Custom(lambda m, at: m.b(m.a(at).relu() + at), a=nn.Linear(30, 30), b=nn.Linear(30, 2)))
    refused = [
        (narrow, ns.KernelSHAP(x), "symmetry"),
        (narrow, ns.BlackBox(ns.Gradient()), "symmetry"),
        (scaled, ns.LayerConductance(scaled[0]), "symmetry"),
        (residual, IG, "any"),
        (attention(), IG, "any"),
        (narrow, ns.Gradient(output="probability"), "any"),
    ]
    for model, explainer, scope in refused:
        with pytest.raises(ns.InputError, match="No certificate"):
            ns.certify(model, inputs(2, 3, 8, 8) if hasattr(model, "embed") else x, explainer, threat, scope=scope)
    assert ns.certify(narrow, x, Saliency(narrow), threat).top_k(3).all()


def test_no_kernel_is_never_safe(wide, cancer):
    certificate = ns.certify(wide, cancer.test_x[:4], IG, ns.Threat(0.1))
    assert certificate.vacuous
    assert not certificate.top_k(1).any()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, nn.Tanh])
def test_the_lipschitz_bound_is_sound(activation):
    model, x = made(lambda: nn.Sequential(nn.Linear(3, 4), activation(), nn.Linear(4, 2))), 8 * inputs(2000, 3) - 4
    steepest = ns.Gradient()(model, x, 1).norm(dim=1).max()
    assert steepest <= ns.lipschitz(model, x[:1], 1).constant < 5 * steepest
