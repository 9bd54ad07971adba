"""A few linear combinations of a row's polynomials, over what is left of its choices."""

from typing import NamedTuple

import numpy as np

from nullsight.families.trees.compiling import compiled
from nullsight.families.trees.search.choices import Choices
from nullsight.families.trees.search.expansion import Polynomials

_NEVER, _ALWAYS = -1, -2


class Problem(NamedTuple):
    """Polynomials side by side, as [..., channels]: a `constant`, `unary` by choice, and `coefficients` by term.

    Terms have two or more `factors`, and −1 after the last. `first` and `parent` are as in `Choices`, and `source` is
    each choice's place among those. Only a root can be `barred`: chains still hang from it, but it cannot be taken.
    `messages` is what the bound has moved from each term to each of its factors; any values are valid.
    """

    first: np.ndarray
    parent: np.ndarray
    source: np.ndarray
    barred: np.ndarray
    constant: np.ndarray
    unary: np.ndarray
    factors: np.ndarray
    coefficients: np.ndarray
    messages: np.ndarray

    def polynomials(self) -> Polynomials:
        """The problem's channels in the sparse form of `Polynomials`."""
        singles = np.full((len(self.parent), self.factors.shape[1]), -1, np.int32)
        singles[:, 0] = np.arange(len(singles))
        dense = np.vstack([self.unary, self.coefficients]).T
        channel, term = np.divmod(np.flatnonzero(dense), dense.shape[1])
        return Polynomials(self.constant, channel, term, dense[channel, term], np.vstack([singles, self.factors]))


def combine(choices: Choices, polynomials: Polynomials, weights: np.ndarray, offset: np.ndarray) -> Problem:
    """Channel k is `offset[k]` plus `weights[k]` of the polynomials, the count of edits and the count of switches."""
    count, factors = len(choices.bin), polynomials.factors
    sums, used = np.zeros((len(factors), len(weights))), np.zeros(len(factors), bool)
    _add_up(polynomials, weights, abs(weights).sum(0) > 0, sums, used)
    single = used & (factors[:, 1] < 0)
    unary, joint = np.zeros((count, len(weights))), np.flatnonzero(used & ~single)
    unary[factors[single, 0]] = sums[single]
    if weights[:, -2:].any():
        heads = choices.parent == choices.first[choices.column]
        unary[heads] += weights[:, -2] + choices.switched[heads, None] * weights[:, -1]
    constant, factors = offset + weights[:, :-2] @ polynomials.constant, factors.take(joint, 0)
    whole = (choices.first, choices.parent, np.arange(count, dtype=np.int32), np.zeros(count, bool))
    return Problem(*whole, constant, unary, factors, sums.take(joint, 0), np.zeros(factors.shape))


@compiled()
def _add_up(
    polynomials: Polynomials, weights: np.ndarray, needed: np.ndarray, sums: np.ndarray, used: np.ndarray
) -> None:
    for i, source in enumerate(polynomials.channel):
        if needed[source]:
            used[polynomials.term[i]] = True
            for k in range(len(weights)):
                sums[polynomials.term[i], k] += weights[k, source] * polynomials.coefficient[i]


def restrict(problem: Problem, alive: np.ndarray) -> Problem:
    """The same polynomials over the `alive` choices, of which each column has one at least.

    A factor becomes always passed, never passed, or the same as the next living choice of its chain. Terms that become
    equal are added up, which tightens the bound.
    """
    new, image = Problem(*(np.zeros(array.shape, array.dtype) for array in problem)), np.empty_like(problem.parent)
    _keep_choices(problem, alive, new, image)
    table = np.zeros(2 << len(problem.factors).bit_length(), np.int32)
    count, terms = new.first[-1], _keep_terms(problem, image, new, table, np.empty(problem.factors.shape[1]))
    choices = (new.first, new.parent[:count], new.source[:count], new.barred[:count], new.constant, new.unary[:count])
    return Problem(*choices, new.factors[:terms], new.coefficients[:terms], new.messages[:terms])


