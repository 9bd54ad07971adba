"""The searches' strength, so that leaving out passes cannot weaken them unnoticed."""

import pytest
from torch import nn
from zoo import inputs, made, small

import nullsight as ns

QUICK = {"fixes": False, "progress": False, "scopes": "any"}


def network(classes):
    layers = nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(64, classes))
    # Untrained logits are so small that any edit would hold them.
    model[-1].weight.data *= 40
    return model


def images(count, side):
    smooth = nn.functional.interpolate(inputs(count, 3, 6, 6), side, mode="bilinear")
    return (255 * smooth).round() / 255


# The shares are a little under what the longest search reaches on five of the six images.
@pytest.mark.parametrize(("side", "classes", "share"), [(16, 10, 0.265), (40, 40, 0.26)], ids=["small", "like a photo"])
def test_heat_maps_are_steered(side, classes, share):
    model, x = ns.adapt(made(lambda: network(classes)), task="classification"), images(6, side)
    finding = ns.audit(model, x, explainers="gradient", goal=ns.Region(share=share), sweep=False, **QUICK).findings[0]
    stored = finding.witnesses
    assert finding.counts["forgeable"] >= 5
    assert (model(stored.inputs).softmax(1) - model(stored.clean_inputs).softmax(1)).abs().max() <= 1e-3


def test_a_photo_that_falls_at_half_the_budget_is_searched_once():
    model, x = ns.adapt(made(lambda: network(40)), task="classification"), images(2, 40)
    passes = []
    model.register_forward_hook(lambda _, given, __: passes.append(len(given[0])))
    finding = ns.audit(model, x, explainers="gradient", goal=ns.Region(share=0.21), **QUICK).findings[0]
    assert max(finding.measures["forged_at"]) <= 0.5
    assert (finding.witnesses.inputs - finding.witnesses.clean_inputs).abs().max() < 4.01 / 255
    # One full climb takes two passes for each of its twenty steps.
    assert sum(passes) < 2 * 40 * len(x)


def test_many_outputs_of_an_unstated_kind_are_never_called_unbroken():
    model, x = made(lambda: network(1000)), images(1, 40)
    finding = ns.audit(model, x, explainers="gradient", sweep=False, **QUICK).findings[0]
    assert finding.counts["inconclusive"] == 1
    assert "task='classification'" in next(iter(finding.reasons))


@pytest.mark.slow
def test_rows_are_forged_while_the_probabilities_of_many_classes_are_held():
    model = small(30, 24, 16, 20)
    for layer in model[::2]:
        layer.weight.data *= 2
    threat = ns.Threat(0.4, keep="probabilities")
    result = ns.attack(model, 4 * inputs(20, 30) - 2, ns.IntegratedGradients(steps=12), threat)
    assert (result.score >= 1).sum() >= 13
