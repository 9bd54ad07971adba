"""What to do about it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nullsight.defences.recipes import rebuild
from nullsight.errors import InputError
from nullsight.reports.attributions import AttributionFinding, AttributionResults
from nullsight.reports.base import COMMON
from nullsight.reports.cards.registry import cards_of, plainest
from nullsight.reports.pages import percent
from nullsight.reports.subject import allowances, column_name, counted, explainer, is_table, joined
from nullsight.reports.wording import findings, kinds
from nullsight.reports.wording.commands import audit_code, shell_command, spell

_FIXES = {
    "smooth": "Average each explanation over slightly varied copies of the input",
    "canonical": "Undo whatever the model cannot see in an input before explaining it",
    "normalised": "Explain each text as the model reads it",
}
# Explainers that suit any model of these inputs, and answer in the same form.
_RIVALS = {"sentences": ["occlusion", "lime"], "images": ["gradient", "ig", "smoothgrad"]}
_REPAIR = "a copy of the model that is retrained to resist forgery"


_MEND = (
    "Monotone constraints work against wrong-way forgeries, and a model without interactions, such as a scorecard, has "
    "no spill-over. Compare the candidates, to see what each costs in accuracy."
)


@dataclass(frozen=True)
class Step:
    """Something to do, why, and the `command` that checks it."""

    action: str
    reason: str = ""
    command: str = ""


def steps(report: AttributionResults) -> list[Step]:
    """For the worst finding, the most useful first."""
    worst = report.worst_first[0]
    if worst.verdict == "inconclusive":
        return [
            Step("Do not count this audit as a pass."),
            Step("Have the model's owner remove the cause given above, and audit again."),
            *([_looser_audit(report)] if findings.worst_neighbour(report) else []),
        ]
    if kinds.follows_facts(report):
        advice = _verify_fields(report, worst)
    else:
        advice = _against_forgeries(report, worst) if worst.counts["forgeable"] else _after_no_forgery(report)
    served = [finding.letters for finding in report.worst_first if finding.letters]
    return [*advice, *map(_serve_proved, served[:1])]


def _serve_proved(letters: Mapping[str, Any]) -> Step:
    return Step(
        "Serve letters in which each reason is marked as proved or not.",
        f"No allowed edit can plant a proved reason. In a sample of {counted(letters['rows'], 'letters')}, every "
        f"reason is proved for {percent(letters['proved'] / letters['rows'])}.",
        letters["code"],
    )


def remedies(report: AttributionResults, finding: AttributionFinding) -> list[Step]:
    """Those that were measured to help."""
    return [_remedy(report, finding, entry) for entry in finding.advice]


def _remedy(report: AttributionResults, finding: AttributionFinding, advice: Mapping[str, Any]) -> Step:
    action, before, after = advice["text"], percent(advice["before"]), percent(advice["after"])
    reason = f"Attacked again under the tested rules, the share forged went from {before} to {after}."
    if columns := advice.get("columns"):
        names = [f"“{column if isinstance(column, str) else column_name(report, column)}”" for column in columns]
        action = f"Check {joined(names)} against a trusted source before explaining a result."
        if len(names) > 1 and (alone := finding.locks[0][1]) < advice["before"]:
            reason += f" Verifying {names[0]} alone leaves {percent(alone)}."
        reason += _unlisted(report, finding, names)
    if advice["kind"] == "hardened" and finding.fix:
        action = _harden(finding.fix["method"])
    if advice["kind"] == "repair":
        reason = f"A repair makes {_REPAIR}. {reason}"
    jobs = ("repair", "repaired") if advice["kind"] == "repair" else ("audit",)
    return Step(action, reason, _command(report, advice["flags"], advice["code"], jobs))


def _unlisted(report: AttributionResults, finding: AttributionFinding, names: list[str]) -> str:
    """Why a field that the example edits is not among those to verify; empty if all of them are."""
    for card in plainest(report, finding, 1):
        edited = [f"“{name}”" for name in card.edited_columns]
        if omitted := [name for name in edited if name not in names]:
            return (
                f" These are the fields that forgeries relied on most, in that order. Checking {joined(omitted, 2)}, "
                f"edited in {card.title}, would stop that edit, but other fields can often serve instead."
            )
    return ""


def _harden(method: str) -> str:
    return f"{_FIXES.get(method, 'Harden the explainer')} (the “{method}” fix)."


def _command(report: AttributionResults, flags: str, code: str, jobs: tuple[str, ...] = ("audit",)) -> str:
    """In the form that the audit was run in, where the command can do it."""
    command = report.subject.get("command", {})
    if flags and all(job in command for job in jobs):
        return "\n".join(shell_command(command, job, flags) for job in jobs)
    return code


def _request(report: AttributionResults) -> Mapping[str, Any]:
    """Formats 1 to 3 did not record it, so it is made from the goal and the threat as they were resolved."""
    if "request" in report.subject:
        return dict(report.subject["request"])
    goal = "goal"
    with suppress(InputError):
        goal = spell(rebuild(report.recipes["goal"], report.arrays), goal)
    threat = {name: f"report.threat.{name}" for name, value in vars(report.threat).items() if value is not None}
    return {"options": {"goal": goal}, "stated": True, "threat": threat}


def _against_forgeries(report: AttributionResults, worst: AttributionFinding) -> Iterator[Step]:
    measured = remedies(report, worst)
    if kinds.at_fault(report):
        yield Step("Repair the model, constrain it, or use a simpler one.", _MEND, _more_fixes(report))
    if not measured and worst.fix and worst.fix["recommended"]:
        counts = worst.fix["forged"][worst.scope]
        reason = (
            f"Measured on {worst.fix['rows']}: the number forged falls from {counts['before']} to {counts['after']}."
        )
        measured = [Step(_harden(worst.fix["method"]), reason, worst.fix["code"])]
    distrust = (
        f"not rely on the explanations from {explainer(worst)} where someone with an interest in them can edit the "
        "input."
    )
    left = min((entry["after"] for entry in worst.advice), default=None)
    if left is not None and left <= COMMON:
        yield from measured[:2]
        yield Step(f"Until then, do {distrust}")
    else:
        why = "" if measured else _without_remedy(report, worst)
        yield Step(
            f"Do {distrust}", why if left is None else f"The best remedy tried still leaves {percent(left)} forged."
        )
        yield from measured[:2]
    if (command := _more_fixes(report)) and not kinds.at_fault(report):
        yield Step("Measure the slower remedies too.", f"They are other explanation methods, and {_REPAIR}.", command)
    if not measured:
        yield Step(
            f"Take the {report.subject['things']} from a source that nobody with an interest can edit.",
            "Each forgery needs an edited input. Where people supply their own, have a person check the reason "
            "against the input before it is used.",
        )
    rivals = _RIVALS.get(report.subject["things"], [])
    if not measured and set(rivals) - set(report.recipes["explainers"]):
        flags = " ".join(f"--explainer {rival}" for rival in rivals)
        command = _command(report, flags, audit_code(_request(report), explainers=repr(rivals)))
        yield Step("Compare other explanation methods.", "The report then names any that is clearly safer.", command)


def _more_fixes(report: AttributionResults) -> str:
    """The audit that measures a repair too; empty if this one did."""
    if not report.subject.get("more_fixes"):
        return ""
    return _command(report, "--fixes all", audit_code(_request(report), fixes='"all"'))


def _verify_fields(report: AttributionResults, worst: AttributionFinding) -> Iterator[Step]:
    """Where the explanation follows the facts, only the facts can be at fault."""
    if locks := [entry for entry in worst.advice if entry["kind"] == "locks"]:
        yield _remedy(report, worst, locks[0])
    else:
        edited = Counter(name for card in cards_of(report, worst) for name in card.edited_columns)
        names = [name for name, _ in edited.most_common()] or [
            column.name for column in allowances(report) if not column.frozen
        ]
        yield Step(f"Verify {joined([f'“{name}”' for name in names], 4)} against a trusted source.")
    yield Step(
        "Keep the explanation.",
        "Any faithful explanation changes when its facts do, so another method would not help.",
    )


def _without_remedy(report: AttributionResults, worst: AttributionFinding) -> str:
    if worst.locks or (worst.fix or {}).get("method"):
        return "No remedy that was tried helps."
    if worst.scope == "any" and not is_table(report):
        return f"nullsight has no fix for {report.subject['things']} that holds against edits which the model can see."
    return worst.fix["advice"] if worst.fix else "This audit did not measure remedies."


def _after_no_forgery(report: AttributionResults) -> Iterator[Step]:
    if findings.worst_neighbour(report):
        yield Step("Do not take this as a pass.", "The looser rules fit anyone who fills in their own data.")
    if findings.worst_neighbour(report) or findings.untried(report):
        yield _looser_audit(report)
    if not any(other.scope == "any" for other in report.findings):
        yield Step("Audit against any edit before relying on this.", "", audit_code(_request(report), scopes="['any']"))
    if (narrow := findings.most_restated(report)).restated:
        yield Step(
            "Where two reasons weigh nearly the same, state both.",
            f"For {counted(narrow.restated, report.subject['things'])}, an edit can change which is given.",
        )
    if still := [column.name for column in allowances(report) if column.frozen]:
        yield Step(f"Confirm that nobody can edit the frozen fields ({joined(still, 2)}).", "The result assumes it.")
    if not findings.worst_neighbour(report):
        yield Step("Check that the edit limit covers what someone could really change.", "Audit each new model too.")


def _looser_audit(report: AttributionResults) -> Step:
    looser, action = findings.worst_neighbour(report), "Audit again under the looser rules."
    reason = "That measures which remedies help." if looser else "A forger needs only the decision to stay the same."
    loosened = {} if report.subject["regressor"] else {"keep": "label"}
    loosened |= {"switches": "1"} if looser and looser.switched else {}
    flags = " ".join(f"--{name} {value}" for name, value in loosened.items())
    threat = {name: value if value.isdecimal() else repr(value) for name, value in loosened.items()}
    return Step(action, reason, _command(report, flags, audit_code(_request(report), threat=threat)))
