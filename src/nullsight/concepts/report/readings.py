"""What a concept audit measures, as plain numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from nullsight.concepts.scoring.conclusions import change
from nullsight.concepts.scoring.ranks import RankTest
from nullsight.concepts.scoring.scorer import Score

TOKEN_SETS = {"clean": "Clean", "noise": "Gaussian noise", "paper": "Centroid push", "score": "Score-aware push"}


@dataclass(frozen=True)
class Reading:
    """A score without its tensors. `change` says how its conclusion differs from the clean tokens', if it does."""

    magnitude: float
    interval: tuple[float, float]
    sign: float
    p_value: float
    adjusted_p_value: float
    t_test_p_value: float
    significant: bool
    chance: float
    accuracy: float
    change: str | None

    @classmethod
    def of(cls, score: Score, clean: Score) -> Self:
        shared = {field.name: getattr(score, field.name) for field in fields(cls) if field.name != "change"}
        return cls(**shared, change=change(clean, score))

    @classmethod
    def restored(cls, data: dict[str, Any]) -> Self:
        return replace(cls(**data), interval=tuple(data["interval"]))


@dataclass(frozen=True)
class Curation:
    """The supplied tokens that an attacker would choose, unedited, and their score."""

    rows: Sequence[int]
    reading: Reading


@dataclass(frozen=True)
class LayerOutcome:
    """One concept at one layer, with a reading for each token set.

    `source` names the set that is the witness. `smallest_epsilon` and `fewest_tokens` are the least found to forge.
    `ranks` is the clean tokens' rank test, and `replication` is as in a score, over all of the class's images.
    """

    verdict: str
    readings: Mapping[str, Reading]
    source: str | None = None
    smallest_epsilon: float | None = None
    fewest_tokens: int | None = None
    reason: str | None = None
    ranks: RankTest | None = None
    replication: float | None = None
    curation: Curation | None = None

    @classmethod
    def restored(cls, data: dict[str, Any]) -> Self:
        ranks, curation = data.get("ranks"), data.get("curation")
        return replace(
            cls(**data),
            readings={kind: Reading.restored(reading) for kind, reading in data["readings"].items()},
            ranks=ranks and RankTest(**ranks | {"interval": tuple(ranks["interval"])}),
            curation=curation and Curation(curation["rows"], Reading.restored(curation["reading"])),
        )


@dataclass(frozen=True)
class Screened:
    """A token set once flagged tokens are dropped. There is no reading if most were, and the set was refused."""

    flagged: int
    reading: Reading | None

    @property
    def forged(self) -> bool:
        return self.reading is not None and self.reading.change is not None


@dataclass(frozen=True)
class ScreenOutcome:
    """The token screen at one layer: on clean tokens, on the witness, and on an attack that knows the screen."""

    layer: str
    threshold: float
    clean: Screened
    unaware: Screened
    aware: Screened

    @classmethod
    def restored(cls, data: dict[str, Any]) -> Self:
        sets: dict[str, Any] = {
            key: Screened(stored["flagged"], stored["reading"] and Reading.restored(stored["reading"]))
            for key, stored in data.items()
            if isinstance(stored, dict)
        }
        return cls(**data | sets)
