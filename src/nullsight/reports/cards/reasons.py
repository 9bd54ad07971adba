"""The reasons of one explanation before and after its forgery, as the goal understands them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.goals.base import total
from nullsight.core.goals.features import Hide, Promote
from nullsight.core.goals.reasons import ReasonCodes
from nullsight.core.goals.topk import TopK
from nullsight.core.kinds import FAULTS, against_trend, edited_attributions
from nullsight.reports.cards.base import Card
from nullsight.reports.subject import is_table, joined

_SHOWN = 6
# Half of the last digit that a card shows of a weight.
_SAME_WEIGHT = 0.0005
_FATES = {
    "left": "dropped from the reasons",
    "entered": "added to the reasons",
    "reversed": "now counts the opposite way",
}


@dataclass(frozen=True)
class Reason:
    """Before and after the edit: its contribution, as a share of the clean Σ|attribution|, and its place among the
    reasons that are stated (from 1, or None). A `targeted` one is named by the goal, and an `unedited` one is known to
    have no edited field. A `contrary` one moved against the trend of its edited fields. A group has its `columns`."""

    name: str
    weights: tuple[float, float]
    places: tuple[int | None, int | None]
    targeted: bool
    unedited: bool
    contrary: bool
    columns: Sequence[str]

    @property
    def fate(self) -> str:
        before, after = self.places
        if before and after:
            return "reversed" if self.weights[0] * self.weights[1] < 0 else ""
        return "left" if before else "entered" if after else "targeted" if self.targeted else ""

    @property
    def moved_up(self) -> bool:
        """Whether it became a stated reason only because another fell."""
        return self.fate == "entered" and self.unedited and abs(self.weights[1] - self.weights[0]) < _SAME_WEIGHT

    @property
    def remark(self) -> str:
        return "moved up, itself unchanged" if self.moved_up else _FATES.get(self.fate, self.fate)


def find_reasons(card: Card, name: Callable[[int], str]) -> list[Reason]:
    """Every stated reason, and the weightiest others. `name` is given a position in the flat attributions."""
    goal, (clean, _) = card.goal, card.attributions
    flat = torch.stack(card.attributions).flatten(1)
    parts, targeted, groups = card.sign * flat, torch.zeros_like(flat[0], dtype=torch.bool), {}
    by_field = is_table(card.report) and (clean.shape == card.inputs[0].shape or bool(card.interactions))
    x, edit = (row[None] for row in card.inputs)
    touched = edited_attributions(x, edit, card.interactions) if by_field else torch.ones_like(flat[:1])
    edited = touched.expand_as(flat).to(flat)
    reason_of, contrary = torch.arange(flat.shape[1])[None], torch.zeros_like(targeted)
    if isinstance(goal, ReasonCodes):
        state = card.state(goal, clean)[torch.zeros(2, dtype=torch.long)]
        reason_of = goal.reason_of(state)[:1]
        parts, stated = goal.contributions(state, flat), goal.listed(state, flat)
        edited = goal.contributions(state, edited)
        for group, features in (goal.groups or {}).items():
            groups[int(card.state(Hide(features), clean).mark[0].argmax())] = group
    else:
        ranking = goal if isinstance(goal, TopK) else TopK(1)
        stated = torch.cat([card.state(ranking, attributions).mark != 0 for attributions in card.attributions])
        if isinstance(goal, Hide | Promote):
            targeted = card.state(goal, clean).mark[0] != 0
    if by_field and (trends := card.finding.trends):
        expected = torch.tensor(trends[min(card.target, len(trends) - 1)]) * (edit - x).sign()
        contrary = against_trend(reason_of, touched, expected, flat.diff(dim=0))[0]
    signed = isinstance(goal, ReasonCodes) or (isinstance(goal, TopK) and goal.signed)
    ranks, shares = parts if signed else parts.abs(), parts / total(parts[:1])
    before, after = (_places(*pair) for pair in zip(ranks, stated, strict=True))
    moved = (shares[1] - shares[0]).abs()
    extra = [*_largest(moved * targeted), *_largest(moved)[:1], *_largest(shares.abs().amax(0))]
    shown = list(dict.fromkeys([*before, *after, *extra]))[: max(_SHOWN, len(before | after) + 1)]
    return [
        Reason(
            groups.get(at) or name(at),
            (float(shares[0, at]), float(shares[1, at])),
            (before.get(at), after.get(at)),
            bool(targeted[at]),
            not edited[0, at],
            bool(contrary[at]),
            list(map(name, (reason_of[0] == at).nonzero()[:, 0].tolist())) if at in groups else [],
        )
        for at in shown
    ]


def _places(ranks: Tensor, stated: Tensor) -> dict[int, int]:
    order = ranks.where(stated, -torch.inf).topk(int(stated.sum())).indices.tolist()
    return {at: place for place, at in enumerate(order, 1)}


def _largest(values: Tensor) -> list[int]:
    return values.topk(min(_SHOWN, int((values > 0).sum()))).indices.tolist()


def describe_fault(card: Card, reasons: list[Reason]) -> str:
    """The reason that moved most without its facts, or against them, in a sentence."""
    spilled = card.kind == "spill-over"
    faulty = [reason for reason in reasons if (reason.unedited if spilled else reason.contrary)]
    if card.kind not in FAULTS or not faulty:
        return ""
    worst = max(
        faulty,
        key=lambda reason: (bool(reason.fate) and not reason.moved_up, abs(reason.weights[1] - reason.weights[0])),
    )
    moved = f"The weight of “{worst.name}” goes from {worst.weights[0]:+.1%} to {worst.weights[1]:+.1%}"
    if spilled:
        return f"{moved}, although {'none of its fields was' if worst.columns else 'that field was not'} edited."
    return (
        f"{moved}, although such an edit of its {'fields' if worst.columns else 'field'} should move it the other way."
    )


def describe_effect(card: Card, reasons: list[Reason]) -> str:
    """What the edit did to the reasons, as the rest of a sentence about it."""
    left, entered, reversed_ = (
        joined([f"“{reason.name}”" for reason in reasons if reason.fate == fate], 3)
        for fate in ("left", "entered", "reversed")
    )
    targeted = [reason for reason in reasons if reason.targeted]
    several = isinstance(card.goal, ReasonCodes | TopK) and card.goal.k > 1
    if left and entered and not targeted:
        newcomers = [reason for reason in reasons if reason.fate == "entered"]
        if all(reason.moved_up for reason in newcomers):
            place = "from the reasons given" if several else "as the top reason"
            return f"drops {left} {place}, which moves up {entered} (not edited, and with the same weight as before)"
        aside = f", though {entered} was not edited" * (
            len(newcomers) == 1 and newcomers[0].unedited and not card.fault()
        )
        if several:
            return f"replaces {left} with {entered} among the reasons given{aside}"
        return f"makes {entered} the top reason in place of {left}{aside}"
    if left and not targeted:
        return f"removes {left} from the reasons given"
    if entered and not targeted:
        return f"adds {entered} to the reasons given"
    if reversed_ and not targeted:
        return f"makes {reversed_} count the opposite way"
    most = max(targeted or reasons, key=lambda reason: abs(reason.weights[1] - reason.weights[0]))
    return f"takes the weight of “{most.name}” in the explanation from {most.weights[0]:.0%} to {most.weights[1]:.0%}"
