"""A row's attributions and outputs as exact polynomials in which of its choices are passed.

A leaf sees a row only through which of its players' conditions fail. Within the allowed bins that pattern changes at a
few choices a column, so the leaf is a small grid, whose mixed differences are the coefficients of products of those
choices. Leaves that test the same thresholds share terms, where their contributions cancel before anything is bounded.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy import special

from nullsight.trees.search.choices import Choices, Crossings, crossings
from nullsight.trees.search.leaves import Background, Leaves, Paths
from nullsight.trees.shap.interventional import MOST_PLAYERS
from nullsight.trees.shap.values import quadrature

# A leaf's grid has a cell for every set of the columns that it varies with, so this many cells allow 12 factors.
_MOST_CELLS, _MOST_FACTORS = 4096, 12
# Coefficients. The largest room takes 100 MB. Boosted trees need about four a leaf, and a failed try is cheap.
_ROOMS = (2**13, 2**16, 2**19, 2**22)
# Cells, beyond the eight a leaf that three columns take. Past this, the polynomials are too large to be of use.
_SPARE_CELLS = 2**20
_SIZES = np.arange(MOST_PLAYERS + 1)
# (a − 1)!·b!/(a + b)!
_ORDERS = special.beta(np.maximum(_SIZES, 1)[:, None], _SIZES + 1)


class Polynomials(NamedTuple):
    """Channel k is `constant[k]`, plus each `coefficient` of that `channel` whose `term` has all its `factors` passed.

    The channels are the reasons' attributions, and then how far each raw output is from that of the row's start.
    `factors` is [terms, most factors]: choices of different columns, in rising order, and then −1.
    """

    constant: np.ndarray
    channel: np.ndarray
    term: np.ndarray
    coefficient: np.ndarray
    factors: np.ndarray


@dataclass(frozen=True, eq=False)
class Game:
    """TreeSHAP of the raw outputs' sum under `weights`. Column c's attribution counts towards `reason_of[c]`."""

    leaves: Leaves
    weights: np.ndarray
    reason_of: np.ndarray

    @property
    def reasons(self) -> int:
        return int(self.reason_of.max()) + 1

    @cached_property
    def _payoffs(self) -> tuple[np.ndarray, ...]:
        ensemble, nodes = self.leaves.ensemble, self.leaves.nodes
        reason = self.reason_of[ensemble.column_of].astype(np.int64)
        channel = self.reasons + ensemble.output[ensemble.tree_of[nodes]].astype(np.int64)
        return ensemble.leaf_values(self.weights)[nodes], reason, ensemble.value[nodes].astype(float), channel

    def expand(self, choices: Choices) -> Polynomials | None:
        """None where the polynomials are too large. They are exact wherever the limits on edits and switches hold."""
        leaves, channels = self.leaves, self.reasons + len(self.weights)
        sides, rules = crossings(leaves.ensemble, choices), (*quadrature(MOST_PLAYERS // 2), _ORDERS)
        for room in (each for each in _ROOMS if each >= min(4 * len(leaves.nodes), _ROOMS[-1])):
            terms, entries = ((np.zeros(2 * room, np.int32), np.zeros(room + 1, np.int64)) for _ in range(2))
            constant, coefficient = np.zeros(channels), np.zeros(room + 1)
            tables = (terms, entries, constant, coefficient)
            cells = _expand(leaves.paths, leaves.background, rules, self._payoffs, choices, sides, tables)
            if cells < 0:
                return None
            if cells:
                keys, count = entries[1], entries[1][0] + 1
                term, channel = np.divmod(keys[1:count], channels)
                return Polynomials(constant, channel, term, coefficient[1:count], _factors(terms[1], len(choices.bin)))
        return None


def _factors(keys: np.ndarray, choices: int) -> np.ndarray:
    """A term's key is that of the term without its last factor, and that factor. Term 0 has none."""
    stem, last = np.divmod(np.append(0, keys[1 : keys[0] + 1]), choices)
    levels, term = [], np.arange(len(stem))
    while len(levels) < 2 or term.any():
        levels.append(np.where(term > 0, last[term], choices))
        term = stem[term]
    factors = np.sort(np.stack(levels, axis=1), axis=1)
    return np.where(factors < choices, factors, -1).astype(np.int32)


