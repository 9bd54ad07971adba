"""Describing, for a report, what was audited."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from torch import nn

from nullsight.audits.planning import AuditPlan, can_check_plausibility
from nullsight.core.instances import instances_of
from nullsight.explainers.registry import describe_baseline
from nullsight.files.images import ImageFiles
from nullsight.reports.wording.commands import spell
from nullsight.request import SCOPES


def describe_subject(plan: AuditPlan, described: nn.Module, inputs: Any, explainers: Sequence[Any]) -> dict[str, Any]:
    sample, setup = plan.sample, plan.sample.setup
    model, task, resolved = setup.model, setup.model.task, setup.resolved
    box, named = resolved.space.box, [isinstance(explainer, str) for explainer in explainers] or [True] * len(plan.jobs)
    default = setup.default_constraint
    in_spreads = model.schema.tabular and resolved.unit == "std" and resolved.budget > 0
    return model.schema.stored() | {
        "things": instances_of(model).things,
        "model": name_of(described),
        "data": None,
        "audited": len(sample.indices),
        "total": sample.total,
        "complete": sample.complete,
        "rows_named": isinstance(plan.coverage.rows, list),
        "columns": setup.x[0].numel(),
        "movable": 0 if box is None else int(box.movable.sum()),
        "every_column": any(job.spec.explainer.reads_every_column for job in plan.jobs.values()),
        "budget": resolved.budget,
        "budget_unit": resolved.unit,
        "spread": (resolved.threat.epsilon / resolved.budget).tolist() if in_spreads else None,
        "interactions": list(map(list, model.schema.interactions)),
        "heavy_tails": list(resolved.heavy_tails),
        "graph": model.schema.things == "graphs",
        "per_graph": not model.batched,
        "task": task.kind,
        "link": task.link,
        "cutoff": task.cutoff,
        "boundary": task.boundary,
        "regressor": task.regressor,
        "class_names": None if task.class_names is None else list(task.class_names),
        "target": None
        if sample.classes is None
        else sample.classes[: 1 if len(sample.classes.unique()) == 1 else None].tolist(),
        "scopes": {label: list(job.scopes) for label, job in plan.jobs.items()},
        "baselines": {
            label: describe_baseline(job.spec.explainer, model.schema, chosen=chosen)
            for (label, job), chosen in zip(plan.jobs.items(), named, strict=True)
        },
        "request": describe_request(plan),
        "default_constraint": [default.keep, default.tolerance, list(default.shares)],
        "plausibility": can_check_plausibility(plan),
        "more_fixes": plan.coverage.fixes != "all" and model.schema.tabular,
        **label_rows(inputs, sorted(sample.indices.tolist())),
    }


def describe_request(plan: AuditPlan) -> dict[str, Any]:
    """What was asked of `audit`, as code: its `options`, each of the `explainers`, and the fields of a threat that was
    `stated`, or else the amendments to the inferred one. `scopes` are those that were asked for."""
    request, coverage, threat = plan.sample.setup.request, plan.coverage, plan.sample.setup.request.threat
    named, several = request.explainers or list(plan.jobs), len(request.explainers) > 1
    explainers = [
        spell(explainer, f"explainers[{at}]" if several else "explainer") for at, explainer in enumerate(named)
    ]
    options = {
        "goal": request.goal,
        "target": coverage.target,
        "rows": coverage.rows,
        "scopes": None if set(coverage.scopes) == set(SCOPES) else list(coverage.scopes),
        "seed": request.seed or None,
    }
    spelled = {"explainers": f"[{', '.join(explainers)}]"} if request.explainers else {}
    spelled |= {} if request.reference is None else {"reference": "reference"}
    if isinstance(coverage.rows, list):
        spelled["rows"] = spell(options.pop("rows"), "report.frame().position.unique()")
    edits = request.amendments
    if threat is not None:
        edits = {
            option.name: value
            for option in fields(threat)
            if (value := getattr(threat, option.name)) is not option.default
        }
    return {
        "options": spelled | {name: spell(value, name) for name, value in options.items() if value is not None},
        "explainers": dict(zip(plan.jobs, explainers, strict=True)),
        "scopes": list(coverage.scopes),
        "stated": threat is not None,
        "threat": {name: spell(value, f"report.threat.{name}") for name, value in edits.items() if value is not None},
    }


def name_of(described: nn.Module) -> str:
    subject = getattr(described, "original", None)
    while subject is None or (type(subject).__module__.startswith("nullsight.") and hasattr(subject, "body")):
        subject = described if subject is None else subject.body
    if hasattr(subject, "steps"):
        return f"{type(subject.steps[-1][1]).__name__} in a pipeline"
    return str(getattr(subject, "__name__", type(subject).__name__))


def label_rows(inputs: Any, rows: list[int]) -> dict[str, Any]:
    """What the user calls each audited row, where that is not its position: a DataFrame's index, or a file's name."""
    labels, kinds = list[Any](rows), list[str]()
    if isinstance(inputs, ImageFiles):
        labels = [inputs.paths[row].name for row in rows]
    elif hasattr(inputs, "iloc"):
        from nullsight.files.labels import stored_labels

        labels, kinds = stored_labels(inputs.index[rows])
    unlike = {str(row): label for row, label in zip(rows, labels, strict=True) if row != label}
    return {"row_labels": unlike, "label_kinds": kinds}
