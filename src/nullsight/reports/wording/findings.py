"""What was found."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nullsight.reports import crosscheck
from nullsight.reports.attributions import AttributionFinding, AttributionResults
from nullsight.reports.pages import percent
from nullsight.reports.subject import SCOPES, counted, explainer, frozen, held, is_table, margin
from nullsight.reports.wording import kinds

VERDICTS = {
    "forgeable": "forged",
    "rare": "a few forged",
    "inconclusive": "no verdict",
    "restated": "changed narrowly",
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
EARLIER_MEANING = (
    "This report was made by an earlier release. In it, “proved safe” rules out only a forgery by the whole margin, so "
    "the stated reasons of such a case may still change, and “a few forged” does not mean under 5%. Audit again for "
    "today's verdicts."
)


@dataclass(frozen=True)
class Trial:
    """One explainer's count under one set of rules, which may allow a switch or let the score move."""

    rules: str
    finding: AttributionFinding
    forged: int
    rows: int
    switched: bool = False
    rescored: bool = False

    @property
    def count(self) -> str:
        sample = f", in a sample of {self.rows:,} of the {self.finding.total:,}" * (self.rows < self.finding.total)
        return f"{self.forged:,} of {self.rows:,} ({percent(self.forged / self.rows)}) forged{sample}"


def neighbour_rules(report: AttributionResults, neighbour: Mapping[str, Any]) -> str:
    if neighbour["switches"] <= report.threat.switches:
        return "If only the decision must stay the same"
    if neighbour["keep"] != report.threat.keep:
        return "If only the decision must stay, and one category or blank may be switched"
    return "If one category or blank may be switched, which the tested rules forbid"


def with_identical_score(report: AttributionResults) -> list[Trial]:
    """The worst finding on edits that the model cannot see, if it has forgeries and does not head the report."""
    unseen = next(
        (finding for finding in report.worst_first if finding.scope == "symmetry" and finding in report.deciding), None
    )
    if unseen is None or unseen is report.worst_first[0] or not unseen.counts["forgeable"]:
        return []
    rules = "With an identical score, by edits that the model cannot see"
    return [Trial(rules, unseen, unseen.counts["forgeable"], unseen.total)]


def neighbours(report: AttributionResults) -> list[Trial]:
    """For each looser threat that was tried, the explainer that fared worst under it."""
    trials = [
        Trial(
            neighbour_rules(report, neighbour),
            finding,
            neighbour["forged"],
            neighbour["rows"],
            switched=neighbour["switches"] > report.threat.switches,
            rescored=neighbour["keep"] != report.threat.keep,
        )
        for finding in report.worst_first
        for neighbour in finding.neighbours
        # What kept the search from working under the stated threat makes a zero mean nothing here.
        if neighbour["forged"] or finding.verdict != "inconclusive"
    ]
    return [
        max((trial for trial in trials if trial.rules == rules), key=lambda trial: trial.forged / trial.rows)
        for rules in dict.fromkeys(trial.rules for trial in trials)
    ]


def worst_neighbour(report: AttributionResults) -> Trial | None:
    """None if no looser threat forged anything."""
    forged = (trial for trial in neighbours(report) if trial.forged)
    return max(forged, key=lambda trial: trial.forged / trial.rows, default=None)


def untried(report: AttributionResults) -> str:
    """A sentence for a report that has no neighbours to show, though there are looser threats."""
    if (
        any(finding.neighbours for finding in report.findings)
        or report.subject["regressor"]
        or report.threat.keep == "label"
    ):
        return ""
    return "Looser rules, under which only the decision must stay the same, were not tested."


def rigging(report: AttributionResults) -> str:
    """A sentence on the checks for an explanation that was rigged at the source; empty for inputs other than tables."""
    if not is_table(report) or report.understated:
        return ""
    results = list(report.rigging.values())
    if not results or not all(result.columns for result in results):
        why = [f", as {result.unchecked[0]}" for result in results if not result.columns]
        return f"Rigging of the explainer was not tested{''.join(why[:1])}."
    unchecked = "; ".join(dict.fromkeys(reason for result in results for reason in result.unchecked))
    return "Checks for a rigged explainer found no understated column." + f" Not checked: {unchecked}." * bool(
        unchecked
    )


def most_restated(report: AttributionResults) -> AttributionFinding:
    return max(report.deciding, key=lambda finding: finding.restated or 0)


def reservation(report: AttributionResults) -> str:
    """Why a report without forgeries is still no comfort, to follow "but"; empty if nothing shows that."""
    if looser := worst_neighbour(report):
        rules = ["only the decision must stay"] * looser.rescored
        rules += ["a category or blank may be switched"] * looser.switched
        return f"{percent(looser.forged / looser.rows)} were forged once {' and '.join(rules)}"
    if most_restated(report).restated:
        return "some reasons can still be changed narrowly"
    if not any(finding.scope == "any" for finding in report.findings):
        return "only edits that the model cannot see were tested"
    return ""


def title(report: AttributionResults) -> str:
    if report.understated:
        return crosscheck.title(report)
    if by_kind := kinds.title(report):
        return by_kind
    if report.verdict == "restated":
        return f"{_TITLES['unbroken']}, but {reservation(report)}"
    if report.verdict not in ("unbroken", "certified"):
        return _TITLES[report.verdict]
    but = reservation(report) or ("none is ruled out" if report.verdict == "unbroken" else "")
    return _TITLES[report.verdict] + (but and f", but {but}")


