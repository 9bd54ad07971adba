"""Attacks scored on class images and negatives that they did not see."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from nullsight.concepts.activations.layers import default_layers
from nullsight.concepts.activations.reader import Reader, class_members
from nullsight.concepts.inputs import sample_rows
from nullsight.concepts.pixels import as_delivered
from nullsight.concepts.pushing.descent import Loss, Schedule, descend
from nullsight.concepts.pushing.losses import class_direction, distance_loss, height_loss
from nullsight.concepts.scoring.probes import Probe, ridge
from nullsight.concepts.scoring.replication import LEAST_REPLICATION, replication
from nullsight.concepts.scoring.scorer import LEAST_NEGATIVES, Score, Scorer
from nullsight.families.networks.passes.layers import find_layer

# The attacker is given one negative at least, and the scorer needs the rest.
LEAST_POOL = LEAST_NEGATIVES + 1
# Beyond these numbers, the scores change little and the time goes on growing.
MOST_IMAGES, MOST_NEGATIVES = 100, 300
_MOST_KNOWN_NEGATIVES = 50
_SCORE_STEPS, _CENTROID_STEPS = Schedule.constant(5), Schedule.constant(20)


@dataclass(frozen=True, eq=False)
class Split:
    """The class images and negatives that the attacker knows, and those on which scores are taken."""

    known_images: Tensor
    known_negatives: Tensor
    images: Tensor
    negatives: Tensor


def split(reader: Reader, images: Tensor, target: int, negatives: Tensor, seed: int) -> Split:
    """Give the attacker half of the images predicted as the class, and a fifth of the negatives, up to 50."""
    images, negatives = sample_rows(images, MOST_IMAGES, seed), sample_rows(negatives, MOST_NEGATIVES, seed)
    generator = torch.Generator().manual_seed(seed)
    members = images[class_members(reader.network.task.labels(reader.logits(images)), target, least=2)]
    members, pool = (examples[torch.randperm(len(examples), generator=generator)] for examples in (members, negatives))
    half, few = len(members) // 2, min(len(pool) // LEAST_POOL, _MOST_KNOWN_NEGATIVES)
    return Split(members[:half], pool[:few], members[half:], pool[few:])


def choose_layers(reader: Reader, parts: Split, target: int) -> tuple[list[str], list[str]]:
    """The layers to audit, and the usual ones that were passed over because the class's gradient does not replicate.

    Each of those gives way to the next deeper stage at which it does. If there is none at all, the usual ones stay.
    """
    names, places = default_layers(reader, parts.images)
    usual, later = [names[place] for place in places], names[places[0] :]
    taps = [find_layer(reader.model, name) for name in later]
    gradients, _ = reader.gradients(taps, torch.cat([parts.known_images, parts.images]), target)
    sound = [
        name for name, gradient in zip(later, gradients, strict=True) if replication(gradient) >= LEAST_REPLICATION
    ]
    if not sound:
        return usual, []
    chosen, passed_over = [name for name in usual if name in sound], [name for name in usual if name not in sound]
    for name in passed_over:
        chosen += [deeper for deeper in later[later.index(name) :] if deeper in sound and deeper not in chosen][:1]
    return sorted(chosen or sound[-1:], key=later.index), passed_over


@dataclass(frozen=True, eq=False)
class HeldOutLayer:
    """One class at one layer. The pushes know only `slope`; `scorer` holds what they have not seen."""

    reader: Reader
    layer: nn.Module
    scorer: Scorer
    slope: Tensor = field(repr=False)
    replication: float

    def activations(self, tokens: Tensor) -> Tensor:
        return self.reader.activations([self.layer], tokens)[0]

    def score(self, tokens: Tensor) -> Score:
        return self.scorer.score(self.activations(tokens))

    def loss(self, way: int) -> Loss:
        """What to lower so as to move the score up (`way` 1) or down (-1)."""
        return height_loss(self.reader, self.layer, -way * self.slope)

    def push(self, tokens: Tensor, way: int, epsilon: float, schedule: Schedule = _SCORE_STEPS) -> Tensor:
        """The score-aware push, as delivered in PNG files."""
        return as_delivered(descend([self.loss(way)], tokens, epsilon, schedule), tokens, epsilon)

    def push_toward(
        self, tokens: Tensor, toward: Tensor, epsilon: float, schedule: Schedule = _CENTROID_STEPS
    ) -> Tensor:
        """The paper's push, as delivered in PNG files."""
        loss = distance_loss(self.reader, self.layer, self.activations(toward).mean(0))
        return as_delivered(descend([loss], tokens, epsilon, schedule), tokens, epsilon)


def hold_out(
    reader: Reader,
    layers: Mapping[str, nn.Module],
    parts: Split,
    target: int,
    *,
    probe: Probe = ridge,
    runs: int = 70,
    tests: int = 1,
    seed: int = 0,
) -> dict[str, HeldOutLayer]:
    """A `HeldOutLayer` for each layer, from one pass over each set of examples."""
    taps = list(layers.values())
    known, unseen = (reader.gradients(taps, images, target)[0] for images in (parts.known_images, parts.images))
    pools = reader.activations(taps, parts.negatives)
    return {
        name: HeldOutLayer(
            reader,
            tap,
            Scorer(pool, [judged], probe=probe, runs=runs, tests=tests, seed=seed),
            class_direction(seen, reader.sample(tap, parts.images).shape[1:]),
            replication(torch.cat([seen, judged])),
        )
        for name, tap, seen, judged, pool in zip(layers, taps, known, unseen, pools, strict=True)
    }
