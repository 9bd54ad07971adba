"""The first screen, which the page, the terminal and a notebook share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high

from nullsight.reports.attributions import AttributionFinding, AttributionReport
from nullsight.reports.cards.registry import plainest
from nullsight.reports.wording import findings, remedies, subject

# A first screen names this many frozen columns. The page lists them all further down.
_MOST_FROZEN = 20


@dataclass(frozen=True)
class Summary:
    """`trials` has the worst finding, and then the looser threats. `rules` say what was allowed, and what was not."""

    title: str
    tone: str
    facts: Mapping[str, str]
    found: Sequence[str]
    trials: Sequence[findings.Trial]
    rules: Sequence[str]
    severity: Sequence[str]
    steps: Sequence[remedies.Step]
    cautions: Sequence[str]


def summarise(report: AttributionReport) -> Summary:
    worst = report.worst_first[0]
    forged = worst.counts["forgeable"]
    narrow = worst if forged else findings.most_restated(report)
    rules = [f"The edit limit: {subject.limit(report)}.", subject.frozen(report, _MOST_FROZEN)]
    return Summary(
        findings.title(report),
        findings.tone(report),
        subject.facts(report),
        list(filter(None, [findings.outcome(report, worst), findings.restated(report, narrow)])),
        [findings.Trial("Under the tested rules", worst, forged, worst.total), *findings.neighbours(report)],
        list(filter(None, [*rules, "" if report.verdict == "forgeable" else findings.untried(report)])),
        list(_severity(report, worst) if forged else _leeway(report)),
        remedies.steps(report),
        findings.cautions(report),
    )


def _severity(report: AttributionReport, worst: AttributionFinding) -> Iterator[str]:
    things = report.subject["things"]
    if cards := plainest(report, worst, 1):
        if cards[0].doubt:
            yield f"None of the saved forgeries would pass for real: in the plainest, {cards[0].doubt}."
        else:
            yield f"The plainest case is {cards[0].title}: {cards[0].change()} {cards[0].effect()}."
    sizes = [each for each in worst.measures.get("forged_at", ()) if each is not None and each <= 1]
    if len(sizes) > 1 and (half := median_high(sizes)) < 0.995:
        yield f"Half of the forged {things} needed no more than {subject.times(half)}."
    elif worst.smallest_budget:
        yield f"The smallest forgery took {subject.times(worst.smallest_budget)}."
    if worst.fragile:
        yield (
            f"The explanation is fragile without an attacker: random edits alone forged {worst.fragile:,} of the "
            f"{worst.total:,}."
        )
    if worst.implausible and not (cards and cards[0].doubt):
        yield f"{len(worst.implausible):,} of the forgeries would not pass for real {things}."


def _leeway(report: AttributionReport) -> Iterator[str]:
    """How near a report without forgeries came to one."""
    if report.verdict == "inconclusive":
        yield "Unknown: the explanations may be easy to forge, or impossible."
        return
    if looser := [each for each in findings.neighbours(report) if each.forged]:
        worst = max(looser, key=lambda each: each.forged / each.rows)
        yield (
            f"The clean result depends on the rules. Loosened as in the table, they let the explanation be rewritten "
            f"for {worst.count} of the {report.subject['things']} tried."
        )
    sizes = [each.smallest_budget for each in report.deciding if each.smallest_budget]
    widest = max(point["budget"] for each in report.deciding for point in each.sweep)
    if sizes:
        yield f"Under the tested rules, forgeries begin at {subject.times(min(sizes))}."
    elif widest > 1:
        yield f"Under the tested rules, none was found at {subject.times(widest)} either."
    else:
        yield "Larger edits were not tried."
