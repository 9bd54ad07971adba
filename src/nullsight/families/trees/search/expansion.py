"""A row's attributions and outputs as exact polynomials in which of its choices are passed.

A leaf sees a row only through which of its players' conditions fail. Within the allowed bins that pattern changes at a
few choices a column, so the leaf is a small grid, whose mixed differences are the coefficients of products of those
choices. Leaves that test the same thresholds share terms, where their contributions cancel before anything is bounded.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from nullsight.families.trees.compiling import compiled
from nullsight.families.trees.search.choices import Choices, Crossings, crossings
from nullsight.families.trees.search.leaves import Background, Leaves, Paths
from nullsight.families.trees.shap.interventional import MOST_PLAYERS, SHARES
from nullsight.families.trees.shap.values import quadrature

# A leaf's grid has a cell for every set of the columns that it varies with, so this many cells allow 12 factors.
_MOST_CELLS, _MOST_FACTORS = 4096, 12
# Table sizes in coefficients, tried in turn. The largest takes 160 MB, and boosted trees need about four a leaf.
ROOMS = (2**13, 2**16, 2**19, 2**22)
# The cells allowed beyond eight a leaf, which three columns take. With more, the polynomials are too large to use.
_SPARE_CELLS = 2**20
# About one chunk of an audit's rows, on 300 trees of depth 5.
_REMEMBERED_BYTES = 2**27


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


class ExpansionCache:
    """The latest expansions of one set of leaves, since the proof and other budgets often ask for the same again."""

    def __init__(self) -> None:
        self._kept: dict[bytes, tuple[Polynomials | bool, int]] = {}
        self._size = 0

    def recall(self, key: bytes, expand: Callable[[], Polynomials | bool]) -> Polynomials | bool:
        if key not in self._kept:
            expansion = expand()
            size = len(key) + (0 if isinstance(expansion, bool) else sum(array.nbytes for array in expansion))
            self._kept[key], self._size = (expansion, size), self._size + size
            while self._size > _REMEMBERED_BYTES and len(self._kept) > 1:
                self._size -= self._kept.pop(next(iter(self._kept)))[1]
        return self._kept[key][0]


@dataclass(frozen=True, eq=False)
class ShapGame:
    """TreeSHAP of the raw outputs' sum under `weights`. Player p's attribution counts towards `reason_of[p]`."""

    leaves: Leaves
    weights: np.ndarray
    reason_of: np.ndarray
    reasons: int
    cache: ExpansionCache = field(default_factory=ExpansionCache)

    @cached_property
    def _payoffs(self) -> tuple[np.ndarray, ...]:
        ensemble, nodes = self.leaves.ensemble, self.leaves.nodes
        reason = self.reason_of.astype(np.int64)
        channel = self.reasons + ensemble.output[ensemble.tree_of[nodes]].astype(np.int64)
        return ensemble.leaf_values(self.weights)[nodes], reason, ensemble.value[nodes].astype(float), channel

    def expand(self, choices: Choices, most: int) -> Polynomials | None:
        """None past `most` coefficients. The polynomials are exact wherever the limits on edits and switches hold."""
        for room in (size for size in ROOMS if min(4 * len(self.leaves.nodes), most) <= size <= most):
            parts = self.weights, choices.first, choices.bin, choices.switched, [choices.switches, choices.edits, room]
            expansion = self.cache.recall(np.concatenate(parts).tobytes(), partial(self._expand, choices, room))
            if expansion is not True:
                return expansion or None
        return None

    def _expand(self, choices: Choices, room: int) -> Polynomials | bool:
        """The polynomials, or else whether they might fit into more room."""
        leaves, channels = self.leaves, self.reasons + len(self.weights)
        sides, rules = crossings(leaves.ensemble, choices), (quadrature(MOST_PLAYERS // 2), SHARES)
        # One hash table numbers the terms, and one the pairs of a term and a channel.
        places, keys = np.zeros((2, 2 * room), np.int32), np.zeros((2, room + 1), np.int64)
        constant, coefficient = np.zeros(channels), np.zeros(room + 1)
        tables = (places, keys, constant, coefficient)
        if (cells := _expand(leaves.paths, leaves.background, rules, self._payoffs, choices, sides, tables)) <= 0:
            return cells == 0
        used = slice(1, keys[1, 0] + 1)
        term, channel = np.divmod(keys[1, used], channels)
        return Polynomials(constant, channel, term, coefficient[used].copy(), _factors(keys[0], len(choices.bin)))


@compiled()
def _factors(keys: np.ndarray, choices: int) -> np.ndarray:
    """A term's key is that of an earlier term, without its last factor, and that factor. Term 0 has none."""
    degrees, width = np.zeros(keys[0] + 1, np.int64), 2
    for term in range(1, len(degrees)):
        degrees[term] = degrees[keys[term] // choices] + 1
        width = max(width, degrees[term])
    factors = np.full((len(degrees), width), -1, np.int32)
    for term in range(len(degrees)):
        stem = term
        for place in range(degrees[term] - 1, -1, -1):
            stem, factors[term, place] = divmod(keys[stem], choices)
    return factors


@compiled(error_model="numpy")
def _expand(
    paths: Paths,
    background: Background,
    rules: tuple,
    payoffs: tuple,
    choices: Choices,
    sides: Crossings,
    tables: tuple,
) -> int:
    """Add every leaf to the tables. Returns the cells visited; 0 for want of room, and −1 if there are too many.

    The steps are inner functions, because numba counts references to each array that a call is passed, and that would
    double the time.
    """
    first_slot, player, share, first_step, step_node, goes_left, step_slot = paths
    first_pattern, other_pattern, other_share = background
    starts_left, first_crossing, crossing, to_left = sides
    _, column, bins, _, chain, switched, most_switches, most_edits = choices
    (rule, orders), (payoff, reason, value, output) = rules, payoffs
    places, keys, constant, coefficient = tables
    failures, events = np.zeros((2, 64), np.int64), np.zeros((2, _MOST_CELLS), np.int64)
    # For each cell of a leaf: the slots that it fails, its term, its edits and switches, and its latest copy. `below`
    # lists, for each column that the cell has left the root of, that column's axis and the cell one step back on it.
    cell, below = np.zeros((5, _MOST_CELLS), np.int64), np.empty((_MOST_CELLS, 2 * _MOST_FACTORS), np.int64)
    pattern, term, edits, switches, copy = cell[0], cell[1], cell[2], cell[3], cell[4]
    grid = np.empty((_MOST_CELLS, 64))

    def number(table: int, key: int) -> int:
        """The number, from 1, that a hash table has given to `key`, or gives it now. `keys[table, 0]` counts them."""
        at = key * -7046029254386353131 >> 36 & places.shape[1] - 1
        while places[table, at] and keys[table, places[table, at]] != key:
            at = at + 1 & places.shape[1] - 1
        if not places[table, at]:
            keys[table, 0] += 1
            places[table, at], keys[table, keys[table, 0]] = keys[table, 0], key
        return places[table, at]

    def list_crossings(leaf: int) -> int:
        """Set the start's pattern, and sort the path's crossings into `events[0]`. Returns their count."""
        crossed = pattern[0] = 0
        for i in range(first_slot[leaf + 1] - first_slot[leaf]):
            failures[0, i] = 0
        for step in range(first_step[leaf], first_step[leaf + 1]):
            node, i, left = step_node[step], step_slot[step], goes_left[step]
            failures[0, i] += starts_left[node] != left
            pattern[0] |= np.int64(starts_left[node] != left) << i
            for k in range(
                first_crossing[node], min(first_crossing[node + 1], first_crossing[node] + _MOST_CELLS - crossed)
            ):
                event, at = crossing[k] * 128 + i * 2 + (to_left[k] != left), crossed
                while at and events[0, at - 1] > event:
                    events[0, at], at = events[0, at - 1], at - 1
                events[0, at], crossed = event, crossed + 1
        return crossed

    def keep_changes(crossed: int, players: int) -> int:
        """Keep the choices that change the pattern. `events[1]` gets the bits that then differ from the start's."""
        head, now, seen, kept = -1, 0, 0, 0
        for k in range(crossed):
            choice, i, fails = events[0, k] >> 7, events[0, k] >> 1 & 63, events[0, k] & 1
            if chain[choice] != head:
                head, now, seen = chain[choice], pattern[0], pattern[0]
                for j in range(players):
                    failures[1, j] = failures[0, j]
            failures[1, i] += 2 * fails - 1
            now = now | 1 << i if failures[1, i] else now & ~(1 << i)
            if now != seen and (k + 1 == crossed or events[0, k + 1] >> 7 != choice):
                events[0, kept], events[1, kept], seen, kept = choice, now ^ pattern[0], now, kept + 1
        return kept

    def lay_cells(changes: int) -> tuple[int, int]:
        """Each change copies the cells that were there before its column. Returns the counts of cells and of axes."""
        cells, earlier, axes = 1, 1, 0
        for k in range(changes):
            choice, previous = events[0, k], events[0, max(k - 1, 0)]
            if k == 0 or column[choice] != column[previous]:
                earlier, axes = cells, axes + 1
            for old in range(earlier):
                if cells == _MOST_CELLS or edits[old] == most_edits or switches[old] + switched[choice] > most_switches:
                    continue
                edits[cells], switches[cells] = edits[old] + 1, switches[old] + switched[choice]
                pattern[cells], term[cells] = pattern[old] ^ events[1, k], number(0, term[old] * len(bins) + choice)
                for j in range(edits[old]):
                    below[cells, 2 * j], below[cells, 2 * j + 1] = below[old, 2 * j], copy[below[old, 2 * j + 1]]
                below[cells, 2 * edits[old]] = axes - 1
                below[cells, 2 * edits[old] + 1] = copy[old] if k and chain[choice] == chain[previous] else old
                copy[old], cells = cells, cells + 1
        return cells, axes

    def share_out(leaf: int, players: int, at: int) -> None:
        """What each player gets of a leaf worth 1, in one cell. The formulas are those of `trees.shap`."""
        failed, slot, order = pattern[at], first_slot[leaf], 0 if len(first_pattern) else (players + 1) // 2
        for i in range(players):
            grid[at, i] = 0.0
        for point in range(order):
            t, product = rule[order, point, 0], rule[order, point, 1]
            for i in range(players):
                product *= share[slot + i] * (1 - t) + (1 - (failed >> i & 1)) * t
            for i in range(players if product else 0):
                gap = 1 - (failed >> i & 1) - share[slot + i]
                grid[at, i] += product * gap / (share[slot + i] + gap * t)
        if len(first_pattern):
            for entry in range(first_pattern[leaf], first_pattern[leaf + 1]):
                other, a, b = other_pattern[entry], 0, 0
                if other & failed == 0:
                    for i in range(players):
                        a, b = a + (other >> i & 1), b + (failed >> i & 1)
                    gain, loss = other_share[entry] * orders[a, b], other_share[entry] * orders[b, a]
                    for i in range(players):
                        grid[at, i] += (other >> i & 1) * gain - (failed >> i & 1) * loss

    visited, channels = 1, len(constant)
    for leaf in range(len(payoff)):
        slot, players, crossed = first_slot[leaf], first_slot[leaf + 1] - first_slot[leaf], list_crossings(leaf)
        changes, unreached = keep_changes(crossed, players), pattern[0]
        for k in range(changes):
            unreached &= ~events[1, k]
        if unreached and not payoff[leaf] and crossed < _MOST_CELLS:
            continue
        cells, axes = lay_cells(changes)
        visited, players = visited + cells, players if payoff[leaf] else 0
        if max(crossed, cells) == _MOST_CELLS or visited > 8 * leaf + _SPARE_CELLS:
            return -1
        if max(keys[0, 0] + _MOST_CELLS, keys[1, 0] + cells * (players + value.shape[1])) >= len(coefficient):
            return 0
        for at in range(cells):
            share_out(leaf, players, at)
            grid[at, players] = pattern[at] == 0
        for axis in range(axes):
            for at in range(cells - 1, 0, -1):
                for j in range(edits[at]):
                    for i in range(players + 1 if below[at, 2 * j] == axis else 0):
                        grid[at, i] -= grid[below[at, 2 * j + 1], i]
        for i in range(players):
            channel = reason[player[slot + i]]
            constant[channel] += payoff[leaf] * grid[0, i]
            for at in range(1, cells):
                coefficient[number(1, term[at] * channels + channel)] += payoff[leaf] * grid[at, i]
        for at in range(1, cells):
            for k in range(value.shape[1] if grid[at, players] else 0):
                coefficient[number(1, term[at] * channels + output[leaf] + k)] += value[leaf, k] * grid[at, players]
    return visited
