"""What to do about it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nullsight.reports.attributions import AttributionFinding, AttributionReport
from nullsight.reports.pages import percent
from nullsight.reports.wording import findings
from nullsight.reports.wording.subject import allowances, counted, explainer, joined


@dataclass(frozen=True)
class Step:
    """Something to do, why, and the `command` that checks it."""

    action: str
    reason: str = ""
    command: str = ""


def steps(report: AttributionReport) -> list[Step]:
    """For the worst finding, the most useful first."""
    worst = report.worst_first[0]
    if worst.verdict == "inconclusive":
        return [
            Step("Do not count this audit as a pass."),
            Step("Have the model's owner remove the cause given above, and audit again."),
        ]
    return list(_against_forgeries(report, worst) if worst.counts["forgeable"] else _after_no_forgery(report))


def remedies(report: AttributionReport, finding: AttributionFinding) -> list[Step]:
    """Those that were measured to help."""
    return [_remedy(report, finding, each) for each in finding.advice]


def _remedy(report: AttributionReport, finding: AttributionFinding, advice: Mapping[str, Any]) -> Step:
    reason = f"Measured: the share forged falls from {percent(advice['before'])} to {percent(advice['after'])}."
    if advice["kind"] == "locks" and finding.locks[0][1] > advice["after"]:
        column, share = finding.locks[0]
        reason += f" Verifying {column!r} alone leaves {percent(share)}."
    return Step(advice["text"], reason, _command(report, advice["flags"], advice["code"]))


def _command(report: AttributionReport, flags: str, code: str) -> str:
    """In the form that the audit was run in: only the command records a data file."""
    return f"nullsight audit … {flags}" if flags and report.subject.get("data") else code


def _against_forgeries(report: AttributionReport, worst: AttributionFinding) -> Iterator[Step]:
    measured = remedies(report, worst)
    if not measured and worst.fix and worst.fix["recommended"]:
        counts = worst.fix["forged"][worst.scope]
        reason = (
            f"Measured on {worst.fix['rows']}: the number forged falls from {counts['before']} to {counts['after']}."
        )
        measured = [Step(f"Serve the explainer with the {worst.fix['method']} fix.", reason, worst.fix["code"])]
    yield from measured[:2]
    yield Step(
        f"{'Until then, do' if measured else 'Do'} not rely on the explanations from {explainer(worst)} where someone "
        "with an interest in them can edit the input.",
        "" if measured else "This audit measured no remedy that helps.",
    )
    if not measured:
        yield Step("Find out who can edit the inputs before they are explained, and take them from a trusted source.")


def _after_no_forgery(report: AttributionReport) -> Iterator[Step]:
    looser = [each for each in findings.neighbours(report) if each.forged]
    if looser or findings.untried(report):
        yield _looser_audit(report, looser)
    if not any(each.scope == "any" for each in report.findings):
        yield Step("Audit against any edit before relying on this.", "", "report = ns.audit(model, inputs)")
    if (narrow := findings.most_restated(report)).restated:
        yield Step(
            "Where two reasons weigh nearly the same, state both.",
            f"For {counted(narrow.restated, report.subject['things'])}, an edit can swap them.",
        )
    if still := [each.name for each in allowances(report) if each.frozen]:
        yield Step(f"Confirm that nobody can edit the frozen fields ({joined(still, 2)}).", "The result assumes it.")
    yield Step("Check that the edit limit covers what someone could really change, and audit each new model again.")


def _looser_audit(report: AttributionReport, looser: list[findings.Trial]) -> Step:
    action = "Audit again under the looser rules"
    if not looser:
        reason = "Someone who wants other reasons needs only the decision to stay."
    else:
        worst = max(looser, key=lambda each: each.forged / each.rows)
        action = "Do not take this as a pass. Audit again under the looser rules, which also measures remedies"
        reason = f"They fit anyone who fills in their own data, and under them {worst.count} were forged."
    if report.subject["regressor"] or report.threat.keep == "label":
        return Step(f"{action}.", reason, _command(report, "--switches 1", "ns.audit(model, inputs, switches=1)"))
    if any("switched" in each.rules for each in looser):
        code = "ns.audit(model, inputs, goal=ns.ReasonCodes(4), switches=1)"
        return Step(f"{action}.", reason, _command(report, "--reason-codes 4 --switches 1", code))
    code = 'ns.audit(model, inputs, threat=dataclasses.replace(report.threat, keep="label"))'
    return Step(f"{action}.", reason, code)
