"""Path-dependent TreeSHAP in one pass over each tree, for a block of rows at a time.

A leaf with value v gives player i the integral over t in [0, 1] of v·Πⱼfⱼ(t)·gᵢ(t). Here fⱼ = zⱼ + (oⱼ − zⱼ)t and
gⱼ = (oⱼ − zⱼ)/fⱼ, where oⱼ says whether the row meets the path's conditions on player j, and zⱼ is the share of the
cover that does. The product is built on the way down, at Gauss–Legendre points, and summed on the way up. An edge
credits its player with the sum below it, times the change that it makes to g, so repeated splits on a player telescope.
The cost is nodes × depth / 2, and nothing is tabulated.
"""

import numba
import numpy as np

from nullsight.trees.walking import sides


@numba.njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
def add_values(
    bins: np.ndarray,
    rows: int | None,
    roots: np.ndarray,
    orders: np.ndarray,
    points: np.ndarray,
    weights: np.ndarray,
    depth: int,
    nodes: tuple,
    splits: tuple,
    found: np.ndarray,
) -> None:
    """Add the SHAP values of [columns, rows] bins to `found`, of the same shape.

    A tree is integrated on the `orders[tree]` points in that row of `points` and `weights`. `rows` is their
    number, or None for one, which numba then knows as it compiles.
    """
    left, right, player, cover, value = nodes
    column, count = splits[0], 1 if rows is None else rows
    # Slots 2d + 1 and 2d + 2 hold the children of the path's node at depth d, and slot 0 holds the root.
    product = np.empty((2 * depth + 1, points.shape[1], count))
    met, share = np.ones((2 * depth + 1, count)), np.ones(2 * depth + 1)
    path, slots = np.empty(depth + 1, np.int64), np.zeros(depth + 1, np.int64)
    visits = np.empty(depth + 1, np.int64)
    credits = np.empty((depth + 1, points.shape[1], 3))
    goes_left = np.empty(count)
    for tree in range(len(roots)):
        order, level = orders[tree], 0
        for point in range(order):
            for row in range(count):
                product[0, point, row] = weights[order, point]
        path[0], visits[0] = roots[tree], 0
        while level >= 0:
            node, here, a, b = path[level], slots[level], 2 * level + 1, 2 * level + 2
            first, second, own = left[node], right[node], column[node]
            visits[level] += 1
            if visits[level] == 1:
                earlier = 0
                for above in range(level):
                    if player[path[above]] == player[node]:
                        earlier = slots[above + 1]
                sides(splits, node, bins, count, goes_left)
                for row in range(count):
                    goes, alive = goes_left[row], met[earlier, row]
                    met[a, row], met[b, row] = alive * goes, alive - alive * goes
                scale = 1 / cover[node] if cover[node] > 0 else 0.0
                z, ratio_a, ratio_b = share[earlier], cover[first] * scale, cover[second] * scale
                z_a, z_b = z * ratio_a, z * ratio_b
                share[a], share[b] = z_a, z_b
                value_a = value[first] if left[first] < 0 else 1.0
                value_b = value[second] if left[second] < 0 else 1.0
                for point in range(order):
                    t = points[order, point]
                    undo, f_a, f_b = 1 / (z + (1 - z) * t), z_a + (1 - z_a) * t, z_b + (1 - z_b) * t
                    # A child's factor, for a row that failed this player above, that goes to it, or that goes away.
                    out_a, to_a, from_a = value_a * ratio_a, value_a * f_a * undo, value_a * z_a * (1 - t) * undo
                    out_b, to_b, from_b = value_b * ratio_b, value_b * f_b * undo, value_b * z_b * (1 - t) * undo
                    before = (1 - z) * undo
                    gain_a, gain_b, loss = (1 - z_a) / f_a - before, (1 - z_b) / f_b - before, -1 / (1 - t) - before
                    if left[first] < 0 and left[second] < 0:
                        # Half of all splits end in two leaves, whose sum and credit need no second pass.
                        out = out_a + out_b
                        sum_a, sum_b = to_a + from_b - out, to_b + from_a - out
                        credit_a, credit_b = to_a * gain_a + from_b * loss, to_b * gain_b + from_a * loss
                        for row in range(count):
                            carried, in_a, in_b = product[here, point, row], met[a, row], met[b, row]
                            found[own, row] += carried * (in_a * credit_a + in_b * credit_b)
                            product[here, point, row] = carried * (out + in_a * sum_a + in_b * sum_b)
                        continue
                    credits[level, point, 0], credits[level, point, 1], credits[level, point, 2] = gain_a, gain_b, loss
                    for row in range(count):
                        carried, in_a, in_b = product[here, point, row], met[a, row], met[b, row]
                        product[a, point, row] = carried * (out_a + in_a * (to_a - out_a) + in_b * (from_a - out_a))
                        product[b, point, row] = carried * (out_b + in_b * (to_b - out_b) + in_a * (from_b - out_b))
                if left[first] < 0 and left[second] < 0:
                    level -= 1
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
                        found[own, row] += met[a, row] * credit_a + met[b, row] * credit_b
                        product[here, point, row] = below_a + below_b
                level -= 1
