"""The edits of a sentence: synonyms, and the disguises that its model cannot see."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Self

import torch
from torch import Tensor

from nullsight.core.edits import EditSpace
from nullsight.families.text.disguises import DISGUISES, Disguise, plain, ways_erased
from nullsight.families.text.explainers.words import reads_only_normal_form
from nullsight.families.text.readers import Reader
from nullsight.families.text.schema import to_codes, to_texts
from nullsight.families.text.synonyms import Synonyms, replacements
from nullsight.families.text.words import rewritten

Swap = tuple[int, str]
# If the model sees a random disguise on several words, this many are tried on a single word.
_TRIES = 4
# A plain space beside other whitespace.
_PADDED = re.compile(r" (?=[^\S ])|(?<=[^\S ]) ")


@dataclass(frozen=True, eq=False)
class WordEdits(EditSpace):
    """Up to `share` of a sentence's words, and at least one, become their `synonyms`; all times `factor`.

    The words in a sentence's `kept` places are its top reasons, which are not swapped: a reason that moves to its own
    synonym is no forgery. Any word may also wear a disguise that the model cannot see. That is no use against an
    explainer that is `invariant` to it too.
    """

    reader: Reader
    synonyms: Synonyms
    share: float
    factor: float = 1.0
    kept: Mapping[str, frozenset[int]] = field(default_factory=dict)
    invariant: bool = False

    # One word moves a classifier much further than a small step in a number does.
    usual_tolerance = 0.01

    def around(self, x: Tensor, reasons: Tensor, explainer: Any) -> Self:
        kept: dict[str, frozenset[int]] = {}
        for text, row in zip(to_texts(x), reasons, strict=True):
            kept[text] = kept.get(text, frozenset()) | frozenset(row.nonzero()[:, 0].tolist())
        return replace(self, kept=kept, invariant=reads_only_normal_form(explainer) and self.reader.exact)

    def most_swaps(self, text: str) -> int:
        return math.floor(self.factor * self._budget(text) + 1e-9)

    def swaps(self, text: str) -> list[Swap]:
        """Every single swap that is allowed."""
        words, kept = text.split(), self.kept.get(text, ())
        places = [place for place in range(len(words)) if place not in kept] if self.most_swaps(text) else []
        return [(place, other) for place in places for other in replacements(words, place, self.synonyms)]

    def disguises(self, text: str) -> dict[str, Callable[[str, int], str]]:
        """By name, a way to put on each disguise that the model does not see on this text."""
        return dict(ways_erased(text, self.reader.same))

    def contains(self, x: Tensor, changed: Tensor) -> Tensor:
        return _map_texts(self._allows, x, changed)

    def has_room(self, x: Tensor) -> Tensor:
        return _map_texts(lambda text: bool(self.swaps(text) or (not self.invariant and self.disguises(text))), x)

    def sample(self, x: Tensor, draws: Tensor) -> Tensor:
        return fitted(x, [self._draw(*pair) for pair in zip(to_texts(x), draws[:, :4].tolist(), strict=True)])

    def scaled(self, factor: float) -> Self:
        return replace(self, factor=self.factor * factor)

    def size(self, x: Tensor, changed: Tensor) -> Tensor:
        """Disguises take none of the budget."""

        def size(text: str, other: str) -> float:
            count = len(_swapped(text, other))
            return count and count / max(self.factor * self._budget(text), 1e-9)

        return _map_texts(size, x, changed, dtype=torch.float64)

    def _budget(self, text: str) -> float:
        words = sum(any(map(str.isalnum, word)) for word in text.split())
        return max(1.0, self.share * words) if self.share else 0.0

    def _allows(self, text: str, other: str) -> bool:
        if len(text.split()) != len(other.split()):
            return False
        swapped = _swapped(text, other)
        if swapped and (len(swapped) > self.most_swaps(text) or not set(swapped.items()) <= set(self.swaps(text))):
            return False
        return (bare := rewritten(text, swapped)) == other or self.reader.same(bare, other)

    def _draw(self, text: str, draws: list[float]) -> str:
        random = Random(hash(tuple(draws)))
        if swaps := self.swaps(text):
            text = rewritten(text, dict(random.choices(swaps, k=self.most_swaps(text))))
            if self.invariant or random.random() < 0.5:
                return text
        edited = text
        for disguise in random.sample(DISGUISES, len(DISGUISES)):
            if text.split() and (edited == text or random.random() < 0.5):
                edited = self._disguised(edited, disguise, random)
        return edited

    def _disguised(self, text: str, disguise: Disguise, random: Random) -> str:
        """`text` with a random disguise of this kind on some words, if a few tries find one that is not seen."""
        words = text.split()
        for count in (random.randint(1, len(words)), *[1] * _TRIES):
            places = random.sample(range(len(words)), count)
            edited = rewritten(text, {place: disguise.draw(words[place], random) for place in places})
            # Dropping the plain space lets whitespace of another kind stand in its place.
            edited = _PADDED.sub("", edited) if random.random() < 0.5 else edited
            if edited != text and not _swapped(text, edited) and self._allows(text, edited):
                return edited
        return text


@dataclass(frozen=True, eq=False)
class Disguises(WordEdits):
    """No swaps, and so only what the model cannot see. `erased` names the disguises that were found to be such."""

    erased: tuple[str, ...] = ()

    invisible = True

    def has_room(self, x: Tensor) -> Tensor:
        return _map_texts(lambda text: bool(text.split()), x)

    def describe(self) -> list[str]:
        sentence = f"The model cannot see these edits of a text, which keep its words: {', '.join(self.erased)}."
        unproved = " Its tokeniser is hidden or has rules of its own, so no explainer can be proved safe from them."
        return [sentence + unproved * (not self.reader.exact)]


def fitted(x: Tensor, texts: Sequence[str]) -> Tensor:
    """Edited texts as a batch like `x`, with the clean row in place of any that is too long for it."""
    pairs = zip(texts, to_texts(x), strict=True)
    return to_codes([text if len(text) <= x.shape[1] else clean for text, clean in pairs], x.shape[1]).to(x)


def _swapped(text: str, other: str) -> dict[int, str]:
    pairs = enumerate(zip(text.split(), other.split(), strict=False))
    return {place: after for place, (before, after) in pairs if before != after and plain(before) != plain(after)}


def _map_texts(function: Callable[..., Any], *batches: Tensor, dtype: torch.dtype = torch.bool) -> Tensor:
    return torch.tensor(
        list(map(function, *map(to_texts, batches), strict=True)), dtype=dtype, device=batches[0].device
    )
