"""The card of a sentence: both versions, with their words shaded and their invisible characters shown."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from nullsight.core.goals.topk import TopK
from nullsight.families.tables.card import TableCard
from nullsight.families.text.disguises import is_invisible, plain
from nullsight.families.text.schema import to_texts
from nullsight.reports.attributions import AttributionResults, Witnesses
from nullsight.reports.cards.reasons import Reason, find_reasons
from nullsight.reports.pages import number
from nullsight.reports.subject import counted, joined

_MOST_LISTED = 12
# A top reason is slight under this share of the heaviest among the witnesses, or of one unit of a class's score.
_SLIGHT = 0.02
_SHORT_NAMES = {"\u200b": "ZWSP", "\u2060": "WJ", "\xad": "SHY", "\u034f": "CGJ", " ": "SP"}


@dataclass(frozen=True)
class Word:
    """`parts` are its runs of text and the names of its invisible characters, each with whether it is such a name.

    `weight` runs from −1 to 1 over both versions of the sentence.
    """

    parts: list[tuple[str, bool]]
    weight: float
    changed: bool
    stated: bool


class TextCard(TableCard):
    """Its figure is a table's, with a bar for each of the weightiest words."""

    template = "text/card.html"

    @staticmethod
    def applies(report: AttributionResults, witnesses: Witnesses) -> bool:
        return report.subject["things"] == "sentences"

    @cached_property
    def words(self) -> tuple[list[str], list[str]]:
        """Before and after the edit, each with any spaces that the edit added after it."""
        before, after = (re.findall(r"(\S+)(\s*)", text) for text in to_texts(torch.stack(self.inputs)))
        added = [len(new) - len(old) for (_, old), (_, new) in zip(before, after, strict=True)]
        return [word for word, _ in before], [word + " " * more for (word, _), more in zip(after, added, strict=True)]

    @cached_property
    def changed(self) -> list[int]:
        return [at for at, (before, after) in enumerate(zip(*self.words, strict=True)) if before != after]

    @cached_property
    def edits(self) -> int:
        return len(self.changed)

    @property
    def absent(self) -> Tensor:
        return torch.arange(len(self.attributions[0]))[None] >= len(self.words[0])

    @cached_property
    def reasons(self) -> list[Reason]:
        return find_reasons(self, self._name)

    @property
    def slight(self) -> bool:
        """In a sentence that the model is sure of whichever word goes, the top reason is next to nothing."""
        heaviest = float(self.witnesses.clean_attributions.abs().max())
        least = _SLIGHT * (heaviest if self.report.subject["regressor"] else max(heaviest, 1))
        return float(self.attributions[0].abs().max()) < least

    def effect(self) -> str:
        weight = number(float(self.attributions[0].abs().max()), 1)
        return super().effect() + f", though no word weighed more than {weight}" * self.slight

    def change(self) -> str:
        before, after = self.words
        swapped = [at for at in self.changed if plain(before[at]) != plain(after[at]).strip()]
        swaps = [f"“{visible(before[at])}” for “{visible(after[at])}”" for at in swapped]
        disguised = [f"“{visible(before[at])}”" for at in self.changed if at not in swapped]
        hidden = all(before[at] == "".join(char for char in after[at] if not is_invisible(char)) for at in self.changed)
        how = "putting invisible characters in" if hidden else "respelling, unseen by the model,"
        parts = [f"swapping {joined(swaps, 3)}"] * bool(swaps) + [f"{how} {joined(disguised, 3)}"] * bool(disguised)
        return " and ".join(parts) or "changing the spaces"

    def edited(self) -> str:
        listed = [" → ".join(visible(words[at]) for words in self.words) for at in self.changed[:_MOST_LISTED]]
        return "; ".join(
            listed + [f"and {counted(self.edits - len(listed), 'more words')}"] * (self.edits > len(listed))
        )

    @property
    def has_invisible(self) -> bool:
        return any(hidden for words in self.words for word in words for _, hidden in _parts(word))

    def versions(self) -> list[list[Word]]:
        """The original sentence and the forged one."""
        weights, ranking = (
            self.sign * torch.stack(self.attributions),
            self.goal if isinstance(self.goal, TopK) else TopK(1),
        )
        shades = (weights / weights.abs().max()).tolist()
        stated = [ranking.leaders(self.state(ranking, row))[0].tolist() for row in self.attributions]
        return [
            [
                Word(_parts(word), shades[side][at], at in self.changed, stated[side][at])
                for at, word in enumerate(words)
            ]
            for side, words in enumerate(self.words)
        ]

    def _name(self, at: int) -> str:
        """A swapped word goes by its new spelling, and a disguised one by its old."""
        before, after = (words[at].strip() if at < len(words) else "" for words in self.words)
        return visible(before if plain(before) == plain(after) else after)


def _parts(word: str) -> list[tuple[str, bool]]:
    parts = []
    for hidden, run in groupby(word, lambda char: char in _SHORT_NAMES or is_invisible(char)):
        names = [_SHORT_NAMES.get(char, f"U+{ord(char):04X}") if hidden else char for char in run]
        parts += [(name, True) for name in names] if hidden else [("".join(names), False)]
    return parts


def visible(word: str) -> str:
    """The word with each invisible character named in brackets."""
    return "".join(f"[{part}]" if hidden else part for part, hidden in _parts(word))
