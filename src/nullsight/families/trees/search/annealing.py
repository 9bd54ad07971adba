"""Annealing over bins. Each step redraws one column from all of its choices at once."""

from collections.abc import Iterable

import numpy as np

from nullsight.families.trees.compiling import compiled
from nullsight.families.trees.search.problems import Problem, terms_by_choice

# Temperatures, as shares of what one column typically moves the objective by. Hotter or colder found less.
_HOT, _COLD = 0.1, 0.003
# A constraint's dual rises by a third over a sweep that breaks it, and halves at each step that does not. The walk so
# spends most of its time just outside, where the best rows are, and every step tries many ways back in.
_DUAL_GROWTH, _DUAL_DECAY, _DUAL_RANGE = 1.3, 0.5, 100.0
# Choices that are this many temperatures below the best are as good as never drawn.
_NEGLIGIBLE = 8


def anneal(
    problem: Problem,
    slope: np.ndarray,
    curvature: np.ndarray,
    runs: Iterable[tuple[np.ndarray, int]],
    *,
    enough: float,
    random: np.random.Generator,
) -> tuple[np.ndarray, float]:
    """The best choice for each column that was seen, and its value; −∞ if none kept the constraints.

    The value is channel 0, less slope·|a| + ½ curvature·a² for each of the next channels a. The channels after those
    may not fall below zero. Each of the `runs` starts from the roots, and has a mask of the columns that may move and
    a number of sweeps. The search stops at a value of `enough`.
    """
    bent, whole = slice(1, 1 + len(slope)), np.vstack([problem.unary, problem.coefficients])
    movable, here = np.diff(problem.first) > 1, problem.constant[bent]
    gradient = whole[:, 0] - whole[:, bent] @ (slope * np.where(here < 0, -1, 1) + curvature * here)
    size = max(float(np.sqrt(gradient @ gradient)), 1e-100)
    duals = size / np.sqrt(np.einsum("tk,tk->k", whole, whole)).clip(1e-100)
    incidence, hot = (
        terms_by_choice(problem.factors, len(problem.parent)),
        _HOT * size / np.sqrt(max(int(movable.sum()), 1)),
    )
    missing, absent = (problem.factors >= 0).sum(1), np.bitwise_xor.reduce(problem.factors.clip(0), axis=1)
    best, record = problem.first[:-1].copy(), -np.inf
    room = (np.zeros_like(problem.unary), np.zeros(len(problem.parent)))
    for mask, sweeps in runs:
        # With no column to move, the steps still look at the start.
        free = np.flatnonzero(mask & movable) if (mask & movable).any() else np.zeros(1, np.int64)
        steps = sweeps * len(free)
        temperatures = hot * (_COLD / _HOT) ** (np.arange(steps) / steps)
        schedule = (free[random.integers(len(free), size=steps)], temperatures, random.random(steps))
        settings = (slope, curvature, duals, duals.copy(), _DUAL_GROWTH ** (1 / len(free)), float(enough), record)
        fields = (problem.unary.copy(), missing.copy(), absent.copy())
        state = (problem.first[:-1].copy(), problem.constant.copy(), best)
        if (record := _walk(problem, incidence, schedule, settings, fields, state, room)) >= enough:
            break
    return best, record


@compiled(error_model="numpy")
def _walk(
    problem: Problem, incidence: tuple, schedule: tuple, settings: tuple, fields: tuple, state: tuple, room: tuple
) -> float:
    (columns, temperatures, draws), (slope, curvature, usual, duals, growth, enough, record) = schedule, settings
    (at, values, best), (rise, energy), field = state, room, fields[0]
    channels, constraints = len(values), 1 + len(slope)
    for step, c in enumerate(columns):
        root, end, old = problem.first[c], problem.first[c + 1], at[c]
        for i in range(root + 1, end):
            for k in range(channels):
                rise[i, k] = rise[problem.parent[i], k] + field[i, k]
        for k in range(channels):
            values[k] -= rise[old, k]
        top = -np.inf
        for i in range(root, end):
            value, penalty = values[0] + rise[i, 0], 0.0
            for k in range(1, constraints):
                a = values[k] + rise[i, k]
                value -= slope[k - 1] * abs(a) + curvature[k - 1] * a * a / 2
            for k in range(constraints, channels):
                penalty -= duals[k] * min(values[k] + rise[i, k], 0.0)
            if value > record and penalty == 0:
                record = value
                for other in range(len(at)):
                    best[other] = i if other == c else at[other]
            energy[i] = value - penalty
            top = max(top, energy[i])
        if record >= enough:
            break
        total, new = 0.0, root
        for i in range(root, end):
            if energy[i] >= top - _NEGLIGIBLE * temperatures[step]:
                total += np.exp((energy[i] - top) / temperatures[step])
            energy[i] = total
        while new < end - 1 and energy[new] <= draws[step] * total:
            new += 1
        at[c] = new
        for k in range(channels):
            values[k] += rise[new, k]
            dual_value = duals[k] * (growth if values[k] < 0 else _DUAL_DECAY)
            duals[k] = min(max(dual_value, usual[k] / _DUAL_RANGE), usual[k] * _DUAL_RANGE)
        _move(problem, incidence, fields, old, new)
    return record


@compiled(inline="always")
def _move(problem: Problem, incidence: tuple, fields: tuple, old: int, new: int) -> None:
    """Keep each choice's `field`, what passing it would add, true as a column goes from `old` to `new`.

    Each term has a count of its factors that are `missing`, and their exclusive or, which names the last one.
    """
    (first, term, _), (field, missing, absent) = incidence, fields
    while old != new:
        # A parent comes before its children, so the later of the two is not on the other's way from the root.
        choice, sign = max(old, new), -1 if old > new else 1
        old, new = (problem.parent[old], new) if sign < 0 else (old, problem.parent[new])
        for h in range(first[choice], first[choice + 1]):
            t = term[h]
            others = missing[t] - (sign > 0)
            if others == 1:
                other = absent[t] ^ (choice if sign > 0 else 0)
                for k in range(field.shape[1]):
                    field[other, k] += sign * problem.coefficients[t, k]
            elif others == 0:
                for j in range(problem.factors.shape[1]):
                    other = problem.factors[t, j]
                    for k in range(field.shape[1] if other >= 0 and other != choice else 0):
                        field[other, k] += sign * problem.coefficients[t, k]
            missing[t] -= sign
            absent[t] ^= choice
