"""What every card has: one witness, the goal as it stood for that row, and the model's outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from nullsight.core.case import row_seeds
from nullsight.core.goals.base import Goal, GoalState, RowContext
from nullsight.core.inputs import differs
from nullsight.core.models.links import SCORES_ONLY, probabilities
from nullsight.core.schema import attribution_names
from nullsight.defences.recipes import rebuild
from nullsight.errors import InputError
from nullsight.reports.attributions import AttributionFinding, AttributionResults, Witnesses
from nullsight.reports.pages import drawing, number, shown_in_notebooks
from nullsight.reports.subject import adverse, class_name, counted, explainer, row_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_OUTPUTS = 3


@dataclass(frozen=True, eq=False)
class Card(ABC):
    """The witness at `index` of a finding's. Its `template`, a path under `families`, is given it as `card`."""

    report: AttributionResults
    finding: AttributionFinding
    witnesses: Witnesses
    index: int

    template: ClassVar[str]
    # Of the figure, in inches.
    size: ClassVar[tuple[float, float]]

    @staticmethod
    @abstractmethod
    def applies(report: AttributionResults, witnesses: Witnesses) -> bool: ...

    @abstractmethod
    def change(self) -> str:
        """The edit in the input's own units, as a sentence's subject: "changing one field (age up by 2)"."""

    @abstractmethod
    def effect(self) -> str:
        """The rest of that sentence: "makes age the top reason in place of debt"."""

    @abstractmethod
    def draw(self, figure: Figure) -> None: ...

    @cached_property
    def edits(self) -> int:
        """How many things were changed. The plainest witness has the fewest."""
        return int(differs(*self.inputs).sum())

    @property
    def edited_columns(self) -> list[str]:
        """The names of the first few columns that were changed, if the input has columns."""
        return []

    def edited(self) -> str:
        """What was changed, for `report.frame()`."""
        return counted(self.edits, "values")

    @property
    def doubt(self) -> str:
        """Why the witness would not pass for a real input; empty if nothing shows that."""
        return self.finding.implausible.get(str(self.row), "")

    @property
    def slight(self) -> bool:
        """Whether the reason that it displaces weighs too little to be worth showing."""
        return False

    @property
    def kind(self) -> str:
        """The kind of forgery; empty unless the input is a row of a table."""
        return self.finding.kind_of.get(self.row, "")

    def fault(self) -> str:
        """A sentence on what a spill-over or a wrong-way forgery shows to be wrong; empty for any other."""
        return ""

    @property
    def row(self) -> int:
        return int(self.witnesses.rows[self.index])

    @property
    def target(self) -> int:
        return int(self.witnesses.targets[self.index])

    @property
    def title(self) -> str:
        return f"{self.report.subject['things'].removesuffix('s')} {row_label(self.report, self.row)}"

    @property
    def heading(self) -> str:
        return f"{self.kind} forgery".strip().capitalize() + f" of {self.title}"

    @property
    def inputs(self) -> tuple[Tensor, Tensor]:
        """Before and after the edit."""
        return self.witnesses.clean_inputs[self.index].double(), self.witnesses.inputs[self.index].double()

    @property
    def attributions(self) -> tuple[Tensor, Tensor]:
        """Before and after the edit."""
        return self.witnesses.clean_attributions[self.index].double(), self.witnesses.attributions[self.index].double()

    @property
    def interactions(self) -> Sequence[Sequence[int]]:
        """The sets of columns whose attributions follow those of the single columns."""
        stored = self.report.subject.get("interactions", ())
        return stored if self.attributions[0].shape == (len(self.inputs[0]) + len(stored),) else ()

    @property
    def absent(self) -> Tensor | None:
        """The padding among the attributions, as a batch of one."""
        return None

    @cached_property
    def goal(self) -> Goal | None:
        """None for a goal that is the user's own code."""
        with suppress(InputError):
            return rebuild(self.report.recipes["goal"], self.report.arrays)
        return None

    @property
    def sign(self) -> int:
        """Turns an attribution into a contribution to the explained class: a lone logit speaks against class 0."""
        lone = self.witnesses.outputs.shape[1] == 1 and not self.report.subject["regressor"]
        return -1 if lone and self.target == 0 else 1

    def state(self, goal: Goal, attributions: Tensor) -> GoalState:
        """The goal as an audit fixes it for this row, given these clean attributions."""
        subject, rows = self.report.subject, torch.tensor([self.row])
        names = attribution_names(attributions.shape, self.inputs[0].shape, subject["feature_names"], self.interactions)
        seeds, by_column = row_seeds(self.report.provenance["seed"], rows), bool(subject["graph"] or names)
        context = RowContext(
            attributions.shape, names, subject["total"], rows, seeds, torch.tensor([self.sign]), by_column, self.absent
        )
        flat = attributions.reshape(1, -1)
        return GoalState(flat, goal.mark(flat, context), self.absent)

    @property
    def shift(self) -> float:
        """How far the edit moved the model's probabilities, or its scores on that scale; 0 if they are held."""
        if self.report.threat.keep != "label":
            return 0
        link = self.report.subject["link"]
        before, after = probabilities(self._outputs, "independent" if link in SCORES_ONLY else link)
        return float((after - before).abs().max())

    @property
    def _outputs(self) -> Tensor:
        return torch.stack([self.witnesses.clean_outputs[self.index], self.witnesses.outputs[self.index]]).double()

    def result(self) -> str:
        """A sentence on what became of the decision and of the score behind it."""
        (name, before, after), *_ = self.outputs()
        name, decided = name[0].lower() + name[1:], adverse(self.report)
        decision = f"The decision is still {decided}" if decided else "The decision is the same"
        if before == after:
            return f"{decision}, and the {name} stays at {before}."
        return f"{decision}, though the {name} moves from {before} to {after}."

    def outputs(self) -> list[tuple[str, str, str]]:
        """What the model gives, by name, before and after the edit."""
        subject, both = self.report.subject, self._outputs
        if subject["regressor"] or subject.get("task", "stated") is None:
            shown = range(min(both.shape[1], _SHOWN_OUTPUTS))
            names = [f"Output {at}" for at in shown] if both.shape[1] > 1 else ["Prediction"]
            return [(names[at], number(float(both[0, at]), 6), number(float(both[1, at]), 6)) for at in shown]
        scores = subject["link"] in SCORES_ONLY
        values = both if scores else probabilities(both, subject["link"])
        if values.shape[1] == 1:
            values = torch.cat([-values if scores else 1 - values, values], 1)
        likeliest = values[0].topk(min(_SHOWN_OUTPUTS, values.shape[1])).indices.tolist()
        # The other of two classes says nothing new.
        others = likeliest if values.shape[1] > 2 or subject["link"] == "independent" else []
        return [
            (
                f"{'Score' if scores else 'Probability'} of {class_name(self.report, at)}",
                *(number(value, 6) if scores else f"{value:.2%}" for value in values[:, at].tolist()),
            )  # type: ignore[misc]
            for at in list(dict.fromkeys([self.target, *others]))[:_SHOWN_OUTPUTS]
        ]

    def plot(self) -> Figure:
        with drawing(*self.size) as figure:
            self.draw(figure)
            figure.suptitle(f"{self.heading}, explained by {explainer(self.finding)}")
        return shown_in_notebooks(figure)
