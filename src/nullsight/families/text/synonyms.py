"""Which words may stand for which: the list that comes with nullsight, or the user's own."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files

Synonyms = Mapping[str, Sequence[str]]

# Whatever a list says, a swap neither brings one of these in nor takes one out.
NEGATIONS = frozenset(
    re.findall(r"\S+", "no not never none nor neither nothing nobody nowhere cannot without hardly barely scarcely")
)
# Punctuation, a plain word, and punctuation again. Words with a hyphen, an apostrophe or a digit stay as they are.
_PARTS = re.compile(r"(\W*)([^\W\d_]+)(\W*)")


@cache
def english() -> Synonyms:
    """The groups in `synonyms.txt`, whose head says how to read it."""
    table: dict[str, dict[str, None]] = {}
    endings = [""]
    for line in files(__package__).joinpath("synonyms.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            endings = ["", *line.strip("[]").split()]
        for group in () if line.startswith(("[", "#")) else line.split(","):
            for ending in endings:
                forms = {_inflected(word.rstrip("*"), ending): word.endswith("*") for word in group.split()}
                for word in (word for word, ambiguous in forms.items() if not ambiguous):
                    table.setdefault(word, {}).update(dict.fromkeys(other for other in forms if other != word))
    return {word: tuple(others) for word, others in table.items()}


def _inflected(word: str, ending: str) -> str:
    if ending in ("s", "ed") and re.search(r"[^aeiou]y$", word):
        return word[:-1] + ("ies" if ending == "s" else "ied")
    if ending == "s":
        return word + ("es" if word.endswith(("s", "x", "z", "ch", "sh")) else "s")
    return (word.removesuffix("e") if ending else word) + ending


def replacements(words: Sequence[str], place: int, synonyms: Synonyms) -> Iterator[str]:
    """What may stand in one place of a sentence, with that word's punctuation and capitals, and to suit an a or an."""
    if (parts := _PARTS.fullmatch(words[place])) is None or parts[2].lower() in NEGATIONS:
        return
    before, word, after = parts.groups()
    previous = words[place - 1] if place else ""
    # A capital inside a sentence marks a name.
    if word.istitle() and previous[-1:].isalnum():
        return
    for other in synonyms.get(word.lower(), ()):
        clash = previous.lower() in ("a", "an") and (previous.lower() == "an") != _takes_an(other.lower())
        if other.isalpha() and other.lower() not in (word.lower(), *NEGATIONS) and not clash:
            yield (
                before + (other.upper() if word.isupper() else other.capitalize() if word.istitle() else other) + after
            )


def _takes_an(word: str) -> bool:
    return re.match(r"(?!uni[fqtv]|us[eu]|eu|one)[aeiou]|hon[eo]|hour", word) is not None
