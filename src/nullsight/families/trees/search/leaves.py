"""An ensemble leaf by leaf: each one's path, and what TreeSHAP sets a row against there."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.shap.interventional import MOST_PLAYERS
from nullsight.families.trees.walking import bins_of

# Leaves times background rows. Past this the background is thinned, which keeps its patterns under 500 MB.
_MOST_PATTERNS = 30_000_000
# The patterns are found for this many splits times background rows at once, which bounds the memory.
_CHUNK_VALUES = 2**22


class Paths(NamedTuple):
    """Lists by leaf, of which leaf l has the entries from `first_…[l]` up to `first_…[l + 1]`.

    A *slot* is a distinct `player` on the path, with the `share` of the cover that meets its conditions. A *step* is a
    split on the path: its `node`, whether the path `goes_left` there, and its `slot` among the leaf's own.
    """

    first_slot: np.ndarray
    player: np.ndarray
    share: np.ndarray
    first_step: np.ndarray
    node: np.ndarray
    goes_left: np.ndarray
    slot: np.ndarray


class Background(NamedTuple):
    """By leaf, each distinct `pattern` of slots that background rows fail, as bits, and the `share` of such rows."""

    first: np.ndarray
    pattern: np.ndarray
    share: np.ndarray


@dataclass(frozen=True, eq=False)
class Leaves:
    """`nodes` are the leaves themselves. They are not `exact` where the background had to be thinned."""

    ensemble: Ensemble
    nodes: np.ndarray
    paths: Paths
    background: Background
    exact: bool

    @classmethod
    def of(cls, ensemble: Ensemble, background: np.ndarray | None = None) -> Leaves:
        """For interventional TreeSHAP against `background`, [rows, columns] values, and else for path-dependent."""
        nodes = np.flatnonzero(ensemble.left < 0)
        paths = _paths(ensemble, nodes)
        if background is None:
            return cls(ensemble, nodes, paths, Background(np.zeros(0, int), np.zeros(0, int), np.zeros(0)), True)
        stride = -(-len(nodes) * len(background) // _MOST_PATTERNS)
        bins = bins_of(ensemble, background[::stride])
        return cls(ensemble, nodes, paths, _patterns(ensemble, paths, bins), stride == 1)


def fits(ensemble: Ensemble) -> bool:
    """Whether the players of every path fit into the bits of one integer."""
    return min(int(ensemble.depths.max()), len(ensemble.column_of)) <= MOST_PLAYERS


def _paths(ensemble: Ensemble, nodes: np.ndarray) -> Paths:
    parent = ensemble.parent
    leaf, child, levels = np.arange(len(nodes), dtype=np.int32), nodes.astype(np.int32), []
    while len(child):
        leaf, child = leaf[parent[child] >= 0], child[parent[child] >= 0]
        levels.append((leaf, child))
        child = parent[child]
    leaf, child = (np.concatenate(arrays) for arrays in zip(*levels, strict=True))
    key = leaf * np.int64(len(ensemble.column_of)) + ensemble.player[parent[child]]
    order = np.argsort(key, kind="stable")
    leaf, child, opens = leaf[order], child[order], np.diff(key[order], prepend=-1) > 0
    node, ends = parent[child], np.arange(len(nodes) + 1)
    ratio = ensemble.cover / np.where(ensemble.cover[parent] > 0, ensemble.cover[parent], np.inf)
    first_slot, share = np.searchsorted(leaf[opens], ends), np.multiply.reduceat(ratio[child], np.flatnonzero(opens))
    slots = (first_slot, ensemble.player[node[opens]].astype(np.int32), share)
    slot = (opens.cumsum() - 1 - first_slot[leaf]).astype(np.int8)
    return Paths(*slots, np.searchsorted(leaf, ends), node, ensemble.left[node] == child, slot)


def _patterns(ensemble: Ensemble, paths: Paths, bins: np.ndarray) -> Background:
    leaves, parts = len(paths.first_step) - 1, []
    at_once = max(1, _CHUNK_VALUES // (len(bins) * max(1, int(ensemble.depths.max()))))
    for start in range(0, leaves, at_once):
        first = paths.first_step[start : start + at_once + 1]
        steps = slice(first[0], first[-1])
        nodes, place = np.unique(paths.node[steps], return_inverse=True)
        left = ensemble.goes_left(nodes, bins.T[ensemble.column_of[ensemble.player[nodes]]])
        bits = (left[place] != paths.goes_left[steps, None]) << paths.slot[steps, None].astype(np.int64)
        failed, split = np.zeros((len(first) - 1, len(bins)), np.int64), np.diff(first) > 0
        failed[split] = np.bitwise_or.reduceat(bits, first[:-1][split] - first[0])
        failed.sort(1)
        opens = np.diff(failed, prepend=-1) > 0
        parts.append((opens.sum(1), failed[opens], np.diff(np.flatnonzero(opens), append=opens.size) / len(bins)))
    counts, pattern, share = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return Background(np.concatenate([[0], counts.cumsum()]), pattern, share)
