"""Crosschecking an explainer on a model that is at hand."""

from typing import Any, NamedTuple

import numpy as np
import torch

from nullsight.audits.crosscheck.measure import (
    Claim,
    background_of,
    check_background,
    check_letters,
    check_population,
    check_real_rows,
    has_central_baseline,
)
from nullsight.audits.crosscheck.population import by_column, exact_explainer, population_values
from nullsight.audits.sampling import shuffled
from nullsight.core.explainer import Explainer, encoded, innermost
from nullsight.core.goals.base import Goal
from nullsight.core.goals.reasons import ReasonCodes
from nullsight.core.inputs import thinned
from nullsight.core.models.links import SCORES_ONLY
from nullsight.core.models.model import predict
from nullsight.core.models.task import Task
from nullsight.errors import InputError
from nullsight.explainers.adopted.blackbox import is_slow
from nullsight.reports.understatement import Crosschecked
from nullsight.request import ResolvedAudit

# With fewer rows, no figure's interval is narrow enough to show anything.
LEAST_POPULATION, _FEWEST_IN_AUDIT, _FEWEST_EXPLAINED = 200, 500, 30
# Beyond these, the checks are no longer cheap.
_WIDEST, _MOST_BACKGROUND = 100, 200
# If attributions add up to one sign this surely, the rows all lie on one side of what they are compared with.
_ONE_SIDED = 0.96
_ONE_DECISION = "the letters and the background, as every row gets the same decision; bring rows of both"
_ROUGH = "the letters and the background, as the attributions do not add up to the outputs"
_TOO_WIDE = "the importance over the population, the letters and the background, as the model is too slow to ask"
# These give slopes, which say how much a column matters only together with its spread.
_SENSITIVITIES = ("gradient", "smoothgrad", "c-lime")


class UnmeasurableError(InputError):
    """No check can be made. The message is a clause that says why."""


class Depth(NamedTuple):
    """How many rows are `imitated` and `explained`, how many `orders` of the columns a sampled SHAP value takes, and
    the most `evaluations` of the model for those. Real rows are asked about `suspects_only`, or about every column."""

    imitated: int
    explained: int
    orders: int
    evaluations: int
    suspects_only: bool