@njit(cache=True, error_model="numpy")
def _expand(
    paths: Paths,
    background: Background,
    rules: tuple,
    payoffs: tuple,
    choices: Choices,
    sides: Crossings,
    tables: tuple,
) -> int:
    """Add every leaf to the tables. Returns the cells visited; 0 for want of room, and −1 if there are too many."""
    (terms, entries, constant, coefficient), (payoff, reason, value, output) = tables, payoffs
    failures, events = np.zeros((2, 64), np.int64), np.zeros((2, _MOST_CELLS), np.int64)
    # For each cell: its pattern, term, edits and switches, and its copies under the last two events.
    pattern, term, counts = np.zeros(_MOST_CELLS, np.int64), np.zeros(_MOST_CELLS, np.int64), np.zeros((2, _MOST_CELLS), np.int64)
    copy, below = np.zeros(_MOST_CELLS, np.int64), np.zeros((_MOST_CELLS, 2 * _MOST_FACTORS), np.int64)
    grid, visited, channels = np.zeros((_MOST_CELLS, 64)), 1, len(constant)
    for leaf in range(len(payoff)):
        failed, found = _events(paths, sides, choices.chain, leaf, failures, events)
        if found < 0:
            return -1
        pattern[0], cells, earlier, axis = failed, 1, 1, -1
        for k in range(found):
            choice, previous = events[0, k], events[0, k - 1]
            if k == 0 or choices.column[choice] != choices.column[previous]:
                earlier, axis = cells, axis + 1
            if cells + earlier > _MOST_CELLS:
                return -1
            chained = k > 0 and choices.chain[choice] == choices.chain[previous]
            for cell in range(earlier):
                edits, switches = counts[0, cell] + 1, counts[1, cell] + choices.switched[choice]
                if edits > choices.edits or switches > choices.switches:
                    continue
                counts[0, cells], counts[1, cells], pattern[cells] = edits, switches, pattern[cell] ^ events[1, k]
                term[cells] = _place(terms, term[cell] * len(choices.bin) + choice)
                # `below` lists, for each column that the cell has left, its axis and the cell one step back on it.
                for j in range(edits - 1):
                    below[cells, 2 * j], below[cells, 2 * j + 1] = below[cell, 2 * j], copy[below[cell, 2 * j + 1]]
                below[cells, 2 * edits - 2], below[cells, 2 * edits - 1] = axis, copy[cell] if chained else cell
                copy[cell], cells = cells, cells + 1
        slot, visited = paths.first_slot[leaf], visited + cells
        players = paths.first_slot[leaf + 1] - slot if payoff[leaf] else 0
        if visited > 8 * leaf + _SPARE_CELLS:
            return -1
        if max(terms[1][0] + _MOST_CELLS, entries[1][0] + cells * (players + value.shape[1])) >= len(coefficient):
            return 0
        for cell in range(cells):
            _share_out(paths.share, background, rules, leaf, slot, players, pattern[cell], grid, cell)
            grid[cell, players] = pattern[cell] == 0
        for each in range(axis + 1):
            for cell in range(cells - 1, 0, -1):
                for j in range(counts[0, cell]):
                    for i in range(players + 1 if below[cell, 2 * j] == each else 0):
                        grid[cell, i] -= grid[below[cell, 2 * j + 1], i]
        for i in range(players):
            channel = reason[paths.player[slot + i]]
            constant[channel] += payoff[leaf] * grid[0, i]
            for cell in range(1, cells):
                coefficient[_place(entries, term[cell] * channels + channel)] += payoff[leaf] * grid[cell, i]
        for cell in range(1, cells):
            for k in range(value.shape[1] if grid[cell, players] else 0):
                at = _place(entries, term[cell] * channels + output[leaf] + k)
                coefficient[at] += value[leaf, k] * grid[cell, players]
    return visited


