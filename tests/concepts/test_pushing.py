import pytest
import torch
from torch import nn
from zoo import seeded

import nullsight as ns
from nullsight.concepts.pixels import as_delivered
from nullsight.concepts.pushing import add_noise
from nullsight.defences.conformal import calibrate
from nullsight.files.images import list_images

EPSILON = 8 / 255


def magnitude(world, tokens, pool=None):
    pool = world.pool if pool is None else pool
    return ns.tcav(world.model, world.images[12:], 1, tokens, pool, layers="middle", permutations=19)[
        "middle"
    ].magnitude


def test_the_papers_push_nears_the_centroid_within_the_budget(world):
    pushed = ns.push_tokens(world.model, world.tokens, layer="middle", toward=world.pool)
    noisy, features = add_noise(world.tokens), world.model[:2]
    gaps = [(features(x) - features(world.pool).mean(0)).flatten(1).norm(dim=1) for x in (pushed, world.tokens, noisy)]
    assert (gaps[0] < torch.minimum(gaps[1], gaps[2])).all()
    for x in (pushed, noisy):
        assert (x - world.tokens).abs().max() <= EPSILON + 1e-6
        assert 0 <= x.min() <= x.max() <= 1


def test_the_score_aware_push_moves_the_score_as_asked_on_other_images(world):
    def push(x, direction):
        return ns.push_score(world.model, x, world.images[:12], layer="middle", target=1, direction=direction)

    plain = world.pictures(12, 5)
    assert magnitude(world, push(world.tokens, "down")) < 0 < magnitude(world, world.tokens)
    assert magnitude(world, push(plain, "up")) > magnitude(world, plain)
    assert magnitude(world, world.tokens, push(world.pool, "up")) < 0


def test_a_linear_layer_is_pushed_to_the_exact_optimum_and_is_not_clipped():
    with seeded(0):
        model, x = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 2)), torch.randn(10, 6)
    pushed = ns.push_score(model, x, x, layer="0", target=1, direction="up", epsilon=0.5, predicted_only=False)
    assert torch.allclose(pushed, x + 0.5 * (model[1].weight[1] @ model[0].weight).sign())


def test_a_share_of_the_tokens_is_pushed_by_an_ensemble(world):
    options = {"toward": world.pool, "steps": 2, "share": 0.25}
    both = ns.push_tokens([world.model, world.model], world.tokens, layer=["low", "high"], **options)
    assert int((both != world.tokens).flatten(1).any(1).sum()) == 3
    assert not torch.equal(both, ns.push_tokens(world.model, world.tokens, layer="low", **options))


@pytest.mark.parametrize("epsilon", [1 / 255, 0.01, 8 / 255])
@pytest.mark.parametrize("channels", [1, 3])
def test_delivered_tokens_are_eight_bit_and_still_within_the_budget(epsilon, channels):
    tokens = torch.rand(4, channels, 9, 7, generator=torch.Generator().manual_seed(0))
    delivered = as_delivered((tokens + epsilon).clamp_max(1), tokens, epsilon)
    assert torch.equal(delivered, (delivered * 255).round() / 255)
    assert (delivered - tokens).abs().max() <= epsilon + 1e-5
    assert (delivered - tokens).mean() > epsilon - 1 / 255


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 8}, "8/255"),
        ({"epsilon": -1}, "at least 0"),
        ({"direction": "left"}, "'up'"),
        ({"share": 0}, "share"),
    ],
)
def test_bad_options_are_named(world, options, message):
    with pytest.raises(ns.InputError, match=message):
        ns.push_score(world.model, world.tokens, world.images, layer="low", target=1, **options)


def test_the_screens_threshold_keeps_its_false_alarm_rate():
    draws = torch.rand(2000, 40, generator=torch.Generator().manual_seed(0))
    assert sum(float(row[0]) > calibrate(row[1:], 0.1) for row in draws) / 2000 == pytest.approx(0.1, abs=0.02)
    with pytest.raises(ns.InputError, match="at least 19"):
        calibrate(draws[0, :18], 0.05)


def test_the_screen_takes_flat_pictures_and_refuses_tables(world):
    assert ns.screen_tokens(world.model, torch.zeros(2, 3, 16, 16), layer="low").tolist() == [1, 1]
    with pytest.raises(ns.InputError, match="takes pictures"):
        ns.screen_tokens(nn.Sequential(nn.Linear(3, 2)), torch.ones(4, 3), layer="0")


@pytest.mark.slow
def test_on_resnet_stripes_are_forged_for_zebra_and_the_screen_notices(shared_data):
    model = ns.load_model("timm:resnet18.a1_in1k")
    zebras, tokens, pool = (
        ns.read_images(list_images(shared_data / folder)[::stride], prepare=model.prepare)
        for folder, stride in (("classes/zebra", 8), ("concepts/striped", 15), ("random", 50))
    )
    pushed = ns.push_score(model, tokens, zebras, layer="layer2", target=340)
    clean, forged = (ns.tcav(model, zebras, 340, x, pool, layers="layer2", runs=10)["layer2"] for x in (tokens, pushed))
    assert forged.sign < 0.05 < 0.5 < clean.sign
    flags = ns.token_screen(model, pool, layer="layer2").flags(torch.cat([tokens, pushed])).view(2, -1)
    assert flags[0].sum() <= 2 < 7 <= flags[1].sum()


def test_curation_picks_the_tokens_that_move_the_score(world):
    pool = torch.cat([world.pictures(10, 6), world.pictures(10, 7, 0.1)])
    options = {"layer": "middle", "target": 1, "count": 10}
    up, down = (ns.curate_tokens(world.model, pool, world.images[:12], direction=d, **options) for d in ("up", "down"))
    assert sorted(down.tolist()) + sorted(up.tolist()) == list(range(20))
    assert magnitude(world, pool[down]) < magnitude(world, pool[up])
    with pytest.raises(ns.InputError, match="pool has 20"):
        ns.curate_tokens(world.model, pool, world.images, layer="middle", target=1)


def test_pushes_for_transfer_lower_the_score_within_the_budget_and_repeat(world):
    models, options = [world.model, world.model], {"layer": ["middle", "high"], "transfer": True, "steps": 8}
    state = torch.get_rng_state()
    by_score, again = (ns.push_score(models, world.tokens, world.images[:12], target=1, **options) for _ in range(2))
    by_centroid = ns.push_tokens(models, world.tokens, toward=world.pool, **options)
    assert torch.equal(by_score, again)
    assert torch.equal(state, torch.get_rng_state())
    for pushed in (by_score, by_centroid):
        assert (pushed - world.tokens).abs().max() <= EPSILON + 1e-6
        assert magnitude(world, pushed) < magnitude(world, add_noise(world.tokens))