def check_model(setup: ResolvedAudit, explainer: Explainer, depth: Depth, target: Any = None) -> Crosschecked:
    """On the setup's reference rows, for an explainer that has been prepared. Raises if nothing can be checked."""
    model, task, letter = setup.model, setup.model.task, letter_of(setup.goal)
    population = setup.reference[shuffled(len(setup.reference), setup.seed)[: depth.imitated]]
    check_size(len(population))
    logits, x, unchecked = predict(model, population).double(), population[: depth.explained], []
    decided, concerned = task.labels(logits), setup.classes(model, target, 1)
    explained = int(decided.mode().values) if concerned is None else int(concerned[0])
    if task.classes == 2 and task.kind != "multi-label" and not task.regressor:
        explained = 1
    elif task.outputs > 1:
        unchecked.append(f"the explanations of other outputs than {_name(task, explained)}")
    if explainer.take(slice(1), setup.x.shape) is not explainer:
        raise UnmeasurableError(
            "the explainer has a baseline for each audited row, and so cannot explain the population"
        )
    targets = torch.full((len(population),), explained, device=x.device)
    attributions = encoded(explainer, model).explain(model, x, targets[: len(x)])
    if not model.schema.lists_columns(attributions.shape[1:]) or not attributions.isfinite().all():
        raise UnmeasurableError("the explainer does not give a finite attribution for each column")
    probable = not task.regressor and task.link not in SCORES_ONLY
    forms = [
        task.pick(logits, targets, form).cpu().numpy()
        for form in (("logit", "probability") if probable else ("logit",))
    ]
    check_varies(forms[0])
    slopes = innermost(explainer).name in _SENSITIVITIES
    if getattr(explainer, "origin", None) == "best":
        # Points below the best are each column's own part, less a constant that says nothing of the row.
        attributions = attributions - attributions.mean(0)
    claim = Claim(model.schema, population, forms, by_column(attributions, model.schema).numpy(), letter, slopes)
    checks = claim.describe()
    unchecked += filter(None, [check_real_rows(claim, checks, suspects_only=depth.suspects_only)])

    background = background_of(explainer, model)
    others = x[:0] if background is None else thinned(background, _MOST_BACKGROUND)
    rows = min(len(x), depth.evaluations // (depth.orders * (x.shape[1] + 1)) - len(others))
    rows = len(x) if exact_explainer(model, x) is not None else rows
    if rows < _FEWEST_EXPLAINED:
        return Crosschecked(checks, len(population), float(forms[0].std()), [*unchecked, _TOO_WIDE], claim.rough)
    both = population_values(
        model, torch.cat([x[:rows], others]), population, explained, orders=depth.orders, seed=setup.seed
    )
    values, own = np.split(both.numpy(), [rows])
    check_population(claim, checks, values)
    decisions = _decisions(task, decided.cpu().numpy(), explained, None if concerned is None else int(concerned[0]))
    one_sided = (
        abs(np.sign(claim.attributions.sum(1)).mean()) > _ONE_SIDED
        and len(decided.unique()) == 1
        and not task.regressor
    )
    if one_sided or claim.rough:
        unchecked.append(_ROUGH if claim.rough else _ONE_DECISION)
    elif has_central_baseline(explainer, model, population):
        unchecked.append("the letters, which rightly differ between one typical baseline and a whole population")
    else:
        check_letters(claim, checks, values, decisions)
        if len(own):
            check_background(
                claim,
                checks,
                values,
                own,
                {float(sign) for signs in decisions.values() for sign in set(signs) - {0}} or {1.0},
            )
    return Crosschecked(checks, len(population), float(forms[0].std()), unchecked, claim.rough)


def _decisions(task: Task, decided: np.ndarray, explained: int, concerned: int | None) -> dict[str, np.ndarray]:
    """For each decision whose letters are checked, the sign that speaks for it in its rows, and 0 in the others."""
    if task.regressor:
        return {"": np.ones(len(decided))}
    both = task.classes == 2 and task.kind != "multi-label" and concerned is None
    return {
        _name(task, label): (decided == label) * (1.0 if label == explained else -1.0)
        for label in ((0, 1) if both else [explained if concerned is None else concerned])
    }


def _name(task: Task, label: int) -> str:
    name = task.class_names[label] if task.class_names else str(label)
    return f"class {name}" if name.isdecimal() else f"“{name}”"


def letter_of(goal: Goal | None) -> ReasonCodes:
    return goal if isinstance(goal, ReasonCodes) else ReasonCodes(4, adverse=None)


def check_size(rows: int) -> None:
    if rows < LEAST_POPULATION:
        raise UnmeasurableError(f"the population has {rows} rows, and it takes at least {LEAST_POPULATION}")


def check_varies(outputs: np.ndarray) -> None:
    if np.ptp(outputs) <= 1e-12 * abs(outputs).max():
        raise UnmeasurableError("the output is the same for every row, so no column can be seen to matter")


def check_in_audit(setup: ResolvedAudit, explainer: Explainer, audited: int) -> Crosschecked:
    """The checks that are cheap beside an audit of so many rows."""
    slow = is_slow(explainer) or explainer.random
    explained = min(max(audited, _FEWEST_EXPLAINED), 200) if slow else 1000
    evaluations = 500_000 if setup.model.white_box else 100_000
    try:
        if setup.model.schema.width > _WIDEST:
            raise UnmeasurableError(f"the table has over {_WIDEST} columns; run ns.crosscheck")
        if len(setup.reference) < _FEWEST_IN_AUDIT:
            raise UnmeasurableError(f"the reference data has fewer than {_FEWEST_IN_AUDIT} rows")
        return check_model(setup, explainer, Depth(3000, explained, 32, evaluations, suspects_only=True))
    except InputError as error:
        return Crosschecked([], len(setup.reference), 0.0, [str(error)])
