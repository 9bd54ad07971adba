"""What the kinds of a table's forgeries say of its model."""

from dataclasses import dataclass

from nullsight.core.kinds import FAULTS, KINDS
from nullsight.reports.attributions import AttributionFinding, AttributionResults
from nullsight.reports.subject import counted, explainer

MEANINGS = {
    "spill-over": "A reason moved although its own fields were not edited.",
    "wrong-way": "A worse fact removed its reason, or a better fact added it.",
    "offset": "The reasons follow the edited fields, but the edits cancel, so the score does not show them.",
    "direct": "The reasons and the score both follow the edited fields.",
}
_TITLES = {
    "spill-over": "The model is at fault: in {count}, a reason can be forged without a change in its own facts",
    "wrong-way": "The model is at fault: in {count}, a reason can be forged against the direction of its own facts",
    "offset": "The explanation follows the facts, but it can be forged by false ones that leave the score as it is",
    "direct": "The explanation is right, but the fields behind it need verifying",
}


@dataclass(frozen=True)
class KindCount:
    name: str
    rows: int

    @property
    def meaning(self) -> str:
        return MEANINGS[self.name]

    @property
    def fault(self) -> bool:
        return self.name in FAULTS


def counts(finding: AttributionFinding) -> list[KindCount]:
    """Worst first; empty if there is no forgery that has a kind."""
    return [KindCount(kind, finding.kinds[kind]) for kind in KINDS] if finding.worst_kind else []


def at_fault(report: AttributionResults) -> bool:
    """Whether the finding that heads the report shows a fault in the model."""
    worst = report.worst_first[0]
    return worst.worst_kind in FAULTS and worst.verdict != "inconclusive"


def follows_facts(report: AttributionResults) -> bool:
    """Whether there are forgeries, and a finished search found only ones in which reasons follow their own fields.

    A reason that changes with an edit which the model cannot see follows no fact that the model used, unless it is one
    of an additive model's own terms.
    """
    return bool(report.worst_first[0].worst_kind and not report.understated) and all(
        finding.kinds_searched
        and finding.verdict != "inconclusive"
        and finding.worst_kind
        not in (KINDS if finding.scope == "symmetry" and finding.explainer != "terms" else FAULTS)
        for finding in report.deciding
    )


def title(report: AttributionResults) -> str:
    """Empty if the kinds settle nothing."""
    if not (at_fault(report) or follows_facts(report)):
        return ""
    worst = report.worst_first[0]
    kind = min(filter(None, (finding.worst_kind for finding in report.deciding)), key=KINDS.index)
    kind = worst.worst_kind if at_fault(report) else kind
    return _TITLES[kind].format(count=f"{worst.kinds[kind]:,} of {counted(worst.total, 'rows')}")


def meaning(report: AttributionResults) -> str:
    if at_fault(report):
        name = explainer(report.worst_first[0])
        return f"A reason should follow its own facts. The reasons that {name} gives for this model do not always."
    if follows_facts(report):
        return (
            "In every forgery that was found, a reason changed because its own fields had, which is what an "
            "explanation should do. The search found no fault in the model, though that is no proof."
        )
    return ""


def removable(finding: AttributionFinding) -> str:
    """How high in a letter the reasons stand that can be removed from it."""
    places = [reason[0] for reason in finding.measures.get("removable", ()) if reason]
    if not places:
        return ""
    if 1 in places:
        return f"The first reason can be removed from {counted(places.count(1), 'letters')}."
    return f"No edit was found that removes a letter's first reason; the highest removed is No. {min(places)}."
