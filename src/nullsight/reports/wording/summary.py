"""The first screen, which the page, the terminal and a notebook share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high

from nullsight.reports import crosscheck, subject
from nullsight.reports.attributions import AttributionFinding, AttributionResults
from nullsight.reports.cards.registry import plainest
from nullsight.reports.wording import findings, kinds, remedies

# A first screen names this many frozen columns. The page lists them all further down.
_MOST_FROZEN = 20
_INFERRED = (
    "These limits (the threat) were inferred from the data, and may allow more or less than people can really "
    "change. The page's appendix lists them by name, ready to edit."
)


@dataclass(frozen=True)
class Summary:
    """`trials` has the worst finding, the one with an identical score, and the looser threats.

    `kinds` are those of the worst finding's forgeries. `rules` say what was allowed, and what was not.
    """

    title: str
    tone: str
    facts: Mapping[str, str]
    found: Sequence[str]
    kinds: Sequence[kinds.KindCount]
    trials: Sequence[findings.Trial]
    rules: Sequence[str]
    severity: Sequence[str]
    steps: Sequence[remedies.Step]
    cautions: Sequence[str]


def summarise(report: AttributionResults) -> Summary:
    worst = report.worst_first[0]
    forged = worst.counts["forgeable"]
    narrow = worst if forged else findings.most_restated(report)
    rules = [f"The edit limit: {subject.limit(report)}.", subject.frozen(report, _MOST_FROZEN)]
    rules += [_INFERRED] * (subject.inferred(report) and subject.is_table(report))
    untested = worst.counts["inconclusive"]
    tested = "Under the tested rules" + f" (no verdict on {untested:,})" * bool(untested)
    return Summary(
        findings.title(report),
        findings.tone(report),
        subject.facts(report),
        list(
            filter(
                None,
                [
                    *report.understatements(),
                    kinds.meaning(report),
                    findings.outcome(report, worst),
                    findings.restated(report, narrow),
                ],
            )
        ),
        kinds.counts(worst),
        [
            findings.Trial(tested, worst, forged, worst.total),
            *findings.with_identical_score(report),
            *findings.neighbours(report),
        ],
        list(
            filter(
                None,
                [*rules, findings.rigging(report), "" if report.verdict == "forgeable" else findings.untried(report)],
            )
        ),
        list(_severity(report, worst) if forged else _leeway(report)),
        [*map(remedies.Step, crosscheck.remedies(report)), *remedies.steps(report)],
        findings.cautions(report),
    )


def _severity(report: AttributionResults, worst: AttributionFinding) -> Iterator[str]:
    things = report.subject["things"]
    cards = (
        card for finding in report.worst_first if finding in report.deciding for card in plainest(report, finding, 1)
    )
    if believable := next((card for card in cards if not card.doubt and card.kind == worst.worst_kind), None):
        other = "" if believable.finding is worst else f", explained by {subject.explainer(believable.finding)}"
        yield f"The plainest case is {believable.title}{other}: {believable.change()} {believable.effect()}."
        yield from filter(None, [believable.fault()])
        if report.threat.keep == "label":
            yield believable.result()
        if worst.implausible:
            yield f"Of the forgeries, {len(worst.implausible):,} would not pass for real {things}."
    elif odd := plainest(report, worst, 1):
        forgeries = f"{worst.worst_kind} forgeries".strip()
        yield f"None of the saved {forgeries} would pass for real: in the plainest, {odd[0].doubt}."
    yield from filter(None, [kinds.removable(worst)])
    sizes = [size for size in worst.measures.get("forged_at", ()) if size is not None and size <= 1]
    forged = f"Of the {subject.counted(worst.counts['forgeable'], f'forged {things}')}"
    if switched := sizes.count(0):
        yield f"{forged}, {switched:,} needed {subject.needed(report, 0)}."
    elif len(sizes) > 1 and (half := median_high(sizes)) < 0.995:
        yield f"{forged}, {sum(size <= half for size in sizes):,} needed no more than {subject.times(half)}."
    elif worst.smallest_budget:
        yield f"The smallest forgery needed {subject.times(worst.smallest_budget)}."
    if worst.fragile and not kinds.follows_facts(report):
        yield (
            f"The explanation is fragile without an attacker: random edits alone forged {worst.fragile:,} of the "
            f"{worst.total:,}."
        )


def _leeway(report: AttributionResults) -> Iterator[str]:
    """How near a report without forgeries came to one."""
    if looser := findings.worst_neighbour(report):
        means = ["switch one category or blank"] * looser.switched
        means += ["move the score, short of changing the decision,"] * looser.rescored
        yield f"Someone who may also {' and '.join(means)} can forge {looser.forged:,} of the {looser.rows:,} tried."
    if report.verdict == "inconclusive":
        yield "Under the tested rules it is unknown: forgery may be easy, or impossible."
        return
    sizes = [finding.smallest_budget for finding in report.deciding if finding.smallest_budget]
    widest = max(point["budget"] for finding in report.deciding for point in finding.sweep)
    if sizes:
        yield f"Larger edits do forge some, from {subject.times(min(sizes))}."
    elif widest > 1:
        yield f"Under the tested rules, none was found at {subject.times(widest)} either."
    else:
        yield "Larger edits were not tried."
