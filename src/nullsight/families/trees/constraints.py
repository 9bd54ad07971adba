"""What an ensemble's leaves guarantee, which new leaves must guarantee too.

The guarantees are read from the trees, since a model's file need not hold the constraints that it was trained with.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Self

import numpy as np

from nullsight.families.trees.ensemble import Ensemble

# Relative to a tree's largest leaf: a library enforces its constraints before it rounds the leaves.
_ROUNDING = 1e-6
# CatBoost takes a leaf for 0 below this.
_NEGLIGIBLE = 1e-9


@dataclass(frozen=True, eq=False)
class LeafConstraints:
    """Each leaf lies between `lower` and `upper`, [nodes, width].

    In the last of its values, each leaf of `lesser` is at most the one at the same place in `greater`. If there are
    `totals`, [nodes, 1], a leaf's values add up to its total, and `votes` are shares of that, as a forest's are.
    """

    lower: np.ndarray
    upper: np.ndarray
    lesser: np.ndarray
    greater: np.ndarray
    totals: np.ndarray | None
    votes: bool

    @classmethod
    def of(cls, ensemble: Ensemble, *, classifies: bool, declared: Mapping[int, int] | None = None) -> Self:
        """The `declared` players are made to rise (1), to fall (−1), or to do what most of their leaves do (0)."""
        value, leaf = ensemble.value, ensemble.left < 0
        votes = classifies and ensemble.link == "identity" and value.shape[1] > 1
        lower, upper = np.full_like(value, -np.inf), np.full_like(value, np.inf)
        if ensemble.link == "identity" and not votes:
            # No link bounds these outputs, so only the leaves keep a forest of counts or shares within their range.
            lower = np.minimum.reduceat(np.where(leaf[:, None], value, np.inf), ensemble.roots)[ensemble.tree_of]
            upper = np.maximum.reduceat(np.where(leaf[:, None], value, -np.inf), ensemble.roots)[ensemble.tree_of]
        if np.allclose(value[empty := leaf & (ensemble.cover == 0)], 0, atol=_NEGLIGIBLE):
            # Once a leaf without training rows has a value, CatBoost's SHAP values depend on the batch.
            lower[empty] = upper[empty] = 0
        ordered = value.shape[1] == 1 or (votes and value.shape[1] == 2)
        lesser, greater = monotone_pairs(ensemble, declared or {}).T if ordered else np.zeros((2, 0), int)
        lower[:, -1], upper[:, -1] = _raised(lower[:, -1], lesser, greater), -_raised(-upper[:, -1], greater, lesser)
        # CatBoost's SHAP values for several classes are exact only while each leaf adds up to 0.
        totals = value.sum(1, keepdims=True) if votes or (ensemble.link == "softmax" and value.shape[1] > 1) else None
        return cls(lower, upper, lesser, greater, totals, votes)

    def project(self, value: np.ndarray) -> np.ndarray:
        """[nodes, width] leaves -> near ones that meet the constraints."""
        value = value.copy()
        if self.totals is not None:
            value += self.totals / value.shape[1] - value.mean(1, keepdims=True)
        if self.votes and self.totals is not None:
            value = np.maximum(value, 0)
            value *= self.totals / (value.sum(1, keepdims=True) + 1e-300)
        if len(self.lesser):
            # Midway between the two envelopes lies the isotonic regression in the maximum norm.
            last = value[:, -1]
            value[:, -1] = (_raised(last, self.lesser, self.greater) - _raised(-last, self.greater, self.lesser)) / 2
            if self.totals is not None:
                value[:, 0] = np.maximum(self.totals[:, 0] - value[:, 1], 0)
        return value.clip(self.lower, self.upper)


def monotone_pairs(ensemble: Ensemble, declared: Mapping[int, int]) -> np.ndarray:
    """[pairs, 2] leaves, the lesser first, whose order keeps every tree monotone in each player in which all are."""
    value, splits = ensemble.value[:, -1], np.flatnonzero(ensemble.left >= 0)
    slack = _ROUNDING * np.maximum.reduceat(abs(value), ensemble.roots)[ensemble.tree_of]
    group = ensemble.player[splits] * len(ensemble.base) + ensemble.output[ensemble.tree_of[splits]]
    neighbours, ordered = _Neighbours(ensemble), []
    for key in np.unique(group):
        directions, pairs, forced = {1, -1}, [], key // len(ensemble.base) in declared
        for left, right, reached in neighbours.across(splits[group == key].tolist()):
            holds = {sign for sign in (1, -1) if sign * (value[left] - value[right]) <= slack[left]}
            pairs.append((left, right, {1, -1} if reached else holds))
            if reached and not (directions := directions & holds) and not forced:
                break
        if forced and (named := declared[key // len(ensemble.base)]):
            directions = {named}
        elif forced and not directions:
            # A pipeline may have turned the column around, so the leaves say which way was declared.
            directions = {1 if sum(np.sign(value[right] - value[left]) for left, right, _ in pairs) > 0 else -1}
        ordered += [(left, right)[::sign] for left, right, signs in pairs for sign in signs & directions]
    return np.array(ordered, int).reshape(-1, 2)


class _Neighbours:
    """Finds the pairs of leaves between which a row passes when one player alone changes.

    A region gives the bins that such a row may have, as the bits of an integer: under `(player, 0)` and `(player, 1)`
    for the changing player at either leaf, and under `(player, None)` for the others.
    """

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble, self.player = ensemble, ensemble.player.tolist()
        self.branches = cache(self._branches)

    def across(self, splits: list[int]) -> Iterator[tuple[int, int, bool]]:
        """Each pair under one of these splits on a player, the left leaf first, and whether known rows reach it."""
        for split in splits:
            changing = self.player[split]
            # A blank is neither above nor below a number.
            numbers = (1 << int(self.ensemble.blank[self.ensemble.column_of[changing]])) - 1
            region: dict = {(changing, 0): numbers, (changing, 1): numbers}
            node = split
            while (parent := int(self.ensemble.parent[node])) >= 0:
                bins = dict(self.branches(parent))[node]
                region, node = self._narrowed(region, changing, (parent, parent), (bins, bins)), parent
            (left, low), (right, high) = self.branches(split)
            yield from self._below(left, right, self._narrowed(region, changing, (split, split), (low, high)), changing)

    def _below(self, left: int, right: int, region: dict, changing: int) -> Iterator[tuple[int, int, bool]]:
        waiting = [((left, right), region)]
        while waiting:
            nodes, region = waiting.pop()
            if not (region[changing, 0] and region[changing, 1]):
                continue
            first, second = map(self.branches, nodes)
            if len(first) == len(second) == 1:
                yield *nodes, all(region.values())
                continue
            for (one, own), (other, theirs) in product(first, second):
                narrowed = self._narrowed(region, changing, nodes, (own, theirs))
                # A category without a bin also takes the same side of the same split twice.
                alike = own == theirs and self.player[nodes[0]] == self.player[nodes[1]]
                tested = (self.player[node] for node, bins in zip(nodes, (own, theirs), strict=True) if bins >= 0)
                if alike or all(narrowed.get((player, None), True) for player in tested):
                    waiting.append(((one, other), narrowed))

    def _narrowed(self, region: dict, changing: int, nodes: tuple[int, int], bins: tuple[int, int]) -> dict:
        region = dict(region)
        for side, node in enumerate(nodes):
            key = self.player[node], side if self.player[node] == changing else None
            region[key] = region.get(key, -1) & bins[side]
        return region

    def _branches(self, node: int) -> tuple[tuple[int, int], ...]:
        """Each child with the bins that go to it. A leaf leads to itself with −1, which has every bit."""
        ensemble = self.ensemble
        if ensemble.left[node] < 0:
            return ((node, -1),)
        count = int(ensemble.blank[ensemble.column_of[self.player[node]]]) + 1
        goes_left = ensemble.goes_left(np.array([node]), np.arange(count)[None])[0]
        bins = int.from_bytes(np.packbits(goes_left, bitorder="little").tobytes(), "little")
        return (int(ensemble.left[node]), bins), (int(ensemble.right[node]), bins ^ ((1 << count) - 1))


def _raised(value: np.ndarray, lesser: np.ndarray, greater: np.ndarray) -> np.ndarray:
    """The least values, at or above these, that are in order."""
    value = value.copy()
    while (wrong := value[lesser] > value[greater]).any():
        np.maximum.at(value, greater[wrong], value[lesser[wrong]])
    return value
