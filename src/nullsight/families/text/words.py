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
    """`text` less one word and the space on one side of it. A line break between the neighbours stays."""
    parts, at = _WORD.split(text), 2 * place + 1
    last = at == len(parts) - 2
    start = at if place == 0 or (parts[at + 1] == " " and not last) else at - 1
    return "".join(parts[:start] + parts[start + 2 :])


def spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _WORD.finditer(text)]


def owners(text: str, offsets: Iterable[int]) -> list[int]:
    """The word in which each of these characters stands. A space goes with the next word, or else with the last."""
    ends = [end for _, end in spans(text)]
    return [min(bisect_right(ends, offset), len(ends) - 1) for offset in offsets]
