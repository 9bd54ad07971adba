"""`ns.compare`: audit several models under one threat, on the same rows."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from nullsight.audits.audit import audit
from nullsight.audits.planning import choose_explainers
from nullsight.audits.sampling import Sample, as_rows
from nullsight.core.instances import instances_of
from nullsight.core.models.model import predict
from nullsight.core.models.scoring import read_labels, score_predictions
from nullsight.core.sources import open_source
from nullsight.core.threat import Threat
from nullsight.errors import InputError, suggest
from nullsight.reports.comparison import Comparison
from nullsight.request import AMENDMENTS, AuditRequest, as_explainers, resolve_audit

# The other options of `audit` measure what a comparison does not show.
_DEFAULTS = {"sweep": False, "fixes": False}


def compare(models: Mapping[str, Any], inputs: Any, *, labels: Any = None, **options: Any) -> Comparison:
    """Audit each of the `models`, and set their accuracy beside each kind of forgery.

    Args:
        models: Two or more, by name. Each is anything that `audit` takes.
        inputs: Rows that none of them was trained on. For `ReasonCodes`, those are audited that all of them decline.
        labels: The true label of each row, to measure accuracy.
        **options: Those of `audit`, but `sweep` and `fixes` are off unless they are passed. `explainers` may be a
            dict, with those of each model under its name.
    """
    if not isinstance(models, Mapping) or len(models) < 2 or not all(isinstance(name, str) for name in models):
        raise InputError("compare needs two or more models by name, as in {'champion': old, 'challenger': new}.")
    for name in options.keys() - (known := inspect.signature(audit).parameters.keys() - {"checkpoint", "resume"}):
        raise InputError(f"compare has no option {name!r}. {suggest(name, sorted(known))}")
    given = options.pop("explainers", None)
    explainers = given if isinstance(given, Mapping) else dict.fromkeys(models, given)
    for name in explainers.keys() - models.keys():
        raise InputError(f"explainers names {name!r}, which is not one of the models. {suggest(name, models)}")
    inputs = open_source(inputs)
    previews = {name: _preview(model, inputs, explainers.get(name), labels, options) for name, model in models.items()}
    if len({preview.outputs for preview in previews.values()}) > 1:
        kinds = "; ".join(f"{name!r} gives {preview.outputs}" for name, preview in previews.items())
        raise InputError(f"The models do not answer the same question: {kinds}.")
    options = _DEFAULTS | options | {"rows": _common_rows(list(previews.values()))}
    options |= _common_constraint([preview.threat for preview in previews.values()], options.get("threat"))
    reports = {name: audit(model, inputs, explainers=explainers.get(name), **options) for name, model in models.items()}
    return Comparison(reports, {name: preview.scores for name, preview in previews.items()})


@dataclass(frozen=True)
class _Preview:
    """What an audit of one model alone would do: hold it to this `threat`, and take `count` of the `eligible` rows."""

    outputs: str
    threat: Threat
    eligible: list[int]
    count: int
    total: int
    scores: dict[str, float]


def _preview(model: Any, inputs: Any, explainers: Any, labels: Any, options: Mapping[str, Any]) -> _Preview:
    listed, amendments = as_explainers(explainers), {name: options.get(name) for name in AMENDMENTS}
    stated = (options.get(name) for name in ("threat", "goal", "reference"))
    with resolve_audit(model, inputs, AuditRequest(listed, *stated, options.get("seed", 0), amendments)) as setup:  # type: ignore[call-arg, arg-type]
        if instances_of(setup.model).count is not None:
            raise InputError("Models of a graph's nodes cannot be compared. Audit each with the same seed.")
        task, rows = setup.model.task, as_rows(options.get("rows"))
        draw = partial(Sample.draw, setup, inputs, options.get("target"), slow=choose_explainers(setup, listed)[1])
        eligible = draw(rows if isinstance(rows, list) else "all").indices.tolist()
        truth = None if labels is None else read_labels(task, labels, len(setup.x))
        return _Preview(
            f"{task.outputs} amount(s)" if task.regressor else f"{task.classes} classes",
            setup.resolved.threat,
            eligible,
            len(draw(rows).indices),
            len(setup.x),
            {} if truth is None else score_predictions(task, predict(setup.model, setup.x), truth),
        )


def _common_rows(previews: Sequence[_Preview]) -> int | list[int]:
    """A number, if any row may be drawn, since `verify` can then repeat the draw."""
    common, count = (
        set.intersection(*(set(preview.eligible) for preview in previews)),
        min(preview.count for preview in previews),
    )
    if not common:
        raise InputError("No row gets the adverse decision from all of the models, so there are no letters to compare.")
    return count if len(common) == previews[0].total else [row for row in previews[0].eligible if row in common][:count]


def _common_constraint(threats: Sequence[Threat], stated: Threat | None) -> dict[str, Any]:
    """Options that hold every model's output as loosely as the default holds any of them."""
    held = [(threat.keep == "probabilities", np.max(threat.tolerance or 0)) for threat in threats]
    if len(set(held)) == 1:
        return {}
    loosest = threats[held.index(max(held))]
    constraint: dict[str, Any] = {"keep": loosest.keep, "tolerance": loosest.tolerance}
    return constraint if stated is None else {"threat": replace(stated, **constraint)}
