"""Sending rows down the trees."""

from typing import Any

import numpy as np

from nullsight.families.trees.compiling import compiled
from nullsight.families.trees.ensemble import Ensemble

# The bins of this many rows stay in the cache while every tree reads them.
_BLOCK = 512
# The places in a node's line of `Ensemble.splits`, after its two children.
COLUMN, CUT, BLANK, MASK = 2, 3, 4, 5


def bins_of(ensemble: Ensemble, rows: np.ndarray) -> np.ndarray:
    """[rows, columns] values -> the same shape of bins, as int32."""
    return _search_edges(np.ascontiguousarray(rows, float), *ensemble.layout[2:])


def leaves(ensemble: Ensemble, rows: np.ndarray) -> np.ndarray:
    """[rows, columns] values -> [rows, trees]: the node at which each row leaves each tree."""
    return _descend(bins_of(ensemble, rows), ensemble.roots, ensemble.depths, *ensemble.splits).T


def raw_outputs(ensemble: Ensemble, rows: np.ndarray) -> np.ndarray:
    """[rows, columns] values -> [rows, outputs], before the link."""
    raw = np.tile(ensemble.base, (len(rows), 1))
    for start in range(0, len(rows), _BLOCK):
        block = slice(start, start + _BLOCK)
        _add_leaves(leaves(ensemble, rows[block]).T, ensemble.output, ensemble.value, raw[block])
    return raw


@compiled(nogil=True, inline="always")
def sends_left(table: np.ndarray, masks: np.ndarray, node: Any, at: int) -> bool:
    """Whether a node sends the bin `at` to the left."""
    mask = table[node, MASK]
    return masks[mask + at] if mask >= 0 else (at <= table[node, CUT]) | (at == table[node, BLANK])


@compiled(nogil=True, inline="always")
def sides(splits: tuple, node: int, bins: np.ndarray, count: int, goes_left: np.ndarray) -> None:
    """Write `sends_left` of [columns, rows] bins into `goes_left`, [rows], as 1 or 0. The loops vectorise."""
    table, masks = splits
    own, last, also, start = table[node, COLUMN], table[node, CUT], table[node, BLANK], table[node, MASK]
    if start >= 0:
        for row in range(count):
            goes_left[row] = masks[start + bins[own, row]]
    else:
        for row in range(count):
            goes_left[row] = (bins[own, row] <= last) | (bins[own, row] == also)


@compiled(nogil=True)
def _search_edges(rows: np.ndarray, up_to: np.ndarray, first: np.ndarray) -> np.ndarray:
    bins = np.empty(rows.shape, np.int32)
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            value, at, count = rows[row, column], first[column], first[column + 1] - first[column] - 1
            # A branchless bisection. A blank is at most no edge, so it comes to the last bin.
            while count:
                at, count = at + (not value <= up_to[at + count // 2]) * (count - count // 2), count // 2
            bins[row, column] = at - first[column]
    return bins


@compiled(nogil=True)
def _descend(
    bins: np.ndarray, roots: np.ndarray, depths: np.ndarray, table: np.ndarray, masks: np.ndarray
) -> np.ndarray:
    """All rows take each step together, so the processor overlaps them and has no branch to predict."""
    reached = np.empty((len(roots), len(bins)), np.int32)
    for tree in range(len(roots)):
        for row in range(len(bins)):
            reached[tree, row] = roots[tree]
        for _ in range(depths[tree]):
            for row in range(len(bins)):
                node = np.uint32(reached[tree, row])
                at = bins[row, np.uint32(table[node, COLUMN])]
                side: Any = np.uint32(sends_left(table, masks, node, at))
                reached[tree, row] = table[node, side]
    return reached


@compiled(nogil=True)
def _add_leaves(reached: np.ndarray, output: np.ndarray, value: np.ndarray, raw: np.ndarray) -> None:
    for tree in range(len(output)):
        for k in range(value.shape[1]):
            own = np.uint32(output[tree] + k)
            for row in range(len(raw)):
                raw[row, own] += value[np.uint32(reached[tree, row]), k]
