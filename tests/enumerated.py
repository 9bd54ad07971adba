"""The worst kind of forgery of each letter, by trying every edit of a small table of whole numbers."""

import itertools

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

KINDS = ["spill-over", "wrong-way", "offset", "direct", ""]


def whole_table(seed, rows=1500, width=6):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 12, (rows, width)).astype(float)
    z = (x - 5.5) / 3.5
    score = z @ np.linspace(1, 0.5, width) + 0.8 * z[:, 0] * z[:, 1] - 0.7 * z[:, 2] * z[:, 3] + 0.5 * np.sin(x[:, 4])
    return pd.DataFrame(x, columns=list("abcdefgh"[:width])), (score + rng.normal(0, 0.8, rows) > 0) * 1


def trends_of(table, attributions):
    strength = np.array([spearmanr(*pair).statistic for pair in zip(table.T, attributions.T, strict=True)])
    return np.sign(strength) * (abs(strength) >= 0.7)


def changes_letter(clean, after, k, margin):
    """For contributions by reason, [reasons] and [edits, reasons]."""
    listed = np.isin(np.arange(len(clean)), np.argsort(-clean)[:k]) & (clean > 0)
    weakest = after[:, listed].min(1, initial=0 if listed.sum() < k else np.inf)
    lead = after[:, ~listed].max(1, initial=0) - weakest
    return lead > 1.0001 * margin * min(abs(clean).sum(), 2.5 * abs(clean).max())


def kinds_of(row, edited, explain, probability, trends, *, k, margin=0.05, groups=None, tolerance=1e-3):
    """The position among KINDS of each of these edits of a row."""
    groups = np.eye(len(row)) if groups is None else groups
    clean, after = explain(row[None])[0] @ groups, explain(edited) @ groups
    before, now = probability(row[None])[0], probability(edited)
    counts, expected = (edited != row) @ groups, (np.sign(edited - row) * trends) @ groups
    untouched = counts == 0
    against = untouched | ((abs(expected) == counts) & (expected * (after - clean) < 0))
    met = [changes_letter(clean, np.where(counted, after, clean), k, margin) for counted in (untouched, against)]
    kinds = np.select([*met, abs(now - before) <= tolerance], [0, 1, 2], 3)
    return np.where(changes_letter(clean, after, k, margin) & (now > 0.5), kinds, 4)


def all_edits(row, moves, low=0, high=11):
    edited = row + np.array(list(itertools.product(*moves)))
    return edited[((edited >= low) & (edited <= high)).all(1)]
