"""A tree ensemble as arrays, stated on the bins of the user's own columns."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Trees whose splits read the user's columns directly, whatever library and preprocessing they came from.

    A row is a float64 vector: a number as it is, a category as its position among the column's levels, and a blank as
    NaN. `edges[c]` rises, and cuts column c into bins: v lies in the first bin b with v ≤ edges[c][b], or in bin
    len(edges[c]) above them all, and a blank in the bin after that. The edges are exact in float64, so every library's
    own comparison and rounding is already in them. A column of categories has one bin a level.

    A *player* is a feature that the trees themselves were fitted on, and so one party of their SHAP game. It is a
    function of the one column `column_of[player]`; a one-hot encoder makes several players of a column.

    Arrays over nodes: `left` and `right` are a node's children, and −1 at a leaf. Where `mask_at` is −1, the bins up to
    `cut` go left, and a blank does if `blank_left`; elsewhere bin b goes left if `masks[mask_at + b]`. `cover` is the
    weight of the training rows that reached the node. A leaf of tree t adds `value[node]`, which is [width], to the
    raw outputs from `output[t]` on, and the sum starts at `base`, [outputs].
    """

    edges: tuple[np.ndarray, ...]
    column_of: np.ndarray
    roots: np.ndarray
    output: np.ndarray
    base: np.ndarray
    left: np.ndarray
    right: np.ndarray
    player: np.ndarray
    cut: np.ndarray
    blank_left: np.ndarray
    mask_at: np.ndarray
    masks: np.ndarray
    cover: np.ndarray
    value: np.ndarray

    def bins(self, rows: np.ndarray) -> np.ndarray:
        """[rows, columns] values -> the same shape of bins, as int32."""
        found = np.empty(rows.shape, np.int32)
        for column, edges in enumerate(self.edges):
            values = rows[:, column]
            found[:, column] = np.searchsorted(edges, values) + np.isnan(values)
        return found
