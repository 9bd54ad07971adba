"""`ns.crosscheck`: whether an explanation understates what the model does with a column."""

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from nullsight.audits.crosscheck.files import check_vendor_files, match_files, read_population
from nullsight.audits.crosscheck.models import Depth, UnmeasurableError, check_model
from nullsight.audits.subject import name_of
from nullsight.core.goals.base import Goal
from nullsight.core.models.model import Model
from nullsight.core.models.opening import adapt
from nullsight.core.models.task import Task
from nullsight.core.sources import open_source
from nullsight.core.threat import Threat
from nullsight.defences.fingerprints import data_digest, model_digest, versions
from nullsight.defences.recipes import Recorder, rebuild
from nullsight.errors import InputError, listed
from nullsight.explainers.adopted.blackbox import is_slow
from nullsight.explainers.registry import default_names
from nullsight.reports.crosscheck import CrosscheckReport
from nullsight.reports.verification import Checks
from nullsight.request import AuditRequest, resolve_audit

# More rows narrow no interval that matters. A slow explainer gets fewer.
_IMITATED, _EXPLAINED, _SLOWLY_EXPLAINED = 20_000, 4000, 300
_ORDERS, _EVALUATIONS = 64, 2_000_000


def crosscheck(
    model: Any,
    population: Any,
    explainer: Any = None,
    *,
    outputs: Any = None,
    attributions: Any = None,
    goal: Goal | None = None,
    target: Any = None,
    seed: int = 0,
) -> CrosscheckReport:
    """Find the columns whose part an explanation understates, on a population that you trust.

    Args:
        model: Anything that an audit of a table takes, or None to check only `outputs` and `attributions`.
        population: At least 200 real rows, drawn at random from all that the model decides on.
        explainer: Anything that `audit` takes. Unset, the usual one for the model.
        outputs: Without a model, its probability, score or prediction for each row.
        attributions: Without a model, the claimed ones: a table with the population's columns, matched by name.
        goal: `ReasonCodes`, for its groups, its number of reasons and its adverse class. Unset, four reasons for
            either decision.
        target: Of more than two classes, the one whose explanation is checked. Unset, the commonest.
        seed: The same seed gives the same report.
    """
    if (
        (model is None) != (outputs is not None)
        or (model is None) != (attributions is not None)
        or (model is None and explainer is not None)
    ):
        raise InputError("Pass either a model, with its explainer, or None with both outputs= and attributions=.")
    if isinstance(population, str | Path):
        raise InputError("The population is a path; expected a table. Read it with ns.read_table, or use the command.")
    population, described = open_source(population), None if model is None else adapt(model)
    provenance = {"date": datetime.date.today().isoformat(), "seed": int(seed), **versions()}
    subject: dict[str, Any]
    try:
        if described is None:
            with read_population(population) as (schema, x):
                outputs, attributions = match_files(population, schema, outputs, attributions)
                result = check_vendor_files(schema, x, outputs, attributions, goal, rows=_IMITATED, seed=seed)
                recorder, name, subject = (
                    Recorder(Model(nn.Identity(), schema, Task(1))),
                    "the claimed attributions",
                    {"model": None},
                )
                recipes = {"outputs": recorder.record(outputs), "attributions": recorder.record(attributions)}
        else:
            request = AuditRequest([] if explainer is None else [explainer], Threat(0), goal, None, seed)
            with resolve_audit(described, population, request) as setup:
                schema, x, recorder = setup.model.schema, setup.x, Recorder(setup.model)
                if not schema.tabular:
                    raise UnmeasurableError(f"the inputs are {schema.things}, and it takes a table")
                ready = setup.spec(
                    default_names(setup.model, x)[0] if explainer is None else explainer, setup.model, x, None, len(x)
                ).explainer
                rows = _SLOWLY_EXPLAINED if is_slow(ready) or ready.random else _EXPLAINED
                depth = Depth(
                    _IMITATED, rows, _ORDERS, _EVALUATIONS // (1 if setup.model.white_box else 4), suspects_only=False
                )
                result, name, goal = check_model(setup, ready, depth, target), ready.name, goal and setup.goal
                task = setup.model.task
                subject = {
                    "model": name_of(described),
                    "task": task.kind,
                    "cutoff": task.cutoff,
                    "class_names": task.class_names,
                }
                recipes = {"explainer": recorder.record(ready), "target": recorder.record(target)}
                provenance["model_hash"] = model_digest(described, setup.model)
    except UnmeasurableError as error:
        raise InputError(f"Nothing can be checked: {error}.") from error
    recipes["goal"], provenance["data_hash"] = recorder.record(goal), data_digest(schema, [x])
    return CrosscheckReport(
        name, result, subject | {"data": None, "total": len(x)}, provenance, recipes, recorder.arrays
    )


def check_crosscheck(
    checks: Checks, report: CrosscheckReport, model: Any, *, inputs: Any, explainers: Sequence[Any], **unused: Any
) -> None:
    """For `verify`: make the same checks again, and compare."""
    subject, recipes = report.subject, dict(report.recipes)
    if inputs is None or (model is None) != (subject["model"] is None):
        needs = "no model" if subject["model"] is None else "the model"
        raise InputError(f"A crosscheck is verified by making it again. Pass its population as inputs=, and {needs}.")
    if explainers:
        recipes["explainer"] = None
    try:
        arguments = {name: rebuild(recipe, report.arrays) for name, recipe in recipes.items()}
    except InputError as error:
        raise InputError(f"The crosscheck cannot be made again: {error}. Pass its explainer.") from error
    arguments |= {"explainer": explainers[0]} if explainers else {}
    stated = (
        adapt(model, task=subject["task"], cutoff=subject["cutoff"], class_names=subject["class_names"])
        if model is not None
        else None
    )
    again = crosscheck(stated, inputs, **arguments, seed=report.provenance["seed"])
    checks.same_model = again.provenance.get("model_hash") == report.provenance.get("model_hash")
    if again.provenance["data_hash"] != report.provenance["data_hash"]:
        checks.problems.append("the rows are not the checked ones")
    if again.understated != report.understated:
        checks.problems.append(f"the understated columns are {listed(again.understated) or 'none'}")
    old, new = (checked.frame().select_dtypes("number") for checked in (report, again))
    # Another machine rounds a little differently, which moves an imitation's splits.
    if not old.index.equals(new.index) or not np.allclose(
        old, new, rtol=0.05, atol=0.05 * report.result.scale, equal_nan=True
    ):
        checks.problems.append("its figures are not those that the checks give")
