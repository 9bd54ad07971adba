"""Interventional TreeSHAP: the Shapley values of mixing a row with each background row, averaged.

A leaf sees a row only through the set of its path's players whose conditions the row fails. A mixture of the row and
a background row can reach the leaf only if their two sets are disjoint. With a players that only the row meets and b
that only the background row meets, each of the former gets (a − 1)!·b!/(a + b)! of the leaf's value, and each of the
latter loses a!·(b − 1)!/(a + b)!. Rows fall into few such sets, so each set is worked out once.
"""

import numpy as np
from scipy import special

from nullsight.families.trees.compiling import compiled
from nullsight.families.trees.walking import COLUMN, sides

# A set of players is the bits of one integer, of which one more says which way the row goes.
MOST_PLAYERS = 62
# Rows that fail the same players share one result, in a table with keys of this many bits.
_CACHE_BITS = 10
_SIZES = np.arange(MOST_PLAYERS + 1)
# At [a, b]: (a − 1)!·b!/(a + b)!
SHARES = special.beta(np.maximum(_SIZES, 1)[:, None], _SIZES + 1)


@compiled(nogil=True)
def add_values(
    bins: np.ndarray,
    backgrounds: int,
    roots: np.ndarray,
    shares: np.ndarray,
    depth: int,
    nodes: tuple,
    splits: tuple,
    attributions: np.ndarray,
) -> None:
    """Add SHAP values to `attributions`, [rows, columns]. `bins` is [columns, backgrounds + rows].

    `shares` is `SHARES` over the number of background rows.
    """
    left, right, player, _, value = nodes
    column, count = splits[0][:, COLUMN], bins.shape[1]
    # Slots 2d + 1 and 2d + 2 hold the children of the path's node at depth d, and slot 0 holds the root.
    failed = np.zeros((2 * depth + 1, count), np.int64)
    waiting = np.zeros((2 * depth + 1, 4), np.int64)
    players, columns = np.empty(depth + 1, np.int64), np.empty(depth + 1, np.int64)
    goes_left = np.empty(count)
    keys, cached = np.empty(1 << _CACHE_BITS, np.int64), np.empty((1 << _CACHE_BITS, depth + 1))
    sets, counts, distinct = np.empty((2, backgrounds), np.int64), np.empty((2, backgrounds)), np.zeros(2, np.int64)
    for root in roots:
        waiting[0, 0], waiting[0, 1], waiting[0, 2], waiting[0, 3], top = root, 0, 0, 0, 0
        while top >= 0:
            node, here, level, known = waiting[top, 0], waiting[top, 1], waiting[top, 2], waiting[top, 3]
            top -= 1
            place = 0
            while place < known and players[place] != player[node]:
                place += 1
            players[place], columns[place], known = player[node], column[node], max(known, place + 1)
            sides(splits, node, bins, count, goes_left)
            for row in range(count):
                goes = np.int64(goes_left[row] > 0)
                failed[2 * level + 1, row] = failed[here, row] | ((1 - goes) << place)
                failed[2 * level + 2, row] = failed[here, row] | (goes << place)
            for side in range(2):
                child, slot = right[node] if side else left[node], 2 * level + 1 + side
                distinct[side] = 0
                if left[child] >= 0:
                    top += 1
                    waiting[top, 0], waiting[top, 1], waiting[top, 2], waiting[top, 3] = child, slot, level + 1, known
                elif value[child] != 0:
                    distinct[side] = _tally(failed[slot], sets[side], counts[side], keys, value[child])
            if distinct[0] + distinct[1] == 0:
                continue
            bits = min(known + 1, _CACHE_BITS)
            for entry in range(1 << bits):
                keys[entry] = -1
            for row in range(backgrounds, count):
                key = failed[here, row] << 1 | np.int64(goes_left[row] > 0)
                entry = key if known < _CACHE_BITS else _scatter(key)
                if keys[entry] != key:
                    keys[entry] = key
                    for place in range(known):
                        cached[entry, place] = 0.0
                    for side in range(2):
                        own = failed[2 * level + 1 + side, row]
                        for index in range(distinct[side]):
                            other = sets[side, index]
                            if own & other == 0:
                                a, b = _size(other), _size(own)
                                gain, loss = counts[side, index] * shares[a, b], counts[side, index] * shares[b, a]
                                for place in range(known):
                                    cached[entry, place] += (other >> place & 1) * gain - (own >> place & 1) * loss
                for place in range(known):
                    attributions[np.uint64(row - backgrounds), np.uint64(columns[place])] += cached[
                        np.uint64(entry), place
                    ]


@compiled(nogil=True)
def _tally(failed: np.ndarray, sets: np.ndarray, counts: np.ndarray, places: np.ndarray, value: float) -> int:
    """List the background rows' sets, each with `value` times its rows. `places` is scratch, and may hold anything."""
    distinct = 0
    for row in range(len(sets)):
        own = failed[row]
        at = places[_scatter(own)]
        if not (0 <= at < distinct and sets[at] == own):
            at = places[_scatter(own)] = distinct
            sets[at], counts[at], distinct = own, 0.0, distinct + 1
        counts[at] += value
    return distinct


@compiled(nogil=True)
def _scatter(key: int) -> int:
    """Fibonacci hashing."""
    return (key * -7046029254386353131) >> (64 - _CACHE_BITS) & ((1 << _CACHE_BITS) - 1)


@compiled(nogil=True)
def _size(bits: int) -> int:
    size = 0
    while bits:
        bits, size = bits & (bits - 1), size + 1
    return size
