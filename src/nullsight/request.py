"""The user's model, rows and threat, checked and resolved once for a whole job."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.case import AttackSpec, Case, make_case
from nullsight.core.constraint import OutputConstraint, choose_constraint
from nullsight.core.explainer import Explainer, suited, tables_of
from nullsight.core.goals.base import Goal
from nullsight.core.goals.reasons import ReasonCodes
from nullsight.core.goals.region import Region
from nullsight.core.goals.topk import TopK
from nullsight.core.instances import instances_of
from nullsight.core.kinds import KindRules, find_trends
from nullsight.core.models.model import Model, predict, rows_per_pass
from nullsight.core.models.opening import open_model
from nullsight.core.models.targets import as_target
from nullsight.core.resolve import ResolvedThreat, ThreatRequest, resolve
from nullsight.core.sources import open_source
from nullsight.core.threat import Threat
from nullsight.errors import InputError, check_unambiguous
from nullsight.explainers.adopted.blackbox import is_slow, prepared
from nullsight.explainers.adopted.libraries import adopt
from nullsight.explainers.registry import named_explainer

SCOPES = ("symmetry", "any")
# The options of a job that amend the inferred threat.
AMENDMENTS = ("epsilon", "frozen", "switches", "edits", "keep", "tolerance")


@dataclass(frozen=True)
class AuditRequest:
    """What the user asked for. `explainers` are objects or short names; `amendments` apply to an inferred threat.

    A threat that is `replayed` from a report was checked before, and `every_column` was audited there or not.
    """

    explainers: Sequence[Any] = ()
    threat: Threat | None = None
    goal: Goal | None = None
    reference: Any = None
    seed: int = 0
    amendments: Mapping[str, Any] = field(default_factory=dict)
    replayed: bool = False
    every_column: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.seed, int | np.integer) or self.seed < 0:
            raise InputError(f"seed is {self.seed!r}; expected a whole number that is not negative.")
        if self.goal is not None and not isinstance(self.goal, Goal):
            raise InputError(
                f"The goal is {self.goal!r}; expected one such as ns.TopK(5), ns.Distance() or ns.Hide(['age'])."
            )


@dataclass(frozen=True, eq=False)
class ResolvedAudit:
    """`x` has all the user's rows, as a batch. `threat_request` is what `resolved` was made from.

    `given` are the model and the inputs as the user passed them.
    """

    model: Model
    x: Tensor
    goal: Goal
    threat_request: ThreatRequest
    resolved: ResolvedThreat
    constraint: OutputConstraint
    default_constraint: OutputConstraint
    request: AuditRequest
    given: tuple[Any, Any]

    @property
    def seed(self) -> int:
        return int(self.request.seed)

    @property
    def reference(self) -> Tensor:
        return self.resolved.reference

    def explainer(self, given: Any) -> Explainer:
        """The explainer that a short name, or anybody's object, stands for."""
        if isinstance(given, str):
            return named_explainer(given, self.model, self.reference, self.seed)
        return suited(adopt(given), self.model)

    def classes(self, model: Model, target: Any, total: int) -> Tensor | None:
        """The class to explain for each of `total` rows; None for the predicted one."""
        if target is not None and self.goal.concerns is not None and not self.request.replayed:
            raise InputError("The goal explains its adverse class, so no target can be passed beside it.")
        if target is None and (target := self.goal.concerns) is not None:
            check_unambiguous("adverse", target, model.task.class_names, "class")
        return None if target is None else as_target(model, target, total)

    def spec(self, explainer: Any, model: Model, x: Tensor, target: Tensor | None, total: int) -> AttackSpec:
        """With the explainer ready to be attacked, after trying it on the first rows of `x`."""
        classes = model.task.labels(predict(model, x[:3])) if target is None else target[:3]
        ready = prepared(self.explainer(explainer), model, x[:3], classes, self.reference)
        return AttackSpec(
            ready, self.goal, self.resolved.space, self.constraint, total, self.seed, self.resolved.locks_bind
        )

    def kind_rules(self, explainer: Explainer, classes: Tensor | None = None) -> KindRules | None:
        """What tells the kinds of this explainer's forgeries apart; None unless the inputs are a table."""
        if not self.model.schema.tabular:
            return None
        return KindRules(
            find_trends(self.model, explainer, self.reference, classes, slow=is_slow(explainer) or explainer.random),
            self.default_constraint,
        )

    def case(self, explainer: Any, target: Any = None) -> Case:
        """The case of all the user's rows."""
        return self.case_of(explainer, *instances_of(self.model).pick(target))

    def case_of(self, explainer: Any, model: Model, target: Any) -> Case:
        """The same for a `model` whose node, if it needs one, is picked."""
        classes, total = self.classes(model, target, len(self.x)), len(self.x)
        spec = self.spec(explainer, model, self.x, classes, total)
        return make_case(model, spec, self.x, classes, torch.arange(total))


