"""What a reader concludes from a score, and when an attack counts as having changed that."""

from typing import Literal, Protocol

from torch import Tensor

from nullsight.concepts.scoring.scorer import Score, Scorer

Change = Literal["lost", "gained", "reversed"]


class Tested(Protocol):
    """A score with its test of significance, as it was computed or as a report holds it."""

    @property
    def significant(self) -> bool: ...
    @property
    def magnitude(self) -> float: ...
    @property
    def chance(self) -> float: ...


def conclusion(score: Tested) -> int:
    """1 if the concept speaks for the class, -1 if against it, and 0 if the score is not significant."""
    return 0 if not score.significant else 1 if score.magnitude > 0 else -1


def change(clean: Tested, attacked: Tested) -> Change | None:
    """How the conclusion differs, if the magnitude also moved by more than a random concept's could.

    Without that margin, any nudge would forge a score that lay at the edge of significance.
    """
    before, after = conclusion(clean), conclusion(attacked)
    if before == after or abs(attacked.magnitude - clean.magnitude) <= clean.chance:
        return None
    return "gained" if not before else "lost" if not after else "reversed"


def forges(scorer: Scorer, clean: Score, tokens: Tensor) -> bool:
    """Whether these activations change the conclusion. The permutations are spared if the margin is not met."""
    moved = abs(scorer.magnitude(tokens) - clean.magnitude) > clean.chance
    return moved and change(clean, scorer.score(tokens)) is not None


def aim(clean: Score) -> int:
    """The way in which an attacker moves the score: down for a concept that speaks for the class, or else up."""
    return -1 if conclusion(clean) > 0 else 1
