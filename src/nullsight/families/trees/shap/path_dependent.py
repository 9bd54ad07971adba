"""Path-dependent TreeSHAP in one pass over each tree, for a block of rows at a time.

A leaf with value v gives player i the integral over t in [0, 1] of v·Πⱼfⱼ(t)·gᵢ(t). Here fⱼ = zⱼ + (oⱼ − zⱼ)t and
gⱼ = (oⱼ − zⱼ)/fⱼ, where oⱼ says whether the row meets the path's conditions on player j, and zⱼ is the share of the
cover that does. The product is built on the way down, at Gauss–Legendre points, and summed on the way up. An edge
credits its player with the sum below it, times the change that it makes to g, so repeated splits on a player telescope.
The cost is nodes × depth / 2, and nothing is tabulated.

In both kernels, slots 2d + 1 and 2d + 2 hold the children, a and b, of the path's node at depth d, and slot 0 holds
the root. A tree is integrated on the `orders[tree]` points in that row of the `rule`'s points and weights.
"""

import numba
import numpy as np

from nullsight.families.trees.compiling import compiled
from nullsight.families.trees.walking import COLUMN, sides

_inlined = numba.njit(inline="always")


@compiled(nogil=True, fastmath={"contract"}, error_model="numpy")
def add_values(
    bins: np.ndarray,
    rows: int | None,
    roots: np.ndarray,
    orders: np.ndarray,
    rule: np.ndarray,
    depth: int,
    nodes: tuple,
    splits: tuple,
    attributions: np.ndarray,
) -> None:
    """Add the SHAP values of [columns, rows] bins to `attributions`, of the same shape.

    `rows` is their number, or None for one, which numba then knows as it compiles.
    """
    left, right, player, cover, value = nodes
    column, count = splits[0][:, COLUMN], 1 if rows is None else rows
    product, credits = np.empty((2 * depth + 1, len(rule), count)), np.empty((depth + 1, len(rule), 3))
    met, share, goes_left = np.ones((2 * depth + 1, count)), np.ones(2 * depth + 1), np.empty(count)
    path, slots, visits = np.zeros(depth + 1, np.int64), np.zeros(depth + 1, np.int64), np.zeros(depth + 1, np.int64)
    for tree in range(len(roots)):
        order, level = orders[tree], 0
        for point in range(order):
            for row in range(count):
                product[0, point, row] = rule[order, point, 1]
        path[0], visits[0] = roots[tree], 0
        while level >= 0:
            node, here, a, b = path[level], slots[level], 2 * level + 1, 2 * level + 2
            first, second, own = left[node], right[node], column[node]
            visits[level] += 1
            if visits[level] == 1:
                sides(splits, node, bins, count, goes_left)
                z = _enter(level, path, slots, player, goes_left, count, met, share)
                ratio_a, ratio_b = _ratios(cover[node], cover[first], cover[second])
                share[a], share[b] = z * ratio_a, z * ratio_b
                last = left[first] < 0 and left[second] < 0
                value_a = value[first] if left[first] < 0 else 1.0
                value_b = value[second] if left[second] < 0 else 1.0
                for point in range(order):
                    out_a, to_a, from_a, gain_a, loss = _edge(rule[order, point, 0], z, ratio_a, value_a)
                    out_b, to_b, from_b, gain_b, loss = _edge(rule[order, point, 0], z, ratio_b, value_b)
                    if last:
                        # Half of all splits end in two leaves, whose sum and credit need no second pass.
                        out = out_a + out_b
                        sum_a, sum_b = to_a + from_b - out, to_b + from_a - out
                        credit_a, credit_b = to_a * gain_a + from_b * loss, to_b * gain_b + from_a * loss
                        for row in range(count):
                            carried, in_a, in_b = product[here, point, row], met[a, row], met[b, row]
                            attributions[own, row] += carried * (in_a * credit_a + in_b * credit_b)
                            product[here, point, row] = carried * (out + in_a * sum_a + in_b * sum_b)
                        continue
                    credits[level, point, 0], credits[level, point, 1], credits[level, point, 2] = gain_a, gain_b, loss
                    for row in range(count):
                        carried, in_a, in_b = product[here, point, row], met[a, row], met[b, row]
                        product[a, point, row] = carried * (out_a + in_a * (to_a - out_a) + in_b * (from_a - out_a))
                        product[b, point, row] = carried * (out_b + in_b * (to_b - out_b) + in_a * (from_b - out_b))
                level -= last
            elif visits[level] <= 3:
                child, slot = (first, a) if visits[level] == 2 else (second, b)
                if left[child] >= 0:
                    level += 1
                    path[level], slots[level], visits[level] = child, slot, 0
            else:
                for point in range(order):
                    gain_a, gain_b, loss = credits[level, point, 0], credits[level, point, 1], credits[level, point, 2]
                    for row in range(count):
                        below_a, below_b = product[a, point, row], product[b, point, row]
                        credit_a, credit_b = below_a * gain_a + below_b * loss, below_b * gain_b + below_a * loss
                        attributions[own, row] += met[a, row] * credit_a + met[b, row] * credit_b
                        product[here, point, row] = below_a + below_b
                level -= 1


