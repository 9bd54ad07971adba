"""Between a row's values and its bins: which bins a threat reaches, and a plain value in each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.search.choices import Moves
from nullsight.families.trees.walking import bins_of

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

    def moves(self, ensemble: Ensemble) -> Moves:
        """Every bin that holds such a value."""
        column, above, up_to, first = ensemble.layout
        reachable = (above < self.high[column]) & (self.low[column] <= up_to) & (self.low <= self.high)[column]
        if len(gridded := np.flatnonzero(reachable & (self.step > 0)[column])):
            reachable[gridded] = np.less_equal(*self._multiples(column[gridded], above[gridded], up_to[gridded]))
        start, categorical = bins_of(ensemble, self.row[None])[0], np.zeros(len(self.row), bool)
        for c, options in self.options.items():
            reachable[first[c] : first[c + 1]], categorical[c] = False, True
            reachable[first[c] + np.searchsorted(ensemble.edges[c], options)] = True
        reachable[first[1:] - 1], reachable[first[:-1] + start] = self.blankable, True
        column, bins = column[reachable], np.flatnonzero(reachable) - first[column[reachable]]
        return Moves(start, column, bins, categorical, ensemble.blank, self.switches, self.edits)

    def plain(self, ensemble: Ensemble, bins: np.ndarray) -> np.ndarray:
        """A row in these bins, as near to this one as they allow, in few digits, and clear of the thresholds."""
        edited = self.row.copy()
        for c in np.flatnonzero(bins != bins_of(ensemble, self.row[None])[0]).tolist():
            ends = np.concatenate([[-np.inf], ensemble.edges[c], [np.inf]])
            blank = bins[c] + 1 == len(ends)
            edited[c] = np.nan if blank else self._value(c, float(ends[bins[c]]), float(ends[bins[c] + 1]))
        return edited

    def _multiples(self, c: Any, above: Any, up_to: Any) -> tuple[Any, Any]:
        """The first and the last multiple of a column's step that is in reach and between two edges; or of several."""
        step = self.step[c]
        first, last = np.round(above / step), np.round(up_to / step)
        first, last = first + (_stored(first * step)[1] <= above), last - (_stored(last * step)[0] > up_to)
        first = np.maximum(first, np.ceil(self.low[c] / step - _GRID_SLACK))
        return first, np.minimum(last, np.floor(self.high[c] / step + _GRID_SLACK))

    def _value(self, c: int, above: float, up_to: float) -> float:
        own, low, high, step = (float(array[c]) for array in (self.row, self.low, self.high, self.step))
        own = float(self.usual[c]) if math.isnan(own) else own
        if c in self.options:
            inside = self.options[c][(above < self.options[c]) & (self.options[c] <= up_to)]
            return float(inside[abs(inside - own).argmin()])
        if step:
            first, last = self._multiples(c, above, up_to)
            nearest = np.clip(round(own / step), first, last)
            values = [_decimal(float(np.clip(nearest + way, first, last) * step)) for way in (0, 1, -1)]
            # A grid point on an edge may lie in this bin only as it is rounded, and is the last resort.
            rounded = min(max(values[0], math.nextafter(above, math.inf)), up_to)
            return next((value for value in values if above < value <= up_to), rounded)
        least, most = max(math.nextafter(above, math.inf), low), min(up_to, high)
        near = min(max(own, least), most)
        clearance = min(_CLEARANCE * max(abs(near), abs(near - own)), (most - least) / 4)
        room = max(_OF_MOVE * abs(near - own), _OF_RANGE * min(high - low, abs(own) + abs(near)), 2 * clearance)
        return _shortest(max(least + clearance, near - room), min(most - clearance, near + room), near)


def _stored(values: Any) -> tuple[Any, Any]:
    """The least and the greatest number that a table may hold for each grid point: 57 × 0.01 is not exactly 0.57."""
    with np.errstate(over="ignore", invalid="ignore"):
        whole = values == np.round(values)
        single, error = np.where(whole, values, np.float32(values)), np.where(whole, 0, 4 * abs(np.spacing(values)))
    return np.minimum(values - error, single), np.maximum(values + error, single)


def _decimal(value: float) -> float:
    return value if value.is_integer() else float(f"{value:.15g}")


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
    column, parts = ensemble.column_of[ensemble.player], [ensemble.masks]
    edges, column_of, new_at = list(ensemble.edges), ensemble.column_of.copy(), ensemble.mask_at.copy()
    for group in groups:
        for place, c in enumerate(group):
            nodes = np.flatnonzero((column == c) & (ensemble.left >= 0))
            # The last two bins are for a group that is all 0, and for the blank, which a group never takes.
            bins = np.searchsorted(ensemble.edges[c], np.arange(len(group) + 2) == place)
            new_at[nodes] = sum(map(len, parts)) + len(bins) * np.arange(len(nodes))
            parts.append(ensemble.goes_left(nodes, np.tile(bins, (len(nodes), 1))).ravel())
        edges[group[0]], column_of[np.isin(ensemble.column_of, group)] = np.arange(len(group)) + 0.5, group[0]
    return replace(ensemble, edges=tuple(edges), column_of=column_of, mask_at=new_at, masks=np.concatenate(parts))


def rows_in(ensemble: Ensemble, bins: np.ndarray) -> np.ndarray:
    """[rows, columns] bins -> values that lie in them, though hardly plain ones."""
    ends = (np.append(edges, [np.inf, np.nan]) for edges in ensemble.edges)
    return np.stack([edges[own] for edges, own in zip(ends, bins.T, strict=True)], axis=1)
