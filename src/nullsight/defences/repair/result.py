"""The account of an attempt at repair."""

from dataclasses import dataclass, field
from typing import Any

from nullsight.defences.repair.measures import Outcome


@dataclass(frozen=True)
class Repair:
    """What `attempt_repair` made and measured. Printing it gives the account in words.

    Every figure comes from reference rows that neither the fitting nor the choice of strength saw.

    Attributes:
        model: The new model, or None if the repair is refused.
        refusal: Why it is refused; empty if it is not.
        method: What was done.
        strength: The method's own setting; None if no candidate was fit to be measured.
        rows: How many rows decisions and scores were compared on.
        attacked: How many of them were attacked.
        changed: The share of decisions that changed.
        same_reason: The share of the attacked rows whose top reason is what it was.
        before: The original model's outcome.
        after: The new model's; None if no candidate was fit to be measured, as are `changed` and `same_reason`.
        notes: What else a reader should know.
        letters_changed: The share of the attacked rows whose stated reasons are not all the same, without any edit.
        newly: Of two classes, how many rows newly get the `adverse` one, and how many no longer do.
        adverse: The name of the class that the goal concerns, or else of the second.
    """

    model: Any = field(repr=False)
    refusal: str
    method: str
    strength: float | None
    rows: int
    attacked: int
    changed: float | None
    same_reason: float | None
    before: Outcome
    after: Outcome | None
    notes: tuple[str, ...] = ()
    letters_changed: float | None = None
    newly: tuple[int, int] | None = None
    adverse: str = ""

    def __str__(self) -> str:
        before, after = self.before, self.after
        lines = [f"The repair is refused: {self.refusal}" if self.refusal else f"Repaired: {self.method}."]
        if after is not None:
            figures = {f"Forged, of {self.attacked} unseen rows": f"{before.forged} → {after.forged}"}
            figures |= {f"  {kind}": f"{count} → {after.kinds[kind]}" for kind, count in before.kinds.items()}
            if before.restated is not None and after.restated is not None:
                figures["Restated, by less than the margin"] = f"{before.restated} → {after.restated}"
                figures["Reasons changed at all"] = (
                    f"{before.forged + before.restated} → {after.forged + after.restated}"
                )
            if before.inconclusive or after.inconclusive:
                figures["Inconclusive"] = f"{before.inconclusive} → {after.inconclusive}"
            figures["Rows with the commonest top reason"] = f"{before.commonest:.0%} → {after.commonest:.0%}"
            figures["Rows that keep their top reason"] = f"{self.same_reason:.0%}"
            figures["Honest letters changed"] = f"{self.letters_changed:.0%}"
            figures[f"Decisions changed, of {self.rows}"] = f"{self.changed:.1%}"
            if self.newly is not None:
                name = f"class {self.adverse}" if self.adverse.isdecimal() else self.adverse
                figures[f"  newly {name}"], figures[f"  no longer {name}"] = map(str, self.newly)
            for name, pair in {
                "Mean probability": (before.mean_risk, after.mean_risk),
                "Calibration error": (before.calibration_error, after.calibration_error),
            }.items():
                if None not in pair:
                    figures[name] = "{:.1%} → {:.1%}".format(*pair)
            for name, value in before.scores.items():
                figures[name[0].upper() + name[1:]] = f"{value:.4f} → {after.scores[name]:.4f}"
            lines += [f"  {name:<35} {figure}" for name, figure in figures.items()]
        return "\n".join([*lines, *self.notes])
