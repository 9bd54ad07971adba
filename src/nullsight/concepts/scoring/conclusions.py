"""What a reader concludes from a score, and when an attack counts as having changed that."""

from typing import Literal

from nullsight.concepts.scoring.scorer import Score

Change = Literal["lost", "gained", "reversed"]


def conclusion(score: Score) -> int:
    """1 if the concept speaks for the class, -1 if against it, and 0 if the score is not significant."""
    return 0 if not score.significant else 1 if score.magnitude > 0 else -1


def change(clean: Score, attacked: Score) -> Change | None:
    """How the conclusion differs, if the magnitude also moved by more than a random concept's could.

    Without that margin, any nudge would forge a score that lay at the edge of significance.
    """
    before, after = conclusion(clean), conclusion(attacked)
    if before == after or abs(attacked.magnitude - clean.magnitude) <= clean.chance:
        return None
    return "gained" if not before else "lost" if not after else "reversed"


def aim(clean: Score) -> int:
    """The way in which an attacker moves the score: down for a concept that speaks for the class, or else up."""
    return -1 if conclusion(clean) > 0 else 1
