import pytest
import torch
from zoo import inputs, small

import nullsight as ns


@pytest.fixture(params=range(3))
def parts(request):
    model, x = small(12, 4, 3, seed=request.param).double(), inputs(6, 12, seed=request.param).double()
    return model, x, ns.symmetry(model, x)


def generator(symmetry, seed):
    y, z, shift = (inputs(2, 12, seed=seed + offset).double() - 0.5 for offset in (0, 10, 20))
    return symmetry.generator(y, z, shift=shift[0])


def test_the_exponential_is_the_dense_one_and_keeps_the_output(parts):
    model, x, symmetry = parts
    field = generator(symmetry, 0) + 2 * generator(symmetry, 1)
    dense = torch.zeros(13, 13).double()
    dense[:12, :12], dense[:12, 12] = field.matrix(), field.shift
    flow = torch.linalg.matrix_exp(0.7 * dense)
    assert torch.allclose(field.exp(0.7)(x), x @ flow[:12, :12].T + flow[:12, 12], atol=1e-12)
    assert (model(field.exp(0.7)(x)) - model(x)).abs().max() < 1e-12


def test_group_laws(parts):
    _, x, symmetry = parts
    g, h = generator(symmetry, 0).exp(), generator(symmetry, 1).exp()
    assert torch.allclose((g @ h)(x), g(h(x)))
    assert not torch.allclose((g @ h)(x), (h @ g)(x))
    assert torch.allclose((g @ h).inverse()(g(h(x))), x)
    assert torch.allclose(g.inverse()(x), generator(symmetry, 0).exp(-1)(x))


@pytest.mark.parametrize("norm", ["inf", 2])
@pytest.mark.parametrize("algorithm", ["translate", "rotate"])
def test_both_algorithms_spend_the_budget_and_keep_the_logits(parts, algorithm, norm):
    model, x, symmetry = parts
    moved = getattr(symmetry, algorithm)(x, 0.1, seed=3, norm=norm)
    sizes = (moved - x).norm(float(norm), dim=1)
    assert sizes.max() <= 0.1
    assert sizes.min() > 0.099
    assert (model(moved) - model(x)).abs().max() < 1e-12
    assert torch.allclose(moved.norm(dim=1), x.norm(dim=1)) == (algorithm == "rotate")
    assert torch.equal(moved, getattr(symmetry, algorithm)(x, 0.1, seed=3, norm=norm))


def test_without_a_kernel_nothing_moves():
    x = inputs(3, 5)
    symmetry = ns.symmetry(small(5, 9, 2), x)
    assert torch.equal(symmetry.translate(x, 0.1), x)
    assert torch.equal(symmetry.rotate(x, 0.1), x)
    assert not symmetry.project(x).any()


def test_bad_arguments_are_named(parts):
    _, x, symmetry = parts
    with pytest.raises(ns.InputError, match="epsilon"):
        symmetry.translate(x, -1)
    with pytest.raises(ns.InputError, match="shape"):
        symmetry.project(x[:, :5])
    with pytest.raises(ns.InputError, match="bounds"):
        symmetry.translate(x + 5, 0.1, bounds=(0, 1))


def test_a_bound_may_be_open():
    x = inputs(20, 6) / 10
    moved = ns.symmetry(small(6, 3, 2), x).translate(x, 0.5, bounds=(0, None))
    assert moved.min() > -1e-6
    assert (moved - x).abs().max() > 0.1