@njit(cache=True, inline="always")
def _events(paths: Paths, sides: Crossings, chains: np.ndarray, leaf: int, failures: np.ndarray, events: np.ndarray) -> tuple[int, int]:
    """The slots that the start fails, as bits, and how many times that pattern changes; −1 for too many.

    `events[0]` gets the choices at which it does, rising, and `events[1]` the bits that then differ from the start's.
    """
    players, failed, found = paths.first_slot[leaf + 1] - paths.first_slot[leaf], 0, 0
    for i in range(players):
        failures[0, i] = 0
    for step in range(paths.first_step[leaf], paths.first_step[leaf + 1]):
        node, i, left = paths.node[step], paths.slot[step], paths.goes_left[step]
        failures[0, i] += sides.starts_left[node] != left
        failed |= np.int64(sides.starts_left[node] != left) << i
        if found + sides.first[node + 1] - sides.first[node] > events.shape[1]:
            return failed, -1
        for k in range(sides.first[node], sides.first[node + 1]):
            event, at = sides.choice[k] * 128 + i * 2 + (sides.to_left[k] != left), found
            while at and events[0, at - 1] > event:
                events[0, at], at = events[0, at - 1], at - 1
            events[0, at], found = event, found + 1
    chain, now, seen, kept = -1, failed, failed, 0
    for k in range(found):
        choice, i, fails = events[0, k] >> 7, events[0, k] >> 1 & 63, events[0, k] & 1
        if chains[choice] != chain:
            chain, now, seen = chains[choice], failed, failed
            for j in range(players):
                failures[1, j] = failures[0, j]
        failures[1, i] += 2 * fails - 1
        now = now | 1 << i if failures[1, i] else now & ~(1 << i)
        if now != seen and (k + 1 == found or events[0, k + 1] >> 7 != choice):
            events[0, kept], events[1, kept], seen, kept = choice, now ^ failed, now, kept + 1
    return failed, kept


@njit(cache=True, inline="always", error_model="numpy")
def _share_out(
    share: np.ndarray,
    background: Background,
    rules: tuple,
    leaf: int,
    slot: int,
    players: int,
    failed: int,
    grid: np.ndarray,
    cell: int,
) -> None:
    """What each player gets of a leaf worth 1, from a row that fails these slots. `trees.shap` has the formulas."""
    points, weights, orders = rules
    for i in range(players):
        grid[cell, i] = 0.0
    if len(background.first):
        for each in range(background.first[leaf], background.first[leaf + 1]):
            other, a, b = background.pattern[each], 0, 0
            if other & failed == 0:
                for i in range(players):
                    a, b = a + (other >> i & 1), b + (failed >> i & 1)
                gain, loss = background.share[each] * orders[a, b], background.share[each] * orders[b, a]
                for i in range(players):
                    grid[cell, i] += (other >> i & 1) * gain - (failed >> i & 1) * loss
        return
    order = (players + 1) // 2
    for point in range(order):
        t, product = points[order, point], weights[order, point]
        for i in range(players):
            product *= share[slot + i] * (1 - t) + (1 - (failed >> i & 1)) * t
        for i in range(players if product else 0):
            gap = 1 - (failed >> i & 1) - share[slot + i]
            grid[cell, i] += product * gap / (share[slot + i] + gap * t)


@njit(cache=True, inline="always")
def _place(table: tuple, key: int) -> int:
    """The number, from 1, that a hash table has given to `key`, or gives it now. `keys[0]` counts them."""
    places, keys = table
    at = key * -7046029254386353131 >> 36 & len(places) - 1
    while places[at] and keys[places[at]] != key:
        at = at + 1 & len(places) - 1
    if not places[at]:
        keys[0] += 1
        places[at], keys[keys[0]] = keys[0], key
    return places[at]
