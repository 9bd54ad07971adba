"""How many letters could be served with every reason proved."""

from collections.abc import Sequence
from typing import Any

from nullsight.audits.planning import AuditPlan
from nullsight.audits.subject import describe_request
from nullsight.core.goals.reasons import ReasonCodes
from nullsight.defences.reasons import serving
from nullsight.errors import InputError
from nullsight.reports.attributions import AttributionFinding

# Enough to show a share to about ten points. A network's proofs take far longer.
_ROWS, _NETWORK_ROWS = 100, 10


def measure_letters(
    plan: AuditPlan, finding: AttributionFinding, _: Sequence[AttributionFinding]
) -> dict[str, Any] | None:
    """Of a sample of `rows`, how many have their letter `proved` in full; and the `code` that serves them."""
    setup, job = plan.sample.setup, plan.jobs[finding.explainer]
    changes = finding.counts["forgeable"] + finding.counts["restated"]
    if not (isinstance(setup.goal, ReasonCodes) and setup.model.schema.tabular and finding.scope == "any" and changes):
        return None
    x = setup.x[plan.sample.indices[: _NETWORK_ROWS if setup.model.gradients else _ROWS]]
    try:
        letters = serving(setup, job.spec.explainer).marked_letters(x)
    except InputError:
        return None
    request = describe_request(plan)
    rows, goal = request["options"].get("reference", "inputs"), request["options"]["goal"]
    explainer = request["explainers"][finding.explainer]
    code = f"served = ns.proved_reasons({explainer}, model, {rows}, report.threat, goal={goal})"
    return {"rows": len(x), "proved": sum(all(reason.proved for reason in letter) for letter in letters), "code": code}
