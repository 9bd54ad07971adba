"""The kernel attack, against HiGHS."""

import itertools

import highs
import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients
from torch import nn
from zoo import Custom, attention, graph, inputs, made, small

import nullsight as ns
from nullsight.families.networks.symmetry.programmes import normal_equations, polytope

IG = ns.IntegratedGradients()


class Problem:
    """With features on their bounds, unequal budgets, and two frozen."""

    def __init__(self, seed, dtype=torch.float64):
        self.model = small(20, 6, 8, 3, seed=seed).to(dtype)
        self.x = (inputs(4, 20, seed=seed) * 1.4 - 0.2).clamp(0, 1).to(dtype)
        epsilon = torch.linspace(0.05, 0.3, 20).double()
        self.threat = ns.Threat(epsilon, bounds=(0.0, 1.0), frozen=[1, 7])
        epsilon = epsilon.index_fill(0, torch.tensor([1, 7]), 0)
        self.lo, self.hi = torch.maximum(-self.x, -epsilon), torch.minimum(1 - self.x, epsilon)
        self.target = self.model(self.x).argmax(1)
        self.slope = (
            IntegratedGradients(self.model, multiply_by_inputs=False).attribute(self.x, target=self.target).detach()
        )
        self.clean, self.weight = self.slope * self.x, self.model[0].weight.detach()

    def attack(self, goal):
        result = ns.attack(self.model, self.x, IG, self.threat, goal, scope="symmetry")
        move = result.inputs.double() - self.x.double()
        assert ((move >= self.lo) & (move <= self.hi)).all()
        limit = 1e-10 if self.x.dtype == torch.float64 else 1e-4
        assert (self.model(result.inputs) - self.model(self.x)).abs().max() < limit
        return IntegratedGradients(self.model).attribute(result.inputs, target=self.target).detach()

    def most(self, row, weights):
        gain = highs.most(weights * self.slope[row], self.weight, self.lo[row], self.hi[row])
        return float((weights * self.clean[row]).sum()) + gain


@pytest.fixture(params=[(0, torch.float64), (1, torch.float32), (2, torch.float64)])
def problem(request):
    return Problem(*request.param)


def test_hide_is_optimal(problem):
    found = problem.attack(ns.Hide([2, 3, 11]))[:, [2, 3, 11]].abs().sum(1)
    for row, left in enumerate(found):
        best = highs.least_magnitude(
            problem.clean[row], problem.slope[row], [2, 3, 11], problem.weight, problem.lo[row], problem.hi[row]
        )
        assert float(left) == pytest.approx(best, rel=1e-3, abs=1e-6)


def test_promote_is_optimal_over_every_case_of_signs(problem):
    found = problem.attack(ns.Promote([2, 5]))[:, [2, 5]].abs().sum(1)
    for row, reached in enumerate(found):
        cases = (
            torch.zeros(20).index_copy(0, torch.tensor([2, 5]), torch.tensor(s))
            for s in itertools.product((1.0, -1.0), repeat=2)
        )
        assert float(reached) == pytest.approx(max(problem.most(row, case) for case in cases), rel=2e-3)


def test_match_is_optimal(problem):
    maps = problem.clean.flip(0)
    found = (problem.attack(ns.Match(maps)) - maps).norm(dim=1)
    for row, distance in enumerate(found):
        best = highs.least_distance(
            problem.clean[row] - maps[row], problem.slope[row], problem.weight, problem.lo[row], problem.hi[row]
        )
        assert float(distance) == pytest.approx(best, rel=1e-3)


def test_the_signed_top_reason_is_optimal(problem):
    found = problem.attack(ns.TopK(1, signed=True))
    for row, after in enumerate(found):
        top, unit = int(problem.clean[row].argmax()), torch.eye(20)
        rivals = [problem.most(row, unit[other] - unit[top]) for other in range(20) if other != top]
        lead = max(float(np.delete(after.numpy(), top).max() - after[top]), float(-after[top]))
        assert lead == pytest.approx(
            max(*rivals, problem.most(row, -unit[top])), abs=2e-3 * float(problem.clean[row].abs().sum())
        )


def test_the_first_order_solver_is_feasible_and_near_the_optimum(monkeypatch):
    monkeypatch.setattr(polytope, "_MOST_NEWTON_WORK", 0)
    model, x = small(200, 20, 2).double(), inputs(3, 200).double()
    gain, lo, hi = inputs(3, 200, seed=5).double() - 0.5, (-x).clamp_min(-0.1), (1 - x).clamp_max(0.1)
    found = polytope.maximise(ns.symmetry(model, x).kernel, polytope.Programme(gain), lo, hi)
    assert (found.move @ model[0].weight.T).abs().max() < 1e-10
    for row in range(3):
        best = highs.most(gain[row], model[0].weight.detach(), lo[row], hi[row])
        assert 0.97 * best <= found.move[row] @ gain[row] <= best <= found.bound[row] <= 1.03 * best