@compiled()
def _keep_choices(old: Problem, alive: np.ndarray, new: Problem, image: np.ndarray) -> None:
    first, parent, count = old.first, old.parent, 0
    for k in range(len(old.constant)):
        new.constant[k] = old.constant[k]
    for c in range(len(first) - 1):
        root, end = first[c], first[c + 1]
        chains, unseen, base = 0, False, root
        for i in range(root + 1, end):
            unseen |= parent[i] == root
            if alive[i] and unseen:
                chains, base, unseen = chains + 1, i, False
        # Where all that lives is in one chain, the first of it is the new root.
        base = base if chains == 1 and not alive[root] else root
        new.parent[count], new.source[count], new.barred[count] = -1, old.source[base], not alive[base]
        previous, count = count, count + 1
        for i in range(root + 1, end):
            previous = new.first[c] if parent[i] == root else previous
            image[i] = _ALWAYS if i == base else count
            if alive[i] and i != base:
                new.parent[count], new.source[count], previous, count = previous, old.source[i], count, count + 1
        new.first[c + 1] = count
        for i in range(end - 1, root, -1):
            if not alive[i]:
                image[i] = image[i + 1] if i + 1 < end and parent[i + 1] == i else _NEVER
            for k in range(len(old.constant)):
                if image[i] == _ALWAYS:
                    new.constant[k] += old.unary[i, k]
                elif image[i] != _NEVER:
                    new.unary[image[i], k] += old.unary[i, k]


@compiled()
def _keep_terms(old: Problem, image: np.ndarray, new: Problem, table: np.ndarray, carried: np.ndarray) -> int:
    kept, channels, width, terms = new.factors, len(old.constant), old.factors.shape[1], 0
    for t in range(len(old.factors)):
        degree = key = 0
        for j in range(width):
            kept[terms, j], factor = -1, image[old.factors[t, j]] if old.factors[t, j] >= 0 else _ALWAYS
            if degree >= 0 and factor != _ALWAYS:
                kept[terms, degree], carried[degree] = factor, old.messages[t, j]
                degree, key = -1 if factor == _NEVER else degree + 1, (key + factor) * 2654435761
        if degree < 2:
            for k in range(channels):
                if degree == 1:
                    new.unary[kept[terms, 0], k] += old.coefficients[t, k]
                elif degree == 0:
                    new.constant[k] += old.coefficients[t, k]
            continue
        at, same = (key >> 16) - 1, False
        while not same:
            at, same = at + 1 & len(table) - 1, True
            if not table[at]:
                table[at] = terms = terms + 1
                break
            for j in range(width):
                same &= kept[table[at] - 1, j] == kept[terms, j]
        for k in range(channels):
            new.coefficients[table[at] - 1, k] += old.coefficients[t, k]
        for j in range(degree):
            new.messages[table[at] - 1, j] += carried[j]
    return terms


