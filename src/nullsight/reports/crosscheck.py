"""The report of `ns.crosscheck`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor

from nullsight.reports.base import Report
from nullsight.reports.pages import COLOURS, drawing, embedded, render, shown_in_notebooks
from nullsight.reports.subject import joined
from nullsight.reports.understatement import Crosschecked, Letters

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_DRAWN = 30
_MEASURES = {"claimed": "Claimed", "population": "Over the population", "dependence": "Shown by real rows"}
_REMEDIES = {
    "size": "Serve interventional SHAP over the population, as ns.TreeSHAP(population) does for trees. It depends on "
    "what the model computes, and on nothing else in its file.",
    "background": "Draw the explainer's background at random from the population, and choose the seed yourself.",
    "real rows": "Do not rely on an explainer that asks the model about made-up rows. Explain an imitation that is "
    "fitted to the model's outputs on real rows, or ask for the model's internals.",
}


@dataclass(frozen=True, eq=False, repr=False)
class CrosscheckReport(Report):
    """`result` has each column's figures for this `explainer`. `recipes` and `arrays` let `verify` repeat them."""

    explainer: str
    result: Crosschecked
    subject: Mapping[str, Any]
    provenance: Mapping[str, Any]
    recipes: Mapping[str, Any]
    arrays: Mapping[str, Tensor]

    kind = "crosscheck"
    findings = ()

    @property
    def crosschecks(self) -> Mapping[str, Crosschecked]:
        return {self.explainer: self.result}

    @property
    def verdict(self) -> str:
        """`"understated"`, or else `"unbroken"`, which is no proof."""
        return "understated" if self.understated else "unbroken"

    def frame(self) -> pd.DataFrame:
        """A line for each column or group. `claimed`, `population`, `dependence` and `left_out` each come with their
        interval's `_low` and `_high` end. `left_out` is over all letters; `letters()` has it for each value."""
        import pandas as pd

        lines = {}
        for column in self.result.columns:
            figures = {name: getattr(column, name) for name in _MEASURES}
            figures["left_out"] = column.all_letters and column.all_letters.share
            lines[column.name] = {"understated": column.name in self.understated} | {
                name + end: value
                for name, estimate in figures.items()
                for end, value in zip(("", "_low", "_high"), estimate or [math.nan] * 3, strict=True)
            }
            lines[column.name]["background_errors"] = (
                math.nan if column.standard_errors is None else column.standard_errors
            )
        return pd.DataFrame.from_dict(lines, orient="index").rename_axis("column")

    def letters(self) -> pd.DataFrame:
        """For each column, decision and value, the letters where the column `belongs`, and the share that lack it."""
        import pandas as pd

        lines = [
            (column.name, *letters, *letters.share) for column in self.result.columns for letters in column.letters
        ]
        return pd.DataFrame(lines, columns=["column", *Letters._fields, "share", "share_low", "share_high"])

    def plot(self) -> Figure:
        """The three measures side by side, with their intervals."""
        frame = self.frame().assign(size=lambda frame: frame[list(_MEASURES)].max(axis=1))
        frame = frame.sort_values(["understated", "size"], ascending=False)[:_MOST_DRAWN]
        with drawing(9, 1.2 + 0.42 * len(frame)) as figure:
            axes, places = figure.subplots(), np.arange(len(frame))
            for at, (name, label) in enumerate(_MEASURES.items()):
                if frame[name].notna().any():
                    reach = abs(frame[[f"{name}_low", f"{name}_high"]].to_numpy().T - frame[name].to_numpy())
                    axes.barh(places + 0.27 * (at - 1), frame[name], 0.27, xerr=reach, color=COLOURS[at], label=label)
            axes.set_yticks(
                places, [f"{name[:40]}{' (understated)' * flag}" for name, flag in frame.understated.items()]
            )
            axes.set(ylim=(len(frame) - 0.5, -0.5), xlabel="Size, in the units of the model's score")
            figure.legend(loc="outside upper center", ncols=3)
        return shown_in_notebooks(figure)

    def html(self) -> str:
        with drawing(1, 1):
            plot = embedded(self.plot())
        return render("crosscheck.html", report=self, plot=plot, title=title(self), remedies=remedies(self))

    def without_witnesses(self) -> Self:
        return replace(self, arrays={})

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        data = {
            name: getattr(self, name)
            for name in ("verdict", "understated", "explainer", "subject", "provenance", "recipes")
        }
        return data | {"result": self.result.stored(), "findings": []}, dict(self.arrays)

    @classmethod
    def restored(cls, data: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        return cls(
            data["explainer"],
            Crosschecked.restored(data["result"]),
            data["subject"],
            data["provenance"],
            data["recipes"],
            tensors,
        )

    def __repr__(self) -> str:
        unchecked = [f"Not checked: {reason}." for reason in self.result.unchecked]
        return "\n  ".join(
            [f"nullsight crosscheck: {title(self)}", *self.understatements(), *remedies(self), *unchecked]
        )


def title(report: Report) -> str:
    if not (names := [f"“{name}”" for name in report.understated]):
        return "No column was found to be understated"
    return f"The explanation understates what the model does with {joined(names, 3)}"


def remedies(report: Report) -> list[str]:
    """One for each check that failed. Where a background is biased, it is enough to mend that."""
    shown = [set(own) for result in report.crosschecks.values() for own in result.evidence.values()]
    checks = {check for own in shown for check in ({"background"} if "background" in own else own)}
    checks = {"size" if check == "letters" else check for check in checks}
    return [remedy for check, remedy in _REMEDIES.items() if check in checks]
