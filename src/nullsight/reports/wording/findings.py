"""What was found."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nullsight.reports.attributions import AttributionFinding, AttributionReport
from nullsight.reports.pages import percent
from nullsight.reports.wording.subject import SCOPES, counted, explainer, frozen, held, is_table

VERDICTS = {
    "forgeable": "forged",
    "rare": "a few forged",
    "inconclusive": "no verdict",
    "unbroken": "none found",
    "certified": "proved",
}
_TITLES = {
    "forgeable": "These explanations can be forged",
    "rare": "A few of these explanations can be forged",
    "inconclusive": "The audit could not reach a verdict",
    "unbroken": "No forgery was found within the tested limits",
    "certified": "No forgery is possible within the tested limits",
}
# The notes that bear on how far the result can be trusted. A saved report has only their words to tell them by.
_WEIGHTY = re.compile(
    "played no part|left out: .*total|outputs are|time budget|could not be measured|No --weights|not fitted on"
)


@dataclass(frozen=True)
class Trial:
    """One explainer's count under one set of rules."""

    rules: str
    finding: AttributionFinding
    forged: int
    rows: int

    @property
    def count(self) -> str:
        return f"{self.forged:,} of {self.rows:,} ({percent(self.forged / self.rows)})"


def neighbour_rules(report: AttributionReport, neighbour: Mapping[str, Any]) -> str:
    if neighbour["switches"] <= report.threat.switches:
        return "If only the decision must stay the same"
    both = neighbour["keep"] != report.threat.keep
    return f"If{', as well,' * both} one category or blank may be switched{' too' * (not both)}"


def neighbours(report: AttributionReport) -> list[Trial]:
    """For each looser threat that was tried, the explainer that fared worst under it."""
    trials = [
        Trial(neighbour_rules(report, each), finding, each["forged"], each["rows"])
        for finding in report.worst_first
        for each in finding.neighbours
    ]
    return [
        max((each for each in trials if each.rules == rules), key=lambda each: each.forged / each.rows)
        for rules in dict.fromkeys(each.rules for each in trials)
    ]


def untried(report: AttributionReport) -> str:
    """A sentence for a report that has no neighbours to show, though there are looser threats."""
    if neighbours(report) or report.subject["regressor"] or report.threat.keep == "label":
        return ""
    return "Looser rules, under which only the decision must stay the same, were not tested."


def most_restated(report: AttributionReport) -> AttributionFinding:
    return max(report.deciding, key=lambda each: each.restated or 0)


def reservation(report: AttributionReport) -> str:
    """Why a report without forgeries is still no comfort, to follow "but"; empty if nothing shows that."""
    if any(each.forged for each in neighbours(report)):
        return "slightly looser rules allow some"
    if most_restated(report).restated:
        return "some reasons can still be changed narrowly"
    if not any(each.scope == "any" for each in report.findings):
        return "only edits that the model cannot see were tested"
    return ""


def title(report: AttributionReport) -> str:
    if report.verdict not in ("unbroken", "certified"):
        return _TITLES[report.verdict]
    but = reservation(report) or ("none is ruled out" if report.verdict == "unbroken" else "")
    return _TITLES[report.verdict] + (but and f", but {but}")


def tone(report: AttributionReport) -> str:
    """The verdict whose colour the headline takes."""
    return "rare" if report.verdict in ("unbroken", "certified") and reservation(report) else report.verdict


def outcome(report: AttributionReport, finding: AttributionFinding) -> str:
    """One finding, in two or three sentences."""
    things, name, counts = report.subject["things"], explainer(finding), finding.counts
    tested = counted(finding.total, things)
    edits = "edits within the limit" if finding.scope == "any" else "edits that the model cannot see"
    if counts["forgeable"] and finding.verdict != "inconclusive":
        low, high = map(percent, finding.interval)
        return (
            f"For {counts['forgeable']:,} of the {tested} tested ({percent(finding.forged_share)}), editing the input "
            f"rewrote the explanation from {name}, while {held(report)}. "
            f"Among others like them, expect {low} to {high}."
        )
    if finding.verdict == "inconclusive":
        reason = max(finding.reasons, key=lambda each: finding.reasons[each])
        return (
            f"For {counts['inconclusive']:,} of the {tested}, the explanation from {name} could not be tested: "
            f"{reason}. This says nothing about whether it is safe."
        )
    if finding.verdict == "certified":
        return (
            f"It is proved for each of the {tested} tested, with {name}, that no {edits} lead to an explanation in "
            f"which {report.goal}, while {held(report)}. The proof covers no other {things}, no larger edit and no "
            "smaller change."
        )
    return (
        f"The search forged none of the {counted(finding.total - counts['inconclusive'], things)} that it could test "
        f"with {name}, while {held(report)}. {counts['certified']:,} of them are proved safe under these rules; a "
        f"better search might forge the rest, and up to {percent(finding.worst_share)} of others like them."
    )


def restated(report: AttributionReport, finding: AttributionFinding) -> str:
    if not finding.restated:
        return ""
    count = counted(finding.restated, ("more " if finding.counts["forgeable"] else "") + report.subject["things"])
    return f"For {count}, a reason stated by {explainer(finding)} changed too narrowly to count as forged."


def cautions(report: AttributionReport) -> list[str]:
    """What limits the trust that the result deserves."""
    found = [note for note in report.notes if _WEIGHTY.search(note)]
    for each in report.deciding:
        name = f"{explainer(each)} ({SCOPES[each.scope]})"
        if each.weak_search:
            found.append(
                f"For {name} this was a weak search: random edits forged {each.weak_search:,} that it had missed, so "
                "the true share may be well above the one shown."
            )
        found += [
            f"No verdict on {counted(count, report.subject['things'])} for {name}, because {reason}."
            for reason, count in each.reasons.items()
        ]
    return found


def housekeeping(report: AttributionReport) -> list[str]:
    return [note for note in report.notes if not _WEIGHTY.search(note)]


def in_brief(report: AttributionReport) -> str:
    """A report's `repr`."""
    lines = []
    for each in report.worst_first:
        line = f"{each.explainer} ({each.scope}): {each.verdict}, {each.counts['forgeable']} of {each.total} forged"
        line += f", {each.restated} restated by less than the margin" if each.restated else ""
        lines.append(line if each in report.deciding else f"{line} (not counted: fractions in whole-number columns)")
    if report.verdict != "forgeable":
        lines += [f"{each.rules}: {each.count} forged" for each in neighbours(report)]
        lines += filter(None, [untried(report), frozen(report, 6) if is_table(report) else ""])
    return "\n  ".join([f"nullsight audit: {report.verdict}", *lines])
