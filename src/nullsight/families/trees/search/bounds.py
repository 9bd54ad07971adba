"""An upper bound on a weighted sum of a problem's channels, by dual decomposition.

For any messages m, Σ_terms max(c·Πz − Σ m·z) + Σ_columns max(Σ over the passed choices of their own coefficient and
their messages) is at least the greatest value, since the messages cancel wherever terms and columns agree. Each sweep
lowers it: a column draws in all that its terms know, and hands its preferences on to the columns still to come.
"""

from typing import NamedTuple

import numpy as np

from nullsight.families.trees.compiling import compiled
from nullsight.families.trees.search.problems import Problem, evaluate, terms_by_choice

# A multiplier moves until the likeliest row falls this far short of the goal, as a share of what a column moves by.
_OVERSHOOT = 0.2
# It moves less for a row that breaks a constraint by little against that constraint's own spread.
_CAUTION = 0.02
# Where the objective has no products left, branching follows the constraints instead.
_CONSTRAINTS_BLAME = 0.1


class Bound(NamedTuple):
    """No row exceeds `value`, and only rows of `alive` choices can reach the goal.

    `taken` is the most promising row. `split` is the choice to branch on, or −1 if only one row is left.
    """

    value: float
    alive: np.ndarray
    taken: np.ndarray
    split: int


def tighten(problem: Problem, weights: np.ndarray, allowed: np.ndarray, threshold: float, sweeps: int) -> Bound:
    """Lower the bound to `threshold`, changing the messages, and the `weights` within `allowed`, [2, channels].

    The weights are Lagrange multipliers, so the bound is valid for all that are allowed.
    """
    count = len(problem.parent)
    alive, taken, room = ~problem.barred, problem.first[:-1].copy(), np.zeros((6, count + 1))
    state = (weights, np.empty(len(problem.factors)), alive, taken, np.zeros(count, bool))
    incidence = terms_by_choice(problem.factors, count)
    value, spread = _tighten(problem, incidence, state, allowed, float(threshold), sweeps, room)
    return Bound(value, alive, taken, -1 if value < threshold else _split(problem, state[1], spread, alive, room))


@compiled(error_model="numpy")
def _tighten(
    problem: Problem,
    incidence: tuple,
    state: tuple,
    allowed: np.ndarray,
    threshold: float,
    sweeps: int,
    room: np.ndarray,
) -> tuple[float, np.ndarray]:
    weights, taken, columns = state[0], state[3], len(problem.first) - 1
    spread = np.zeros(len(weights))
    for k in range(len(weights)):
        spread[k] = 1e-30
        for part in (problem.unary, problem.coefficients):
            for i in range(len(part)):
                spread[k] += part[i, k] ** 2
    bound = np.inf
    for sweep in range(sweeps + 1):
        total = _total(problem, state, room)
        bound = min(bound, total)
        if bound < threshold or sweep == sweeps:
            break
        for step in range(columns):
            c = columns - 1 - step if sweep % 2 else step
            if not _visit(problem, incidence, state, c, sweep % 2 == 0, total - threshold, room):
                return -np.inf, spread
        if sweep % 2 and sweep + 1 < sweeps:
            values = evaluate(problem, taken)
            over, norm = min(total - threshold, _OVERSHOOT * np.sqrt(spread[0] / columns)) - threshold, _CAUTION
            for k in range(len(weights)):
                over += weights[k] * values[k]
                if weights[k] > allowed[0, k] if values[k] > 0 else weights[k] < allowed[1, k]:
                    norm += values[k] ** 2 / spread[k]
            for k in range(len(weights) if over > 0 else 0):
                weights[k] = min(max(weights[k] - over * values[k] / spread[k] / norm, allowed[0, k]), allowed[1, k])
    return bound, spread


@compiled()
def _total(problem: Problem, state: tuple, room: np.ndarray) -> float:
    """The bound under the present weights and messages. It leaves the weighted coefficients behind."""
    first, parent, _, barred, constant, unary, factors, coefficients, messages = problem
    weights, weighted, own, belief, total = state[0], state[1], room[0], room[1], 0.0
    for k in range(len(weights)):
        total += weights[k] * constant[k]
    for i in range(len(parent)):
        value = 0.0
        for k in range(len(weights)):
            value += weights[k] * unary[i, k]
        own[i] = belief[i] = value
    for t in range(len(factors)):
        whole, free, nearest = 0.0, 0.0, -np.inf
        for k in range(len(weights)):
            whole += weights[k] * coefficients[t, k]
        weighted[t] = whole
        for j in range(factors.shape[1]):
            if factors[t, j] < 0:
                break
            m = messages[t, j]
            belief[factors[t, j]] += m
            whole, free, nearest = whole - m, free + max(-m, 0.0), max(nearest, m)
        total += max(whole, free + min(nearest, 0.0))
    for c in range(len(first) - 1):
        top = -np.inf if barred[first[c]] else 0.0
        for i in range(first[c] + 1, first[c + 1]):
            belief[i] += belief[parent[i]]
            top = max(top, belief[i])
        total += top
    return total


