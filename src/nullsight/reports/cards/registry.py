"""Which card shows a witness, and which witnesses are worth showing."""

from nullsight.core.kinds import KINDS
from nullsight.registry import all_families, families
from nullsight.reports.attributions import AttributionFinding, AttributionResults
from nullsight.reports.cards.base import Card
from nullsight.reports.subject import is_table

# A reader doubts an example as much for this change of probability as for one more edited field.
_SHIFT_PER_EDIT = 0.05


def cards_of(report: AttributionResults, finding: AttributionFinding) -> list[Card]:
    """One for each stored witness, strongest first."""
    if (witnesses := finding.witnesses) is None:
        return []
    known = families() if is_table(report) else all_families()
    kind = next(family.card for family in known if family.card and family.card.applies(report, witnesses))
    return [kind(report, finding, witnesses, index) for index in range(len(witnesses))]


def plainest(report: AttributionResults, finding: AttributionFinding, count: int) -> list[Card]:
    """The worst kind's witnesses that a person most readily believes: real-looking, few small edits, a steady score."""
    sizes = dict(zip(finding.measures.get("row", ()), finding.measures.get("forged_at", ()), strict=True))
    ranked = sorted(
        cards_of(report, finding),
        key=lambda card: (
            (*KINDS, "").index(card.kind),
            bool(card.doubt),
            card.slight,
            card.edits + card.shift // _SHIFT_PER_EDIT,
            sizes.get(card.row) or 1,
        ),
    )
    return ranked[:count]
