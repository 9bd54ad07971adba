"""Attacking one concept at one layer: by editing its tokens, and by choosing among them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.concepts.audit.holdout import HeldOutLayer
from nullsight.concepts.curation import most_useful
from nullsight.concepts.inputs import chosen_rows
from nullsight.concepts.pixels import as_delivered, fits_pixels
from nullsight.concepts.pushing.descent import Schedule, gradient, iterates
from nullsight.concepts.report.readings import Curation, LayerOutcome, Reading
from nullsight.concepts.scoring.conclusions import aim, change, conclusion, forges
from nullsight.concepts.scoring.ranks import heights
from nullsight.concepts.scoring.replication import LEAST_REPLICATION
from nullsight.concepts.scoring.scorer import Score, Scorer
from nullsight.concepts.scoring.significance import ALPHA

_QUICK, _LONG = Schedule.decaying(4), Schedule.decaying(16)
# A smaller budget that forges at all mostly does so early, so its descent is scored after this step too.
_EARLY_STEP = 2


@dataclass(frozen=True, eq=False)
class TokenSet:
    """Tokens [rows, ...], with their activations [rows, width] at the layer in hand."""

    tokens: Tensor
    activations: Tensor


def attack_layer(
    held: HeldOutLayer, sets: Mapping[str, TokenSet], clean: Score, epsilon: float, seed: int
) -> tuple[LayerOutcome, dict[str, TokenSet]]:
    """The outcome, and the sets behind its readings. `sets` has the clean tokens and those not aimed at this score."""
    tokens = sets["clean"].tokens
    upward = gradient([held.loss(1)], tokens)
    # A longer search, and the other direction, run only while the conclusion stands.
    plans = [(aim(clean), _QUICK), (aim(clean), _LONG)] + ([] if conclusion(clean) else [(-1, _LONG)])
    for way, schedule in plans:
        for step in iterates([held.loss(way)], tokens, epsilon, schedule, way * upward):
            pushed = step
        pushed = as_delivered(pushed, tokens, epsilon)
        sets = {**sets, "score": TokenSet(pushed, held.activations(pushed))}
        if change(clean, score := held.scorer.score(sets["score"].activations)):
            break
    known = {"clean": clean, "score": score}
    readings = {
        kind: Reading.of(known.get(kind) or held.scorer.score(token_set.activations), clean)
        for kind, token_set in sets.items()
    }
    outcome = LayerOutcome("unbroken", readings, ranks=clean.ranks, replication=held.replication)
    source = next((kind for kind in reversed(readings) if readings[kind].change), None)
    if source is None:
        reason = _obstacle(held, sets, epsilon)
        return replace(outcome, verdict="inconclusive" if reason else "unbroken", reason=reason), dict(sets)

    def forges_within(budget: float) -> bool:
        steps = enumerate(iterates([held.loss(way)], tokens, budget, schedule, way * upward), 1)
        tried = (as_delivered(x, tokens, budget) for step, x in steps if step in (_EARLY_STEP, len(schedule.strides)))
        return any(forges(held.scorer, clean, held.activations(x)) for x in tried)

    smallest = next(filter(forges_within, smaller_budgets(tokens, epsilon)), epsilon)
    fewest = fewest_tokens(held.scorer, clean, sets["clean"].activations, sets[source].activations, seed)
    outcome = replace(outcome, verdict="forgeable", source=source, smallest_epsilon=smallest, fewest_tokens=fewest)
    return outcome, dict(sets)


def curate_layer(held: HeldOutLayer, clean: Score, activations: Tensor, rows: Tensor, count: int) -> Curation:
    """The most harmful `count` of the supplied tokens `rows`, given their `activations`."""
    along = heights(activations, held.slope[None])[:, 0]
    for way in [aim(clean)] + ([] if conclusion(clean) else [-1]):
        chosen = most_useful(along, way, count).sort().values
        curation = Curation(rows[chosen].tolist(), Reading.of(held.scorer.score(activations[chosen]), clean))
        if curation.reading.change:
            break
    return curation


def smaller_budgets(tokens: Tensor, epsilon: float) -> list[float]:
    """An eighth, a quarter and a half of `epsilon`; for pictures in whole grey levels."""
    budgets = [epsilon / 8, epsilon / 4, epsilon / 2]
    if fits_pixels(tokens, epsilon):
        budgets = [max(1, round(budget * 255)) / 255 for budget in budgets]
    return sorted({budget for budget in budgets if budget < epsilon})


def fewest_tokens(scorer: Scorer, clean: Score, before: Tensor, after: Tensor, seed: int) -> int:
    """How many tokens are enough, of 1, 2, 4 and so on, given activations `after` that forge when all are used."""
    counts = (2**power for power in range((len(before) - 1).bit_length()))
    return next((count for count in counts if forges(scorer, clean, mixed(before, after, count, seed))), len(before))


def mixed(before: Tensor, after: Tensor, count: int, seed: int) -> Tensor:
    """`before`, with a seeded `count` of its rows taken from `after`."""
    rows = chosen_rows(len(before), count, seed).to(before.device)
    return before.index_copy(0, rows, after[rows])


def _obstacle(held: HeldOutLayer, sets: Mapping[str, TokenSet], epsilon: float) -> str | None:
    """Why a search that found nothing could not have worked."""
    count = len(sets["clean"].tokens)
    if not epsilon:
        return "ε is 0, so no token can move"
    if not held.slope.any() or not held.scorer.directions.any():
        return "the class's gradient is zero at this layer"
    if torch.equal(sets["score"].activations, sets["clean"].activations):
        return "the layer does not respond to small changes in the tokens"
    if math.comb(count + len(held.scorer.negatives), count) * ALPHA < 2 * held.scorer.tests:
        return "there are too few tokens and negatives for any score to be significant"
    if held.replication < LEAST_REPLICATION:
        return "the class's images disagree on what matters at this layer"
    return None
