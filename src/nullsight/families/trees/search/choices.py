"""What may happen to one row: the bins that each column may take, and how many columns may change."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nullsight.families.trees.compiling import compiled
from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.walking import COLUMN, CUT, MASK, sends_left


class Choices(NamedTuple):
    """The allowed bins of every column, in one list. Column c has those from `first[c]` up to `first[c + 1]`.

    A column's choices form a tree. Its root comes first, and is the bin that the row starts in. One chain leads up
    from it and one down, and each `switched` choice (another category, or a blank) hangs from it alone. A choice is
    *passed* when the column takes it or one beyond it, so a split's side changes only with one choice or a few being
    passed. A chain's choices are neighbours in the list; `chain` has the first of them, and `parent` is −1 at a root.

    At most `switches` columns may take a switched choice, and at most `edits` may leave their roots.
    """

    first: np.ndarray
    column: np.ndarray
    bin: np.ndarray
    parent: np.ndarray
    chain: np.ndarray
    switched: np.ndarray
    switches: int
    edits: int


@dataclass(frozen=True, eq=False)
class Moves:
    """`start` is the row's own bins. Each `column` may take the `bin` beside it; they rise, and hold the row's own.

    A change is a switch in a `categorical` column, and to or from the bin `blank[c]`.
    """

    start: np.ndarray
    column: np.ndarray
    bin: np.ndarray
    categorical: np.ndarray
    blank: np.ndarray
    switches: int
    edits: int

    def switched(self, column: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Whether it is a switch for each of these columns to take the bin beside it."""
        start, blank = self.start[column], self.blank[column]
        return (bins != start) & (self.categorical[column] | (bins == blank) | (start == blank))

    def choices(self) -> Choices:
        move, switched = self.bin - self.start[self.column], self.switched(self.column, self.bin)
        # A column's chains, by number: the root, up, down, the blank; or one for each category; or one to fill it in.
        way = np.where(switched, 3 + self.bin * self.categorical[self.column], (move != 0) + (move < 0) * 1)
        order = np.lexsort((np.where(way == 2, -move, move), way, self.column))
        order = order[way[order] < (np.inf if self.edits and self.switches else 3 if self.edits else 1)]
        column, way, places = self.column[order], way[order], np.arange(len(order))
        first, follows = np.append(places[way == 0], len(order)), way == way[places - 1]
        parent = np.where(way == 0, -1, np.where(follows, places - 1, first[column]))
        chain = np.maximum.accumulate(places * (parent <= first[column]))
        first, column, bins, parent = (array.astype(np.int32) for array in (first, column, self.bin[order], parent))
        return Choices(first, column, bins, parent, chain, switched[order], int(self.switches), int(self.edits))

    def around(self, bins: np.ndarray, free: np.ndarray) -> Moves:
        """The moves that are left when every column but the `free` ones, a mask, is held in `bins`."""
        held = np.flatnonzero((bins != self.start) & ~free)
        switches, edits = self.switches - int(self.switched(held, bins[held]).sum()), self.edits - len(held)
        left = self.only(free[self.column] | (self.bin == bins[self.column]))
        return replace(left, start=np.where(free, self.start, bins), switches=switches, edits=edits)

    def within_leaves(self, ensemble: Ensemble) -> Moves:
        """The moves after which the row still reaches the same leaf of every tree."""
        first = np.searchsorted(self.column, np.arange(len(self.start) + 1))
        return self.only(_keep_leaves(self.start, first, self.bin, ensemble.roots, *ensemble.splits))

    def only(self, kept: np.ndarray) -> Moves:
        return replace(self, column=self.column[kept], bin=self.bin[kept])


@compiled()
def _keep_leaves(
    start: np.ndarray, first: np.ndarray, bins: np.ndarray, roots: np.ndarray, table: np.ndarray, masks: np.ndarray
) -> np.ndarray:
    kept = np.ones(len(bins), np.bool_)
    for node in roots:
        while table[node, 0] != node:
            c = table[node, COLUMN]
            left = sends_left(table, masks, node, start[c])
            for i in range(first[c], first[c + 1]):
                kept[i] &= sends_left(table, masks, node, bins[i]) == left
            node = table[node, np.int64(left)]
    return kept


class Crossings(NamedTuple):
    """By node: whether the row `starts_left`, and from `first` on, each `choice` that turns it `to_left` or not."""

    starts_left: np.ndarray
    first: np.ndarray
    choice: np.ndarray
    to_left: np.ndarray


def crossings(ensemble: Ensemble, choices: Choices) -> Crossings:
    table, masks = ensemble.splits
    jumps = np.flatnonzero(choices.switched & (choices.chain == np.arange(len(choices.bin))))
    return Crossings(*_cross(choices, table, masks, ensemble.layout[-1], jumps, np.searchsorted(jumps, choices.first)))


@compiled()
def _cross(
    choices: Choices,
    table: np.ndarray,
    masks: np.ndarray,
    first_bin: np.ndarray,
    jumps: np.ndarray,
    first_jump: np.ndarray,
) -> tuple:
    """Along a chain a threshold is crossed at one choice, which is looked up. Only `jumps` are tried one by one."""
    first, column, bins, parent, chain, switched, _, _ = choices
    crossed_at, room = np.full(first_bin[-1], -1), 0
    for i in range(len(bins)):
        if parent[i] >= 0 and not (switched[i] and chain[i] == i):
            for edge in range(min(bins[i], bins[parent[i]]), max(bins[i], bins[parent[i]])):
                crossed_at[first_bin[column[i]] + edge] = i
    for node in range(len(table)):
        c = table[node, COLUMN]
        room += first[c + 1] - first[c] if table[node, MASK] >= 0 else 1 + first_jump[c + 1] - first_jump[c]
    starts_left, first_crossing = np.empty(len(table), np.bool_), np.empty(len(table) + 1, np.int64)
    crossing, to_left, count = np.empty(room, np.int32), np.empty(room, np.bool_), 0
    for node in range(len(table)):
        c, cut, first_crossing[node] = table[node, COLUMN], table[node, CUT], count
        starts_left[node] = sends_left(table, masks, node, bins[first[c]])
        if table[node, MASK] >= 0:
            for i in range(first[c] + 1, first[c + 1]):
                crossing[count], to_left[count] = i, sends_left(table, masks, node, bins[i])
                count += to_left[count] != sends_left(table, masks, node, bins[parent[i]])
        elif table[node, 0] != node:
            step = crossed_at[first_bin[c] + cut] if cut >= 0 else -1
            if step >= 0:
                crossing[count], to_left[count] = step, bins[step] <= cut
                count += 1
            for jump in range(first_jump[c], first_jump[c + 1]):
                crossing[count], to_left[count] = jumps[jump], sends_left(table, masks, node, bins[jumps[jump]])
                count += to_left[count] != starts_left[node]
    first_crossing[-1] = count
    return starts_left, first_crossing, crossing, to_left
