"""A tree ensemble as arrays, stated on the bins of the user's own columns."""

import hashlib
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import special

InverseLink = Literal["identity", "logistic", "softmax", "exp"]
# Roundings in the weights of one tree's SHAP values, beside the one for each tree that is added.
_ROUNDINGS_IN_A_TREE = 64


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Trees whose splits read the user's columns directly, whatever library and preprocessing they came from.

    A row is a float64 vector: a number as it is, a category as its position among the column's levels, and a blank as
    NaN. `edges[c]` rises, and cuts column c into bins: v lies in the first bin b with v ≤ edges[c][b], or in bin
    len(edges[c]) above them all, and a blank in the bin after that. The edges are exact in float64, so every library's
    own comparison and rounding is already in them. A column of categories has one bin a level.

    A *player* is a feature that the trees themselves were fitted on, and so one party of their SHAP game. It is a
    function of the one column `column_of[player]`; a one-hot encoder makes several players of a column.

    Arrays over nodes: `left` and `right` are a node's children, and −1 at a leaf. Where `mask_at` is −1, the bins up to
    `cut` go left, and a blank does if `blank_left`; elsewhere bin b goes left if `masks[mask_at + b]`. `cover` is the
    weight of the training rows that reached the node. A leaf of tree t adds `value[node]`, which is [width], to the
    raw outputs from `output[t]` on, and the sum starts at `base`, [outputs]. A tree's nodes lie together, from
    its root on, and a parent comes before its children.

    The model predicts `link` of `slope` times the raw outputs. A forest's raw outputs are its probabilities already.
    Where a library rounds the base that its file states, `stated_base` is that one, and identifies the model.
    In the columns of `unnamed_levels` the model knows categories that have no bin, since only the data can name them.
    """

    edges: tuple[np.ndarray, ...]
    column_of: np.ndarray
    roots: np.ndarray
    output: np.ndarray
    base: np.ndarray
    left: np.ndarray
    right: np.ndarray
    player: np.ndarray
    cut: np.ndarray
    blank_left: np.ndarray
    mask_at: np.ndarray
    masks: np.ndarray
    cover: np.ndarray
    value: np.ndarray
    link: InverseLink = "identity"
    slope: float = 1.0
    stated_base: np.ndarray | None = None
    unnamed_levels: frozenset[int] = frozenset()

    def goes_left(self, nodes: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """[nodes] splits, and [nodes, count] bins of each one's column -> whether each of those goes left."""
        *_, cut, blank, mask_at = self.splits[0][nodes].T[..., None]
        to_left, listed = (bins <= cut) | (bins == blank), self.mask_at[nodes] >= 0
        to_left[listed] = self.masks[mask_at[listed] + bins[listed]]
        return to_left

    def predictions(self, raw: np.ndarray) -> np.ndarray:
        """[rows, outputs] raw outputs -> the same shape of predictions: probabilities, or a regressor's values."""
        if self.link == "softmax":
            return special.softmax(self.slope * raw, axis=1)
        return {"identity": np.positive, "logistic": special.expit, "exp": np.exp}[self.link](self.slope * raw)

    def leaf_values(self, weights: np.ndarray) -> np.ndarray:
        """[outputs] weights -> [nodes]: what each leaf adds to that weighted sum of the raw outputs."""
        of_tree = weights[self.output[:, None] + np.arange(self.value.shape[1])]
        return np.einsum("nw,nw->n", self.value, of_tree[self.tree_of]) * (self.left < 0)

    @cached_property
    def tree_of(self) -> np.ndarray:
        """[nodes]: the tree that each node belongs to."""
        return np.repeat(np.arange(len(self.roots)), np.diff(self.roots, append=len(self.left)))

    @cached_property
    def depths(self) -> np.ndarray:
        """[trees]: the most splits on a path."""
        deepest, nodes = np.zeros(len(self.roots), np.int64), self.roots
        while len(nodes := nodes[self.left[nodes] >= 0]):
            deepest[self.tree_of[nodes]] += 1
            nodes = np.concatenate([self.left[nodes], self.right[nodes]])
        return deepest

    @cached_property
    def parent(self) -> np.ndarray:
        """[nodes], with −1 at a root."""
        parents, inner = np.full(len(self.left), -1, np.int32), np.flatnonzero(self.left >= 0)
        parents[self.left[inner]] = parents[self.right[inner]] = inner
        return parents

    @cached_property
    def blank(self) -> np.ndarray:
        """[columns]: the bin of a blank, which is the last."""
        return np.array([len(edges) + 1 for edges in self.edges], np.int32)

    @cached_property
    def splits(self) -> tuple[np.ndarray, np.ndarray]:
        """What sends a row down the trees, as compiled loops take it: a table of the nodes, and `masks`.

        A node's line holds its right and left child, its column, `cut`, the blank bin if that goes left, and `mask_at`.
        They lie side by side for speed. A leaf leads to itself.
        """
        column = self.column_of[self.player]
        children = (np.where(self.left < 0, np.arange(len(column)), child) for child in (self.right, self.left))
        parts = *children, column, self.cut, np.where(self.blank_left, self.blank[column], -1), self.mask_at
        return np.stack(parts, axis=1, dtype=np.int32, casting="unsafe"), self.masks

    @cached_property
    def layout(self) -> tuple[np.ndarray, ...]:
        """All bins in one list: each one's column and its two edges, NaN for a blank; and each column's first bin."""
        sizes = self.blank + 1
        above = np.concatenate([np.concatenate([[-np.inf], edges, [np.nan]]) for edges in self.edges])
        up_to = np.concatenate([np.concatenate([edges, [np.inf, np.nan]]) for edges in self.edges])
        return np.repeat(np.arange(len(sizes)), sizes), above, up_to, np.append(0, sizes.cumsum())

    @cached_property
    def rounding(self) -> tuple[float, float]:
        """How far single precision can put a raw output, and an attribution, from the exact one.

        Each addition is off by at most half a unit in the last place of a sum that is no larger than that of the
        largest leaves. An attribution is a mean of differences, so its sums are at most twice as large.
        """
        largest = np.maximum.reduceat(abs(self.value).max(1) * (self.left < 0), self.roots)
        size, count = np.bincount(self.output, largest).max(), np.bincount(self.output).max()
        unit = float(np.finfo(np.float32).eps)
        outputs = (count + 2) * (size + abs(self.base).max()) * unit / 2
        return float(outputs), float((count + _ROUNDINGS_IN_A_TREE) * size * unit)

    def digest(self) -> str:
        """A SHA-256 of every split, cover and leaf."""
        sha = hashlib.sha256()
        parts = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "unnamed_levels"}
        if (stated := parts.pop("stated_base")) is not None:
            parts["base"] = stated
        for part in (*parts.pop("edges"), *parts.values()):
            array = np.ascontiguousarray(part)
            sha.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        return sha.hexdigest()
