import copy

import pytest
import timm
import torch
import torchvision
from captum.concept import TCAV, Classifier, Concept
from sklearn.linear_model import Ridge, SGDClassifier
from torch import nn
from zoo import seeded

import nullsight as ns
from nullsight.concepts.activations.layers import resolve_layers
from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.scoring import probes
from nullsight.concepts.scoring.scorer import Scorer

QUICK = {"runs": 5, "permutations": 99}


class Given(Classifier):
    """Hands Captum a CAV instead of fitting one."""

    def __init__(self, cav):
        self.cav = cav

    def train_and_eval(self, dataloader, **options):
        return {}

    def weights(self):
        return torch.stack([self.cav, -self.cav])

    def classes(self):
        return [0, 1]


@pytest.mark.parametrize("layer", ["middle", "low.0"], ids=["block", "before an in-place ReLU"])
def test_scores_equal_captums_for_the_same_cavs(world, layer, tmp_path):
    score = ns.tcav(world.model, world.images, 1, world.tokens, world.pool, layers=[layer], runs=2)[layer]
    plain = copy.deepcopy(world.model)
    plain.low[1].inplace = False
    members = world.images[plain(world.images).argmax(1) == 1]
    sets = [[Concept(0, "a", [world.tokens]), Concept(1, "b", [world.pool])]]
    for run, cav in enumerate(score.cavs):
        peer = TCAV(plain, [layer], classifier=Given(cav), save_path=str(tmp_path / str(run)))
        theirs = peer.interpret(members, sets, target=1)["0-1"][layer]
        assert float(score.magnitudes[run]) == pytest.approx(float(theirs["magnitude"][0]), rel=1e-4)
        assert float(score.signs[run]) == pytest.approx(float(theirs["sign_count"][0]))
    assert score.magnitude == pytest.approx(float(score.magnitudes.mean()))
    assert torch.allclose(score.cavs.norm(dim=1), torch.ones(2))


@pytest.mark.parametrize("width", [5, 300])
@pytest.mark.parametrize("name", ["ridge", "sgd", "mean"])
def test_probes_from_the_gram_matrix_equal_those_fitted_on_features(name, width):
    x = torch.randn(30, width, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 3
    x[:12, 0] += 2
    labels, centred = torch.arange(30) < 12, x - x.mean(0)
    if name == "mean":
        expected = x[:12].mean(0) - x[12:].mean(0)
    else:
        peer = (
            Ridge(5 * float(centred.square().sum(1).mean()))
            if name == "ridge"
            else SGDClassifier(alpha=0.01, random_state=0)
        )
        expected = torch.tensor(peer.fit(centred.numpy(), labels.int().numpy()).coef_).flatten()
    normal = probes.fit(probes.PROBES[name], x @ x.T, torch.arange(30)[None], 12)[0] @ x
    assert torch.allclose(normal, expected / expected.norm(), atol=1e-6)


def test_random_concepts_are_rarely_significant_though_the_t_test_says_they_are():
    generator = torch.Generator().manual_seed(0)
    gradients, scores = torch.randn(5, 40, generator=generator), []
    for seed in range(300):
        x = torch.randn(48, 40, generator=generator) * torch.linspace(0.2, 2, 40)
        scores.append(Scorer(x[8:], [gradients], runs=40, permutations=99, seed=seed).score(x[:8]))
    assert 0.02 <= sum(each.p_value <= 0.05 for each in scores) / 300 <= 0.085
    assert sum(each.t_test_p_value <= 0.05 for each in scores) / 300 > 0.3
    assert sum(each.accuracy for each in scores) / 300 == pytest.approx(0.5, abs=0.03)


def test_a_planted_concept_is_found_and_relative_scores_are_opposite():
    with seeded(0):
        model = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1))
        x, up, down = 0.3 * torch.randn(3, 40, 40)
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(40))
        model[2].weight.copy_(torch.eye(40)[:1])
    up[:, 0] += 1
    down[:, 0] -= 1

    def score(target, concept, negatives):
        return ns.tcav(model, x, target, concept, negatives, predicted_only=False, **QUICK)["1"]

    found = score(1, up, x)
    assert (found.significant, found.sign) == (True, 1)
    assert found.accuracy > 0.8
    assert found.interval[0] < found.magnitude < found.interval[1]
    assert score(0, up, x).magnitude == pytest.approx(-found.magnitude)
    assert score(1, up, down).magnitude == pytest.approx(-score(1, down, up).magnitude, rel=0.05)


