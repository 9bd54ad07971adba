"""Matching the names in a file to those that a model knows."""

import re
import unicodedata
from collections.abc import Iterable


def fold(name: object) -> str:
    """A name without the differences that saving and retyping bring: case, spacing and Unicode form."""
    return re.sub(r"[\s_\u200b\ufeff]+", " ", unicodedata.normalize("NFKC", str(name)).casefold()).strip()


def matches(name: object, known: Iterable[object]) -> list[int]:
    """The positions in `known` of exactly this name or, failing that, of its other spellings."""
    spelled = [str(each) for each in known]
    exact = [position for position, each in enumerate(spelled) if each == str(name)]
    return exact or [position for position, each in enumerate(spelled) if fold(each) == fold(name)]
