"""What may happen to one row: the bins that each column may take, and how many columns may change."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import njit

from nullsight.trees.ensemble import Ensemble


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
    """`start` is the row's own bins, and `allowed[c]` the rising bins that column c may take, its own among them.

    A change is a switch in a `categorical` column, and to or from the bin `blank[c]`.
    """

    start: np.ndarray
    allowed: tuple[np.ndarray, ...]
    categorical: np.ndarray
    blank: np.ndarray
    switches: int
    edits: int

    def choices(self) -> Choices:
        bins: list[int] = []
        parent: list[int] = []
        switched: list[bool] = []
        first = [0]
        for own, allowed, categorical, blank in zip(
            self.start.tolist(), self.allowed, self.categorical.tolist(), self.blank.tolist(), strict=True
        ):
            others = [each for each in allowed.tolist() if each != own]
            if categorical:
                chains = [([each], True) for each in others]
            elif own == blank:
                chains = [(others, True)]
            else:
                above, below = [b for b in others if own < b < blank], [b for b in others if b < own]
                chains = [(above, False), (below[::-1], False), ([blank] if blank in others else [], True)]
            bins.append(own)
            parent.append(-1)
            switched.append(False)
            for chain, switch in chains:
                if chain and self.edits and (self.switches or not switch):
                    parent += [first[-1], *range(len(bins), len(bins) + len(chain) - 1)]
                    bins += chain
                    switched += [switch] * len(chain)
            first.append(len(bins))
        column = np.repeat(np.arange(len(self.start), dtype=np.int32), np.diff(first))
        arrays = (np.array(first, np.int32), column, np.array(bins, np.int32), np.array(parent, np.int32))
        heads = np.where(arrays[3] <= arrays[0][column], np.arange(len(bins)), 0)
        return Choices(
            *arrays, np.maximum.accumulate(heads), np.array(switched, bool), int(self.switches), int(self.edits)
        )

    def around(self, bins: np.ndarray, free: np.ndarray) -> "Moves":
        """The moves that are left when every column but the `free` ones, a mask, is held in `bins`."""
        held = (bins != self.start) & ~free
        switched = held & (self.categorical | (bins == self.blank) | (self.start == self.blank))
        allowed = tuple(each if free[c] else bins[c : c + 1] for c, each in enumerate(self.allowed))
        left = (self.switches - int(switched.sum()), self.edits - int(held.sum()))
        return Moves(np.where(free, self.start, bins), allowed, self.categorical, self.blank, *left)


class Crossings(NamedTuple):
    """By node: whether the row `starts_left`, and from `first` on, each `choice` that turns it `to_left` or not."""

    starts_left: np.ndarray
    first: np.ndarray
    choice: np.ndarray
    to_left: np.ndarray


def crossings(ensemble: Ensemble, choices: Choices) -> Crossings:
    column, _, _, mask_at, _, blank = ensemble.splits
    places, parent = np.arange(len(choices.bin)), choices.parent
    # Along a chain a threshold is crossed at one choice, which a table gives. Only switches are tried one by one.
    jumps = choices.switched & (choices.chain == places)
    steps = places[(parent >= 0) & ~jumps]
    offset, lengths = np.append(0, np.cumsum(blank + 1)), abs(choices.bin[steps] - choices.bin[parent[steps]])
    lower = offset[choices.column[steps]] + np.minimum(choices.bin[steps], choices.bin[parent[steps]])
    crossed_at = np.full(offset[-1], -1)
    crossed_at[np.repeat(lower + lengths - lengths.cumsum(), lengths) + np.arange(lengths.sum())] = steps.repeat(
        lengths
    )
    first_jump = np.searchsorted(places[jumps], choices.first)
    room = len(column) + np.where(mask_at >= 0, np.diff(choices.first)[column], np.diff(first_jump)[column]).sum()
    lists = (np.zeros(len(column) + 1, np.int64), np.empty(room, np.int32), np.empty(room, bool))
    found = Crossings(np.empty(len(column), bool), *lists)
    _cross(choices, ensemble.left, ensemble.splits, (offset, crossed_at, first_jump, places[jumps]), found)
    return found


@njit(cache=True)
def _cross(choices: Choices, left: np.ndarray, splits: tuple, tables: tuple, found: Crossings) -> None:
    (column, cut, blank_left, mask_at, masks, blank), (offset, crossed_at, first_jump, jumps) = splits, tables
    count = 0
    for node in range(len(left)):
        c, mask, last = column[node], mask_at[node], cut[node]
        if left[node] >= 0 and mask >= 0:
            found.starts_left[node] = masks[mask + choices.bin[choices.first[c]]]
            for choice in range(choices.first[c] + 1, choices.first[c + 1]):
                found.choice[count], found.to_left[count] = choice, masks[mask + choices.bin[choice]]
                count += found.to_left[count] != masks[mask + choices.bin[choices.parent[choice]]]
        elif left[node] >= 0:
            own, also = choices.bin[choices.first[c]], blank[c] if blank_left[node] else -1
            found.starts_left[node] = own <= last or own == also
            choice = crossed_at[offset[c] + last] if last >= 0 else -1
            if choice >= 0:
                found.choice[count], found.to_left[count] = choice, choices.bin[choice] <= last
                count += 1
            for jump in range(first_jump[c], first_jump[c + 1]):
                own = choices.bin[jumps[jump]]
                found.choice[count], found.to_left[count] = jumps[jump], own <= last or own == also
                count += found.to_left[count] != found.starts_left[node]
        found.first[node + 1] = count