@compiled()
def terms_by_choice(factors: np.ndarray, choices: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`first`, and from `first[choice]` on, each term that has the choice as a factor, and at which place."""
    first = np.zeros(choices + 2, np.int32)
    for t in range(len(factors)):
        for j in range(factors.shape[1]):
            first[factors[t, j] + 2] += factors[t, j] >= 0
    for i in range(choices):
        first[i + 2] += first[i + 1]
    term, slot = np.empty(first[-1], np.int32), np.empty(first[-1], np.int32)
    for t in range(len(factors)):
        for j in range(factors.shape[1]):
            if factors[t, j] >= 0:
                at = first[factors[t, j] + 1]
                term[at], slot[at] = t, j
                first[factors[t, j] + 1] += 1
    return first, term, slot


@compiled()
def evaluate(problem: Problem, taken: np.ndarray) -> np.ndarray:
    """Every channel's value where each column takes its choice in `taken`."""
    passed, values = np.zeros(len(problem.parent) + 1, np.bool_), np.zeros(len(problem.constant))
    passed[-1] = True
    for k in range(len(values)):
        values[k] = problem.constant[k]
    for i in taken:
        while problem.parent[i] >= 0:
            passed[i] = True
            for k in range(len(values)):
                values[k] += problem.unary[i, k]
            i = problem.parent[i]
    for t in range(len(problem.factors)):
        whole = True
        for j in range(problem.factors.shape[1]):
            whole &= passed[problem.factors[t, j]]
        for k in range(len(values) if whole else 0):
            values[k] += problem.coefficients[t, k]
    return values


def tabulate(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Every row, as [rows, columns] choices, and the channels' values there, as [rows, channels]."""
    sizes, places = np.diff(problem.first), np.arange(len(problem.parent))
    strides, column = sizes.cumprod() // sizes, np.repeat(np.arange(len(sizes)), sizes)
    cell = np.append((places - problem.first[column]) * strides[column], 0)
    values = np.zeros((sizes.prod(), len(problem.constant)))
    values[cell[:-1]], values[cell[problem.factors].sum(1)] = problem.unary, problem.coefficients
    values[0] = problem.constant
    for i in places[problem.parent >= 0].tolist():
        c = column[i]
        along = values.reshape(-1, sizes[c], strides[c] * values.shape[1])
        along[:, i - problem.first[c]] += along[:, problem.parent[i] - problem.first[c]]
    taken = problem.first[:-1] + np.arange(len(values))[:, None] // strides % sizes
    kept = ~problem.barred[taken].any(1)
    return taken[kept], values[kept]


def evaluate_all(choices: Choices, polynomials: Polynomials, taken: np.ndarray) -> np.ndarray:
    """Every polynomial's value where each column takes its choice in `taken`."""
    places, end = np.arange(len(choices.bin)), taken[choices.column]
    passed = np.append((choices.chain[end] <= places) & (places <= end), True)
    whole = passed[polynomials.factors].all(1)[polynomials.term]
    sums = np.bincount(polynomials.channel, polynomials.coefficient * whole, len(polynomials.constant))
    return polynomials.constant + sums


def spans(choices: Choices, polynomials: Polynomials, part: Problem | None = None) -> np.ndarray:
    """[4, channels]: a lower and an upper bound on each, and estimates of its least and greatest.

    A product of factors is at most their mean, which bounds it by a sum over the columns. The estimates leave the
    products out. The polynomials are over all of the choices, or over those of a `part`, where edits are not counted.
    """
    if part is None:
        tree = (choices.first, choices.parent, np.zeros_like(choices.switched), choices.switched)
    else:
        tree = (part.first, part.parent, part.barred, np.zeros_like(part.barred))
    order = np.argsort(polynomials.channel.astype(np.uint16), kind="stable")
    # For each channel and side: the sum of the columns' gains and the largest, without a switch and then by one.
    gains = np.zeros((4, 4, len(polynomials.constant)))
    _add_gains(*tree, polynomials, order, np.zeros((len(tree[1]), 3)), np.zeros((2, 4)), gains)
    plain, largest, extra, largest_extra = gains
    plain = np.minimum(plain, choices.edits * largest) if part is None else plain
    reach = plain + np.minimum(extra, choices.switches * largest_extra)
    return polynomials.constant + np.array([[-1], [1], [-1], [1]]) * reach


@compiled()
def _add_gains(
    first: np.ndarray,
    parent: np.ndarray,
    barred: np.ndarray,
    switched: np.ndarray,
    polynomials: Polynomials,
    order: np.ndarray,
    sums: np.ndarray,
    best: np.ndarray,
    gains: np.ndarray,
) -> None:
    _, channel, term, coefficient, factors = polynomials
    for place, entry in enumerate(order):
        t, k, value, degree = term[entry], channel[entry], coefficient[entry], 0
        while degree < factors.shape[1] and factors[t, degree] >= 0:
            degree += 1
        for j in range(degree):
            sums[factors[t, j], 2 if degree == 1 else 1 if value > 0 else 0] += value / degree
        if place + 1 < len(order) and channel[order[place + 1]] == k:
            continue
        for c in range(len(first) - 1):
            for side in range(4):
                best[0, side] = best[1, side] = -np.inf if barred[first[c]] else 0.0
            falls = rises = own = 0.0
            for i in range(first[c] + 1, first[c + 1]):
                if parent[i] == first[c]:
                    falls = rises = own = 0.0
                falls, rises, own = falls + sums[i, 0], rises + sums[i, 1], own + sums[i, 2]
                sums[i, 0] = sums[i, 1] = sums[i, 2] = 0.0
                kind = np.int64(switched[i])
                best[kind, 0], best[kind, 1] = max(best[kind, 0], -own - falls), max(best[kind, 1], own + rises)
                best[kind, 2], best[kind, 3] = max(best[kind, 2], -own), max(best[kind, 3], own)
            for side in range(4):
                plain, extra = best[0, side], max(best[1, side] - best[0, side], 0.0)
                gains[0, side, k], gains[1, side, k] = gains[0, side, k] + plain, max(gains[1, side, k], plain)
                gains[2, side, k], gains[3, side, k] = gains[2, side, k] + extra, max(gains[3, side, k], extra)