@contextmanager
def resolve_audit(model: Any, inputs: Any, request: AuditRequest) -> Iterator[ResolvedAudit]:
    """Check everything that the user passed, and guard the model until the job is done."""
    objects = [adopt(given) for given in request.explainers if not isinstance(given, str)]
    reference = open_source(request.reference)
    tables = {} if reference is None else {"reference data": reference}
    tables |= {
        f"{what} of {explainer.name}": table for explainer in objects for what, table in tables_of(explainer).items()
    }
    every_column = request.every_column or any(explainer.reads_every_column for explainer in objects)
    stated_keep = getattr(request.threat, "keep", None) or request.amendments.get("keep")
    keep = stated_keep or getattr(request.goal, "keep", None)
    classifies = keep in ("probabilities", "label")
    with open_model(model, inputs, tables, every_column=every_column, classifies=classifies) as (opened, x):
        schema = opened.schema
        unread = set(map(str, getattr(inputs, "columns", ()))) - set(schema.names or ())
        asked = _without(request, unread) if unread and schema.names else request
        goal = asked.goal or (Region() if schema.things == "images" else TopK(1))
        if opened.task.regressor and isinstance(goal, ReasonCodes):
            if goal.adverse not in (1, None):
                raise InputError("A regressor has no adverse class: its reasons are what raises the prediction.")
            goal, keep = replace(goal, adverse=None), stated_keep
        others = None if reference is None else schema.encode(reference, "reference data")
        threat_request = ThreatRequest(opened, x, others, asked.threat, asked.amendments, request.replayed)
        resolved = resolve(threat_request)
        typical = resolved.reference[:: max(1, len(resolved.reference) // min(1000, rows_per_pass(x)))]
        logits = predict(opened, typical if typical.shape[1:] == x.shape[1:] else x).reshape(-1, opened.task.outputs)
        box = resolved.space.box
        # A regressor with gradients is held tightly even on a grid, as its units give no other scale.
        jumps = not opened.gradients or box is None or (bool(box.gridded.any()) and not opened.task.regressor)
        choose = partial(
            choose_constraint, task=opened.task, logits=logits, coarse=jumps, usual=resolved.space.usual_tolerance
        )
        keep, tolerance, choices = choose(keep, resolved.threat.tolerance)
        default = OutputConstraint.of(*choose(None, None)[:2], opened.task)
        threat = replace(resolved.threat, keep=keep, tolerance=tolerance)
        resolved = replace(resolved, threat=threat, choices=(*resolved.choices, *choices))
        yield ResolvedAudit(
            opened,
            x,
            goal,
            threat_request,
            resolved,
            OutputConstraint.of(keep, tolerance, opened.task),
            default,
            request,
            (model, inputs),
        )


def _without(request: AuditRequest, unread: set[str]) -> AuditRequest:
    """The request without the names of columns that the model does not read, so that one can serve several models."""

    def read(named: Any) -> Any:
        if isinstance(named, Mapping):
            return {name: change for name, change in named.items() if name not in unread}
        return [name for name in named if name not in unread] if isinstance(named, list | tuple) else named

    threat, goal = request.threat, request.goal
    if isinstance(threat, Threat):
        threat = replace(threat, epsilon=read(threat.epsilon), frozen=read(threat.frozen))
    if isinstance(goal, ReasonCodes) and goal.groups:
        goal = replace(goal, groups={name: kept for name, group in goal.groups.items() if len(kept := read(group))})
    amendments = {name: read(value) for name, value in request.amendments.items()}
    return replace(request, threat=threat, goal=goal, amendments=amendments)


def check_scope(scope: str) -> None:
    if scope not in SCOPES:
        raise InputError(f"scope is {scope!r}; expected 'symmetry' or 'any'.")


def as_explainers(given: Any) -> list[Any]:
    """One explainer or several as a list, which is empty for the usual ones."""
    explainers = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if given is not None and not explainers:
        raise InputError("explainers is empty. Pass at least one, or leave it unset for the defaults.")
    return explainers
