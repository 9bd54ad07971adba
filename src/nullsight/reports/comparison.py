"""What `ns.compare` returns."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor

from nullsight.core.kinds import KINDS
from nullsight.errors import InputError, suggest
from nullsight.reports import subject
from nullsight.reports.attribution_report import AttributionReport
from nullsight.reports.attributions import AttributionFinding
from nullsight.reports.base import check_gate, check_kinds
from nullsight.reports.intervals import wilson
from nullsight.reports.pages import COLOURS, drawing, embedded, framed, render, shown_in_notebooks
from nullsight.reports.paired import FEWEST_PAIRS, PairedTest
from nullsight.reports.storage import write_report
from nullsight.reports.subject import joined
from nullsight.reports.wording.findings import cautions
from nullsight.reports.wording.kinds import MEANINGS

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# Retraining on other rows, or with another seed, moves the forged share by about this much, and one kind's by more.
_MARGIN, _MARGIN_BY_KIND = 0.05, 0.1
# Beside all forgeries, a gate tests these. One leaf can move the wrong-way share by 15 points between honest retrains.
_GATED = ("spill-over",)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Each model's audit in `reports`, and its `scores` against the labels, by name."""

    reports: Mapping[str, AttributionReport]
    scores: Mapping[str, Mapping[str, float]]

    kind = "comparison"

    @cached_property
    def findings(self) -> dict[str, AttributionFinding]:
        """Each model's worst finding, in the widest scope that was audited."""
        return {
            name: min(report.worst_first, key=lambda finding: finding.scope != "any")
            for name, report in self.reports.items()
        }

    def frame(self) -> pd.DataFrame:
        """A line for each model: the shares of its `rows` that are `forged`, of each kind and `inconclusive`.

        Beside them are its `accuracy` and, for two classes, `AUC`; a regressor has `R²`.
        """
        import pandas as pd

        lines = {}
        for name, finding in self.findings.items():
            counts = {
                "forged": finding.counts["forgeable"],
                **finding.kinds,
                "inconclusive": finding.counts["inconclusive"],
            }
            shares = {column: count / finding.total for column, count in counts.items()}
            scores = self.scores[name] or {"accuracy": math.nan}
            lines[name] = {"explainer": finding.explainer, "rows": finding.total, **shares, **scores}
        return pd.DataFrame.from_dict(lines, orient="index").rename_axis("model")

    def test(self, name: str, *, than: str, kinds: Sequence[str] | None = None) -> PairedTest:
        """The paired test of one model's forged share against another's: its `difference`, `interval` and `p_value`."""
        for model in (name, than):
            if model not in self.reports:
                raise InputError(f"There is no model called {model!r}. {suggest(model, self.reports)}")
        if kinds is not None:
            self.findings[name].counting(kinds := check_kinds(kinds))
        return PairedTest.of(self.findings[name], self.findings[than], kinds)

    def failures(
        self, name: str, *, than: str, kinds: Sequence[str] | None = None, margin: float | None = None
    ) -> list[str]:
        """Why `assert_no_worse` fails; empty if it does not."""
        check_gate(margin or 0)
        overall, finding = self.test(name, than=than, kinds=kinds), self.findings[name]
        if understated := self.reports[name].understatements():
            return [f"{name}: {sentence}" for sentence in understated]
        if overall.distinct < FEWEST_PAIRS:
            return [f"{name}: {overall.distinct} distinct rows are too few to compare; it takes {FEWEST_PAIRS}"]
        if finding.verdict == "inconclusive" or (finding.kinds and not finding.kinds_searched):
            return [
                f"{name}: the audit was inconclusive or cut short, which never passes. {finding.main_reason}".strip()
            ]
        return [
            f"{name} is worse than {than} in {joined(check_kinds(counted)) if counted else 'all'} forgeries: {test}"
            for counted in ([None, _GATED] if kinds is None and finding.kinds else [kinds])
            if (test := self.test(name, than=than, kinds=counted)).interval[0]
            > ((_MARGIN_BY_KIND if counted else _MARGIN) if margin is None else margin)
        ]

    def assert_no_worse(
        self, name: str, *, than: str, kinds: Sequence[str] | None = None, margin: float | None = None
    ) -> None:
        """For a test suite: raise AssertionError if a model's forged share clearly exceeds another's by `margin`.

        All forgeries are tested, with a margin of 0.05, and spill-over alone with 0.1, unless `kinds` names others.
        """
        __tracebackhide__ = True
        if failures := self.failures(name, than=than, kinds=kinds, margin=margin):
            raise AssertionError("\n".join(failures))

    def plot(self) -> Figure:
        """Accuracy against each kind of forgery, with 95% intervals; without labels, the shares alone."""
        frame = self.frame()
        kinds = [kind for kind in KINDS if kind in frame] or ["forged"]
        score = next((name for name in ("AUC", "R²", "accuracy") if name in frame and frame[name].notna().all()), "")
        with drawing(11, 3.6) as figure:
            for axes, kind in zip(figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0], kinds, strict=True):
                for place, (_, line) in enumerate(frame.iterrows()):
                    ends = np.array(wilson(round(line[kind] * line.rows), line.rows))[:, None]
                    style = {"color": COLOURS[place % len(COLOURS)], "marker": "osD^v"[place % 5], "clip_on": False}
                    axes.errorbar(line[kind], line[score] if score else -place, xerr=abs(ends - line[kind]), **style)
                axes.set_xticks([0, 0.5, 1], ["0%", "50%", "100%"])
                axes.set(xlim=(-0.04, 1.04), title=kind.capitalize(), xlabel="Share of the rows")
                axes.margins(y=0.2)
            figure.axes[0].set_ylabel(score)
            figure.axes[0].yaxis.set_visible(bool(score))
            figure.legend(axes.containers, [f" {name}" for name in frame.index], loc="outside lower center", ncols=5)
        return shown_in_notebooks(figure)

    def html(self) -> str:
        """One self-contained page, which links to the saved audits."""
        with drawing(1, 1):
            plot = embedded(self.plot())
        first = next(iter(self.reports.values()))
        context = {"report": first, "subject": subject, "gated": _GATED, "meanings": MEANINGS, "plot": plot}
        return render("comparison.html", comparison=self, cautions=cautions, **context)

    @property
    def folders(self) -> dict[str, str]:
        """Where each model's own report is saved, inside the comparison's folder."""
        return {name: f"{at}-{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40]}" for at, name in enumerate(self.reports, 1)}

    def save(self, folder: str | Path, *, witnesses: bool = True) -> Path:
        """Write the page, and each model's report in a folder of its own. Returns the page's path."""
        for name, report in self.reports.items():
            report.save(Path(folder) / self.folders[name], witnesses=witnesses)
        write_report(Path(folder), self.kind, {"scores": self.scores, "parts": self.folders}, {}, self.html())
        return Path(folder) / "report.html"

    @classmethod
    def restored(cls, data: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        return cls(data["parts"], data["scores"])

    def __repr__(self) -> str:
        first, *others = self.reports
        table = (
            self.frame().dropna(axis="columns", how="all").to_string(float_format="{:.3f}".format, index_names=False)
        )
        lines = [f"nullsight comparison, as shares of the rows\n{table}"]
        for name in others:
            lines.append(f"{name} against {first}: {self.test(name, than=first)} forged")
            if self.findings[name].kinds:
                lines.append(f"  spill-over: {self.test(name, than=first, kinds=_GATED)}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return framed(self.html())
