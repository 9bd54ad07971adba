"""TreeSHAP on the user's columns, block by block."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from nullsight.trees.ensemble import Ensemble
from nullsight.trees.shap import path_dependent

# Enough rows to spread the cost of a node's constants, and few enough for a path's products to stay in the cache.
_BLOCK = 256


class TreeValues:
    """SHAP values of one weighted sum of an ensemble's raw outputs. Players of one column are summed.

    `weights` is [outputs], and may be left out where there is one output.
    """

    def __init__(self, ensemble: Ensemble, weights: np.ndarray | None = None) -> None:
        self.ensemble = ensemble
        value = ensemble.leaf_values(np.ones(1) if weights is None else np.asarray(weights, float))
        used = (np.bincount(ensemble.tree_of, value != 0) > 0) & (ensemble.depths > 0)
        self._roots, self._depth = ensemble.roots[used], int(ensemble.depths.max())
        self._nodes = ensemble.left, ensemble.right, ensemble.player, ensemble.cover, value
        self._orders = (np.minimum(ensemble.depths[used], len(ensemble.column_of)) + 1) // 2

    def __call__(self, rows: np.ndarray, *, threads: int = 1) -> np.ndarray:
        """[rows, columns] values -> the same shape of SHAP values."""
        bins = self.ensemble.bins(rows)
        blocks = np.array_split(bins, max(1, -(-len(bins) // _BLOCK)))
        if threads == 1 or len(blocks) == 1:
            return np.concatenate([self._explain(block) for block in blocks])
        # numba's own thread pools do not survive a fork, and a pool that ends with the call does.
        with ThreadPoolExecutor(threads) as pool:
            return np.concatenate(list(pool.map(self._explain, blocks)))

    def _explain(self, block: np.ndarray) -> np.ndarray:
        bins, found = np.ascontiguousarray(block.T), np.zeros(block.shape[::-1])
        rule = _quadrature(int(self._orders.max(initial=1)))
        path_dependent.add_values(
            bins, self._roots, self._orders, *rule, self._depth, self._nodes, self.ensemble.splits, found
        )
        return found.T


@cache
def _quadrature(most: int) -> tuple[np.ndarray, np.ndarray]:
    """Row n holds the n Gauss–Legendre points, and weights, of [0, 1]."""
    points, weights = np.zeros((2, most + 1, most))
    for order in range(1, most + 1):
        at, weight = np.polynomial.legendre.leggauss(order)
        points[order, :order], weights[order, :order] = (at + 1) / 2, weight / 2
    return points, weights
