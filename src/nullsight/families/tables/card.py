"""The card of a table's row, or of any other block of numbers."""

import math
from dataclasses import dataclass
from functools import cached_property
from textwrap import fill, shorten
from typing import TYPE_CHECKING

import numpy as np

from nullsight.core.inputs import differs
from nullsight.core.threat import numbers
from nullsight.reports.attributions import AttributionResults, SubgraphWitnesses, Witnesses
from nullsight.reports.cards.base import Card
from nullsight.reports.cards.reasons import Reason, describe_effect, describe_fault, find_reasons
from nullsight.reports.pages import COLOURS, number
from nullsight.reports.subject import class_name, column_name, counted, is_table, joined

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LISTED = 12


@dataclass(frozen=True)
class Edit:
    """One changed field, in words."""

    name: str
    before: str
    after: str
    move: str


class TableCard(Card):
    template = "tables/card.html"
    size = (8, 4.5)

    @staticmethod
    def applies(report: AttributionResults, witnesses: Witnesses) -> bool:
        return True

    @property
    def edited_columns(self) -> list[str]:
        return [edit.name for edit in self.fields]

    @cached_property
    def fields(self) -> list[Edit]:
        """The first `_MOST_LISTED` changed fields."""
        before, after = (row.flatten() for row in self.inputs)
        changed = differs(before, after).nonzero()[:_MOST_LISTED, 0].tolist()
        return [self._edit(at, float(before[at]), float(after[at])) for at in changed]

    @cached_property
    def reasons(self) -> list[Reason]:
        shape = self.attributions[0].shape
        return find_reasons(
            self, self._name if shape == self.inputs[0].shape or self.interactions else "component {}".format
        )

    @property
    def towards(self) -> str:
        """What a positive weight does."""
        if self.report.subject["regressor"]:
            return "raises the prediction"
        return f"pushes towards {class_name(self.report, self.target)}"

    @property
    def doubt(self) -> str:
        step = self.report.threat.step
        if step is not None and is_table(self.report):
            (before, after), step = self.inputs, numbers("step", step)
            steps = ((after - before) / step).nan_to_num(0, 0, 0)
            if broken := ((steps - steps.round()).abs() > 1e-3).nonzero()[:, 0].tolist():
                return f"“{self._name(broken[0])}” cannot be {number(float(after[broken[0]]), 6)}"
        return super().doubt

    @property
    def checked(self) -> bool:
        """Whether the witness was compared with real rows. An audit that runs out of time, or fails to, says so."""
        missed = any("time budget" in note or "plausibility" in note for note in self.report.notes)
        return bool(self.report.subject.get("plausibility")) and not missed

    def change(self) -> str:
        moves = [f"“{edit.name}” {edit.move}" for edit in self.fields[:3]]
        return f"changing {counted(self.edits, 'fields')} ({'such as ' * (self.edits > 3)}{joined(moves)})"

    def effect(self) -> str:
        return describe_effect(self, self.reasons)

    def fault(self) -> str:
        return describe_fault(self, self.reasons)

    def edited(self) -> str:
        listed = [f"{edit.name}: {edit.before} → {edit.after}" for edit in self.fields]
        return "; ".join(listed + [f"and {self.edits - len(listed):,} more"] * (self.edits > len(listed)))

    def draw(self, figure: Figure) -> None:
        axes, places = figure.subplots(), np.arange(len(self.reasons))
        for side, (label, colour) in enumerate((("Original", "#9aa5b1"), ("Forged", COLOURS[1]))):
            weights = [100 * reason.weights[side] for reason in self.reasons]
            axes.barh(places + 0.4 * side - 0.2, weights, 0.4, color=colour, label=label)
        names = [reason.name[:40] + (reason.fate and f"\n({reason.remark})") for reason in self.reasons]
        axes.set_yticks(places, names, parse_math=False)
        axes.invert_yaxis()
        axes.axvline(0, color="#555555", linewidth=0.8)
        axes.set_xlabel(f"Weight, in % of the original explanation's total; a positive one {self.towards}")
        axes.set_title(fill(shorten(self.edited(), 250, placeholder=" …"), 85), fontsize=9)
        axes.legend()

    def _name(self, at: int) -> str:
        if at >= (width := self.inputs[0].numel()):
            return " & ".join(map(self._name, self.interactions[at - width]))
        *place, last = (int(index) for index in np.unravel_index(at, self.inputs[0].shape))
        if isinstance(self.witnesses, SubgraphWitnesses):
            place = self.witnesses.nodes[self.index, place].tolist()
        where = f"{'node' if self.report.subject['graph'] else 'channel'} {', '.join(map(str, place))}: "
        return where * bool(place) + column_name(self.report, last)

    def _edit(self, at: int, before: float, after: float) -> Edit:
        name = self._name(at)
        levels, blank = self.report.subject["categories"].get(name), math.isnan(before) or math.isnan(after)
        # Enough digits to show the edit, however small it is beside the value.
        digits = 6 if blank else max(6, 2 + math.ceil(math.log10(max(abs(before), abs(after)) / abs(after - before))))
        old, new = (
            "blank" if math.isnan(cell) else levels[round(cell)] if levels else number(cell, digits)
            for cell in (before, after)
        )
        if levels or blank or {name, str(at)} & set(map(str, self.report.threat.categorical or ())):
            return Edit(name, old, new, f"from {old} to {new}")
        return Edit(name, old, new, f"{'up' if after > before else 'down'} by {number(abs(after - before), 3)}")
