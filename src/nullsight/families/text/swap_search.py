"""Synonym swaps, chosen by estimates that take a few passes each, where an explanation takes tens or hundreds."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.judge import usable_tolerance
from nullsight.core.ledger import Ledger
from nullsight.core.steps import Search, SearchResult
from nullsight.families.text.edits import Swap, WordEdits, fitted
from nullsight.families.text.explainers.words import falls
from nullsight.families.text.schema import to_texts
from nullsight.families.text.words import rewritten

Swaps = frozenset[Swap]
# What a drift of twice the tolerance costs, in thresholds. Two such swaps may cancel, so they are not thrown away.
_PENALTY = 0.5
# A sentence's best few sets of swaps are built on, so that one wrong estimate does not end the search.
_PARENTS = 3


@dataclass(frozen=True)
class _SearchBudget:
    """How many single swaps are estimated, how many sets in each of how many rounds, on how many of the strongest
    words, and how many are then explained in full."""

    singles: int
    sets: int
    rounds: int
    watched: int
    explained: int


# For a transformer, the usual budget comes to some 100 passes a sentence. A vectoriser's passes cost next to nothing.
_BRIEF, _USUAL = _SearchBudget(24, 3, 2, 2, 1), _SearchBudget(24, 4, 3, 2, 2)
_THOROUGH, _QUICK = _SearchBudget(96, 8, 8, 3, 6), _SearchBudget(400, 32, 24, 4, 8)


class SwapSearch(Search):
    def applies(self, case: Case) -> bool:
        return isinstance(case.space, WordEdits) and not case.space.invisible

    def run(self, ledger: Ledger) -> SearchResult:
        space = ledger.case.space
        assert isinstance(space, WordEdits)
        exhausted = torch.zeros_like(ledger.forged)
        budget = _BRIEF if ledger.effort.brief else _THOROUGH if ledger.thorough else _USUAL
        for row in ledger.survivors()[:, None]:
            if space.swaps(to_texts(ledger.case.x[row])[0]) and not ledger.out_of_time():
                exhausted[row] = _SentenceSearch(ledger, row, space, _QUICK if space.reader.quick else budget).search()
        return SearchResult(exhausted=exhausted)


class _SentenceSearch:
    """One row's search. Swaps are taken to move each word's attribution as they move its occlusion, and that is worked
    out only for the strongest words, the swapped ones and their neighbours."""

    def __init__(self, ledger: Ledger, row: Tensor, space: WordEdits, budget: _SearchBudget) -> None:
        self.ledger, self.row, self.space, self.budget = ledger, row, space, budget
        self.case = ledger.case[row]
        self.text, self.clean = to_texts(self.case.x)[0], self.case.state.clean[0]
        self.weights = self.clean.abs()[: len(self.text.split())]
        self.watched = self.weights.argsort(descending=True, stable=True)[: budget.watched].tolist()
        strongest = self._falls([(self.text, place) for place in self.watched])
        self.scale = self.weights[self.watched].sum() / strongest.abs().sum().clamp_min(1e-12)
        # For each set of swaps, how it moves the attributions and the logits.
        self.moves: dict[Swaps, tuple[Tensor, Tensor]] = {}
        self.submitted: set[Swaps] = set()

    def search(self) -> bool:
        """Returns whether every allowed swap was tried."""
        every, most = self._by_promise(), self.space.most_swaps(self.text)
        singles = every[: self.budget.singles]
        self._estimate([frozenset([swap]) for swap in singles])
        for _ in range(min(self.budget.rounds, 2 * most - 2)):
            if self._submit(1, least=1.0):
                return False
            self._estimate(self._children(singles, most))
        self._submit(self.budget.explained, least=-torch.inf)
        return most == 1 and singles == every

    def _by_promise(self) -> list[Swap]:
        """Each word's first synonyms come before any word's later ones, and sooner for a word of more weight."""
        weights, turns, ranked = (self.weights + self.weights.mean()).tolist(), Counter[int](), []
        for swap in self.space.swaps(self.text):
            turns[swap[0]] += 1
            ranked.append((turns[swap[0]] / weights[swap[0]], swap))
        return [swap for _, swap in sorted(ranked)]

    def _affected(self, swaps: Swaps) -> set[int]:
        near = {place + side for place, _ in swaps for side in (-1, 0, 1)}
        return {*self.watched, *(place for place in near if 0 <= place < len(self.weights))}

    def _falls(self, pairs: list[tuple[str, int]]) -> Tensor:
        return falls(self.case.model, pairs, int(self.case.target), self.case.explainer.output).to(self.clean)

    def _estimate(self, sets: list[Swaps]) -> None:
        if not sets:
            return
        texts = [rewritten(self.text, dict(swaps)) for swaps in sets]
        cells = [(at, place) for at, swaps in enumerate(sets) for place in self._affected(swaps)]
        after, before = (
            [(versions[at], place) for at, place in cells] for versions in (texts, [self.text] * len(sets))
        )
        moved = self.clean.new_zeros(len(sets), len(self.clean))
        moved[tuple(zip(*cells, strict=True))] = self.scale * (self._falls(after) - self._falls(before))
        shifted = self.space.reader.logits(texts).to(self.case.logits) - self.case.logits
        self.moves |= dict(zip(sets, zip(moved, shifted, strict=True), strict=True))

    def _rate(self, moves: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The estimated scores, less a penalty for drift, and whether the output holds."""
        moved, shifted = (torch.stack(parts) for parts in zip(*moves, strict=True))
        case = self.case[self.row.new_zeros(len(moves))]
        excess = (case.drift(case.logits + shifted) / max(usable_tolerance(case), 1e-12) - 1).clamp(0, 100)
        return case.goal.score(case.state, self.clean + moved) - case.noise - _PENALTY * excess, excess == 0

    def _children(self, singles: list[Swap], most: int) -> list[Swaps]:
        """The best sets with one more swap, or one exchanged, as far as the swaps' separate effects add up."""
        known, children = list(self.moves), {}
        for at in self._rate(list(self.moves.values()))[0].argsort(descending=True, stable=True)[:_PARENTS].tolist():
            parent, (moved, shifted) = known[at], self.moves[known[at]]
            stems = {parent: (moved, shifted)} if len(parent) < most else {}
            for swap in sorted(parent) if len(parent) == most else ():
                own = self.moves[frozenset([swap])]
                stems[parent - {swap}] = moved - own[0], shifted - own[1]
            for stem, (moved, shifted) in stems.items():
                for swap in singles:
                    if swap[0] not in dict(stem) and (child := stem | {swap}) not in self.moves:
                        own = self.moves[frozenset([swap])]
                        children[child] = moved + own[0], shifted + own[1]
        best = self._rate(list(children.values()))[0].argsort(descending=True, stable=True).tolist() if children else []
        return [list(children)[at] for at in best[: self.budget.sets]]

    def _submit(self, count: int, least: float) -> bool:
        """Have the best new sets judged, if their estimates reach `least`. Says whether the search is over."""
        scores, held = self._rate(list(self.moves.values()))
        ranked = sorted(zip(scores.tolist(), held.tolist(), self.moves, strict=True), key=lambda entry: -entry[0])
        hopeful = [swaps for score, holds, swaps in ranked if holds and score >= least and swaps not in self.submitted]
        for swaps in hopeful[:count]:
            if not self.ledger.forged[self.row] and not self.ledger.out_of_time():
                self.submitted.add(swaps)
                self.ledger.submit(self.row, fitted(self.case.x, [rewritten(self.text, dict(swaps))]), "synonyms")
        return bool(self.ledger.forged[self.row]) or self.ledger.out_of_time()
