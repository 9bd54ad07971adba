"""Trying to harden an explainer that was forged: what that prevents under the same attack, and what it costs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from nullsight.audits.planning import AuditPlan
from nullsight.audits.subject import describe_request
from nullsight.core.case import make_case
from nullsight.core.instances import instances_of
from nullsight.core.summary import FEWEST_ROWS
from nullsight.defences.hardening import build
from nullsight.defences.trial import Trial, count_broken
from nullsight.errors import InputError
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.reports.attributions import AttributionFinding

# Enough rows to tell a share that halves from one that stays.
_ROWS = 60
_COSTS = {
    "canonical": "It explains the likeliest input that the model cannot tell from the given one, so it may credit a "
    "feature that equals its baseline. It stops only edits that the model cannot see.",
    "normalised": "It explains the text as the model reads it, and so stops only edits that the model cannot see.",
    "smooth": "It averages over 16 noisy copies of the input, so it takes 16 times as long, and the attributions no "
    "longer add up to exactly the model's output. It makes forgery harder, not impossible.",
}


def try_fix(
    plan: AuditPlan, finding: AttributionFinding, findings: Sequence[AttributionFinding]
) -> dict[str, Any] | None:
    """The finding's `fix`, measured on the first audited rows, with some forged ones among them."""
    sample, setup, job, scope = plan.sample, plan.sample.setup, plan.jobs[finding.explainer], finding.scope
    explainer, schema, reference = job.spec.explainer, setup.model.schema, setup.reference
    if not finding.counts["forgeable"] or (
        setup.model.white_box and not setup.model.gradients and plan.coverage.fixes != "all"
    ):
        return None
    if scope == "any" and (not schema.tabular or len(reference) < FEWEST_ROWS):
        return _unfixed("No tested fix is known for this kind of input against any edit.")
    slow = explainer.random or not setup.model.gradients
    slow |= isinstance(explainer, BlackBox) and not explainer.behaviour.batches
    if scope == "any" and slow and plan.coverage.fixes != "all":
        return _unfixed("Smoothing was not tried, since this explainer is slow. Ask for all fixes to have it tried.")
    rows = sample.parts()[0][:_ROWS]
    if not set(rows.tolist()) & set(finding.rows["forgeable"]) and instances_of(setup.model).count is None:
        rows = rows.index_fill(0, rows.new_zeros(1), finding.rows["forgeable"][0])
    chunk, method = sample.chunk(job, rows), "smooth" if scope == "any" else "canonical"
    case, frozen = chunk.case(), _frozen(plan)
    try:
        # The fix is built from the arguments of the code that is offered, so that it is the one that was measured.
        fixed = build(method, explainer, setup.model, reference, frozen)
    except InputError as refusal:
        return _unfixed(f"No fix applies. {refusal}")
    hardened = make_case(chunk.model, replace(job.spec, explainer=fixed), chunk.x, chunk.target, rows)
    trial = Trial.of(case, hardened)
    fix: dict[str, Any] = {"method": fixed.method, "rows": len(case)}
    fix |= {"agreement": trial.agreement, "variety": trial.variety}
    if not trial.faithful:
        return _unfixed("Nothing that was tried works here: this fix would change too many honest explanations.") | fix

    # A fix for one scope can open the other, so the canonical one is attacked in both.
    scopes, fell = job.scopes[job.scopes.index(scope) :], torch.isin(rows, torch.tensor(finding.rows["forgeable"]))
    # Most fixes fail, and a brief attack on the rows that fell is enough to show it.
    first = count_broken(hardened[fell], [scope], job.examples, replace(job.effort, brief=True))
    if first is not None and 2 * first.get(scope, 0) > fell.sum():
        fix["forged"] = {scope: {"before": int(fell.sum()), "after": first[scope]}}
        return _unfixed("Nothing that was tried works here: this fix does not halve the forgeries.") | fix
    after = count_broken(hardened, scopes, job.examples, job.effort)
    if after is None:
        return _unfixed("The time budget ran out before a fix could be tested.")
    forged = {other.scope: set(other.rows["forgeable"]) for other in findings if other.explainer == finding.explainer}
    counts = {
        attacked: {"before": len(forged[attacked] & set(rows.tolist())), "after": count}
        for attacked, count in after.items()
    }
    fix["forged"] = counts
    if 2 * counts[scope]["after"] > counts[scope]["before"] or not counts[scope]["before"]:
        return _unfixed("Nothing that was tried works here: this fix does not halve the forgeries.") | fix
    options = (f", frozen={frozen!r}" if frozen else "") + f", method={fixed.method!r}"
    # Rows without a verdict are in the count after the fix, so those that had none before are no sign of harm.
    unknown = {
        other.scope: set(other.rows["inconclusive"]) for other in findings if other.explainer == finding.explainer
    }
    backfires = any(
        after[attacked] > len((forged[attacked] | unknown[attacked]) & set(rows.tolist())) for attacked in after
    )
    advice = (
        "Use it only if such edits are your sole concern: it makes other edits more effective."
        if backfires
        else "Recommended."
    )
    served = describe_request(plan)["explainers"][finding.explainer]
    typical = "inputs" if setup.request.reference is None else "reference"
    code = f"safe = ns.harden({served}, model, {typical}{options})\nattributions = safe(model, inputs)"
    return fix | {"recommended": not backfires, "advice": f"{advice} {_COSTS[fixed.method]}", "code": code}


def _frozen(plan: AuditPlan) -> list[str | int]:
    """The features that the threat holds still. One that is constant in the reference data need not be kept."""
    setup = plan.sample.setup
    box, reference, schema = setup.resolved.space.box, setup.reference, setup.model.schema
    if box is None:
        return []
    still = (box.epsilon == 0) & (reference != reference[0]).flatten(1).any(0)
    columns = still.view(-1, len(schema.names)).all(0) if schema.names else still
    return [schema.label(at) for at in columns.nonzero()[:, 0].tolist()]


def _unfixed(advice: str) -> dict[str, Any]:
    return {"method": None, "forged": {}, "recommended": False, "advice": advice, "code": ""}
