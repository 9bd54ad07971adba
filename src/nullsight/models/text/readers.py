"""What a model makes of a string before anything else: its tokeniser, as far as that can be seen."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from nullsight.data.text.disguises import DISGUISES
from nullsight.data.text.schema import to_codes
from nullsight.data.text.words import without
from nullsight.errors import InputError
from nullsight.models.memo import remembered
from nullsight.models.model import Model

_Key = TypeVar("_Key", bound=Hashable)
# Some tens of megabytes of remembered outputs.
_MOST_REMEMBERED = 50_000
_TEXTS_PER_CALL = 256
# Logits that are this near differ by the rounding of another batch.
_ROUNDING = 1e-4


@remembered(lambda owner: owner)
def _outputs(owner: nn.Module) -> dict[Any, Tensor]:
    return {}


def recall(owner: nn.Module, keys: Sequence[_Key], compute: Callable[[list[_Key]], Tensor]) -> Tensor:
    """One row of outputs a key, of which only the new ones are computed. Explainers ask for many texts twice."""
    if len(known := _outputs(owner)) > _MOST_REMEMBERED:
        known.clear()
    if new := [key for key in dict.fromkeys(keys) if key not in known]:
        known.update(zip(new, compute(new), strict=True))
    return torch.stack([known[key] for key in keys])


@dataclass(frozen=True, eq=False)
class Reader:
    """For a model whose tokeniser cannot be seen: all that is known of a text is what `module` answers."""

    module: nn.Module

    # Whether texts that are the `same` provably stay so when a word is left out, and have one `normal_words`.
    exact: ClassVar[bool] = False
    # Whether a thousand texts take no noticeable time.
    quick: ClassVar[bool] = False

    @torch.no_grad()
    def logits(self, texts: Sequence[str]) -> Tensor:
        def compute(new: list[str]) -> Tensor:
            starts = range(0, len(new), _TEXTS_PER_CALL)
            return torch.cat([self.module(to_codes(new[at : at + _TEXTS_PER_CALL])) for at in starts])

        return recall(self.module, texts, compute)

    def occluded(self, pairs: Sequence[tuple[str, int]]) -> Tensor:
        """The logits of each text without the word in that place."""
        return self.logits([without(text, place) for text, place in pairs])

    def same(self, one: str, other: str) -> bool:
        """Whether the model cannot tell the texts apart."""
        first, second = self.logits([one, other])
        return bool((first - second).abs().max() <= _ROUNDING * first.abs().max().clamp_max(1))

    def normal_words(self, text: str) -> list[str]:
        """Each word of `text` without what the model cannot see of it, which may leave nothing."""
        words = text.split()
        for disguise in DISGUISES:
            bare = [disguise.remove(word) for word in words]
            words = bare if bare == words or self.same(text, " ".join(bare)) else words
        return words


@dataclass(frozen=True, eq=False)
class Vectoriser(Reader):
    """For a pipeline that starts with one of scikit-learn's vectorisers, which counts the terms of its `analyse`."""

    analyse: Callable[[str], list[str]]

    quick = True

    def same(self, one: str, other: str) -> bool:
        return self.analyse(one) == self.analyse(other)


@dataclass(frozen=True, eq=False)
class WordVectoriser(Reader):
    """The same with scikit-learn's own rules for words, under which a text's tokens are its words' tokens in a row."""

    preprocess: Callable[[str], str]
    tokenise: Callable[[str], list[str]]

    exact, quick = True, True

    def same(self, one: str, other: str) -> bool:
        return self.normal_words(one) == self.normal_words(other)

    def normal_words(self, text: str) -> list[str]:
        return ["-".join(self.tokenise(self.preprocess(word))) for word in text.split()]


@dataclass(frozen=True, eq=False, kw_only=True)
class TextModel(Model):
    reader: Reader


def reader_of(model: Model) -> Reader:
    if not isinstance(model, TextModel):
        raise InputError(f"This explains or defends text, and the inputs are {model.schema.things}.")
    return model.reader
