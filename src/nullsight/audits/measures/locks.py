"""A finding's `locks`."""

from collections.abc import Sequence

import torch

from nullsight.audits.locks import find_locks
from nullsight.audits.planning import AuditPlan
from nullsight.core.ledger import Ledger
from nullsight.reports.attributions import AttributionFinding

# How many forged rows are attacked again under each lock: fewer where an attack on one is expensive.
_ROWS_WITH_TREES, _ROWS, _EXPENSIVE_ROWS = 200, 60, 20


def measure_locks(
    plan: AuditPlan, finding: AttributionFinding, _: Sequence[AttributionFinding]
) -> list[tuple[str | int, float]]:
    """Each column with the share of all audited rows that is still forged once it, and those before it, are frozen."""
    model, job, witnesses = plan.sample.setup.model, plan.jobs[finding.explainer], finding.witnesses
    if finding.scope != "any" or witnesses is None or not model.schema.tabular:
        return []
    most = (
        _EXPENSIVE_ROWS
        if job.spec.explainer.random
        else _ROWS_WITH_TREES
        if model.white_box and not model.gradients
        else _ROWS
    )
    rows = plan.sample.indices[torch.isin(plan.sample.indices, torch.tensor(finding.rows["forgeable"]))][:most]
    ledger = Ledger(plan.sample.chunk(job, rows).case(), job.effort)
    places, kept = (rows[:, None] == witnesses.rows).nonzero().T
    ledger.submit(places.to(model.schema.device), witnesses.inputs[kept].to(model.schema.device), "witness")
    before = int(ledger.forged.sum())
    return [(model.schema.label(column), finding.forged_share * left / before) for column, left in find_locks(ledger)]
