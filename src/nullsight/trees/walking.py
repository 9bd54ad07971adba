"""Sending rows down the trees."""

import numba
import numpy as np

from nullsight.trees.ensemble import Ensemble


def leaves(ensemble: Ensemble, rows: np.ndarray) -> np.ndarray:
    """[rows, columns] values -> [rows, trees]: the node at which each row leaves each tree."""
    return _descend(ensemble.bins(rows), ensemble.roots, ensemble.left, ensemble.right, ensemble.splits)


def raw_outputs(ensemble: Ensemble, rows: np.ndarray) -> np.ndarray:
    """[rows, columns] values -> [rows, outputs], before the link."""
    return _add_leaves(leaves(ensemble, rows), ensemble.output, ensemble.value, ensemble.base)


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
def _descend(bins: np.ndarray, roots: np.ndarray, left: np.ndarray, right: np.ndarray, splits: tuple) -> np.ndarray:
    column, cut, blank_left, mask_at, masks, blank = splits
    found = np.empty((len(bins), len(roots)), np.int32)
    for tree in range(len(roots)):
        for row in range(len(bins)):
            node = roots[tree]
            while left[node] >= 0:
                at = bins[row, column[node]]
                if mask_at[node] >= 0:
                    goes_left = masks[mask_at[node] + at]
                else:
                    goes_left = blank_left[node] if at == blank[column[node]] else at <= cut[node]
                node = left[node] if goes_left else right[node]
            found[row, tree] = node
    return found


@numba.njit(cache=True, nogil=True)
def _add_leaves(reached: np.ndarray, output: np.ndarray, value: np.ndarray, base: np.ndarray) -> np.ndarray:
    found = np.empty((len(reached), len(base)))
    for row in range(len(reached)):
        for each in range(len(base)):
            found[row, each] = base[each]
        for tree in range(len(output)):
            for each in range(value.shape[1]):
                found[row, output[tree] + each] += value[reached[row, tree], each]
    return found
