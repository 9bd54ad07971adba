import numpy as np
import pytest
import scipy.linalg
import timm
import torch
from torch import nn
from zoo import seeded

import nullsight as ns
from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.visualization.facets import _ascent
from nullsight.experiments.concepts.fid import frechet_distances


def test_the_ascent_is_the_gradient_of_the_published_objective(world):
    x, weights = world.tokens[:1].clone().requires_grad_(), torch.linspace(-1, 1, 8)
    g = world.model.low(x)
    a = world.model.middle[0](g)[:, 3].sum()
    slope = torch.autograd.grad(a, g, retain_graph=True)[0]
    expected = torch.autograd.grad(a + (weights[:, None, None] * g * slope.relu()).sum(), x)[0]
    with open_reader(world.model, world.tokens) as reader:
        found = _ascent(reader, world.model.middle, torch.tensor([3]), world.model.low, weights, x)
    assert torch.allclose(found, expected, atol=1e-5)


def test_a_picture_excites_its_channel_more_than_any_example(world):
    pictures = ns.visualize(world.model, layer="middle.0", channel=[0, 5], size=16, steps=40)
    assert pictures.shape == (2, 3, 16, 16)
    assert 0 <= pictures.min() <= pictures.max() <= 1
    painted, natural = (world.model.middle[0](world.model.low(x)).mean((2, 3)) for x in (pictures, world.pool))
    assert (painted[[0, 1], [0, 5]] > natural.amax(0)[[0, 5]]).all()


def test_a_facet_shows_its_concept():
    with seeded(0):
        model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 4, 1), nn.Flatten(), nn.Linear(256, 2))
        pool = 0.5 * torch.rand(20, 3, 8, 8)

    def colours(tint):
        tokens = pool + 0.5 * torch.eye(3)[tint][:, None, None]
        return ns.visualize(model, layer="2", channel=range(4), facet=tokens, negatives=pool, steps=30).mean((0, 2, 3))

    red, blue = colours(0), colours(2)
    assert red[0] > blue[0]
    assert blue[2] > red[2]


def test_a_transformer_is_visualised_reproducibly():
    with seeded(0):
        model, x = timm.create_model("test_vit", img_size=32), torch.rand(8, 3, 32, 32)
    options = {"layer": "blocks.3", "channel": 40, "facet": x[:4], "negatives": x[4:], "steps": 2}
    first, again, other = (ns.visualize(model, **options, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"channel": 12}, "0 to 11"), ({"facet_layer": "high"}, "lower one"), ({"negatives": None}, "Pass both")],
)
def test_bad_options_are_named(world, options, message):
    good = {"layer": "middle", "channel": 0, "facet": world.tokens, "negatives": world.pool}
    with pytest.raises(ns.InputError, match=message):
        ns.visualize(world.model, **good | options)


def test_the_frechet_distance_matches_its_formula(world):
    sets = world.pictures(40, 7), world.pictures(40, 8, 0.2)
    a, b = (world.model.low[0](x).mean((2, 3)).detach().double().numpy() for x in sets)
    spread = np.cov(a.T) + np.cov(b.T) - 2 * scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    expected = np.square(a.mean(0) - b.mean(0)).sum() + spread.trace()
    found = frechet_distances(world.model, "low.0", sets[0], {"other": sets[1]})
    assert found["other"] == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(("colours", "size"), [(1, 16), (1, (1, 16, 16)), (5, (16, 16))])
def test_a_model_gets_pictures_with_as_many_colours_as_it_takes(colours, size):
    model = nn.Sequential(nn.Conv2d(colours, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    assert ns.visualize(model, layer="0", channel=1, size=size, steps=2).shape == (1, colours, 16, 16)
    with pytest.raises(ns.InputError, match=r"size=\(colours, height, width\)"):
        ns.visualize(model, layer="0", channel=1, size=(2, 16, 16))
