"""From an explainer's tallies to its findings, with the budget that proofs reach and the fixes."""

from dataclasses import replace

import torch

from nullsight.audits.chunks import Job
from nullsight.audits.planning import AuditPlan
from nullsight.audits.remedies import try_fix
from nullsight.audits.tally import Tally
from nullsight.models.model import is_large
from nullsight.proofs.ranges import Prover, largest_budget, proof_method
from nullsight.reports.attributions import AttributionFinding

_ROWS_FOR_PROOFS = 32
_ROWS_FOR_FIXES = 60


def conclude(
    label: str, task: Job, tallies: dict[str, Tally], plan: AuditPlan, *, fixes: bool
) -> list[AttributionFinding]:
    sample, scenario = plan.sample, plan.sample.scenario
    first, in_time = sample.parts()[0], not any(tally.cut_short for tally in tallies.values())
    bisected = in_time and len(task.budgets) > 1 and not is_large(scenario.x)
    forged = {scope: tally.rows["forgeable"] for scope, tally in tallies.items()}
    findings = []
    for scope, tally in tallies.items():
        kernel, proved = plan.kernel if scope == "symmetry" else None, None
        method = "" if task.random_model else proof_method(task.explainer, kernel, task.response, task.chain)
        if bisected and method and (scope == "any" or task.response == "affine"):
            case = sample.chunk(task, first[:_ROWS_FOR_PROOFS]).case()
            proved = _half_proved(Prover(case, kernel, task.response, task.chain))
        finding = tally.finding(label, scope, getattr(scenario.network.module, "class_names", None), method, proved)
        if fixes and in_time and finding.verdict == "forgeable":
            chunk = sample.chunk(task, first[:_ROWS_FOR_FIXES])
            finding = replace(finding, fix=try_fix(scope, forged, chunk, plan.kernel, scenario))
        findings.append(finding)
    return findings


def _half_proved(prover: Prover) -> float | None:
    """The largest multiple of the budget at which half of the rows are certified."""
    rows = torch.arange(len(prover.case), device=prover.case.x.device)
    tight = prover.kernel is not None and prover.case.goal.exhaustive
    budgets = largest_budget(lambda budget: prover.excludes(rows, budget, tight=tight), len(rows), rows.device, steps=6)
    return float(budgets.median()) or None