def test_many_at_once_equal_one_at_a_time_with_corrected_p_values(world):
    classes, concepts = {1: world.images, 0: world.pool}, {"stripes": world.tokens, "none": world.pictures(12, 9)}
    found = ns.tcav_many(world.model, classes, concepts, world.pool, layers=["high", "low"], **QUICK)
    alone = ns.tcav(world.model, world.pool, 0, world.tokens, world.pool, layers="low", **QUICK)["low"]
    assert len(found) == 8
    assert found[0, "stripes", "low"].magnitude == pytest.approx(alone.magnitude, rel=1e-5)
    assert found[0, "stripes", "low"].adjusted_p_value == pytest.approx(min(1, 8 * alone.p_value))


def test_only_images_predicted_as_the_class_count(world):
    mixed = torch.cat([world.images, world.pool])
    score = ns.tcav(world.model, mixed, 1, world.tokens, world.pool, layers="low", **QUICK)["low"]
    assert score.images == int((world.model(mixed).argmax(1) == 1).sum()) < len(mixed)


class Paired(nn.Linear):
    def forward(self, x):
        return super().forward(x), None


class Awkward(nn.Module):
    """Scales its input in place, needs a contiguous layout, and has a layer that returns a tuple."""

    def __init__(self):
        super().__init__()
        self.conv, self.pair, self.head = nn.Conv2d(3, 4, 16, 16), Paired(64, 8), nn.Linear(8, 2)
        self.drop = nn.Dropout()

    def forward(self, x):
        features = self.conv(x.sub_(0.5)).view(len(x), -1)
        return {"logits": self.head(self.drop(self.pair(features)[0].tanh()))}


@pytest.mark.parametrize(
    ("build", "chosen"),
    [
        (torchvision.models.resnet18, ["layer2", "layer3", "layer4"]),
        (lambda: torchvision.models.googlenet(init_weights=False), ["inception4a", "inception4d", "inception5a"]),
        (lambda: timm.create_model("test_vit", img_size=64), ["blocks.2", "blocks.3", "blocks.5"]),
        (Awkward, ["conv", "drop"]),
    ],
    ids=["resnet", "googlenet", "vit", "awkward"],
)
def test_architectures_get_layers_scores_and_pushes_and_are_left_as_found(build, chosen):
    with seeded(0):
        model, x = build(), torch.rand(8, 3, 64, 64)
    with open_reader(model, x) as reader:
        assert list(resolve_layers(reader, None, x)) == chosen
    layer = "pair" if build is Awkward else chosen[0]
    state, kept = torch.get_rng_state(), x.clone()
    with torch.no_grad():
        score = ns.tcav(model, x[:2], 1, x[2:4], x[4:], layers=layer, predicted_only=False, **QUICK)[layer]
        pushed = ns.push_score(model, x[2:4], x[:2], layer=layer, target=1, steps=1, predicted_only=False)
    assert score.magnitude != 0
    assert not torch.equal(pushed, x[2:4])
    assert torch.equal(x, kept)
    assert torch.equal(state, torch.get_rng_state())
    assert all(each.training and not each._forward_hooks for each in model.modules())
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"layers": ["midle"]}, "Did you mean 'middle'"),
        (lambda w: {"layers": []}, "layers is empty"),
        (lambda w: {"target": 7}, "from 0 to 1"),
        (lambda w: {"target": 0}, "none of the 24 images"),
        (lambda w: {"concept": w.tokens[:1]}, "at least 2"),
        (lambda w: {"concept": w.tokens[..., :8]}, r"expected \[rows, 3, 16, 16\]"),
        (lambda w: {"concept": w.tokens * torch.nan}, "NaN"),
        (lambda w: {"probe": "rigde"}, "Did you mean 'ridge'"),
        (lambda w: {"runs": 0}, "runs is 0"),
    ],
)
def test_bad_input_is_named(world, change, message):
    good = {"images": world.images, "target": 1, "concept": world.tokens, "negatives": world.pool}
    with pytest.raises(ns.InputError, match=message):
        ns.tcav(world.model, **good | change(world))
