"""The algebraic paper, statement by statement: what is true as a property, and what is false by a counterexample."""

import math

import pytest
import torch
from torch import nn
from zoo import Custom, inputs, made, relative, small

import nullsight as ns

N = 12


class World:
    def __init__(self, seed):
        self.model = made(
            lambda: nn.Sequential(nn.Linear(N, 4), nn.Tanh(), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), seed
        ).double()
        self.model.requires_grad_(False)
        self.weight, self.generator = self.model[0].weight, torch.Generator().manual_seed(seed)
        self.x = inputs(3, N, seed=seed).double()
        self.symmetry = ns.symmetry(self.model, self.x)
        self.moved = self.symmetry.translate(self.x, 0.3, seed)

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator).double()

    def drift(self, changed):
        return float((self.model(changed) - self.model(self.x)).abs().max())

    def acted(self, matrix, shift=0):
        """g·F, for g = (matrix, shift)."""
        return Custom(lambda m, z: m.inner((z - shift) @ matrix.inverse().T), inner=self.model)


@pytest.fixture(params=range(3))
def w(request):
    return World(request.param)


def test_def_3_1_is_met_by_reseeding_so_the_verifier_asks_for_more(w):
    assert relative(ns.SmoothGrad(1.0, 2, seed=1)(w.model, w.x), ns.SmoothGrad(1.0, 2)(w.model, w.x)) > 0.01
    noisy = ns.SmoothGrad(1.0, 2)
    result = ns.attack(w.model, w.x, noisy, ns.Threat(0.03, keep="label"), ns.Distance(0.003))
    assert result.score.min() >= 1
    assert not result.forged.any()


def test_prop_3_4_needs_the_induced_norm_and_spends_little_of_the_budget(w):
    x, epsilon = w.x[0], 0.1
    field = w.symmetry.generator(w.random(N), w.random(N))
    time = math.log(epsilon / x.abs().max() + 1)
    assert 0 < (field.exp(time / field.matrix().abs().sum(1).max())(x) - x).abs().max() < 0.7 * epsilon
    aligned = w.symmetry.generator(w.random(N), torch.ones(N))
    assert (aligned.exp(time / aligned.matrix().abs().max())(x) - x).abs().max() > epsilon


def test_the_orbit_is_x_plus_the_kernel_and_rank_is_what_counts(w):
    move = w.symmetry.generator(w.random(2, N), w.random(2, N), shift=w.random(N)).exp(0.3)(w.x) - w.x
    assert relative(w.symmetry.project(move), move) < 1e-12
    repeated = small(N, 40, 2)
    repeated[0].weight.data = w.weight.float().repeat(10, 1)
    assert ns.symmetry(repeated, w.x).dim == N - 4


def test_prop_4_2_and_thm_4_3_are_transposed(w):
    y, z = w.symmetry.project(w.random(N)), w.random(N)
    assert w.drift(w.x @ torch.linalg.matrix_exp(0.3 * torch.outer(y, z)).T) < 1e-12
    assert w.drift(w.x @ torch.linalg.matrix_exp(0.3 * torch.outer(z, y)).T) > 1e-3


def test_prop_4_5_needs_both_vectors_in_the_kernel(w):
    y = w.symmetry.project(w.random(N))
    rotation = w.symmetry.rotation(w.x[0], y).exp(0.5)
    assert torch.allclose(rotation.matrix() @ rotation.matrix().T, torch.eye(N).double())
    assert w.drift(rotation(w.x)) < 1e-12
    printed = torch.linalg.matrix_exp((torch.outer(w.x[0], y) - torch.outer(y, w.x[0])) / 2)
    assert w.drift(w.x @ printed.T) > 1e-3


def test_algorithm_2_leaves_the_range_and_clipping_breaks_it(w):
    assert ((w.moved < 0) | (w.moved > 1)).any()
    assert w.drift(w.moved) < 1e-12 < 1e-5 < w.drift(w.moved.clamp(0, 1))
    inside = w.symmetry.translate(w.x, 0.3, bounds=(0, 1))
    assert torch.equal(inside, inside.clamp(0, 1))
    assert (inside - w.x).abs().max() > 0.1
    assert w.drift(inside) < 1e-12


def test_eq_24_does_not_resemble_its_target_but_the_projection_does():
    model, x, target = small(200, 4, 2).double(), torch.zeros(1, 200).double(), inputs(1, 200).double() - 0.5
    mixing = torch.linalg.qr(inputs(196, 196).double() - 0.5).Q
    basis = mixing @ torch.linalg.svd(model[0].weight.detach()).Vh[4:]
    assert abs(torch.cosine_similarity(target[:, :196] @ basis, target)) < 0.3
    assert torch.cosine_similarity(ns.symmetry(model, x).resemble(x, target, 1.0), target) > 0.95


def test_thm_5_4_holds_for_euclidean_maps_and_eigenvectors_only(w):
    def along(v, matrix, shift=0):
        method = ns.PathMethod(baseline=torch.zeros(N).double() + shift, directions=v)
        return method(w.acted(matrix, shift), w.x @ matrix.T + shift, 0)

    v, rotation, identity = w.random(N), torch.linalg.qr(w.random(N, N)).Q, torch.eye(N).double()
    assert relative(along(rotation @ v, rotation, w.random(N)), along(v, identity)) < 1e-9
    stretch = rotation * w.random(N).exp() @ rotation.T
    assert relative(along(rotation[:, 0], stretch), along(rotation[:, 0], identity)) < 1e-9
    assert relative(along(v, stretch), along(v, identity)) > 0.01


