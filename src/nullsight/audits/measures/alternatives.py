"""The expensive remedies: a repaired model, and explainers that the audit did not test."""

from collections.abc import Iterator
from contextlib import suppress

from nullsight.audits.planning import AuditPlan
from nullsight.core.case import make_case
from nullsight.defences.repair.attempt import attempt_repair
from nullsight.defences.repair.result import Repair
from nullsight.defences.trial import Trial, count_broken
from nullsight.errors import InputError
from nullsight.reports.attributions import AttributionFinding

# Enough to tell a share that halves from one that stays.
_ROWS = 60
# Those that answer the same question as the usual ones: how much of this row's output is owed to each feature.
_EXPLAINERS = ("ig", "gradient-shap", "tree-shap", "kernel-shap", "occlusion")


def try_repair(plan: AuditPlan, label: str) -> Repair | None:
    """The repair for one of the audit's explainers; None if the model or the reference data allow none."""
    setup, job = plan.sample.setup, plan.jobs[label]
    (model, inputs), reference = setup.given, setup.request.reference
    if plan.coverage.target is None and not job.effort.expired():
        with suppress(InputError):
            rows, threat = inputs if reference is None else reference, setup.resolved.threat
            return attempt_repair(model, rows, job.spec.explainer, threat, goal=setup.goal, seed=setup.seed)
    return None


def try_explainers(plan: AuditPlan, finding: AttributionFinding) -> Iterator[tuple[str, float, float]]:
    """Each untested explainer's name, with the finding's forged share and its own on the first audited rows.

    One that gives most rows the same ranking is passed over, since it is safe only by saying nothing.
    """
    sample, setup, job = plan.sample, plan.sample.setup, plan.jobs[finding.explainer]
    rows = sample.parts()[0][:_ROWS]
    chunk, before = sample.chunk(job, rows), len(set(rows.tolist()) & set(finding.rows["forgeable"]))
    tested = {audited.spec.explainer.name for audited in plan.jobs.values()}
    for name in _EXPLAINERS if before and setup.model.schema.tabular else ():
        if name in tested or job.effort.expired():
            continue
        # An explainer that does not suit this model says so.
        with suppress(InputError):
            spec = setup.spec(name, chunk.model, chunk.x, chunk.target, sample.total)
            case = make_case(chunk.model, spec, chunk.x, chunk.target, rows)
            if Trial.of(chunk.case(), case).informative:
                after = count_broken(case, job.scopes, job.examples, job.effort)
                if after is not None and 2 * after["any"] <= before:
                    yield name, before / len(rows), after["any"] / len(rows)
