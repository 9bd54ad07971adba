"""`ns.audit`: the main job."""

import json
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from nullsight.attacks.ensemble import deadline_after
from nullsight.audits.conclusions import conclude
from nullsight.audits.execution import Checkpoint, run_chunks
from nullsight.audits.planning import AuditPlan, choose_explainers, schedule
from nullsight.audits.recipes import Recorder, digest, model_digest, versions
from nullsight.audits.sampling import Sample, first_look
from nullsight.audits.subject import describe_subject, label_rows
from nullsight.audits.tally import Tally
from nullsight.audits.yardstick import linear_yardstick
from nullsight.explainers.foreign.blackbox import BlackBox
from nullsight.goals.base import Goal
from nullsight.reports.attributions import AttributionReport
from nullsight.reports.terminal import progress_bar
from nullsight.threats.threat import Threat
from nullsight.verifier.case import SCOPES, check_scope, check_seed, open_scenario

_DEFAULTS = "No explainer was named, so the usual ones were tested, with baselines from the reference data."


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
    rows: int | str | None = None,
    scopes: Sequence[str] = SCOPES,
    sweep: bool = True,
    fixes: bool = True,
    time_budget: float | None = None,
    executor: Executor | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    progress: bool = True,
) -> AttributionReport:
    """Find out whether the explanations of `model` on `inputs` can be forged. Nothing else is required.

    explainers: explainer objects (nullsight's, Captum's, shap's or lime's) or short names such as "ig".
    threat: taken literally. Without one it is inferred from the data, and `epsilon` and `frozen` amend that.
    target: the class to explain, one for each row, or for a graph (nodes, class). Unset, the predicted class.
    reference: typical data, for standard deviations, baselines and fixes. Unset, the inputs.
    rows: how many rows to sample, or "all". Unset: 1,000 of a table, 100 small images, 10 photos or nodes.
    sweep, fixes: whether to try other budgets too, and the fixes for what is forged.
    checkpoint: a folder that keeps finished work; with `resume`, an interrupted audit goes on from it.
    """
    check_seed(seed)
    scopes = [scopes] if isinstance(scopes, str) else list(scopes)
    for scope in scopes or [""]:
        check_scope(scope)
    deadline = deadline_after(time_budget)
    looks = first_look(inputs, seed), threat, first_look(reference, seed)
    with open_scenario(model, *looks, epsilon=epsilon, frozen=frozen) as scenario:
        chosen = choose_explainers(scenario, explainers, seed)
        slow = any(isinstance(getattr(each, "inner", each), BlackBox) for each in chosen)
        sample = Sample.draw(scenario, inputs, target, rows, seed, slow=slow)
        goal = scenario.default_goal() if goal is None else goal
        plan = schedule(sample, chosen, goal, scopes, sweep=sweep, seed=seed, deadline=deadline)
        recorder = Recorder(scenario.network.module, scenario.names)
        recipes = {
            "goal": recorder.record(goal),
            "explainers": {label: recorder.record(task.explainer) for label, task in plan.tasks.items()},
        }
        hashes = {
            "model": model_digest(scenario.network.module),
            "data": digest(sample.contents()),
            "reference": digest([scenario.reference]),
        }
        kept = (
            None
            if checkpoint is None
            else Checkpoint(Path(checkpoint), hashes | _stamp(plan, recipes), plan.probes, resume=resume)
        )

        tallies = {task: {scope: Tally(task.budgets) for scope in task.scopes} for task in plan.tasks.values()}
        with progress_bar(len(sample.indices) * len(tallies), shown=progress) as advance:
            for chunk, outcomes in run_chunks(plan.chunks(), plan.kernel, plan.examples, executor, kept):
                for scope, outcome in outcomes.items():
                    tallies[chunk.task][scope].add(outcome)
                advance(len(chunk.indices))
            findings = [
                finding
                for label, task in plan.tasks.items()
                for finding in conclude(label, task, tallies[task], plan, fixes=fixes)
            ]
        notes, yardstick = list(plan.notes), None
        if any(tally.cut_short for each in tallies.values() for tally in each.values()):
            notes.append("The time budget ran out, so shares are lower bounds and unfinished rows are inconclusive.")
        elif plan.per_feature:
            yardstick = linear_yardstick(sample.chunk(plan.shared, sample.indices[:1000]), scenario.reference)
        provenance = {"seed": int(seed), **versions(), "device": str(scenario.x.device), "dtype": str(scenario.x.dtype)}
        return AttributionReport(
            findings,
            scenario.resolved.threat,
            goal.describe(),
            [*scenario.resolved.choices, *[_DEFAULTS] * (explainers is None)],
            notes,
            describe_subject(scenario, sample, threat, epsilon) | {"row_labels": label_rows(inputs, findings)},
            yardstick,
            provenance | {f"{name}_hash": value for name, value in hashes.items()},
            recipes,
            recorder.arrays,
        )


def _stamp(plan: AuditPlan, recipes: dict[str, Any]) -> dict[str, str]:
    """Everything but the model and the data that a chunk's result depends on."""
    sample, task = plan.sample, plan.shared
    options = [
        recipes,
        task.goal.describe(),
        sample.scenario.resolved.threat.settings(),
        sample.indices,
        sample.classes,
        task.seed,
        task.scopes,
        task.budgets,
    ]
    return {"options": digest(options), "versions": json.dumps(versions()), "device": sample.scenario.x.device.type}
