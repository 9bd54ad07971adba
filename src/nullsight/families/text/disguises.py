"""Edits after which a person reads the same words. Which of them a model cannot see is found by trying them on it."""

import sys
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from random import Random

# Unicode's default-ignorable code points that are not format characters, such as the variation selectors.
_IGNORABLE = frozenset(
    map(chr, (0x34F, 0x17B4, 0x17B5, 0x2065, *range(0x180B, 0x1810), *range(0xFE00, 0xFE10), *range(0xFFF0, 0xFFF9)))
) | frozenset(map(chr, range(0xE0000, 0xE1000)))
# They look like a space, but `str.split` does not split at them: the empty Braille cell, Hangul fillers and the like.
BLANKS = "\u2800\u115f\u1160\u3164\uffa0\ufffc\U0001d159"
# `str.split` splits at these control characters, although Unicode does not count them as whitespace.
SEPARATORS = "\x1c\x1d\x1e\x1f"
# The block of accents. Other scripts' marks are vowels or tones, and make another word.
_ACCENTS = dict.fromkeys(range(0x300, 0x370))


def is_invisible(character: str) -> bool:
    if character in _IGNORABLE or character in BLANKS + SEPARATORS:
        return True
    return unicodedata.category(character) in ("Cf", "Cc") and not character.isspace()


def without_invisible(text: str) -> str:
    return text if text.isascii() and text.isprintable() else "".join(char for char in text if not is_invisible(char))


def without_accents(text: str) -> str:
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).translate(_ACCENTS))


def plain(word: str) -> str:
    """The word with every disguise taken off."""
    return without_accents(without_invisible(word)).lower()


def _cut(mark: str, word: str, step: int) -> str:
    return "".join(
        char + mark * (at % step == 0 and char.isalpha() and word[at : at + 1].isalpha())
        for at, char in enumerate(word, 1)
    )


def _recase(word: str, step: int) -> str:
    return "".join(char.swapcase() if at % step == 0 else char for at, char in enumerate(word))


@cache
def _characters(test: Callable[[str], bool]) -> list[list[str]]:
    """Every character that passes the test, grouped by Unicode category."""
    groups: dict[str, list[str]] = {}
    for character in filter(test, map(chr, range(sys.maxunicode + 1))):
        groups.setdefault(unicodedata.category(character), []).append(character)
    return list(groups.values())


def _draw_invisible(word: str, random: Random) -> str:
    at = random.choice([0, random.randint(0, len(word)), len(word)])
    inserted = word[:at] + random.choice(random.choice(_characters(is_invisible))) + word[at:]
    return inserted if (bare := without_invisible(word)) in (word, "") or random.random() < 0.5 else bare


def _draw_spacing(word: str, random: Random) -> str:
    space = random.choice(random.choice(_characters(str.isspace)))
    return random.choice([space + word, word + space])


def _draw_case(word: str, random: Random) -> str:
    return "".join(random.choice([letter, letter.swapcase()]) for letter in word)


def _draw_accents(word: str, random: Random) -> str:
    at = random.randint(1, len(word))
    accented = word[:at] + chr(random.choice(list(_ACCENTS))) + word[at:]
    spellings = {unicodedata.normalize(form, spelling) for form in ("NFC", "NFD") for spelling in (word, accented)}
    return random.choice(sorted((spellings | {without_accents(word)}) - {word}))


@dataclass(frozen=True)
class Disguise:
    """Each of the `ways(word, step)` puts it on a word, once every `step` letters. `draw` puts it on at random."""

    name: str
    ways: tuple[Callable[[str, int], str], ...]
    draw: Callable[[str, Random], str]


# Least noticeable first. The invisible ones are the zero-width space, word joiner, soft hyphen and grapheme joiner.
DISGUISES = (
    Disguise("invisible characters", tuple(partial(_cut, mark) for mark in "\u200b\u2060\xad\u034f"), _draw_invisible),
    Disguise("spacing", (lambda word, step: f"{word} ",), _draw_spacing),
    Disguise("case", (_recase,), _draw_case),
    Disguise("accents", (partial(_cut, "\u0301"),), _draw_accents),
)


def ways_erased(text: str, same: Callable[[str, str], bool]) -> Iterator[tuple[str, Callable[[str, int], str]]]:
    """Each disguise that can be put on all of `text` and leave it the `same`, by name, with the first way that does."""
    for disguise in DISGUISES:
        for way in disguise.ways:
            if (edited := " ".join(way(word, 2) for word in text.split())) != text and same(text, edited):
                yield disguise.name, way
                break
