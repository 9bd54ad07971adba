"""What to do about a finding: every remedy that was measured to help, best first."""

from collections.abc import Iterator, Sequence
from shlex import quote
from typing import Any

from nullsight.audits.measures.alternatives import try_explainers, try_repair
from nullsight.audits.planning import AuditPlan
from nullsight.audits.subject import describe_request
from nullsight.core.kinds import FAULTS
from nullsight.core.models.adapted import Adapted
from nullsight.errors import listed
from nullsight.reports.attributions import AttributionFinding
from nullsight.reports.wording.commands import audit_code, spell


def advise(
    plan: AuditPlan, finding: AttributionFinding, findings: Sequence[AttributionFinding]
) -> list[dict[str, Any]]:
    """Each entry has its `kind`, the forged share `before` and `after`, a sentence, and code to apply and audit it."""
    if not finding.counts["forgeable"]:
        return []
    entries = [*_locks(plan, finding), *_hardened(plan, finding, findings), *_other_explainers(plan, finding, findings)]
    if plan.coverage.fixes == "all":
        entries += _repaired(plan, finding)
        entries += (
            [_explainer(plan, *measured) for measured in try_explainers(plan, finding)]
            if finding.scope == "any"
            else []
        )
    return sorted(
        (entry for entry in entries if entry["after"] < entry["before"] or entry["kind"] == "repair"),
        key=lambda entry: entry["after"] / entry["before"],
    )


def _entry(kind: str, before: float, after: float, text: str, code: str, flags: str = "") -> dict[str, Any]:
    return {"kind": kind, "before": before, "after": after, "text": text, "code": code, "flags": flags}


def _spelled(plan: AuditPlan, label: str) -> str:
    """In code, one of the audit's explainers, or else the one with this short name."""
    return str(describe_request(plan)["explainers"].get(label, repr(label)))


def _flag(label: str) -> str:
    return f"--explainer {quote(label)}"


def _again(plan: AuditPlan, explainer: str, **changes: Any) -> str:
    """Code for the same audit, of one explainer."""
    return audit_code(describe_request(plan), explainers=f"[{explainer}]", **changes)


def _locks(plan: AuditPlan, finding: AttributionFinding) -> Iterator[dict[str, Any]]:
    if finding.locks:
        least = min(share for _, share in finding.locks)
        count = 1 + [share for _, share in finding.locks].index(least)
        columns = [column for column, _ in finding.locks[:count]]
        text = f"Verify {listed(columns)} at the source, so that nobody can edit {'them' if count > 1 else 'it'}."
        setup = plan.sample.setup
        frozen = [*map(setup.model.schema.label, setup.resolved.locked), *columns]
        flags = " ".join([_flag(finding.explainer), *(f"--frozen {quote(str(column))}" for column in columns)])
        code = _again(plan, _spelled(plan, finding.explainer), threat={"frozen": repr(frozen)})
        yield _entry("locks", finding.forged_share, least, text, code, flags) | {"columns": columns}


def _hardened(
    plan: AuditPlan, finding: AttributionFinding, findings: Sequence[AttributionFinding]
) -> Iterator[dict[str, Any]]:
    """A fix for the narrower scope was attacked in the wider one too, and may help there."""
    for fix in (other.fix for other in findings if other.explainer == finding.explainer):
        if fix and fix["recommended"] and finding.scope in fix["forged"]:
            before, after = (fix["forged"][finding.scope][key] / fix["rows"] for key in ("before", "after"))
            code = f"{fix['code'].splitlines()[0]}\n{_again(plan, 'safe')}"
            yield _entry("hardened", before, after, f"Serve the explainer with the {fix['method']} fix.", code)


def _other_explainers(
    plan: AuditPlan, finding: AttributionFinding, findings: Sequence[AttributionFinding]
) -> Iterator[dict[str, Any]]:
    for other in findings:
        if other.scope == finding.scope == "any" and other.worst_share < finding.forged_share:
            share = (other.counts["forgeable"] + other.counts["inconclusive"]) / other.total
            yield _explainer(plan, other.explainer, finding.forged_share, share)


def _explainer(plan: AuditPlan, name: str, before: float, after: float) -> dict[str, Any]:
    code = _again(plan, _spelled(plan, name))
    return _entry("explainer", before, after, f"Explain with {name} instead.", code, _flag(name))


def _repaired(plan: AuditPlan, finding: AttributionFinding) -> Iterator[dict[str, Any]]:
    """A repair is attacked by any edit, so it speaks for that scope alone."""
    repair = try_repair(plan, finding.explainer) if finding.scope == "any" else None
    if repair is None or repair.refusal or repair.after is None:
        return
    before, after, setup = repair.before, repair.after, plan.sample.setup
    text = (
        f"Repair the model. That changes {repair.changed:.1%} of its decisions, and {repair.letters_changed:.0%} of "
        "its honest letters."
    )
    if faults := sum(before.kinds.get(kind, 0) for kind in FAULTS):
        remaining = sum(after.kinds[kind] for kind in FAULTS)
        text += f" Rows with spill-over or wrong-way forgeries go from {faults} to {remaining}."
    explainer = _spelled(plan, finding.explainer)
    rows = "inputs" if setup.request.reference is None else "reference"
    asked = describe_request(plan)["options"]
    kept = "".join(f", {name}={asked[name]}" for name in ("goal", "seed") if name in asked)
    code = f"repaired = ns.repair(model, {rows}, {explainer}, report.threat{kept})\n"
    # The new model is of the user's own kind, and so knows nothing of what was stated of the old one.
    if not isinstance(repair.model, Adapted):
        stated = {name: getattr(setup.given[0], name, None) for name in ("task", "cutoff", "class_names")}
        if known := "".join(f", {name}={spell(value, name)}" for name, value in stated.items() if value is not None):
            code += f"repaired = ns.adapt(repaired{known})\n"
    code += _again(plan, explainer, model="repaired")
    # Rows on which the attack has stopped working are not counted as mended.
    left = after.forged + max(0, after.inconclusive - before.inconclusive)
    yield _entry(
        "repair", before.forged / repair.attacked, left / repair.attacked, text, code, _flag(finding.explainer)
    )
