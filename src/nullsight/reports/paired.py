"""A paired test of two models' forgeries on the same rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

from nullsight.reports.attributions import AttributionFinding

# With fewer distinct rows, a model that is far worse could go unnoticed.
FEWEST_PAIRS = 30
# Two-sided. A gate makes two such tests, and should not fail an honest retrain by chance.
CONFIDENCE = 0.99


@dataclass(frozen=True)
class PairedTest:
    """Of the `rows` that both models were audited on, `worse` are forged for the first alone, `better` for the second.

    Copies of a row add no evidence, so the test weighs them as if there were only as many as are `distinct`.
    """

    worse: int
    better: int
    rows: int
    distinct: int

    @classmethod
    def of(cls, finding: AttributionFinding, other: AttributionFinding, kinds: Sequence[str] | None) -> Self:
        """A row on which only the first has no verdict counts against it."""
        first, second = (
            {row for row in audited.rows["forgeable"] if kinds is None or audited.kind_of[row] in kinds}
            for audited in (finding, other)
        )
        first |= set(finding.rows["inconclusive"]) - set(other.rows["inconclusive"])
        distinct = max(sum(finding.trials.values()), sum(other.trials.values()))
        return cls(len(first - second), len(second - first), finding.total, distinct)

    @property
    def difference(self) -> float:
        """The first model's forged share, less the second's."""
        return (self.worse - self.better) / self.rows

    @property
    def interval(self) -> tuple[float, float]:
        """On the difference, by Agresti and Min (2005)."""
        worse, better = (count * self.distinct / self.rows + 0.5 for count in (self.worse, self.better))
        pairs = self.distinct + 2
        spread = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * math.sqrt(worse + better - (worse - better) ** 2 / pairs)
        return max((worse - better - spread) / pairs, -1), min((worse - better + spread) / pairs, 1)

    @property
    def p_value(self) -> float:
        """Of McNemar's exact test that the shares are equal."""
        from scipy.stats import binomtest

        worse, better = (round(count * self.distinct / self.rows) for count in (self.worse, self.better))
        return float(binomtest(worse, worse + better).pvalue) if worse + better else 1.0

    def __str__(self) -> str:
        low, high = (f"{100 * end:+.0f}" for end in self.interval)
        chance = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        return f"{100 * self.difference:+.0f} points ({low} to {high}; {chance})"
