"""Sending rows down the trees."""

import numba
import numpy as np

from nullsight.trees.ensemble import Ensemble

# The bins of this many rows stay in the cache while every tree reads them.
_BLOCK = 512


def leaves(ensemble: Ensemble, rows: np.ndarray) -> np.ndarray:
    """[rows, columns] values -> [rows, trees]: the node at which each row leaves each tree."""
    return _descend(ensemble.bins(rows), ensemble.roots, ensemble.depths, ensemble.steps, ensemble.masks).T


def raw_outputs(ensemble: Ensemble, rows: np.ndarray) -> np.ndarray:
    """[rows, columns] values -> [rows, outputs], before the link."""
    found = np.tile(ensemble.base, (len(rows), 1))
    for start in range(0, len(rows), _BLOCK):
        block = slice(start, start + _BLOCK)
        _add_leaves(leaves(ensemble, rows[block]).T, ensemble.output, ensemble.value, found[block])
    return found


@numba.njit(cache=True, nogil=True, inline="always")
def sides(splits: tuple, node: int, bins: np.ndarray, count: int, found: np.ndarray) -> None:
    """Whether each row goes left at a node, as 1 or 0, from [columns, rows] bins into [rows]."""
    column, cut, blank_left, mask_at, masks, blank = splits
    own, start = column[node], mask_at[node]
    if start >= 0:
        for row in range(count):
            found[row] = masks[start + bins[own, row]]
    else:
        last, also = cut[node], blank[own] if blank_left[node] else -1
        for row in range(count):
            found[row] = (bins[own, row] <= last) | (bins[own, row] == also)


@numba.njit(cache=True, nogil=True)
def _descend(
    bins: np.ndarray, roots: np.ndarray, depths: np.ndarray, steps: np.ndarray, masks: np.ndarray
) -> np.ndarray:
    """All rows take each step together, so the processor overlaps them and has no turn to guess."""
    found = np.empty((len(roots), len(bins)), np.int32)
    for tree in range(len(roots)):
        for row in range(len(bins)):
            found[tree, row] = roots[tree]
        for _ in range(depths[tree]):
            for row in range(len(bins)):
                node = np.uint32(found[tree, row])
                at, mask = bins[row, np.uint32(steps[node, 2])], steps[node, 5]
                goes_left = masks[mask + at] if mask >= 0 else (at <= steps[node, 3]) | (at == steps[node, 4])
                found[tree, row] = steps[node, np.uint32(goes_left)]
    return found


@numba.njit(cache=True, nogil=True)
def _add_leaves(reached: np.ndarray, output: np.ndarray, value: np.ndarray, found: np.ndarray) -> None:
    for tree in range(len(output)):
        for each in range(value.shape[1]):
            own = np.uint32(output[tree] + each)
            for row in range(len(found)):
                found[row, own] += value[np.uint32(reached[tree, row]), each]
