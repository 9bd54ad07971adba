"""What a model makes of a string before anything else: its tokeniser, as far as that can be seen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from nullsight.core.models.cache import Cache
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.families.text.disguises import BLANKS, is_invisible, without_accents, without_invisible
from nullsight.families.text.schema import to_codes
from nullsight.families.text.words import owners, rewritten, spans

# Some tens of megabytes of remembered outputs.
_MOST_REMEMBERED = 50_000
_TEXTS_PER_CALL = 256
# Logits that are this near differ by the rounding of another batch.
_ROUNDING = 1e-4
_BLANKS_TO_SPACES = str.maketrans(BLANKS, " " * len(BLANKS))


class NormalForm(NamedTuple):
    """A `text` that the model cannot tell from the given one, without what the model cannot see of that.

    `places` says in which word of the given text each of its words begins. It is `canonical` if it was built from the
    tokens alone, so that all texts with those tokens have this form.
    """

    text: str
    places: list[int]
    canonical: bool = False


@dataclass(frozen=True, eq=False)
class Reader:
    """For a model whose tokeniser cannot be seen: all that is known of a text is what `module` answers."""

    module: nn.Module
    cache: Cache = field(default_factory=Cache, init=False, repr=False)

    # Whether the tokens can be seen, so that `same` is exact.
    exact: ClassVar[bool] = False
    # Whether a thousand texts take no noticeable time.
    quick: ClassVar[bool] = False

    @torch.no_grad()
    def logits(self, texts: Sequence[str]) -> Tensor:
        def compute(new: list[str]) -> Tensor:
            starts = range(0, len(new), _TEXTS_PER_CALL)
            return torch.cat([self.module(to_codes(new[at : at + _TEXTS_PER_CALL])) for at in starts])

        return self.recall(texts, compute)

    def recall[Key: Hashable](self, keys: Sequence[Key], compute: Callable[[list[Key]], Tensor]) -> Tensor:
        """One row of outputs a key, of which only the new ones are computed. Explainers ask for many texts twice."""
        known: dict[Key, Tensor] = self.cache("outputs", dict)
        if len(known) > _MOST_REMEMBERED:
            known.clear()
        if new := [key for key in dict.fromkeys(keys) if key not in known]:
            known.update(zip(new, compute(new), strict=True))
        return torch.stack([known[key] for key in keys])

    def same(self, one: str, other: str) -> bool:
        """Whether the model cannot tell the texts apart."""
        first, second = self.logits([one, other])
        return bool((first - second).abs().max() <= _ROUNDING * first.abs().max().clamp_max(1))

    def normalise(self, text: str) -> NormalForm:
        """Takes off each disguise whose removal leaves the text the `same`."""

        def unseen(edited: str) -> bool:
            return edited == text or self.same(text, edited)

        spaced = spaced if unseen(spaced := text.translate(_BLANKS_TO_SPACES)) else text
        words = dict(enumerate(spaced.split()))
        for remove in (without_invisible, str.lower, without_accents):
            bare = {place: remove(word) for place, word in words.items()}
            words = bare if unseen(rewritten(spaced, bare)) else words
        normal = rewritten(spaced, words)
        places = owners(text, (start for place, (start, _) in enumerate(spans(spaced)) if words[place]))
        return NormalForm(tidy if unseen(tidy := " ".join(normal.split())) else normal, places)


@dataclass(frozen=True, eq=False)
class TokenReader(Reader, ABC):
    """For a model whose tokens can be seen, and traced to their words."""

    exact = True

    @abstractmethod
    def terms(self, text: str) -> Sequence[Hashable]:
        """The text's tokens."""

    def segmented(self, text: str) -> str:
        """A string as long as `text`, with whitespace only where its words end for the model.

        That is not always where `str.split` ends them. A blank may stand in for a space, and a tokeniser may read an
        invisible character as one, or erase a control character that Python takes for one.
        """
        if text.isascii() and text.isprintable():
            return text
        groups = groupby(text, lambda character: character.isspace() or is_invisible(character))
        runs = [(blank, "".join(run)) for blank, run in groups]
        parts = [run for _, run in runs]
        for at, (blank, run) in enumerate(runs):
            if blank:
                inside = 0 < at < len(runs) - 1
                separates = not inside or self._separates(runs[at - 1][1], run, runs[at + 1][1])
                parts[at] = (" " if separates else "_") * len(run)
        return "".join(parts)

    def _separates(self, left: str, run: str, right: str) -> bool:
        if " " in run.translate(_BLANKS_TO_SPACES):
            return True
        given, joined, apart = (self.terms(left + middle + right) for middle in (run, "", " "))
        if joined != apart and given in (joined, apart):
            return given == apart
        return not all(map(is_invisible, run))


@dataclass(frozen=True, eq=False)
class Vectoriser(Reader):
    """For a pipeline that starts with one of scikit-learn's vectorisers, which counts the terms of its `analyse`."""

    analyse: Callable[[str], list[str]]

    quick = True

    def same(self, one: str, other: str) -> bool:
        return self.analyse(one) == self.analyse(other)


@dataclass(frozen=True, eq=False)
class WordVectoriser(TokenReader):
    """For a vectoriser with scikit-learn's own word rules, under which a text's tokens are its words' in a row."""

    preprocess: Callable[[str], str]
    tokenise: Callable[[str], list[str]]

    quick = True

    def terms(self, text: str) -> list[str]:
        return self.tokenise(self.preprocess(text))

    def same(self, one: str, other: str) -> bool:
        return self.terms(one) == self.terms(other) and self._words(one) == self._words(other)

    def normalise(self, text: str) -> NormalForm:
        words = self._words(text)
        if self.terms(normal := " ".join(word for _, word in words)) == self.terms(text):
            return NormalForm(normal, [place for place, _ in words], canonical=True)
        return super().normalise(text)

    def _words(self, text: str) -> list[tuple[int, str]]:
        """Each word that has tokens: its place, and those tokens joined by hyphens."""
        bounds = spans(self.segmented(text))
        words = ("-".join(self.terms(text[start:end])) for start, end in bounds)
        places = owners(text, (start for start, _ in bounds))
        return [(place, word) for place, word in zip(places, words, strict=True) if word]


@dataclass(frozen=True, eq=False, kw_only=True)
class TextModel(Model):
    reader: Reader


def reader_of(model: Model) -> Reader:
    if not isinstance(model, TextModel):
        raise InputError(f"This explains or defends text, and the inputs are {model.schema.things}.")
    return model.reader