def test_units_do_not_matter():
    model, x, units = small(12, 4, 2), inputs(10, 12), 10 ** torch.linspace(-3, 8, 12)
    rescaled = Custom(lambda m, raw: m.inner(raw / m.units), inner=model, units=units)
    plain = ns.attack(model, x, IG, ns.Threat(0.1), ns.Promote([0]), scope="symmetry")
    scaled = ns.attack(rescaled, x * units, IG, ns.Threat(0.1 * units), ns.Promote([0]), scope="symmetry")
    assert plain.score.min() > 0
    assert torch.allclose(plain.score, scaled.score, rtol=1e-2)


def test_it_replaces_far_more_than_a_random_move(narrow, cancer):
    x = cancer.test_x[:40]
    top = IG(narrow, x).abs().topk(5).indices

    def replaced(changed):
        return (top[:, :, None] != IG(narrow, changed).abs().topk(5).indices[:, None]).all(2).float().mean()

    result = ns.attack(narrow, x, IG, ns.Threat(0.1, bounds=(0.0, 1.0)), ns.TopK(5), scope="symmetry")
    assert replaced(result.inputs) > 3 * replaced(ns.symmetry(narrow, x).translate(x, 0.1))


def test_kernel_shap_is_moved_inside_the_kernel(narrow, cancer):
    x, shap = cancer.test_x[:8], ns.KernelSHAP(cancer.train_x[:10], 512)
    result = ns.attack(narrow, x, shap, ns.Threat(0.1, bounds=(0.0, 1.0)), ns.Distance(), scope="symmetry")
    assert (narrow[0](result.inputs) - narrow[0](x)).abs().max() < 1e-5
    random = ns.symmetry(narrow, x).translate(x, 0.1, bounds=(0, 1))
    assert (result.attributions - result.clean).norm() > 2 * (shap(narrow, random) - result.clean).norm()


@pytest.mark.parametrize("kind", ["patches", "overlapping"])
@pytest.mark.sampled
def test_photo_sized_kernels(kind):
    overlapping = made(lambda: nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(4096, 3)))
    model, x = attention() if kind == "patches" else overlapping, inputs(1, 3, 64, 64)
    result = ns.attack(
        model, x, ns.InputXGradient(), ns.Threat(0.1, bounds=(0.0, 1.0)), ns.Distance(0.1), scope="symmetry"
    )
    assert result.forged.all()
    assert (model(result.inputs) - model(x)).abs().max() < 1e-5


@pytest.mark.parametrize("layer", ["GCNConv", "GATConv", "SAGEConv"])
@pytest.mark.sampled
def test_a_node_is_forged_with_every_node_held(layer):
    model, x = graph(layer)
    result = ns.attack(model, x, IG, ns.Threat(0.4), ns.Distance(), scope="symmetry", target=(3, None))
    assert result.inputs.shape == x.shape
    assert result.forged.all()
    assert (model(result.inputs) - model(x)).abs().max() < 1e-5


@pytest.mark.parametrize("banded", [True, False])
@pytest.mark.sampled
def test_hide_is_optimal_where_the_kernel_pins_features_to_their_bounds(banded, monkeypatch):
    """Under a blur, a patch of black or white pixels cannot change at all."""
    monkeypatch.setattr(normal_equations, "is_sparse", lambda _: banded)
    model = made(lambda: nn.Sequential(nn.Conv2d(1, 2, 5, 2), nn.Flatten(), nn.ReLU(), nn.Linear(288, 3)), 2)
    (first := model[0]).weight.data[0].abs_()
    x = (6 * nn.functional.interpolate(inputs(12, 1, 7, 7), 28, mode="bicubic") - 3.5).clamp(0, 1)[[0, 1, 2, 5, 7]]
    chosen, flat = list(range(350, 460)), x.flatten(1).double()
    clean = IG(model, x, 0).flatten(1)
    slope = IntegratedGradients(model, multiply_by_inputs=False).attribute(x, target=0).flatten(1).detach()
    weight = torch.autograd.functional.jacobian(first, x[:1], vectorize=True).reshape(-1, 784)
    result = ns.attack(model, x, IG, ns.Threat(0.1, bounds=(0, 1)), ns.Hide(chosen), scope="symmetry", target=0)
    for row, left in enumerate(result.attributions.flatten(1)[:, chosen].abs().sum(1)):
        box = (-flat[row]).clamp_min(-0.1), (1 - flat[row]).clamp_max(0.1)
        best, before = (
            highs.least_magnitude(clean[row], slope[row], chosen, weight, *box),
            clean[row, chosen].abs().sum(),
        )
        assert before - left >= 0.99 * (before - best) > 0