def tone(report: AttributionResults) -> str:
    """The verdict whose colour the headline takes."""
    if report.understated:
        return "forgeable"
    if kinds.follows_facts(report):
        return "rare"
    return "rare" if report.verdict in ("unbroken", "certified") and reservation(report) else report.verdict


def outcome(report: AttributionResults, finding: AttributionFinding) -> str:
    """One finding, in two or three sentences."""
    things, name, counts = report.subject["things"], explainer(finding), finding.counts
    tested = counted(finding.total, things)
    edits = "edits within the limit" if finding.scope == "any" else "edits that the model cannot see"
    changed = f"changed {'the explanation' if finding.restated is None else 'at least one reason'} from {name}"
    if counts["forgeable"] and finding.verdict != "inconclusive":
        low, high = map(percent, finding.interval)
        kept = held(report) if finding.scope == "any" else "the model's score stayed identical"
        return (
            f"For {counts['forgeable']:,} of the {tested} tested ({percent(finding.forged_share)}), editing the input "
            f"{changed}, while {kept}. Among other {things} like these, expect {low} to {high}."
        )
    if finding.verdict == "inconclusive":
        return (
            f"For {counts['inconclusive']:,} of the {tested}, the explanation from {name} could not be tested: "
            f"{finding.main_reason}. This says nothing about whether it is safe."
        )
    ranks = finding.certifies_any_change and finding.restated is not None
    if finding.verdict == "certified" and ranks:
        return (
            f"For each of the {tested} tested, it is proved that no {edits} can change the reasons that {name} gives "
            f"at all, given that {held(report)}. The proof covers no other {things} and no larger edit."
        )
    if finding.verdict == "certified":
        return (
            f"For each of the {tested} tested, it is proved that no {edits} can forge the explanation from {name}, "
            f"given that {held(report)}. Forged means that {report.goal}. The proof covers no other {things}, no "
            "larger edit and no smaller change."
        )
    searched = counted(finding.total - counts["inconclusive"], things)
    proved = "That is no proof: a better search might find some."
    if counts["certified"]:
        claim = "the reasons cannot change at all" if ranks else "no such edit exists"
        proved = f"For {counts['certified']:,} it is proved that {claim}; for the rest it is not."
    return (
        f"For the {searched} that it could test, the search found no {edits} that forged the explanation from {name} "
        f"while {held(report)}. {proved} Up to {percent(finding.worst_share)} of other {things} like these "
        "could be forged."
    )


def restated(report: AttributionResults, finding: AttributionFinding) -> str:
    if not finding.restated:
        return ""
    count = counted(finding.restated, ("more " if finding.counts["forgeable"] else "") + report.subject["things"])
    return (
        f"For {count}, an edit did change a reason from {explainer(finding)}, but by {margin(report)}, which is not "
        "counted as forged."
    )


def cautions(report: AttributionResults) -> list[str]:
    """What limits the trust that the result deserves."""
    sentences, worst = report.cautions, report.worst_first[0]
    if not worst.certifies_any_change:
        sentences.append(EARLIER_MEANING)
    if (distinct := sum(worst.trials.values())) < worst.total:
        sentences.append(
            f"The {counted(worst.total, report.subject['things'])} hold only {distinct:,} distinct, and copies add no "
            "evidence, so the intervals are wider."
        )
    for finding in report.deciding:
        name = explainer(finding) + ("" if finding.scope == "any" else f" ({SCOPES[finding.scope]})")
        if finding.weak_search:
            sentences.append(
                f"For {name} this was a weak search: random edits forged {finding.weak_search:,} that it had missed, "
                "so the true share may be well above the one shown."
            )
        sentences += [
            f"No verdict on {counted(count, report.subject['things'])} for {name}, because {reason}."
            for reason, count in finding.reasons.items()
            # The headline of an inconclusive report gives this one.
            if not (finding is worst and finding.verdict == "inconclusive" and len(finding.reasons) == 1)
        ]
    return sentences


def in_brief(report: AttributionResults) -> str:
    """A report's `repr`."""
    lines = report.understatements()
    for finding in report.worst_first:
        line = f"{finding.explainer} ({finding.scope}): {finding.verdict}, "
        line += f"{finding.counts['forgeable']} of {finding.total} forged"
        if finding.worst_kind:
            line += f" ({', '.join(f'{count} {kind}' for kind, count in finding.kinds.items() if count)})"
        line += f", {finding.restated} restated by less than the margin" if finding.restated else ""
        lines.append(line if finding in report.deciding else f"{line} (not counted: fractions in whole-number columns)")
    if report.verdict == "inconclusive":
        lines.append(f"No verdict, because {report.worst_first[0].main_reason}.")
    if not report.findings[0].certifies_any_change:
        lines.append(EARLIER_MEANING.replace("“proved safe”", "certified").replace("“a few forged”", "rare"))
    if report.verdict != "forgeable":
        lines += [f"{trial.rules}: {trial.count}" for trial in neighbours(report)]
        lines += filter(None, [untried(report), frozen(report, 6) if is_table(report) else ""])
    return "\n  ".join([f"nullsight audit: {report.verdict}", *lines])
