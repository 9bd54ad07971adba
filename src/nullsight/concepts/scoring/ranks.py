"""The rank test: a conclusion about a concept that is proved to survive some tampering.

A picture's height is its activation's inner product with the class's mean gradient. Mann and Whitney's U counts the
pairs in which a token is higher than a negative. A height depends on no other token or negative, so replacing k tokens
by anything can take from U no more than the pairs that they won, and at worst those of the k highest.
"""

import math
from dataclasses import dataclass

import torch
from scipy import stats
from torch import Tensor

from nullsight.concepts.scoring.significance import ALPHA
from nullsight.reports.intervals import wilson

# Double precision needs a copy of the activations, so it is made a few rows at a time.
_ROWS = 16


@dataclass(frozen=True)
class RankTest:
    """`auc` is the share of pairs in which the token is higher than the negative; 0.5 is no effect.

    `interval` (95%) covers the choice of both. `conclusion` is 1 if the concept speaks for the class, -1 if against
    it, and 0 if the corrected p-value is above 5%. It stands if any `tolerated` tokens are replaced by anything, or
    else any `tolerated_negatives` negatives. Both are 0 where there is no conclusion.
    """

    auc: float
    interval: tuple[float, float]
    adjusted_p_value: float
    conclusion: int
    tolerated: int
    tolerated_negatives: int

    @property
    def largest_effect(self) -> float:
        """The interval's end that is furthest from no effect, for or against the class: from 0.5 to 1."""
        return max(self.interval[1], 1 - self.interval[0])


def heights(activations: Tensor, directions: Tensor) -> Tensor:
    """[rows, width], [classes, width] -> [rows, classes], precise even where activations share a large mean."""
    along = directions.double().T
    return torch.cat([part.double() @ along for part in activations.split(_ROWS)]).cpu()


def rank_test(tokens: Tensor, negatives: Tensor, tests: int = 1) -> RankTest:
    """The two-sided test of the heights `tokens` [rows] against `negatives` [rows], corrected for `tests` tests."""
    # Each pair's part in U's distance from its null mean; a tie has none.
    pairs = (tokens[:, None] - negatives).sign().double() / 2
    excess = float(pairs.sum())
    # Without the correction for ties, which could only lower it, the p-value depends on U alone, as the proof needs.
    deviation = math.sqrt(pairs.numel() * (len(tokens) + len(negatives) + 1) / 12)
    critical = 0.5 + deviation * stats.norm.isf(ALPHA / tests / 2)
    conclusion = 0 if abs(excess) < critical else 1 if excess > 0 else -1
    won, slack = conclusion * pairs + 0.5, abs(excess) - critical
    auc, fewer = 0.5 + excess / pairs.numel(), min(pairs.shape)
    return RankTest(
        auc=auc,
        # Whatever the distributions, U varies no more than a share of as many trials as the smaller set has examples.
        interval=(wilson(math.floor(auc * fewer), fewer)[0], wilson(math.ceil(auc * fewer), fewer)[1]),
        adjusted_p_value=min(1.0, 2 * tests * float(stats.norm.sf((abs(excess) - 0.5) / deviation))),
        conclusion=conclusion,
        tolerated=_tolerated(won.sum(1), slack),
        tolerated_negatives=_tolerated(won.sum(0), slack),
    )


def _tolerated(won: Tensor, slack: float) -> int:
    """How many examples, those that won most first, can lose all their pairs before U has fallen by `slack`."""
    return int((won.sort(descending=True).values.cumsum(0) <= slack).sum())
