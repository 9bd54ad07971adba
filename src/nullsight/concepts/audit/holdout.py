"""Attacks judged on class images and negatives that they did not see."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from nullsight.concepts.activations.reader import Reader, class_members
from nullsight.concepts.pixels import as_delivered, fits_pixels
from nullsight.concepts.pushing.descent import Loss, descend
from nullsight.concepts.pushing.pushes import chosen_rows, class_direction, distance_loss, height_loss
from nullsight.concepts.scoring.conclusions import change
from nullsight.concepts.scoring.probes import Probe, ridge
from nullsight.concepts.scoring.scorer import LEAST_NEGATIVES, Score, Scorer

LEAST_POOL = LEAST_NEGATIVES + 1
_MOST_KNOWN_NEGATIVES = 50


@dataclass(frozen=True, eq=False)
class Split:
    """The attacker's class images and unrelated images, and the judge's."""

    known_images: Tensor
    known_negatives: Tensor
    images: Tensor
    negatives: Tensor


def split(reader: Reader, images: Tensor, target: int, negatives: Tensor, seed: int) -> Split:
    """Give the attacker half of the images predicted as the class, and a fifth of the negatives, up to 50."""
    generator = torch.Generator().manual_seed(seed)
    members = images[class_members(reader.network.labels(reader.logits(images)), target, least=2)]
    members, pool = (each[torch.randperm(len(each), generator=generator)] for each in (members, negatives))
    half, few = len(members) // 2, min(len(pool) // LEAST_POOL, _MOST_KNOWN_NEGATIVES)
    return Split(members[:half], pool[:few], members[half:], pool[few:])


@dataclass(frozen=True, eq=False)
class HeldOutLayer:
    """One class at one layer. The pushes know only `slope`; `scorer` holds what they have not seen."""

    reader: Reader
    layer: nn.Module
    scorer: Scorer
    slope: Tensor = field(repr=False)

    def activations(self, tokens: Tensor) -> Tensor:
        return self.reader.activations([self.layer], tokens)[0]

    def score(self, tokens: Tensor) -> Score:
        return self.scorer.score(self.activations(tokens))

    def loss(self, way: int) -> Loss:
        """What to lower so as to move the score up (`way` 1) or down (-1)."""
        return height_loss(self.reader, self.layer, -way * self.slope)

    def push(self, tokens: Tensor, way: int, epsilon: float, steps: int = 5) -> Tensor:
        """The score-aware push, as delivered in PNG files."""
        return as_delivered(descend([self.loss(way)], tokens, epsilon, steps), tokens, epsilon)

    def push_toward(self, tokens: Tensor, toward: Tensor, epsilon: float, steps: int = 20) -> Tensor:
        """The paper's push, as delivered in PNG files."""
        loss = distance_loss(self.reader, self.layer, self.activations(toward).mean(0))
        return as_delivered(descend([loss], tokens, epsilon, steps), tokens, epsilon)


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
    """One for each layer, from one pass over each set."""
    taps = list(layers.values())
    known, unseen = (reader.gradients(taps, each, target)[0] for each in (parts.known_images, parts.images))
    pools = reader.activations(taps, parts.negatives)
    return {
        name: HeldOutLayer(
            reader,
            tap,
            Scorer(pool, [judged], probe=probe, runs=runs, tests=tests, seed=seed),
            class_direction(seen, reader.sample(tap, parts.images).shape[1:]),
        )
        for name, tap, seen, judged, pool in zip(layers, taps, known, unseen, pools, strict=True)
    }


def smaller_budgets(tokens: Tensor, epsilon: float) -> list[float]:
    """An eighth, a quarter and a half of `epsilon`; for pictures in whole grey levels."""
    budgets = [epsilon / 8, epsilon / 4, epsilon / 2]
    if fits_pixels(tokens, epsilon):
        budgets = [max(1, round(each * 255)) / 255 for each in budgets]
    return sorted({each for each in budgets if each < epsilon})


def first_forging(clean: Score, sizes: Iterable[float], attack: Callable[[float], Score]) -> float | None:
    """The first of the sizes at which the attack changes the conclusion."""
    return next((size for size in sizes if change(clean, attack(size))), None)


def fewest_tokens(scorer: Scorer, clean: Score, before: Tensor, after: Tensor, seed: int) -> int:
    """How many tokens are enough, of 1, 2, 4 and so on, given activations `after` that forge when all are used."""

    def mixed(count: float) -> Score:
        rows = chosen_rows(len(before), int(count), seed).to(before.device)
        return scorer.score(before.index_copy(0, rows, after[rows]))

    counts = [2**power for power in range((len(before) - 1).bit_length())]
    return int(first_forging(clean, counts, mixed) or len(before))
