"""The best that an additive model's terms can do for an objective while their sum stays within limits.

With a multiplier on the sum, each term is chosen alone. Every multiplier gives a sound bound, and for smooth terms the
best one is exact.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from nullsight.core.case import Case
from nullsight.families.trees.additive.options import SWITCHES

# Halvings of the multiplier's range, which leave it to about seven digits.
_HALVINGS = 24


@dataclass(frozen=True)
class Knapsack:
    """The terms start at `clean`, and the sum of their changes must lie between the `limits`, [2, rows].

    Of the first `columns` terms, at most `switches` may be switched or, if that is limited, `edits` may change.
    """

    clean: np.ndarray
    change: np.ndarray
    limits: np.ndarray
    columns: int
    switches: int
    edits: int | None

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, clean=self.clean[rows], change=self.change[rows], limits=self.limits[:, rows])

    def solve(self, gain: np.ndarray, slope: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A bound on Σ gain·a − slope·|a|, and the options on either side of the best multiplier, [2, rows, terms]."""
        after = self.clean[..., None] + self.change
        worth = gain[..., None] * after - slope[..., None] * abs(after)
        bound, chosen, excess = self._relaxed(worth, np.zeros(len(worth)))
        sides, rows = np.stack([chosen, chosen]), np.flatnonzero(excess)
        part, worth, way = self.take(rows), worth[rows], -np.sign(excess[rows])
        near, far = np.zeros(len(rows)), 2 * (abs(gain) + slope).max(1)[rows]
        for halving in range(_HALVINGS if len(rows) else 0):
            middle = (near + far) / 2 if halving else far
            value, chosen, excess = part._relaxed(worth, way * middle)
            enough = (way * excess >= 0) | (not halving)
            bound[rows], sides[enough.astype(int), rows] = np.minimum(bound[rows], value), chosen
            near, far = np.where(enough, near, middle), np.where(enough, middle, far)
        return bound, sides

    def _relaxed(self, worth: np.ndarray, dual: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The bound for these multipliers, the options that reach it, and how far their sum is beyond its limits."""
        priced = worth + dual[:, None, None] * self.change
        chosen = priced.argmax(2)
        if (count := self.switches if self.edits is None else self.edits) < self.columns and self.switches + bool(
            self.edits
        ):
            plain = priced[..., : SWITCHES.start].argmax(2) * (self.edits is None)
            gains = (priced.max(2) - _at(priced, plain))[:, : self.columns]
            spared = (-gains).argsort(1, stable=True).argsort(1) >= count
            chosen[:, : self.columns][spared] = plain[:, : self.columns][spared]
        total, limit = _at(self.change, chosen).sum(1), np.where(dual > 0, *self.limits)
        # The multiplier asks for the sum to lie on the limit that it prices.
        excess = total - np.where(dual == 0, total.clip(*self.limits), limit)
        return _at(priced, chosen).sum(1) - dual * np.where(dual == 0, 0, limit), chosen, excess


def _at(values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, chosen[..., None], 2)[..., 0]


def sum_limits(case: Case, tolerance: float) -> np.ndarray:
    """How far a lone output may fall and rise under the case's constraint, at this tolerance: [2, rows]."""
    task, raw = case.model.task, case.logits[:, 0].cpu().double().numpy()
    limits = np.outer([-1, 1], np.full(len(raw), np.inf if case.constraint.keep == "label" else tolerance))
    if case.constraint.keep == "probabilities":
        limits = special.logit((special.expit(raw) + limits).clip(0, 1)) - raw
    if case.constraint.decision and not task.regressor:
        given, line = task.decisions(case.logits)[:, 0].bool().cpu().numpy(), task.threshold - raw
        limits = np.stack(
            [
                np.where(given, np.maximum(limits[0], line), limits[0]),
                np.where(given, limits[1], np.minimum(limits[1], line)),
            ]
        )
    return limits
