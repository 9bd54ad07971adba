"""Dropping flagged tokens, and the attacker who knows that they will be dropped."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nullsight.concepts.audit.attacks import TokenSet
from nullsight.concepts.audit.holdout import HeldOutLayer
from nullsight.concepts.pixels import as_delivered
from nullsight.concepts.pushing.descent import Schedule, descend
from nullsight.concepts.report.readings import Reading, Screened, ScreenOutcome
from nullsight.concepts.scoring.scorer import LEAST_TOKENS, Score, Scorer
from nullsight.concepts.screening import compress, tampering

# A token that the screen flags is tried again with these shares of its edit.
_FADES = (1.0, 0.5, 0.25)


@dataclass(frozen=True, eq=False)
class Flagged(TokenSet):
    """`flags` [rows] is True for the tokens that the screen drops."""

    flags: Tensor

    def score(self, scorer: Scorer) -> Score | None:
        """The score without the flagged tokens. If most are flagged the set is refused, and there is none."""
        kept = self.activations[~self.flags]
        return scorer.score(kept) if len(kept) >= max(LEAST_TOKENS, len(self.tokens) / 2) else None


def flag(held: HeldOutLayer, token_set: TokenSet, threshold: float) -> Flagged:
    scores = tampering(held.reader, held.layer, token_set.tokens, token_set.activations)
    return Flagged(token_set.tokens, token_set.activations, scores > threshold)


def try_screen(
    held: HeldOutLayer, layer: str, tokens: TokenSet, witness: TokenSet, clean: Score, epsilon: float, threshold: float
) -> ScreenOutcome:
    """Drop flagged tokens from the clean set, from the witness, and from an attack that knows the threshold."""

    def screened(flagged: Flagged) -> Screened:
        score = flagged.score(held.scorer)
        return Screened(int(flagged.flags.sum()), None if score is None else Reading.of(score, clean))

    honest = flag(held, tokens, threshold)
    way = 1 if held.scorer.magnitude(witness.activations) > clean.magnitude else -1
    for evading in evade_screen(held, honest, witness.tokens, way, epsilon, threshold):
        if (aware := screened(evading)).forged:
            break
    return ScreenOutcome(layer, threshold, screened(honest), screened(flag(held, witness, threshold)), aware)


def evade_screen(
    held: HeldOutLayer, clean: Flagged, pushed: Tensor, way: int, epsilon: float, threshold: float
) -> Iterator[Flagged]:
    """Ever better sets, in which each token has the most useful change that the screen lets through, if any.

    The candidates are a push made to survive JPEG and the plain push `pushed`, each at full, half and quarter strength.
    """
    loss, tokens, best = held.loss(way), clean.tokens, clean
    durable = descend([lambda x: loss(_through_jpeg(x))], tokens, epsilon, Schedule.constant(5))
    for attack in (durable, pushed):
        rows = torch.arange(len(tokens), device=tokens.device)
        for fade in _FADES:
            candidate = as_delivered(tokens[rows].lerp(attack[rows], fade), tokens[rows], epsilon)
            flagged = flag(held, TokenSet(candidate, held.activations(candidate)), threshold)
            useful = way * (flagged.activations - best.activations[rows]) @ held.slope > 0
            taken = useful & ~flagged.flags
            best = Flagged(
                best.tokens.index_copy(0, rows[taken], candidate[taken]),
                best.activations.index_copy(0, rows[taken], flagged.activations[taken]),
                best.flags.index_fill(0, rows[taken], False),
            )
            yield best
            rows = rows[useful & flagged.flags]
            if not len(rows):
                break


def _through_jpeg(x: Tensor) -> Tensor:
    """JPEG forwards; backwards, a blur of the brightness, which is roughly what JPEG keeps."""
    smooth = nn.functional.avg_pool2d(x.mean(1, keepdim=True), 3, stride=1, padding=1)
    return compress(x) + smooth - smooth.detach()
