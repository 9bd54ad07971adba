"""`ns.audit`: the main job."""

import datetime
import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Literal

from nullsight.audits.conclusions import Conclusion
from nullsight.audits.confirmation import Finished, confirmed
from nullsight.audits.execution import Checkpoint, run_chunks, worker_pool
from nullsight.audits.planning import AuditPlan, Coverage, plan_audit
from nullsight.audits.sampling import first_look
from nullsight.audits.subject import describe_subject
from nullsight.audits.tally import Tally
from nullsight.core.goals.base import Goal
from nullsight.core.ledger import deadline_after
from nullsight.core.models.opening import adapt
from nullsight.core.notices import showing_notices
from nullsight.core.sources import open_source
from nullsight.core.threat import Keep, Threat
from nullsight.defences.fingerprints import data_digest, model_digest, versions
from nullsight.defences.recipes import Recorder, digest
from nullsight.reports.attribution_report import AttributionReport
from nullsight.reports.terminal import progress_bar
from nullsight.request import AMENDMENTS, SCOPES, AuditRequest, as_explainers, resolve_audit

_DEFAULTS = "No explainer was named, so the usual ones were tested."


def audit(
    model: Any,
    inputs: Any,
    *,
    explainers: Any = None,
    threat: Threat | None = None,
    goal: Goal | None = None,
    target: Any = None,
    reference: Any = None,
    seed: int = 0,
    epsilon: Any = None,
    frozen: Any = None,
    switches: int | None = None,
    edits: int | None = None,
    keep: Keep | None = None,
    tolerance: float | Sequence[float] | None = None,
    rows: int | str | Sequence[int] | None = None,
    scopes: Sequence[str] = SCOPES,
    sweep: bool = True,
    fixes: bool | Literal["all"] = True,
    time_budget: float | None = None,
    workers: int = 1,
    executor: Executor | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    progress: bool = True,
) -> AttributionReport:
    """Find out whether the explanations of `model` on `inputs` can be forged. Nothing else is required.

    Args:
        model: A torch module, a fitted estimator or pipeline, a booster, or a function of a table.
        inputs: A table (pandas, polars, Arrow, sparse), a tensor or array with rows first, or a `Dataset` or
            `DataLoader`.
        explainers: Explainer objects (nullsight's, Captum's, shap's or lime's) or short names such as `"ig"`. Unset,
            the usual ones for the model.
        threat: What the attacker may do. Without one it is inferred from the data.
        goal: What counts as forged. Unset, replacing the top reason or, for images, `Region()`.
        target: The class to explain, one for each row, or for a graph `(nodes, class)`. Unset, the predicted class.
        reference: Typical data, such as the training set, for budgets, baselines and fixes. Unset, the inputs.
        seed: The same seed gives the same report on the same device, without a time budget.
        epsilon: Amends the inferred threat, as do the five options after it. A dict names the columns that may change,
            as in `{"income": ns.Percent(10)}`. See `Threat`.
        frozen: Columns that may not change.
        switches: How many categories or blanks of a row may be switched.
        edits: How many columns of a row may change at all.
        keep: What must stay as it is: `"logits"`, `"probabilities"`, or `"label"` for the decision alone.
        tolerance: How far what is kept may move.
        rows: How many rows to sample, `"all"`, or a list of positions. Unset: 1,000 of a table, 100 small images, 10
            photos or nodes.
        scopes: `"symmetry"`, `"any"` or both. Where the first has no edits, the second is audited whatever this says.
        sweep: Whether to try other budgets, for each row's `forged_at` and `safe_below`.
        fixes: Whether to measure quick remedies for what is forged; with `"all"`, a repair and other explainers too.
        time_budget: Seconds, after which searches stop at their next step.
        workers: How many processes share the search; -1 for one on every core. The report is the same.
        executor: In place of `workers`, takes the work, in chunks whose results do not depend on the workers.
        checkpoint: A folder that keeps finished work.
        resume: Whether an interrupted audit goes on from the checkpoint.
        progress: Whether to show progress.
    """
    listed = as_explainers(explainers)
    amendments = dict(zip(AMENDMENTS, (epsilon, frozen, switches, edits, keep, tolerance), strict=True))
    coverage = Coverage(target, rows, scopes, sweep, fixes, deadline_after(time_budget))
    inputs, reference = open_source(inputs, lazy=True), open_source(reference, lazy=True)
    request = AuditRequest(listed, threat, goal, first_look(reference, seed), seed, amendments)
    described = adapt(model)
    with (
        showing_notices(progress),
        worker_pool(workers, executor, described) as executor,
        resolve_audit(described, first_look(inputs, seed), request) as setup,
    ):
        plan = plan_audit(setup, inputs, listed, coverage)
        recorder = Recorder(setup.model)
        recipes = {
            "goal": recorder.record(setup.goal),
            "explainers": {label: recorder.record(job.spec.explainer) for label, job in plan.jobs.items()},
        }
        hashes = {
            "model": model_digest(described, setup.model),
            "data": data_digest(setup.model.schema, plan.sample.contents()),
            "reference": digest([setup.reference]),
        }
        kept = checkpoint and Checkpoint(Path(checkpoint), hashes | _stamp(plan, recipes), plan.probes, resume=resume)
        conclusion = _work_through(plan, run_chunks(plan.chunks(), executor, kept or None), progress)
        place = {"device": str(setup.x.device), "dtype": str(setup.x.dtype)}
        provenance = {"date": datetime.date.today().isoformat(), "seed": int(seed), **versions(), **place}
        return AttributionReport(
            conclusion.findings,
            setup.resolved.threat,
            setup.goal.describe(),
            [*setup.resolved.choices, *[_DEFAULTS] * (explainers is None)],
            [*plan.notes, *conclusion.notes],
            describe_subject(plan, described, inputs, listed),
            provenance | {f"{name}_hash": value for name, value in hashes.items()},
            recipes,
            recorder.arrays,
            rigging=conclusion.rigging,
        )


def _work_through(plan: AuditPlan, finished: Iterable[Finished], progress: bool) -> Conclusion:
    tallies = {job: {scope: Tally() for scope in job.scopes} for job in plan.jobs.values()}
    with progress_bar(len(plan.sample.indices) * len(tallies), shown=progress) as advance:

        def counted() -> Iterator[Finished]:
            for chunk, outcomes in finished:
                advance(len(chunk.indices))
                yield chunk, outcomes

        for chunk, outcomes in confirmed(counted(), plan.sample.setup):
            for scope, outcome in outcomes.items():
                tallies[chunk.job][scope].add(outcome)
        return Conclusion.of(plan, tallies)


def _stamp(plan: AuditPlan, recipes: dict[str, Any]) -> dict[str, str]:
    """Everything but the model and the data that a chunk's result depends on."""
    setup, sample, task = plan.sample.setup, plan.sample, plan.sample.setup.model.task
    spec = recipes, setup.goal.describe(), setup.resolved.threat.settings(), task.kind, task.threshold
    scopes, levels = [job.scopes for job in plan.jobs.values()], list(setup.model.schema.levels.values())
    options = digest([*spec, levels, sample.indices, sample.classes, setup.seed, plan.coverage.sweep, scopes])
    return {"options": options, "versions": json.dumps(versions()), "device": setup.x.device.type}
