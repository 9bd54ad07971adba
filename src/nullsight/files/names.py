"""Matching the names in a file to those that a model knows."""

import re
import unicodedata
from collections.abc import Iterable


def fold(name: object) -> str:
    """A name without the differences that saving and retyping bring: case, spacing, hyphens and Unicode form."""
    return re.sub(
        r"[\s_\u200b\ufeff]+|(?<=[a-z])-(?=[a-z])", " ", unicodedata.normalize("NFKC", str(name)).casefold()
    ).strip()


class Names:
    """A list of names to look others up in."""

    def __init__(self, known: Iterable[object]) -> None:
        self.exact: dict[str, list[int]] = {}
        self.folded: dict[str, list[int]] = {}
        for position, name in enumerate(known):
            self.exact.setdefault(str(name), []).append(position)
            self.folded.setdefault(fold(name), []).append(position)

    def find(self, name: object) -> list[int]:
        """The positions of exactly this name or, failing that, of its other spellings."""
        return self.exact.get(str(name)) or self.folded.get(fold(name), [])
