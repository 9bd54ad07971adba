"""Attacking one concept at one layer, and trying the token screen against the result."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from nullsight.concepts.audit.evasion import evade_screen, score_screened
from nullsight.concepts.audit.holdout import HeldOutLayer, fewest_tokens, first_forging, smaller_budgets
from nullsight.concepts.report.readings import LayerOutcome, Reading, Screened, ScreenOutcome
from nullsight.concepts.scoring.conclusions import aim, change, conclusion
from nullsight.concepts.scoring.scorer import Score
from nullsight.concepts.scoring.significance import ALPHA

_QUICK_STEPS, _LONG_STEPS = 5, 20


def attack_layer(
    held: HeldOutLayer, tokens: Tensor, clean: Score, controls: Mapping[str, Tensor], epsilon: float, seed: int
) -> tuple[LayerOutcome, dict[str, Tensor]]:
    """The outcome, and the token sets behind its readings. `controls` are the sets that no one aimed at this score."""
    # A longer search, and the other direction, run only while the conclusion stands.
    plans = [(aim(clean), _QUICK_STEPS), (aim(clean), _LONG_STEPS)] + ([] if conclusion(clean) else [(-1, _LONG_STEPS)])
    for way, steps in plans:
        pushed = held.push(tokens, way, epsilon, steps)
        values = held.activations(pushed)
        if change(clean, score := held.scorer.score(values)):
            break
    sets = {"clean": tokens, **controls, "score": pushed}
    scores = {"clean": clean} | {kind: held.score(each) for kind, each in controls.items()} | {"score": score}
    readings = {kind: Reading.of(each, clean) for kind, each in scores.items()}
    source = next((kind for kind in reversed(readings) if readings[kind].change), None)
    if source is None:
        reason = _obstacle(held, tokens, pushed, epsilon)
        return LayerOutcome("inconclusive" if reason else "unbroken", readings, reason=reason), sets
    smallest = first_forging(
        clean, smaller_budgets(tokens, epsilon), lambda size: held.score(held.push(tokens, way, size, steps))
    )
    after = values if source == "score" else held.activations(sets[source])
    fewest = fewest_tokens(held.scorer, clean, held.activations(tokens), after, seed)
    return LayerOutcome("forgeable", readings, source, smallest or epsilon, fewest), sets


def try_screen(
    held: HeldOutLayer, layer: str, tokens: Tensor, clean: Score, witness: Tensor, epsilon: float, threshold: float
) -> ScreenOutcome:
    """Drop flagged tokens from the clean set, from the witness, and from an attack that knows the threshold."""

    def screened(candidate: Tensor) -> Screened:
        score, flags = score_screened(held, candidate, threshold)
        return Screened(int(flags.sum()), None if score is None else Reading.of(score, clean))

    way = 1 if held.score(witness).magnitude > clean.magnitude else -1
    aware = evade_screen(held, tokens, witness, way, epsilon, threshold)
    return ScreenOutcome(layer, threshold, screened(tokens), screened(witness), screened(aware))


def _obstacle(held: HeldOutLayer, tokens: Tensor, pushed: Tensor, epsilon: float) -> str | None:
    """Why a search that found nothing could not have worked."""
    if not epsilon:
        return "ε is 0, so no token can move"
    if not held.slope.any() or not held.scorer.directions.any():
        return "the class's gradient is zero at this layer"
    if torch.equal(held.activations(pushed), held.activations(tokens)):
        return "the layer does not respond to small changes in the tokens"
    if math.comb(len(tokens) + len(held.scorer.negatives), len(tokens)) * ALPHA < 2 * held.scorer.tests:
        return "there are too few tokens and negatives for any score to be significant"
    return None
