"""Between a row's values and its bins: which bins a threat reaches, and a plain value in each."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nullsight.trees.ensemble import Ensemble
from nullsight.trees.search.choices import Moves

# A value keeps this far from a threshold, relative to its size: a hundred roundings in single precision.
_CLEARANCE = 1e-5
# For the sake of fewer digits, a value may go this share of its move further, or this share of its whole range.
_OF_MOVE, _OF_RANGE = 0.1, 0.02
# In steps: 0.3 over 0.1 is not exactly 3.
_GRID_SLACK = 1e-9


@dataclass(frozen=True, eq=False)
class Reach:
    """What each column of a `row` may become: its own value, one from `low` to `high`, or a blank if `blankable`.

    Where `step` is not 0 the value is a multiple of it, and where `low` is NaN there is none. A column of categories
    has its `options` instead. A blank is filled in near the `usual` value.
    """

    row: np.ndarray
    low: np.ndarray
    high: np.ndarray
    step: np.ndarray
    options: Mapping[int, np.ndarray]
    usual: np.ndarray
    blankable: np.ndarray
    switches: int
    edits: int

    def moves(self, ensemble: Ensemble, within: list[np.ndarray] | None = None) -> Moves:
        """Every bin that holds such a value, and is `within` each column's mask."""
        column, above, up_to, first = ensemble.layout
        low, high, step = self.low[column], self.high[column], self.step[column]
        found = (above < high) & (low <= up_to) & (low <= high)
        with np.errstate(all="ignore"):
            least = np.maximum(np.floor(above / step) + 1, np.ceil(low / step - _GRID_SLACK))
            found &= (step == 0) | (least <= np.minimum(np.floor(up_to / step), np.floor(high / step + _GRID_SLACK)))
        for c, options in self.options.items():
            found[first[c] : first[c + 1]] = False
            found[first[c] + np.searchsorted(ensemble.edges[c], options)] = True
        start = ensemble.bins(self.row[None])[0]
        found[first[1:] - 1], found[first[:-1] + start] = self.blankable, True
        places = np.flatnonzero(found if within is None else found & np.concatenate(within))
        ends, places = np.searchsorted(places, first).tolist(), places - first[column[places]]
        allowed, blank = [places[a:b] for a, b in itertools.pairwise(ends)], ensemble.splits[-1]
        categorical = np.array([c in self.options for c in range(len(start))])
        return Moves(start, tuple(allowed), categorical, blank, self.switches, self.edits)

    def plain(self, ensemble: Ensemble, bins: np.ndarray) -> np.ndarray:
        """A row in these bins, as near to this one as they allow, in few digits, and clear of the thresholds."""
        found = self.row.copy()
        for c in np.flatnonzero(bins != ensemble.bins(self.row[None])[0]).tolist():
            ends = np.concatenate([[-np.inf], ensemble.edges[c], [np.inf]])
            blank = bins[c] + 1 == len(ends)
            found[c] = np.nan if blank else self._value(c, float(ends[bins[c]]), float(ends[bins[c] + 1]))
        return found

    def _value(self, c: int, above: float, up_to: float) -> float:
        own, low, high, step = (float(each[c]) for each in (self.row, self.low, self.high, self.step))
        own = float(self.usual[c]) if math.isnan(own) else own
        if c in self.options:
            inside = self.options[c][(above < self.options[c]) & (self.options[c] <= up_to)]
            return float(inside[abs(inside - own).argmin()])
        if step:
            first = max(np.floor(above / step) + 1, np.ceil(low / step - _GRID_SLACK))
            last = min(np.floor(up_to / step), np.floor(high / step + _GRID_SLACK))
            value = float(np.clip(round(own / step), first, last) * step)
            return value if value.is_integer() else float(f"{value:.15g}")
        least, most = max(math.nextafter(above, math.inf), low), min(up_to, high)
        near = min(max(own, least), most)
        clearance = min(_CLEARANCE * max(abs(near), abs(near - own)), (most - least) / 4)
        room = max(_OF_MOVE * abs(near - own), _OF_RANGE * min(high - low, abs(own) + abs(near)), 2 * clearance)
        return _shortest(max(least + clearance, near - room), min(most - clearance, near + room), near)


def _shortest(least: float, most: float, near: float) -> float:
    """A number between the two with the fewest digits, and of those the closest to `near`."""
    if least <= 0 <= most:
        return 0.0
    largest = math.floor(math.log10(max(abs(least), abs(most))))
    for digits in range(-largest, min(17 - largest, 300)):
        rounded = round(near, digits)
        for value in (round(rounded + side * 10.0**-digits, digits) for side in (0, 1, -1)):
            if least <= value <= most:
                return value
    return (least + most) / 2


def join_columns(ensemble: Ensemble, groups: Sequence[Sequence[int]]) -> Ensemble:
    """The same trees, where the first column of each one-hot group says which is hot, and the rest are idle."""
    column, cut, _, mask_at, masks, _ = ensemble.splits
    edges, column_of, new_at, parts = list(ensemble.edges), ensemble.column_of.copy(), mask_at.copy(), [masks]
    for group in groups:
        for place, c in enumerate(group):
            nodes = np.flatnonzero((column == c) & (ensemble.left >= 0))
            # The last two bins are for a group that is all 0, and for the blank, which a group never takes.
            bins = np.searchsorted(ensemble.edges[c], np.arange(len(group) + 2) == place)
            left, listed = bins <= cut[nodes, None], mask_at[nodes] >= 0
            left[listed] = masks[mask_at[nodes[listed], None] + bins]
            new_at[nodes] = sum(map(len, parts)) + len(bins) * np.arange(len(nodes))
            parts.append(left.ravel())
        edges[group[0]], column_of[np.isin(ensemble.column_of, group)] = np.arange(len(group)) + 0.5, group[0]
    return replace(ensemble, edges=tuple(edges), column_of=column_of, mask_at=new_at, masks=np.concatenate(parts))


def rows_in(ensemble: Ensemble, bins: np.ndarray) -> np.ndarray:
    """[rows, columns] bins -> values that lie in them, though hardly plain ones."""
    ends = (np.append(edges, [np.inf, np.nan]) for edges in ensemble.edges)
    return np.stack([each[own] for each, own in zip(ends, bins.T, strict=True)], axis=1)
