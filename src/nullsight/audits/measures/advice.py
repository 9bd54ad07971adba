"""What to do about a finding: every remedy that was measured to help, best first."""

from collections.abc import Iterator, Sequence
from shlex import quote
from typing import Any

from nullsight.audits.measures.alternatives import try_explainers, try_repair
from nullsight.audits.planning import AuditPlan
from nullsight.errors import listed
from nullsight.explainers.registry import NAMES
from nullsight.reports.attributions import AttributionFinding


def advise(
    plan: AuditPlan, finding: AttributionFinding, findings: Sequence[AttributionFinding]
) -> list[dict[str, Any]]:
    """Each entry has its `kind`, the forged share `before` and `after`, a sentence, and code to apply and audit it."""
    if not finding.counts["forgeable"]:
        return []
    found = [*_locks(finding), *_hardened(finding), *_other_explainers(finding, findings)]
    if plan.coverage.fixes == "all":
        found += _repaired(plan, finding)
        found += [_explainer(*each) for each in try_explainers(plan, finding)] if finding.scope == "any" else []
    return sorted(
        (each for each in found if each["after"] < each["before"]), key=lambda each: each["after"] / each["before"]
    )


def _entry(kind: str, before: float, after: float, text: str, code: str, flags: str = "") -> dict[str, Any]:
    return {"kind": kind, "before": before, "after": after, "text": text, "code": code, "flags": flags}


def _locks(finding: AttributionFinding) -> Iterator[dict[str, Any]]:
    if finding.locks:
        least = min(share for _, share in finding.locks)
        count = 1 + [share for _, share in finding.locks].index(least)
        columns = [column for column, _ in finding.locks[:count]]
        text = f"Verify {listed(columns)} at the source, so that nobody can edit {'them' if count > 1 else 'it'}."
        flags = " ".join(f"--frozen {quote(str(column))}" for column in columns)
        yield _entry(
            "locks", finding.forged_share, least, text, f"report = ns.audit(model, inputs, frozen={columns!r})", flags
        )


def _hardened(finding: AttributionFinding) -> Iterator[dict[str, Any]]:
    if finding.fix and finding.fix["recommended"]:
        before, after = (finding.fix["forged"][finding.scope][key] / finding.fix["rows"] for key in ("before", "after"))
        code = f"{finding.fix['code'].splitlines()[0]}\nreport = ns.audit(model, inputs, explainers=[safe])"
        yield _entry("hardened", before, after, f"Serve the explainer with the {finding.fix['method']} fix.", code)


def _other_explainers(finding: AttributionFinding, findings: Sequence[AttributionFinding]) -> Iterator[dict[str, Any]]:
    for other in findings:
        if other.scope == finding.scope == "any" and other.worst_share < finding.forged_share:
            share = (other.counts["forgeable"] + other.counts["inconclusive"]) / other.total
            yield _explainer(other.explainer, finding.forged_share, share)


def _explainer(name: str, before: float, after: float) -> dict[str, Any]:
    code = f"report = ns.audit(model, inputs, explainers=[{name!r}])"
    return _entry("explainer", before, after, f"Explain with {name} instead.", code, f"--explainer {quote(name)}")


def _repaired(plan: AuditPlan, finding: AttributionFinding) -> Iterator[dict[str, Any]]:
    """A repair is attacked by any edit, so it speaks for that scope alone."""
    found = try_repair(plan, finding.explainer) if finding.scope == "any" else None
    if found is None or found.refusal or found.after is None:
        return
    before, after, scenario = found.before, found.after, plan.sample.scenario
    text = (
        f"Repair the model. That changes {found.changed:.1%} of its decisions, and {found.same_reason:.0%} of rows "
        "keep their top reason."
    )
    named = finding.explainer in NAMES and not any(
        getattr(each, "name", None) == finding.explainer for each in scenario.brief.explainers
    )
    explainer = repr(finding.explainer) if named else "explainer"
    rows = "inputs" if scenario.brief.reference is None else "reference"
    goal = "" if scenario.brief.goal is None else ", goal=goal"
    code = (
        f"repaired = ns.repair(model, {rows}, {explainer}, report.threat{goal})\n"
        f"report = ns.audit(repaired, inputs, explainers=[{explainer}], threat=report.threat{goal})"
    )
    # Rows on which the attack has stopped working are not counted as mended.
    left = after.forged + max(0, after.inconclusive - before.inconclusive)
    flags = f"--explainer {quote(finding.explainer)}" if named else "--explainer MODULE:FACTORY"
    yield _entry("repair", before.forged / found.attacked, left / found.attacked, text, code, flags)
