"""TreeSHAP on the user's columns, block by block."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from nullsight.errors import InputError
from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.shap import interventional, path_dependent
from nullsight.families.trees.walking import bins_of

# Enough rows to spread the cost of a node's constants, and few enough for a path's products to stay in the cache.
_BLOCK = 256
# Each block works through the background again.
_BLOCK_WITH_BACKGROUND = 4096
# Up to this many rows go faster one by one, through a kernel that is compiled without its loops over rows.
_FEW = 3


class TreeValues:
    """SHAP values of one weighted sum of an ensemble's raw outputs. Players of one column are summed.

    `weights` is [outputs], and may be left out where there is one output. With a `background`, [rows, columns], the
    values are interventional, and otherwise path-dependent.
    """

    def __init__(
        self, ensemble: Ensemble, weights: np.ndarray | None = None, *, background: np.ndarray | None = None
    ) -> None:
        self.ensemble = ensemble
        self._background = None if background is None else bins_of(ensemble, background)
        value = ensemble.leaf_values(np.ones(1) if weights is None else np.asarray(weights, float))
        used = (np.bincount(ensemble.tree_of, value != 0) > 0) & (ensemble.depths > 0)
        self._roots, self._depth = ensemble.roots[used], int(ensemble.depths.max())
        self._nodes = ensemble.left, ensemble.right, ensemble.player, ensemble.cover, value
        players = np.minimum(ensemble.depths[used], len(ensemble.column_of))
        self._orders, self._players = (players + 1) // 2, int(players.max(initial=1))
        if background is not None and self._players > interventional.MOST_PLAYERS:
            raise InputError(
                f"The model's trees are {self._depth} splits deep; the limit for TreeSHAP with a background is "
                f"{interventional.MOST_PLAYERS}. Leave the background out, or fit shallower trees."
            )

    def __call__(self, rows: np.ndarray, *, threads: int = 1) -> np.ndarray:
        """[rows, columns] values -> the same shape of SHAP values."""
        bins = bins_of(self.ensemble, rows)
        if self._background is None:
            size, explain = 1 if len(bins) <= _FEW else _BLOCK, self._path_dependent
        else:
            size, explain = _BLOCK_WITH_BACKGROUND, self._interventional
        size = min(size, max(_BLOCK // 4, -(-len(bins) // threads)))
        blocks = [bins[start : start + size] for start in range(0, max(len(bins), 1), size)]
        if threads == 1 or len(blocks) == 1 or size == 1:
            return np.concatenate([explain(block) for block in blocks])
        # numba's own thread pools do not survive a fork, and a pool that ends with the call does.
        with ThreadPoolExecutor(threads) as pool:
            return np.concatenate(list(pool.map(explain, blocks)))

    def leaf_gradients(self, rows: np.ndarray, vjp: np.ndarray) -> np.ndarray:
        """[nodes]: the gradient of Σ vjp·(path-dependent values) in what each leaf adds to the explained sum."""
        bins, gradient = bins_of(self.ensemble, rows), np.zeros(len(self.ensemble.left))
        for start in range(0, len(rows), _BLOCK):
            block, own = (np.ascontiguousarray(array[start : start + _BLOCK].T) for array in (bins, vjp))
            path_dependent.add_leaf_gradients(block, own, *self._arrays(), gradient)
        return gradient

    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, tuple, tuple]:
        rule = quadrature((self._players + 1) // 2)
        return self._roots, self._orders, rule, self._depth, self._nodes, self.ensemble.splits

    def _path_dependent(self, block: np.ndarray) -> np.ndarray:
        bins, attributions = np.ascontiguousarray(block.T), np.zeros(block.shape[::-1])
        path_dependent.add_values(bins, None if len(block) == 1 else len(block), *self._arrays(), attributions)
        return attributions.T

    def _interventional(self, block: np.ndarray) -> np.ndarray:
        assert self._background is not None
        bins, attributions = np.ascontiguousarray(np.vstack([self._background, block]).T), np.zeros(block.shape)
        count = len(self._background)
        shares = interventional.SHARES / count
        interventional.add_values(
            bins, count, self._roots, shares, self._depth, self._nodes, self.ensemble.splits, attributions
        )
        return attributions


@cache
def quadrature(most: int) -> np.ndarray:
    """[most + 1, most, 2]: row n holds the n Gauss–Legendre points of [0, 1], each with its weight."""
    rule = np.zeros((most + 1, most, 2))
    for order in range(1, most + 1):
        rule[order, :order] = np.transpose(np.polynomial.legendre.leggauss(order)) / 2 + [0.5, 0]
    return rule
