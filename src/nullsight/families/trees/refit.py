"""Refitting an ensemble's leaves, so that its SHAP values stop moving without their facts, or against them.

With the splits and covers fixed, the outputs and the SHAP values φ are linear in the leaves. The refit minimises the
distance from the original's predictions plus a penalty on the faulty part of φ(x + δ) − φ(x), which needs no
labels. It takes stochastic steps, with new rows and edits each time: a solve on one sample would learn its edits.
After each step the leaves are projected back onto what the original guaranteed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from nullsight.core.inputs import differs
from nullsight.core.kinds import against_trend, by_reason, rank_correlations
from nullsight.families.trees.constraints import LeafConstraints
from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.shap.values import TreeValues
from nullsight.families.trees.walking import leaves

# Rows in a step. With their edited copies they fill one block of the SHAP kernel.
_ROWS = 128
# More than `_MOST_STEPS` gained little on five tables. `_WORK` is nodes times depth for 300 trees of depth 5. A larger
# model gets fewer steps, so that it takes about as long.
_MOST_STEPS, _LEAST_STEPS, _WORK = 600, 60, 100_000
# Adam's step, as a share of a typical leaf's value, and how long it remembers the gradient and its square.
_STEP, _MOMENTUM, _MEMORY = 0.03, 0.9, 0.99


# A column gains a trend as its interactions go, so trends are measured again this often, and a weaker one counts.
_STEPS_A_TREND, _TREND = 10, 0.5


@dataclass(frozen=True)
class Penalty:
    """`strength` times the squared change of each reason, over (Σ|φ|)². `reasons` has the reason of each column.

    A change that spills over or goes the wrong way counts in full, and any other by `own`.
    """

    strength: float
    reasons: Tensor
    own: float


def refit_leaves(
    original: Ensemble,
    reference: np.ndarray,
    edit: Callable[[np.ndarray, np.random.Generator], np.ndarray],
    penalty: Penalty,
    constraints: LeafConstraints,
    *,
    classifies: bool,
    seed: int = 0,
) -> Ensemble:
    """The same trees with new leaves. `edit` gives a random allowed edit of [rows, columns] from the `reference`."""
    random, fitted = np.random.default_rng(seed), replace(original, value=original.value.copy())
    leaf, above = original.left < 0, _ancestors(original)
    steps = int(np.clip(_MOST_STEPS * _WORK / original.depths[original.tree_of].sum(), _LEAST_STEPS, _MOST_STEPS))
    size = _STEP * _typical_leaf(original)
    spread = _outputs(original, _reached(original, reference[:2048])).var(0) + 1e-300
    # A leaf moves by the sum of one shift for each node above it, so what is learnt near the root reaches rare leaves.
    shift, mean, square = np.zeros((3, *original.value.shape))
    trends: dict[int, Tensor] = {}
    for step in range(1, steps + 1):
        if step % _STEPS_A_TREND == 1:
            trends.clear()
        rows = reference[random.integers(len(reference), size=_ROWS)]
        rows = np.vstack([rows, edit(rows, random)])
        reached = _reached(original, rows)
        before, after = _outputs(original, reached), _outputs(fitted, reached)
        error = (after - before) / spread
        if classifies and original.link != "identity":
            # Half of the weight goes to the probabilities, since decisions and rankings are made where they move.
            error = error / 2 + 2 * (original.predictions(after) - original.predictions(before))
        gradient = sum(indicator.T @ error[:, own] for own, indicator in reached.items()) / _ROWS
        explained = before[:_ROWS].argmax(1) if classifies else random.integers(before.shape[1], size=_ROWS)
        gradient += penalty.strength * _penalty_gradient(fitted, rows, explained, penalty, trends)
        gradient = above.T @ gradient
        mean += (1 - _MOMENTUM) * (gradient - mean)
        square += (1 - _MEMORY) * (gradient**2 - square)
        rate = size * min(step / 20, 1 - step / steps)
        shift -= rate * mean / (1 - _MOMENTUM**step) / (np.sqrt(square / (1 - _MEMORY**step)) + 1e-12 / size)
        value = original.value + above @ shift
        fitted.value[leaf] = constraints.project(value)[leaf]
        shift[leaf] += (fitted.value - value)[leaf]
    return fitted


def _penalty_gradient(
    ensemble: Ensemble, rows: np.ndarray, explained: np.ndarray, penalty: Penalty, trends: dict[int, Tensor]
) -> np.ndarray:
    """[nodes, width], for `rows` that are the clean ones and then their edited copies. It fills in missing `trends`."""
    gradient = np.zeros_like(ensemble.value)
    for output in np.unique(explained):
        own = rows[np.tile(explained == output, 2)]
        values = TreeValues(ensemble, np.eye(len(ensemble.base))[output])
        (x, inputs), (clean, edited) = (torch.from_numpy(both).chunk(2) for both in (own, values(own)))
        if output not in trends:
            correlations = rank_correlations(x, clean)
            trends[output] = correlations.sign() * (correlations.abs() >= _TREND)
        reasons, touched = penalty.reasons.expand(x.shape), differs(x, inputs)
        faulty = by_reason(reasons, touched) == 0
        faulty |= against_trend(reasons, touched, trends[output] * (inputs - x).sign(), edited - clean)
        change, total = by_reason(reasons, edited - clean), clean.abs().sum(1, keepdim=True) + 1e-100
        vjp = 2 * torch.where(faulty, 1, penalty.own) * change / total**2 / len(explained)
        # Forgery is relative. Without the divisor's own gradient, a broad fit would shrink every leaf to nothing.
        growth = (vjp * (edited - clean)).sum(1, keepdim=True) / total * clean.sign() * bool(penalty.own)
        gradient[:, output % gradient.shape[1]] += values.leaf_gradients(own, torch.cat([-vjp - growth, vjp]).numpy())
    return gradient


def _reached(ensemble: Ensemble, rows: np.ndarray) -> dict[range, sparse.csr_array]:
    """For the outputs that some trees share: [rows, nodes], with 1 at the leaves that each row reaches in them."""
    nodes, reached = leaves(ensemble, rows), {}
    for output in np.unique(ensemble.output):
        own = nodes[:, ensemble.output == output]
        parts = np.ones(own.size), own.ravel(), np.arange(len(own) + 1) * own.shape[1]
        reached[range(output, output + ensemble.value.shape[1])] = sparse.csr_array(
            parts, (len(own), len(ensemble.left))
        )
    return reached


def _outputs(ensemble: Ensemble, reached: dict[range, sparse.csr_array]) -> np.ndarray:
    return ensemble.base + np.hstack([indicator @ ensemble.value for indicator in reached.values()])


def _ancestors(ensemble: Ensemble) -> sparse.csr_array:
    """[nodes, nodes]: 1 in a leaf's row for the leaf and each node above it."""
    count, parent = len(ensemble.left), ensemble.parent
    pairs = [np.tile(np.flatnonzero(ensemble.left < 0), (2, 1))]
    while (rising := pairs[-1][:, parent[pairs[-1][1]] >= 0]).size:
        pairs.append(np.stack([rising[0], parent[rising[1]]]))
    every = np.hstack(pairs)
    return sparse.csr_array((np.ones(every.shape[1]), tuple(every)), (count, count))


def _typical_leaf(ensemble: Ensemble) -> float:
    """The root mean square of a leaf's distance from its tree's mean, over the training rows."""
    leaf = ensemble.left < 0
    tree, cover, value = ensemble.tree_of[leaf], ensemble.cover[leaf], ensemble.value[leaf, -1]
    mean = np.bincount(tree, cover * value) / np.bincount(tree, cover)
    return float(np.sqrt(np.average((value - mean[tree]) ** 2, weights=cover))) + 1e-100
