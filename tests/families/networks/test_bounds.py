"""Bounds for small networks, against every point of a dense grid."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

from nullsight.core.goals.base import Objective
from nullsight.explainers.calculus import gauss_legendre
from nullsight.families.networks.proofs.activations import IDENTITY, LOGISTIC, TANH, Rectifier
from nullsight.families.networks.proofs.branching import excludes
from nullsight.families.networks.proofs.chains import AffineLayer
from nullsight.families.networks.proofs.descent import minimise
from nullsight.families.networks.proofs.dual import Dual
from nullsight.families.networks.proofs.enclosures import attribution_range, enclose
from nullsight.families.networks.proofs.lines import Lines
from nullsight.families.networks.proofs.problem import BoundProblem, LogitBounds, Points
from nullsight.families.networks.proofs.relaxation import Relaxation

ROWS = 8
ACTIVATIONS = [
    (nn.ReLU(), Rectifier(0.0)),
    (nn.Tanh(), TANH),
    (nn.LeakyReLU(0.2), Rectifier(0.2)),
    (nn.Sigmoid(), LOGISTIC),
    (nn.ReLU(), Rectifier(0.0)),
]


def drawn(seed):
    """A question, and by autograd the attributions on a grid over each box, with which of them are in the window."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    features, depth = 2 + (seed % 7 == 0), 1 + seed % 3
    sizes, chain, modules = [features, *[6] * depth, 2], [], []
    for index, (before, after) in enumerate(itertools.pairwise(sizes)):
        module, activation = (
            ACTIVATIONS[(seed + index * (seed % 2)) % 5] if index < depth else (nn.Identity(), IDENTITY)
        )
        weight, bias = 1.5 * normal(after, before) / before**0.5, 0.5 * normal(after) * (seed % 11 > 0)
        chain.append(AffineLayer(weight, bias, bias.abs(), activation, 1.0))
        modules.append(module)

    def logits(h):
        for layer, module in zip(chain, modules, strict=True):
            h = module(h @ layer.weight.T + layer.bias)
        return h

    one, nowhere = torch.ones(5, dtype=torch.float64), torch.zeros(5, features, dtype=torch.float64)
    points = [
        Points(*(each.double() for each in gauss_legendre(5)), nowhere, "product"),
        Points(one[:1], one[:1], nowhere[:1], ("gradient", "magnitude", "product")[seed // 4 % 3]),
        Points(*(each.double() for each in gauss_legendre(5)), nowhere, "product"),
        Points(one, one / 5, 0.3 * normal(5, features), "gradient"),
    ][seed % 4]
    centre, baseline, radius = normal(ROWS, features), 0.5 * normal(ROWS, features), 0.5 * normal(ROWS, features).abs()
    radius[0, 0] = 0
    target, logit_bounds = torch.arange(ROWS) % 2, None
    sides = [torch.linspace(-1, 1, 41 if features == 2 else 13, dtype=torch.float64)] * features
    x = centre + radius * torch.cartesian_prod(*sides)[:, None]
    inside = torch.ones(x.shape[:2], dtype=torch.bool)
    if seed // 3 % 3:
        mix = normal(ROWS, seed // 3 % 3, 2)
        clean, width = (mix @ logits(centre)[..., None])[..., 0], 0.03 * normal(*mix.shape[:2]).abs()
        logit_bounds = LogitBounds(mix, clean - width, (clean + width).index_fill(0, torch.tensor([1, 2]), torch.inf))
        held = (mix @ logits(x)[..., None])[..., 0]
        inside = ((logit_bounds.low <= held) & (held <= logit_bounds.high)).all(-1)
    at = torch.lerp(baseline, x, points.scales[:, None, None, None]) + points.shifts[:, None, None]
    (slopes,) = torch.autograd.grad(logits(at.requires_grad_())[..., torch.arange(ROWS), target].sum(), at)
    found = torch.tensordot(points.weights, slopes, 1)
    found = {"gradient": found, "magnitude": found.abs(), "product": found * (x - baseline)}[points.form]
    points = points if logit_bounds is None else points.with_input()
    problem = BoundProblem(chain, points, 1e-10, centre, radius, baseline, target, logit_bounds)
    objective = Objective(normal(ROWS, features), normal(ROWS, features).relu())
    best = objective.terms(found).sum(-1).where(inside, -torch.inf).amax(0)
    return problem, found, inside, replace(objective, offset=-best)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled
def test_no_point_of_a_dense_grid_passes_a_bound(seed):
    problem, found, inside, objective = drawn(seed)
    for degree in (0, 1, 2):
        enclosure = enclose(problem, degree)
        lower, upper = attribution_range(problem, enclosure.gradients)
        assert ((lower <= found) & (found <= upper))[inside].all()
    # The grid's best is put at 1, so the descent goes as low as it can.
    objective = replace(objective, offset=objective.offset + 1)
    dual = Dual(Relaxation.of(problem, enclosure), objective, *enclosure.gradients)
    bound, _, found = minimise(dual, 24, 0.25)
    assert (bound >= 1 - 1e-9).all()
    # A descent may start from another box's multipliers, so any at all must do.
    generator = torch.Generator().manual_seed(seed)
    for scale in (0.03, 0.3, 3):
        anything = found + scale * torch.randn(found.shape, generator=generator)
        assert (minimise(dual, 1, 0.25, anything)[0] >= 1 - 1e-9).all()


@pytest.mark.parametrize("seed", [6, 16])
@pytest.mark.sampled
def test_halving_proves_what_is_nearly_reached_and_never_what_is(seed):
    problem, _, _, objective = drawn(seed)
    reached, missed = (replace(objective, offset=objective.offset + best) for best in (1 + 1e-6, 0.95))
    assert not excludes(problem, [missed, reached], 0.3).any()
    assert excludes(problem, [missed], 0.3).sum() >= ROWS - 2
    assert not excludes(problem, [missed], 0).any()


def test_paths_that_cancel_do_not_widen_the_gradient():
    """relu(x + 5) − relu(x + 5) feeds a unit on its kink, so the gradient is 0 whichever way that unit tips."""
    one = torch.ones(1, 1, dtype=torch.float64)
    layers = (one.expand(2, 1), 5, Rectifier(0.0)), (torch.cat([one, -one], 1), 0, Rectifier(0.0)), (one, 0, IDENTITY)
    chain = [AffineLayer(weight, bias * one[0], 5 * one[0], activation, 1.0) for weight, bias, activation in layers]
    points = Points(one[0], one[0], 0 * one, "gradient")
    problem = BoundProblem(chain, points, 1e-10, 0 * one, one, 0 * one, torch.tensor([0]))
    (_, apart), (lower, upper) = (enclose(problem, degree).gradients for degree in (0, 1))
    assert apart > 0.9
    assert -1e-8 < lower <= 0 <= upper < 1e-8


def test_the_held_output_proves_what_the_box_alone_cannot():
    """Input × gradient of x₀ + x₁ sums to the output."""
    one = torch.ones(1, 2, dtype=torch.float64)
    chain = [AffineLayer(weight, one[0, :1] * 0, one[0, :1], IDENTITY, 1.0) for weight in (one, one[:, :1])]
    points = Points(one[0, :1], one[0, :1], 0 * one, "product").with_input()
    problem = BoundProblem(chain, points, 1e-10, 0 * one, one, 0 * one, torch.tensor([0]))
    logit_bounds = LogitBounds(one[None, :, :1], -0.5 * one[:, :1], 0.5 * one[:, :1])
    assert not excludes(problem, [Objective(one)], 1)
    assert excludes(replace(problem, logit_bounds=logit_bounds), [Objective(one)], 1)


def test_a_flat_line_under_a_falling_parabola_peaks_at_its_ends():
    flat = Lines.through(torch.tensor([-1.0, 1.0]).double(), torch.zeros(1, 2).double())
    assert flat.peak(torch.zeros(1).double(), -torch.ones(1).double())[0] == 1
