import itertools

import pytest
import torch
from scipy.stats import mannwhitneyu

import nullsight as ns
from nullsight.concepts.scoring.ranks import rank_test
from nullsight.concepts.scoring.replication import replication


def draw(seed, tokens=20, negatives=40, shift=0.0):
    values = torch.randn(tokens + negatives, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values[:tokens] + shift, values[tokens:]


@pytest.mark.parametrize("shift", [-1.0, 0.0, 0.5])
def test_the_test_is_scipys(shift):
    tokens, negatives = draw(0, shift=shift)
    found, expected = rank_test(tokens, negatives, tests=2), mannwhitneyu(tokens, negatives, method="asymptotic")
    assert found.auc == pytest.approx(expected.statistic / 800)
    assert found.adjusted_p_value == pytest.approx(min(1, 2 * expected.pvalue))
    assert bool(found.conclusion) == (2 * expected.pvalue <= 0.05)


def test_random_concepts_get_a_conclusion_at_the_stated_rate():
    assert 0.03 <= sum(bool(rank_test(*draw(seed)).conclusion) for seed in range(1000)) / 1000 <= 0.065


@pytest.mark.parametrize("side", [0, 1], ids=["tokens", "negatives"])
@pytest.mark.parametrize(("seed", "shift"), [(0, 3.0), (1, -2.0), (2, 2.5)])
def test_every_choice_of_the_tolerated_number_leaves_the_conclusion_and_one_more_does_not(side, seed, shift):
    sets = [each.round() if seed == 2 else each for each in draw(seed, 11, 11, shift)]
    clean = rank_test(*sets)
    tolerated = (clean.tolerated, clean.tolerated_negatives)[side]

    def stands(count):
        for rows, value in itertools.product(itertools.combinations(range(11), count), (-1e9, 1e9)):
            edited = [
                each.index_fill(0, torch.tensor(rows), value) if k == side else each for k, each in enumerate(sets)
            ]
            if rank_test(*edited).conclusion != clean.conclusion:
                return False
        return True

    assert tolerated > 0
    assert stands(tolerated)
    assert not stands(tolerated + 1)


def test_the_proof_holds_on_a_model_and_is_tight(world):
    def score(tokens, pool=world.pool):
        return ns.tcav(world.model, world.images, 1, tokens, pool, layers="middle", runs=2, permutations=19)["middle"]

    clean = score(world.tokens)
    assert clean.ranks.conclusion == 1
    options = {"layer": "middle", "target": 1, "direction": "up"}
    best = ns.curate_tokens(world.model, world.tokens, world.images, count=12, **options)
    worst = ns.push_score(
        world.model, world.pictures(12, 8), world.images, layer="middle", target=1, epsilon=0.1, steps=20
    )
    for count, conclusion in ((clean.tolerated, 1), (clean.tolerated + 1, 0)):
        assert score(world.tokens.index_copy(0, best[:count], worst[:count])).ranks.conclusion == conclusion
    pool = torch.cat([1e6 * world.images[: clean.tolerated_negatives], world.pool[clean.tolerated_negatives :]])
    assert clean.tolerated_negatives > 0
    assert score(world.tokens, pool).ranks.conclusion == 1


def test_the_effect_that_could_be_missed_covers_the_true_one_and_shrinks_with_more_examples():
    # Two unit normals 0.5 apart are in order with a probability of 0.638.
    few = [rank_test(*draw(seed, 5, 40, 0.5)).largest_effect for seed in range(200)]
    assert sum(each >= 0.638 for each in few) >= 190
    assert rank_test(*draw(0, 200, 200)).largest_effect < 0.62 < rank_test(*draw(0, 5, 200)).largest_effect


@pytest.mark.parametrize("signal", [0.0, 0.2, 1.0])
def test_replication_is_the_cosine_between_two_halves(signal):
    gradients = signal + torch.randn(24, 5000, generator=torch.Generator().manual_seed(0))
    halves = float(torch.cosine_similarity(gradients[:12].mean(0), gradients[12:].mean(0), 0))
    assert replication(gradients) == pytest.approx(halves, abs=0.04)