@compiled(error_model="numpy")
def _visit(
    problem: Problem, incidence: tuple, state: tuple, c: int, forward: bool, gap: float, room: np.ndarray
) -> bool:
    """Update one column's messages, which never raises the bound. Returns whether any of its choices is still alive.

    A choice dies if taking it would lower the bound by more than the `gap` to the goal.
    """
    parent, factors, messages, width = problem.parent, problem.factors, problem.messages, problem.factors.shape[1]
    (first, term, place), (_, weighted, alive, taken, passed) = incidence, state
    own, belief, likely, onward, beyond, later = room[0], room[1], room[2], room[3], room[4], room[5]
    root, end = problem.first[c], problem.first[c + 1]
    belief[root] = likely[root] = 0.0
    top = start = -np.inf if problem.barred[root] else 0.0
    for i in range(root + 1, end):
        # `likely` is the belief once the columns that this sweep has visited keep the choices that they took.
        belief[i], likely[i], onward[i] = belief[parent[i]] + own[i], likely[parent[i]] + own[i], 0.0
        for h in range(first[i], first[i + 1]):
            t, j = term[h], place[h]
            behind, ahead, possible, last = 0.0, 0.0, True, True
            nearest_behind = nearest = weighted[t]
            for other in range(width):
                if factors[t, other] < 0:
                    break
                m = messages[t, other]
                if other != j and (other < j) == forward:
                    behind, nearest_behind = behind + max(m, 0.0), max(nearest_behind, m)
                    possible &= passed[factors[t, other]]
                elif other != j:
                    ahead, nearest, last = ahead + max(m, 0.0), max(nearest, m), False
            if weighted[t] > 0:
                messages[t, j], sure = max(weighted[t] - behind - ahead, 0.0), max(weighted[t] - ahead, 0.0)
            else:
                messages[t, j], sure = min(max(nearest, nearest_behind), 0.0), min(nearest, 0.0)
            belief[i], likely[i], onward[i] = (
                belief[i] + messages[t, j],
                likely[i] + possible * sure,
                onward[i] + (not last),
            )
        top = max(top, belief[i])
    best = -1
    for i in range(root, end):
        alive[i], passed[i] = alive[i] and belief[i] >= top - gap, False
        best = i if alive[i] and (best < 0 or likely[i] > likely[best]) else best
    taken[c] = best
    while best >= 0:
        passed[best], best = True, parent[best]
    # The best belief from each choice to the end of its chain, and the best in the chains after it.
    beyond[end] = later[end] = -np.inf
    for i in range(end - 1, root, -1):
        chained = i + 1 < end and parent[i + 1] == i
        beyond[i] = max(belief[i], beyond[i + 1]) if chained else belief[i]
        later[i] = later[i + 1] if chained else max(later[i + 1], beyond[i + 1])
    earlier, given = start, 0.0
    for i in range(root + 1, end):
        given = 0.0 if parent[i] == root else given
        part = (beyond[i] - given - max(earlier, later[i])) / (onward[i] + 1)
        for h in range(first[i], first[i + 1]):
            t, j = term[h], place[h]
            if (j + 1 < width and factors[t, j + 1] >= 0) if forward else j > 0:
                messages[t, j] -= part
        given += part * onward[i]
        earlier = max(earlier, belief[i] - given)
    return taken[c] >= 0


@compiled(error_model="numpy")
def _split(problem: Problem, weighted: np.ndarray, spread: np.ndarray, alive: np.ndarray, room: np.ndarray) -> int:
    """The choice that parts a column's share of the products most evenly, in the column that has the most."""
    first, parent, factors, blame, beyond, living = (
        problem.first,
        problem.parent,
        problem.factors,
        room[0],
        room[1],
        room[2],
    )
    for i in range(len(parent)):
        blame[i] = 1e-300
        for k in range(len(spread)):
            blame[i] += _CONSTRAINTS_BLAME * abs(problem.unary[i, k]) * np.sqrt(spread[0] / spread[k]) * (k > 0)
    for t in range(len(factors)):
        for j in range(factors.shape[1]):
            blame[factors[t, j]] += abs(weighted[t])
    split, most = -1, -1.0
    for c in range(len(first) - 1):
        root, end, count, mass = first[c], first[c + 1], 0, 0.0
        for i in range(root, end):
            count += alive[i]
        for i in range(end - 1, root, -1):
            chained = i + 1 < end and parent[i + 1] == i
            living[i] = alive[i] + (living[i + 1] if chained else 0.0)
            blame[i] *= 0 < living[i] < count
            beyond[i], mass = blame[i] + (beyond[i + 1] if chained else 0.0), mass + blame[i]
        for i in range(root + 1, end):
            worth = blame[i] + min(beyond[i] - blame[i], mass - beyond[i])
            if blame[i] > 0 and worth > most:
                split, most = i, worth
    return split
