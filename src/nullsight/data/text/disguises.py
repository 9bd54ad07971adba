"""Edits after which a person reads the same words. Which of them a model cannot see is found by trying them on it."""

import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

# Marks that draw nothing: the grapheme joiner and the variation selectors.
_BLANK_MARKS = frozenset(map(chr, (0x34F, *range(0xFE00, 0xFE10), *range(0xE0100, 0xE01F0))))
# The block of accents. Other scripts' marks are vowels or tones, and make another word.
_ACCENTS = dict.fromkeys(range(0x300, 0x370))


def is_invisible(character: str) -> bool:
    return character in _BLANK_MARKS or (unicodedata.category(character) in ("Cf", "Cc") and not character.isspace())


def without_invisible(text: str) -> str:
    return text if text.isascii() and text.isprintable() else "".join(each for each in text if not is_invisible(each))


def without_accents(text: str) -> str:
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).translate(_ACCENTS))


def plain(word: str) -> str:
    """The word with every disguise taken off."""
    return without_accents(without_invisible(word)).lower()


def _cut(mark: str, word: str, step: int) -> str:
    return "".join(
        each + mark * (at % step == 0 and each.isalpha() and word[at : at + 1].isalpha())
        for at, each in enumerate(word, 1)
    )


def _recase(word: str, step: int) -> str:
    return "".join(each.swapcase() if at % step == 0 else each for at, each in enumerate(word))


@dataclass(frozen=True)
class Disguise:
    """Each of the `ways(word, step)` puts it on a word, once every `step` letters; `remove` takes it off a text."""

    name: str
    ways: tuple[Callable[[str, int], str], ...]
    remove: Callable[[str], str]


# Least noticeable first. The invisible ones are the zero-width space, word joiner, soft hyphen and grapheme joiner.
DISGUISES = (
    Disguise(
        "invisible characters", tuple(partial(_cut, mark) for mark in "\u200b\u2060\xad\u034f"), without_invisible
    ),
    Disguise("spacing", (lambda word, step: f"{word} ",), lambda text: " ".join(text.split())),
    Disguise("case", (_recase,), str.lower),
    Disguise("accents", (partial(_cut, "\u0301"),), without_accents),
)


def ways_erased(text: str, same: Callable[[str, str], bool]) -> Iterator[tuple[str, Callable[[str, int], str]]]:
    """Each disguise that can be put on all of `text` and leave it the `same`, by name, with the first way that does."""
    for disguise in DISGUISES:
        for way in disguise.ways:
            if (edited := " ".join(way(word, 2) for word in text.split())) != text and same(text, edited):
                yield disguise.name, way
                break
