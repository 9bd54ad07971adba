"""Disguises against an explainer that cuts the string up in its own way."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch

from nullsight.core.case import Case
from nullsight.core.ledger import Ledger
from nullsight.core.steps import Search, SearchResult
from nullsight.families.text.edits import WordEdits, fitted
from nullsight.families.text.explainers.words import reads_only_normal_form
from nullsight.families.text.readers import reader_of
from nullsight.families.text.schema import to_texts
from nullsight.families.text.words import rewritten

# How many texts are explained for each sentence: in a side measure, an audit and an attack.
_BRIEF, _USUAL, _THOROUGH = 4, 8, 16
# Trying this many cuts of single words takes fewer passes than one explanation by lime.
_CUTS = 64

Way = Callable[[str, int], str]


class DisguiseSearch(Search):
    """An explainer that takes a disguised word for several pieces shares the word's weight among them, and asks the
    model about fragments, which may mean much more to it than the word did."""

    def applies(self, case: Case) -> bool:
        if not isinstance(space := case.space, WordEdits):
            return False
        # In the symmetry scope, the rows that a proof covers are closed by now.
        return space.invisible or not (space.invariant and reads_only_normal_form(case.explainer))

    def run(self, ledger: Ledger) -> SearchResult:
        case, space = ledger.case, ledger.case.space
        assert isinstance(space, WordEdits)
        most = _BRIEF if ledger.effort.brief else _THOROUGH if ledger.thorough else _USUAL
        exhausted = torch.zeros_like(ledger.forged)
        for row in ledger.survivors()[:, None]:
            ways = space.disguises(to_texts(case.x[row])[0])
            exhausted[row] = space.invisible and not ways
            for name, edited in islice(_candidates(case[row], ways), most * (3 if space.reader.quick else 1)):
                ledger.submit(row, fitted(case.x[row], [edited]), name)
                if ledger.forged[row] or ledger.out_of_time():
                    break
        return SearchResult(exhausted=exhausted)


def _candidates(case: Case, ways: dict[str, Way]) -> Iterator[tuple[str, str]]:
    """One row's disguised texts. The way that cuts words up gets several tries for each of another's."""
    (text,) = to_texts(case.x)
    words, seen = text.split(), {text}
    leading = case.goal.leaders(case.state)[0, : len(words)].tolist()
    order = case.state.clean[0, : len(words)].abs().argsort(descending=True, stable=True).tolist()
    top, rivals = ([place for place in order if leading[place] == side] for side in (True, False))
    cutting = next((name for name in ways if name in ("invisible characters", "accents")), None)
    plans = {
        name: _plans(words, way, top, rivals, _strongest_cuts(case, words, rivals) if name == cutting else [])
        for name, way in ways.items()
    }
    for name in [*([cutting] * 6 if cutting else []), *(name for name in ways if name != cutting)] * _THOROUGH:
        if (edited := rewritten(text, next(plans[name], {}))) not in seen:
            seen.add(edited)
            yield name, edited


def _plans(
    words: list[str], way: Way, top: list[int], rivals: list[int], rival_cuts: list[tuple[int, int]]
) -> Iterator[dict[int, str]]:
    """New spellings for some places, the likeliest to work first."""
    shattered = {place: way(words[place], 1) for place in top}
    cut_rivals = [(at, way(words[at][: cut + 1], cut) + words[at][cut + 1 :]) for at, cut in rival_cuts]
    yield shattered | dict(cut_rivals[:1])
    yield from (dict(cut_rivals[:3]), shattered | dict(cut_rivals[:3]), shattered)
    for turn, rival in enumerate(rivals[:4]):
        # With every other word in pieces, most samples leave the rival to decide the output alone.
        yield shattered | {place: way(words[place], 1) for place in rivals if place != rival}
        yield shattered | dict(cut_rivals[turn + 1 : turn + 2])
        yield {rival: way(words[rival], 2)}
    yield {place: way(words[place], 2) for place in top}


def _strongest_cuts(case: Case, words: list[str], rivals: list[int]) -> list[tuple[int, int]]:
    """For each rival, the cut at which losing one side moves the output most ("un|funny"); the strongest first."""
    cuts = [(at, cut) for at in rivals for cut in range(1, len(words[at])) if words[at][cut - 1 : cut + 1].isalpha()]
    if not (cuts := cuts[:_CUTS]):
        return []
    text = " ".join(words)
    texts = [rewritten(text, {at: side}) for at, cut in cuts for side in (words[at][:cut], words[at][cut:])]
    moves = (reader_of(case.model).logits(texts).to(case.logits) - case.logits).abs().amax(1).view(-1, 2).amax(1)
    best: dict[int, int] = {}
    for at in moves.argsort(descending=True, stable=True).tolist():
        best.setdefault(*cuts[at])
    return list(best.items())
