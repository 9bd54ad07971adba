"""A sentence's words, which are what stands between its spaces. No edit changes their number or their order."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping

_WORD = re.compile(r"(\S+)")


def rewritten(text: str, words: Mapping[int, str]) -> str:
    """`text` with other words in these places, and its spaces as they are."""
    parts = _WORD.split(text)
    for place, word in words.items():
        parts[2 * place + 1] = word
    return "".join(parts)


def without(text: str, place: int) -> str:
    return " ".join(word for at, word in enumerate(text.split()) if at != place)


def owners(text: str, offsets: Iterable[int]) -> list[int]:
    """The word in which each of these characters stands. A space goes with the next word, or else with the last."""
    ends = [match.end() for match in _WORD.finditer(text)]
    return [min(bisect_right(ends, offset), len(ends) - 1) for offset in offsets]