@compiled(nogil=True, fastmath={"contract", "reassoc"}, error_model="numpy")
def add_leaf_gradients(
    bins: np.ndarray,
    vjp: np.ndarray,
    roots: np.ndarray,
    orders: np.ndarray,
    rule: np.ndarray,
    depth: int,
    nodes: tuple,
    splits: tuple,
    gradient: np.ndarray,
) -> None:
    """The transpose of `add_values`: add to `gradient`, [nodes], that of Σ vjp·SHAP in each leaf's value."""
    left, right, player, cover, _ = nodes
    column, count = splits[0][:, COLUMN], bins.shape[1]
    product, credited = np.empty((2 * depth + 1, len(rule), count)), np.zeros((2 * depth + 1, len(rule), count))
    met, share, goes_left = np.ones((2 * depth + 1, count)), np.ones(2 * depth + 1), np.empty(count)
    path, slots, visits = np.zeros(depth + 1, np.int64), np.zeros(depth + 1, np.int64), np.zeros(depth + 1, np.int64)
    for tree in range(len(roots)):
        order, level = orders[tree], 0
        for point in range(order):
            for row in range(count):
                product[0, point, row] = rule[order, point, 1]
        path[0], visits[0] = roots[tree], 0
        while level >= 0:
            node, here, side = path[level], slots[level], visits[level]
            visits[level] += 1
            if side == 2:
                level -= 1
                continue
            if side == 0:
                sides(splits, node, bins, count, goes_left)
            child, slot, other = right[node] if side else left[node], 2 * level + 1 + side, 2 * level + 2 - side
            z = _enter(level, path, slots, player, goes_left, count * (side == 0), met, share)
            ratio, own, total = _ratios(cover[node], cover[child], 0.0)[0], column[node], 0.0
            share[slot] = z * ratio
            for point in range(order):
                out, to, away, gain, loss = _edge(rule[order, point, 0], z, ratio, 1.0)
                if left[child] < 0:
                    for row in range(count):
                        comes, goes = met[slot, row], met[other, row]
                        credit = product[here, point, row] * vjp[own, row] * (comes * gain + goes * loss)
                        total += (out + comes * (to - out) + goes * (away - out)) * (
                            credited[here, point, row] + credit
                        )
                    continue
                for row in range(count):
                    comes, goes, carried = met[slot, row], met[other, row], product[here, point, row]
                    factor = out + comes * (to - out) + goes * (away - out)
                    credit = credited[here, point, row] + carried * vjp[own, row] * (comes * gain + goes * loss)
                    product[slot, point, row], credited[slot, point, row] = factor * carried, factor * credit
            gradient[child] += total
            if left[child] >= 0:
                level += 1
                path[level], slots[level], visits[level] = child, slot, 0


@_inlined
def _enter(
    level: int,
    path: np.ndarray,
    slots: np.ndarray,
    player: np.ndarray,
    goes_left: np.ndarray,
    count: int,
    met: np.ndarray,
    share: np.ndarray,
) -> float:
    """Fill in o, for the node's player, at both children of the path's last node. Gives z at the node itself."""
    earlier = 0
    for above in range(level):
        if player[path[above]] == player[path[level]]:
            earlier = slots[above + 1]
    for row in range(count):
        goes, alive = goes_left[row], met[earlier, row]
        met[2 * level + 1, row], met[2 * level + 2, row] = alive * goes, alive - alive * goes
    return share[earlier]


@_inlined
def _ratios(cover: float, first: float, second: float) -> tuple[float, float]:
    """CatBoost has nodes that no training row reached."""
    scale = 1 / cover if cover > 0 else 0.0
    return first * scale, second * scale


@_inlined
def _edge(t: float, z: float, ratio: float, value: float) -> tuple[float, float, float, float, float]:
    """What an edge does to f, times `value`, and to g.

    f is multiplied in one of three ways: for a row that failed the player above, that takes the edge, or that takes the
    other one. g changes for the last two.
    """
    below = z * ratio
    undo, f = 1 / (z + (1 - z) * t), below + (1 - below) * t
    before = (1 - z) * undo
    out, to, away = value * ratio, value * f * undo, value * below * (1 - t) * undo
    return out, to, away, (1 - below) / f - before, -1 / (1 - t) - before
