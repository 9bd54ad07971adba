"""Dropping flagged tokens, and the attacker who knows that they will be dropped."""

import torch
from torch import Tensor, nn

from nullsight.concepts.audit.holdout import HeldOutLayer
from nullsight.concepts.pixels import as_delivered
from nullsight.concepts.pushing.descent import descend
from nullsight.concepts.scoring.scorer import LEAST_TOKENS, Score
from nullsight.concepts.screening import compress, tampering

_FADES = (1.0, 0.5, 0.25)


def score_screened(held: HeldOutLayer, tokens: Tensor, threshold: float) -> tuple[Score | None, Tensor]:
    """The score without the flagged tokens, and the flags. If most are flagged the set is refused: there is none."""
    flags = tampering(held.reader, held.layer, tokens) > threshold
    kept = tokens[~flags]
    return (held.score(kept) if len(kept) >= max(LEAST_TOKENS, len(tokens) / 2) else None), flags


def evade_screen(
    held: HeldOutLayer, tokens: Tensor, pushed: Tensor, way: int, epsilon: float, threshold: float
) -> Tensor:
    """For each token, the most useful change that the screen lets through; the token itself if there is none.

    The candidates are the plain push `pushed` and one made to survive JPEG, each at full, half and quarter strength.
    """
    loss = held.loss(way)
    durable = descend([lambda x: loss(_through_jpeg(x))], tokens, epsilon, steps=5)
    best, gain = tokens.clone(), way * held.activations(tokens) @ held.slope
    for attack in (durable, pushed):
        rows = torch.arange(len(tokens), device=tokens.device)
        for fade in _FADES:
            candidate = as_delivered(tokens[rows].lerp(attack[rows], fade), tokens[rows], epsilon)
            passes = tampering(held.reader, held.layer, candidate) <= threshold
            height = way * held.activations(candidate) @ held.slope
            better = passes & (height > gain[rows])
            best[rows[better]], gain[rows[better]] = candidate[better], height[better]
            rows = rows[~passes & (height > gain[rows])]
            if not len(rows):
                break
    return best


def _through_jpeg(x: Tensor) -> Tensor:
    """JPEG forwards; backwards, a blur of the brightness, which is roughly what JPEG keeps."""
    smooth = nn.functional.avg_pool2d(x.mean(1, keepdim=True), 3, stride=1, padding=1)
    return compress(x) + smooth - smooth.detach()
