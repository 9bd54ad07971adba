"""What every report has: findings with a verdict, a gate, and a page."""

import html
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from nullsight.errors import InputError
from nullsight.reports.storage import write_report

PER_INPUT = ("forgeable", "certified", "unbroken", "inconclusive")
WORST_FIRST = ("forgeable", "inconclusive", "rare", "unbroken", "certified")
# Forgery is common, and no longer rare, above this share.
COMMON = 0.05


@cache
def wilson(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    from scipy.stats import binomtest

    if not trials:
        return 0.0, 1.0
    low, high = binomtest(successes, trials).proportion_ci(method="wilson")
    return float(low), float(high)


@dataclass(frozen=True)
class Finding:
    """One explainer, in one scope, at the headline budget. `counts` has the number of inputs with each verdict."""

    explainer: str
    scope: str
    counts: Mapping[str, int]

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def forged_share(self) -> float:
        return self.counts["forgeable"] / max(self.total, 1)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval on the forged share."""
        return wilson(self.counts["forgeable"], self.total)

    @property
    def worst_share(self) -> float:
        """What a gate judges: the interval's upper end, with inconclusive inputs counted as forged."""
        return wilson(self.counts["forgeable"] + self.counts["inconclusive"], self.total)[1]

    @property
    def verdict(self) -> str:
        if self.interval[0] > COMMON:
            return "forgeable"
        if 2 * self.counts["inconclusive"] > self.total:
            return "inconclusive"
        if self.counts["forgeable"]:
            return "rare"
        return "certified" if self.counts["certified"] == self.total else "unbroken"

    def failure(self, share: float) -> str | None:
        """Why this finding does not pass a gate at `share`, or None if it does."""
        check_gate(share)
        if self.verdict == "inconclusive":
            return f"{self.explainer} ({self.scope}): the audit was inconclusive, which never passes"
        if self.worst_share <= share:
            return None
        return (
            f"{self.explainer} ({self.scope}): {self.counts['forgeable']} forged and {self.counts['inconclusive']} "
            f"inconclusive of {self.total}, so the share may be {self.worst_share:.1%}, above the limit of {share:.1%}"
        )


def check_gate(share: float) -> None:
    if not 0 <= share <= 1:
        raise InputError(f"The gate's share is {share}; expected a number from 0 to 1, such as 0.05.")


class Report(ABC):
    """A subclass names its `kind`, says how it is stored, and renders its page."""

    kind: ClassVar[str]
    findings: Sequence[Finding]

    @abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Plain JSON data, and the tensors that go beside it."""

    @classmethod
    @abstractmethod
    def restored(cls, data: dict[str, Any], tensors: dict[str, Tensor]) -> Self: ...

    @abstractmethod
    def without_witnesses(self) -> Self:
        """This report without anything that shows one of the user's inputs."""

    @abstractmethod
    def html(self) -> str:
        """One self-contained page."""

    @property
    def deciding(self) -> Sequence[Finding]:
        """The findings that the verdict, the headline and a gate rest on."""
        return self.findings

    @property
    def verdict(self) -> str:
        """The worst finding's."""
        return min((finding.verdict for finding in self.deciding), key=WORST_FIRST.index, default="inconclusive")

    def failures(self, share: float) -> list[str]:
        """Why the report does not pass a gate at `share`; empty if it does."""
        return [reason for finding in self.deciding if (reason := finding.failure(share))]

    def assert_below(self, share: float) -> None:
        """For a test suite: raise AssertionError unless every finding passes a gate at `share`."""
        __tracebackhide__ = True
        if failures := self.failures(share):
            raise AssertionError("\n".join(failures))

    def save(self, folder: str | Path, *, witnesses: bool = True) -> Path:
        """Write `report.html`, `report.json` and the witnesses into `folder`. Returns the page's path."""
        report = self if witnesses else self.without_witnesses()
        try:
            page = report.html()
        except Exception as error:
            # Whatever goes wrong in drawing it, the finished audit must not be lost.
            warnings.warn(
                f"The report's page could not be drawn ({error!r}), so it holds only the verdicts.", stacklevel=2
            )
            page = f'<!doctype html><meta charset="utf-8"><pre>{html.escape(repr(report))}</pre>'
        write_report(Path(folder), self.kind, *report.stored(), page)
        return Path(folder) / "report.html"

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        return f'<iframe sandbox srcdoc="{html.escape(self.html())}" style="width:100%;height:720px;border:0"></iframe>'