def test_thm_5_5_ig_moves_by_delta_times_the_mean_gradient_and_prop_5_8_is_loose(w):
    ig = ns.IntegratedGradients()
    clean = ig(w.model, w.x, 0)
    change, mean = ig(w.model, w.moved, 0) - clean, clean / w.x
    assert relative(change, (w.moved - w.x) * mean) < 1e-9
    assert change.sum(1).abs().max() < 1e-12
    assert (change.abs() <= 0.3 * mean.abs() + 1e-12).all()
    bound = ns.lipschitz(w.model, w.x, 0)
    assert (20 * change.abs().amax(1) < bound.ig_change(0.3)).all()
    assert (bound.ig_change(0.0) > 0.5 * bound.ig_change(0.3)).all()
    w.weight[:, 0] = 0
    assert relative(ig(w.model, w.x + 0.3 * torch.eye(N)[0], 0), ig(w.model, w.x, 0)) < 1e-12


def test_prop_5_9_conductance_is_the_sum_of_its_flows(w):
    direction = w.random(4)
    flows = ns.NeuronConductance("1", direction)(w.model, w.x, 0)
    assert (
        relative(
            flows.sum(1, keepdim=True), ns.LayerConductance("1", steps=4000, directions=direction)(w.model, w.x, 0)
        )
        < 1e-2
    )


def test_section_5_2_an_input_symmetry_moves_only_the_split_of_a_conductance(w):
    total, split = ns.LayerConductance("1"), ns.NeuronConductance("1", 2)
    assert relative(total(w.model, w.moved, 0), total(w.model, w.x, 0)) < 1e-10
    assert relative(split(w.model, w.moved, 0), split(w.model, w.x, 0)) > 0.05


def test_prop_5_10_holds_with_the_unnormalised_direction_and_moved_noise(w):
    matrix, v, noise = torch.eye(N).double() + 0.3 * w.random(N, N), w.random(N), w.random(20, N)
    plain = ns.Gradient()(w.model, w.x[0] + noise, 0).mean(0)
    acted = ns.Gradient()(w.acted(matrix), (w.x[0] + noise) @ matrix.T, 0).mean(0)
    assert acted @ (matrix @ v) == pytest.approx(float(plain @ v))
    assert acted @ (matrix @ v) / (matrix @ v).norm() != pytest.approx(float(plain @ v / v.norm()), rel=1e-3)


@pytest.mark.parametrize("explainer", [ns.Gradient(), ns.SmoothGrad(), ns.CLIME()], ids=lambda e: e.name)
def test_thms_5_11_and_5_13_the_opposite_holds(w, explainer):
    assert relative(explainer(w.model, w.moved), explainer(w.model, w.x)) < 1e-9


def test_thm_5_12_holds_only_in_the_limit(w):
    def gap(samples):
        return relative(ns.CLIME(1.0, samples)(w.model, w.x), ns.SmoothGrad(1.0, samples)(w.model, w.x))

    assert gap(50_000) < 0.015 < gap(30)


def test_prop_5_14_is_false_and_the_bound_with_erf_holds():
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1)).double()
    for layer in model[::2]:
        layer.weight.data[:], layer.bias.data[:] = 1, 0
    x, epsilon, sigma = torch.tensor([[-0.005]]).double(), 0.01, 0.004
    smoothgrad, bound = ns.SmoothGrad(sigma, 20_000), ns.lipschitz(model, x, 0)
    change = (smoothgrad(model, x + epsilon, 0) - smoothgrad(model, x, 0)).abs()
    assert 50 * epsilon * bound.constant < change <= bound.smoothgrad_change(epsilon, sigma)


def test_the_exponential_is_not_onto():
    """diag(−1, −2) has no real square root, as an exponential would; yet it is a product of two exponentials."""
    half_turn, stretch = torch.tensor([[0, -math.pi], [math.pi, 0]]), torch.tensor([1.0, 2.0]).log().diag()
    wanted = torch.linalg.matrix_exp(half_turn) @ torch.linalg.matrix_exp(stretch)
    assert torch.allclose(wanted, torch.tensor([-1.0, -2.0]).diag(), atol=1e-5)
    # A root commutes with its square, so it is diagonal here; and the negative eigenvalues of an exponential pair up.
    values = torch.linalg.eigvals(torch.linalg.matrix_exp(6 * inputs(2000, 2, 2).double() - 3))
    assert not ((values.real < 0) & (values.imag == 0)).any()


def test_affine_explainers_keep_their_sum_and_the_others_move(w):
    background = inputs(20, N, seed=9).double()
    for explainer in (ns.InputXGradient(), ns.DeepLIFT(), ns.GradientSHAP(background)):
        half, whole = (explainer(w.model, at, 0) - explainer(w.model, w.x, 0) for at in ((w.x + w.moved) / 2, w.moved))
        assert relative(2 * half, whole) < 1e-8
        assert whole.sum(1).abs().max() < 1e-10
    for explainer in (ns.KernelSHAP(background), ns.Occlusion(), ns.LIME(background)):
        assert explainer.response == "other"
        assert relative(explainer(w.model, w.moved, 0), explainer(w.model, w.x, 0)) > 0.05
    local = ns.LIME(background, features=None, discretize=False, around_instance=True)
    assert local.response == "invariant"
    assert relative(local(w.model, w.moved, 0), local(w.model, w.x, 0)) < 1e-8
