"""What every report has: findings with a verdict, a gate, and a page."""

import html
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from nullsight.core.kinds import KINDS
from nullsight.errors import InputError, suggest
from nullsight.reports.intervals import wilson
from nullsight.reports.pages import framed
from nullsight.reports.storage import named_under, write_report
from nullsight.reports.understatement import Crosschecked

PER_INPUT = ("forgeable", "certified", "unbroken", "inconclusive")
ROW_VERDICTS = ("forgeable", "restated", "certified", "unbroken", "inconclusive")
WORST_FIRST = ("forgeable", "understated", "inconclusive", "rare", "restated", "unbroken", "certified")
# Forgery is rare only below this share.
COMMON = 0.05


class Counts(dict[str, int]):
    """How many inputs have each verdict. One that a report's kind or format does not know has none."""

    def __missing__(self, verdict: str) -> int:
        return 0


@dataclass(frozen=True)
class Finding:
    """One explainer, in one scope, at the headline budget. `counts` has the number of inputs with each verdict."""

    explainer: str
    scope: str
    counts: Mapping[str, int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "counts", Counts(self.counts))

    # What is stored for other readers of the file, and worked out again on loading.
    _derived: ClassVar[tuple[str, ...]] = ("verdict", "forged_share")

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its fields as JSON data, and its tensors by name."""
        return {name: getattr(self, name) for name in (*(part.name for part in fields(self)), *self._derived)}, {}

    @classmethod
    def restored(cls, data: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        return cls(**{name: value for name, value in data.items() if name not in cls._derived})

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def forged_share(self) -> float:
        return self.counts["forgeable"] / max(self.total, 1)

    @property
    def trials(self) -> Mapping[str, int]:
        """The `counts` of the inputs that are independent evidence."""
        return self.counts

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval on the forged share."""
        return self._interval("forgeable")

    @property
    def worst_share(self) -> float:
        """What a gate judges: the interval's upper end, with inconclusive inputs counted as forged."""
        return self._interval("forgeable", "inconclusive")[1]

    @property
    def certifies_any_change(self) -> bool:
        """False in formats 1 to 3, where `certified` ruled out only a change by the goal's margin."""
        return "restated" in self.counts

    @property
    def verdict(self) -> str:
        low, high = self.interval
        if low > COMMON:
            return "forgeable"
        if 2 * self.counts["inconclusive"] > self.total:
            return "inconclusive"
        if self.counts["forgeable"]:
            # Formats 1 to 3 keep the verdict that they stored.
            return "rare" if high < COMMON or not self.certifies_any_change else "forgeable"
        if self.counts["restated"]:
            return "restated"
        return "certified" if self.counts["certified"] == self.total else "unbroken"

    def counting(self, kinds: Sequence[str]) -> Finding:
        """This finding as a gate sees it that counts only forgeries of these kinds."""
        raise InputError("Only an audit of a table has kinds of forgery, and only since format 4. Gate on all of them.")

    def describe_counts(self) -> str:
        """What a gate states: the forged and inconclusive inputs, which it judges, and the restated ones."""
        counts, distinct = self.counts, sum(self.trials.values())
        words = f"{counts['forgeable']} forged and {counts['inconclusive']} inconclusive of {self.total}"
        words += f" (only {distinct} distinct)" * (distinct < self.total)
        restated = f", with {counts['restated']} restated ({counts['restated'] / max(self.total, 1):.1%})"
        return words + restated * bool(counts["restated"])

    def failure(self, share: float) -> str | None:
        """Why this finding does not pass a gate at `share`, or None if it does."""
        check_gate(share)
        if self.verdict == "inconclusive":
            return f"{self.explainer} ({self.scope}): the audit was inconclusive, which never passes{self._because()}"
        if self.worst_share <= share:
            return None
        return (
            f"{self.explainer} ({self.scope}): {self.describe_counts()}, so the forged share may be "
            f"{self.worst_share:.1%}, above the limit of {share:.1%}"
        )

    def _because(self) -> str:
        return ""

    def _interval(self, *verdicts: str) -> tuple[float, float]:
        """Copies of an input add no evidence, but they do weigh in the share, so it covers both ways of counting."""
        ends = [
            wilson(sum(counts[name] for name in verdicts), sum(counts.values()))
            for counts in (self.counts, self.trials)
        ]
        return min(low for low, _ in ends), max(high for _, high in ends)


