"""The same rows under the two threats next to the stated one, so that no clean verdict is read without them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from nullsight.audits.planning import AuditPlan
from nullsight.core.constraint import OutputConstraint
from nullsight.core.edits import EditSpace
from nullsight.core.ledger import Ledger
from nullsight.core.resolve import resolve
from nullsight.core.runner import run
from nullsight.reports.attributions import AttributionFinding
from nullsight.request import ResolvedAudit

# A sample that shows a share to about ten points; a smaller one where each explanation is sampled, and so slow.
_ROWS, _EXPENSIVE_ROWS = 100, 32


def measure_neighbours(
    plan: AuditPlan, finding: AttributionFinding, _: Sequence[AttributionFinding]
) -> list[dict[str, Any]]:
    """How many of a sample are forged with only the decision held, and then with one switch allowed as well."""
    setup, job = plan.sample.setup, plan.jobs[finding.explainer]
    last = finding.scope == job.scopes[-1]
    if not last or not setup.model.schema.tabular or (finding.verdict == "forgeable" and not plan.coverage.sweep):
        return []
    rows = plan.sample.indices[: _EXPENSIVE_ROWS if job.spec.explainer.random else _ROWS]
    case = plan.sample.chunk(job, rows).case()
    # What forges a row under the stated threat forges it under a looser one, where the search is only brief.
    known = torch.tensor([] if finding.off_grid else finding.rows["forgeable"]).long()
    fell = torch.isin(rows, known).to(case.x.device)
    threats = []
    # Only its owner knows whether a plain function gives a probability, a score or a price.
    decides = not case.model.task.regressor and (case.model.task.kind is not None or case.model.gradients)
    if decides and case.constraint.keep != "label":
        model = replace(case.model, task=case.model.task.classifying())
        case = replace(case, model=model, constraint=OutputConstraint("label", case.constraint.tolerance))
        threats.append((case, setup.resolved.threat.switches))
    if (space := _with_a_switch(setup)) is not None:
        threats.append((replace(case, space=space), 1))
    neighbours: list[dict[str, Any]] = []
    earlier: list[Ledger] = []
    for case, switches in threats:
        earlier = [run(case, replace(job.effort, brief=True), earlier=earlier, skipped=fell)]
        if not earlier[0].interrupted:
            forged = int((earlier[0].forged | fell).sum())
            neighbours.append({"keep": case.constraint.keep, "switches": switches, "forged": forged, "rows": len(case)})
    return neighbours


def _with_a_switch(setup: ResolvedAudit) -> EditSpace | None:
    """None if switches are allowed already, the user has named all that may change, or there is nothing to switch."""
    request = setup.threat_request
    if setup.resolved.threat.switches or isinstance(setup.resolved.threat.epsilon, Mapping):
        return None
    if request.threat is None:
        space = resolve(replace(request, amendments={**request.amendments, "switches": 1})).space
    else:
        space = resolve(replace(request, threat=replace(request.threat, switches=1))).space
    return None if space.switchable is None else space