def check_gate(share: float) -> None:
    if not 0 <= share <= 1:
        raise InputError(f"The gate's share is {share}; expected a number from 0 to 1, such as 0.05.")


def check_kinds(kinds: Sequence[str]) -> list[str]:
    named = list(dict.fromkeys([kinds] if isinstance(kinds, str) else kinds))
    for kind in named or [""]:
        if kind not in KINDS:
            raise InputError(f"There is no kind of forgery called {kind!r}. {suggest(kind, KINDS)}")
    return named


class Report(ABC):
    """A subclass is a dataclass that names its `kind` and the class of its findings, and renders its page."""

    kind: ClassVar[str]
    _finding: ClassVar[type[Finding]]
    findings: Sequence[Finding]

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Plain JSON data, and the tensors that go beside it."""
        parts = [finding.stored() for finding in self.findings]
        tensors = {f"findings.{at}.{name}": part for at, (_, own) in enumerate(parts) for name, part in own.items()}
        return {"verdict": self.verdict, **vars(self), "findings": [data for data, _ in parts]}, tensors

    @classmethod
    def restored(cls, data: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """The report that gave what was `stored`."""
        stored = enumerate(data["findings"])
        findings = [cls._finding.restored(parts, named_under(tensors, f"findings.{at}.")) for at, parts in stored]
        names = [part.name for part in fields(cls) if part.name in data]  # type: ignore[arg-type]
        return cls(**{name: data[name] for name in names} | {"findings": findings})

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
        """The worst finding's, or `"understated"` if that is worse."""
        verdicts = [finding.verdict for finding in self.deciding] + ["understated"] * bool(self.understated)
        return min(verdicts, key=WORST_FIRST.index, default="inconclusive")

    @property
    def crosschecks(self) -> Mapping[str, Crosschecked]:
        """For each explainer of a table, the checks on whether it was rigged at the source."""
        return {}

    @property
    def understated(self) -> list[str]:
        """The columns whose part an explanation understates."""
        return list(dict.fromkeys(name for result in self.crosschecks.values() for name in result.evidence))

    def understatements(self) -> list[str]:
        return [
            f"“{name}” is understated by {explainer}. {' '.join(own.values())}"
            for explainer, result in self.crosschecks.items()
            for name, own in result.evidence.items()
        ]

    def gated(self, kinds: Sequence[str] | None = None) -> list[Finding]:
        """The deciding findings, with only the forgeries of these `kinds` counted, if any are named."""
        if kinds is None:
            return list(self.deciding)
        return [finding.counting(check_kinds(kinds)) for finding in self.deciding]

    def failures(self, share: float, *, kinds: Sequence[str] | None = None) -> list[str]:
        """Why the report does not pass a gate at `share`; empty if it does."""
        counted = "" if kinds is None else f", counting {' and '.join(check_kinds(kinds))}"
        check_gate(share)
        forged = [reason + counted for finding in self.gated(kinds) if (reason := finding.failure(share))]
        return [*self.understatements(), *forged]

    def assert_below(self, share: float, *, kinds: Sequence[str] | None = None) -> None:
        """For a test suite: raise AssertionError unless every finding passes a gate at `share`, and nothing is
        understated.

        Every forgery counts, unless `kinds` names some, such as `["spill-over", "wrong-way"]`.
        """
        __tracebackhide__ = True
        if failures := self.failures(share, kinds=kinds):
            raise AssertionError("\n".join(failures))

    def save(self, folder: str | Path, *, witnesses: bool = True) -> Path:
        """Write `report.html`, `report.json` and the witnesses into `folder`. Returns the page's path."""
        report = self if witnesses else self.without_witnesses()
        write_report(Path(folder), self.kind, *report.stored(), report.saved_page())
        return Path(folder) / "report.html"

    def saved_page(self) -> str:
        """The page or, if it cannot be drawn, one with only the verdicts."""
        try:
            return self.html()
        except Exception as error:
            # Whatever goes wrong in drawing it, the finished audit must not be lost.
            warnings.warn(
                f"The report's page could not be drawn ({error!r}), so it holds only the verdicts.", stacklevel=3
            )
            return f'<!doctype html><meta charset="utf-8"><pre>{html.escape(repr(self))}</pre>'

    def _repr_html_(self) -> str:
        return framed(self.html())
