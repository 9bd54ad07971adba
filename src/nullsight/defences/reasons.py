"""Reasons that cannot be planted: only those that are proved to hold wherever a submitted row can have come from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from nullsight.core.case import AttackSpec, Case, make_case
from nullsight.core.constraint import NOTHING_HELD
from nullsight.core.doubts import is_random
from nullsight.core.edits import EditSpace
from nullsight.core.explainer import Explainer
from nullsight.core.goals.base import Goal, GoalState
from nullsight.core.goals.displacement import Displacement, mark_top
from nullsight.core.goals.partial import Overtaken
from nullsight.core.goals.reasons import ReasonCodes
from nullsight.core.goals.topk import TopK
from nullsight.core.ledger import Effort
from nullsight.core.models.guard import guarded
from nullsight.core.models.model import Model, predict
from nullsight.core.models.opening import open_model
from nullsight.core.models.targets import as_target
from nullsight.core.runner import provers
from nullsight.core.schema import attribution_names, schema_class
from nullsight.core.threat import Threat
from nullsight.defences.fingerprints import model_digest
from nullsight.defences.recipes import Recorder, rebuild
from nullsight.defences.records import read_records, ready_for_anything
from nullsight.defences.storage import write_defence
from nullsight.defences.wrappers import Hardened
from nullsight.errors import InputError
from nullsight.explainers.adopted.blackbox import prepared
from nullsight.explainers.adopted.libraries import adopt
from nullsight.registry import all_families, families, first
from nullsight.request import AuditRequest, ResolvedAudit, resolve_audit

# For each reason of a row that waits for its answer: enough for the first bounds of a network of 200 units.
_SERVING = Effort(proof=0.5, brief=True)


def never_meets(case: Case, effort: Effort) -> Tensor:
    """For each row, whether some prover shows that no edit in the case's space meets its goal."""
    proved = torch.zeros_like(case.noise_dominated)
    for prover in provers(case):
        if (left := ~proved & (case.clean_score() < 1)).any():
            proved[left] = prover.excludes(case[left], effort)
    return proved


def never_displaced(case: Case, goal: Displacement, effort: Effort) -> Tensor:
    marks = mark_top(case.state.clean, goal.k, case.model.task.towards(case.target), signed=goal.signed)
    return never_meets(
        replace(case, goal=goal, constraint=NOTHING_HELD, state=GoalState(case.state.clean, marks)), effort
    )


def proved_in_letter(case: Case) -> Tensor:
    """The mask of the reasons in each row's letter that stay in it over the case's whole space."""
    letter, state = case.goal, case.state
    assert isinstance(letter, ReasonCodes)
    listed = letter.listed(state, state.clean)
    proved = torch.zeros_like(listed)
    ranges = first(prover.ranges(case, False) for prover in provers(case) if not case.model.gradients)
    if ranges is not None:
        rising = letter.signs(state) > 0
        least, most = (letter.contributions(state, one.where(rising, other)) for one, other in (ranges, ranges[::-1]))
        # A reason stays if fewer than k others can reach it. It counts itself here.
        proved = listed & (least > 0) & ((most[:, None] >= least[..., None]).sum(2) <= letter.k)
    rows, reasons = (listed & ~proved).nonzero().T
    if len(rows):
        single = replace(state[rows], counted=functional.one_hot(reasons, listed.shape[1]).bool())
        one_by_one = replace(case[rows], goal=Overtaken(letter.k, margin=0, groups=letter.groups), state=single)
        proved[rows, reasons] = never_meets(one_by_one, _SERVING)
    return proved


class Reason(NamedTuple):
    """One reason of a letter, and whether it is `proved` that no allowed edit can have planted it."""

    name: str
    proved: bool


@dataclass(frozen=True, eq=False)
class ProvedReasons(Hardened):
    """The reasons that are proved to be given for every row from which the submitted one can have been reached.

    Called as an explainer, it gives their attributions, and 0 for all others. Its methods may be called from several
    threads, which take turns.
    """

    space: EditSpace
    goal: ReasonCodes | TopK
    # The model that letters are for, as it was opened.
    _model: Model | None = field(default=None, repr=False)

    method = "proved"
    differentiable = False

    def letter(self, row: Any) -> list[str]:
        """The proved reasons of one row, in order. It may be a dict, a Series, or a frame with that row alone.

        The list may be empty. So it is for a row that does not get the goal's adverse decision.
        """
        return [reason.name for reason in self.marked_letter(row) if reason.proved]

    def marked_letter(self, row: Any) -> list[Reason]:
        """The ordinary letter of one row, in order, with each reason's `name` and whether it is `proved`.

        It is empty only for a row that does not get the goal's adverse decision.
        """
        if len(letters := self.marked_letters(row)) != 1:
            raise InputError(f"A letter is for one row, and there are {len(letters)}. Use marked_letters for a table.")
        return letters[0]

    def marked_letters(self, rows: Any) -> list[list[Reason]]:
        """`marked_letter` for each row of a table."""
        model = self._served
        x, adverse = read_records(rows, model.schema), self.goal.concerns
        with guarded(model.module):
            case = self.case(model, x, None if adverse is None else as_target(model, adverse, len(x)))
            ranks, listed = self._ranks(case)
            # A row may be declined although every reason is in its favour. The least favourable then stands in.
            own = case.goal.reason_of(case.state) == torch.arange(ranks.shape[1], device=ranks.device)
            ranks = ranks.where(own, -torch.inf)
            listed = listed.scatter(1, ranks.argmax(1, keepdim=True), True)
            listed &= model.task.gives(case.logits, case.target)[:, None]
            proved = self._proved(case).tolist()
        names = attribution_names(case.shape, model.schema.shape, model.schema.names, model.schema.interactions)
        names = (self.goal if isinstance(self.goal, ReasonCodes) else ReasonCodes()).reason_names(ranks.shape[1], names)
        order, given = ranks.topk(min(self.goal.k, ranks.shape[1])).indices.tolist(), listed.tolist()
        return [
            [Reason(names[at], proved[row][at]) for at in places if given[row][at]] for row, places in enumerate(order)
        ]

    def surrogate(self, x: Tensor) -> Explainer:
        return self.inner.surrogate(x)

    def approximation(self) -> Explainer:
        return self.inner.approximation()

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        case = self.case(model, x.detach(), target)
        kept = self._proved(case).gather(1, case.goal.reason_of(case.state))
        return case.state.clean.where(kept, 0).view(len(x), *case.shape)

    def case(self, model: Model, x: Tensor, target: Tensor | None) -> Case:
        if self.space.box is not None and len(self.space.box.epsilon) != x[0].numel():
            raise InputError(
                f"This explainer was made for rows of {len(self.space.box.epsilon)} values, not {x[0].numel()}."
            )
        goal = self.goal if isinstance(self.goal, ReasonCodes) else Displacement(self.goal.k)
        space = model.cache((self, "space"), lambda: self.space.for_schema(model.schema))
        case = make_case(
            model, AttackSpec(self.seeded, goal, space, NOTHING_HELD, len(x), 0), x, target, torch.arange(len(x))
        )
        if is_random(case) or not provers(case):
            raise InputError(
                f"Nothing can be proved of {self.inner.name} on this model under this threat, so no reason could be "
                "given. Proofs need TreeSHAP on a tree ensemble, an additive model's terms, or a gradient method on a "
                "plain MLP without switches."
            )
        return case

    def save(self, path: str | Path) -> None:
        """Write it for `ns.load_hardened`. The file holds the explainer's background, and a tree ensemble too."""
        model = self._served
        recorder, schema = Recorder(model), model.schema
        settings = {name: recorder.record(getattr(self, name)) for name in ("inner", "space", "goal")}
        settings |= {"task": recorder.record(model.task), "schema": schema.stored(), "model": _fingerprint(model)}
        tensors = recorder.arrays | (first(family.stored_model(model) for family in families()) or {})
        write_defence(path, "hardened explainer", tensors, method=self.method, settings=json.dumps(settings))

    @classmethod
    def loaded(cls, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], explainer: Any, model: Any) -> Self:
        """From what `save` wrote. The user's `explainer` is needed only if it is not one of nullsight's."""
        space, goal, task = (rebuild(settings[name], tensors) for name in ("space", "goal", "task"))
        inner = (
            rebuild(settings["inner"], tensors)
            if "class" in settings["inner"] or explainer is None
            else adopt(explainer)
        )
        kind = schema_class(settings["schema"])
        if model is None:
            schema = kind.restored(settings["schema"])
            opened = first(family.restored_model(tensors, schema, task) for family in all_families())
            return cls(inner, space, goal, opened, seed=inner.seed)
        rows = kind.stand_ins(settings["schema"], torch.zeros(1, *settings["schema"]["shape"]))
        with open_model(model, rows) as (opened, x):
            if _fingerprint(opened) != settings["model"]:
                raise InputError("These reasons were made for another model. Call ns.proved_reasons for this one.")
            inner = prepared(inner, opened, x, task.labels(predict(opened, x)), x)
        return cls(inner, space, goal, replace(opened, task=task), seed=inner.seed)

    @property
    def _served(self) -> Model:
        if self._model is None:
            raise InputError(
                "Only a tree ensemble is saved with its reasons. Pass this one as load_hardened(model=...)."
            )
        return self._model

    def _ranks(self, case: Case) -> tuple[Tensor, Tensor]:
        """What orders the reasons, and which of them are given."""
        state = case.state
        if isinstance(self.goal, ReasonCodes):
            return self.goal.contributions(state, state.clean), self.goal.listed(state, state.clean)
        return state.clean.abs(), (state.mark != 0) & (state.clean != 0)

    def _proved(self, case: Case) -> Tensor:
        if isinstance(self.goal, ReasonCodes):
            return proved_in_letter(case)
        kept = torch.zeros_like(case.state.clean, dtype=torch.bool)
        for place, holder in enumerate(
            case.state.clean.abs().topk(min(self.goal.k, kept.shape[1])).indices.split(1, 1)
        ):
            kept.scatter_(1, holder, never_displaced(case, Displacement(self.goal.k, place=place), _SERVING)[:, None])
        return kept


def _fingerprint(model: Model) -> str:
    return model_digest(model.module, model)


def proved_reasons(
    explainer: Any,
    model: Any,
    reference: Any,
    threat: Threat | None = None,
    *,
    goal: Goal | None = None,
    k: int = 4,
    signed: bool = True,
) -> ProvedReasons:
    """An explainer to serve, which gives only reasons that an attacker within `threat` cannot have planted.

    An attacker can still suppress a reason. Pass the audit's own `goal` and `report.threat`.

    Args:
        explainer: An explainer object or a short name.
        model: The model that it will explain.
        reference: Typical rows, which set budgets and baselines.
        threat: What the attacker may do. Unset, it is inferred from the data.
        goal: `ReasonCodes` or `TopK`, which says what a letter is. Unset, the next two arguments do.
        k: The most reasons in a letter.
        signed: Whether only contributions towards the predicted class are reasons. Otherwise they rank by size.
    """
    if not isinstance(goal := goal or TopK(k, signed=signed), ReasonCodes | TopK):
        raise InputError("Only ns.ReasonCodes and ns.TopK state reasons. Pass one of those as the goal.")
    with resolve_audit(model, reference, AuditRequest([explainer], threat, goal)) as setup:
        few = setup.x[:3]
        inner = setup.spec(explainer, setup.model, few, setup.classes(setup.model, None, len(few)), len(few)).explainer
        served = replace(serving(setup, inner), _model=ready_for_anything(setup))
        served.case(setup.model, few, None)
    return served


def serving(setup: ResolvedAudit, explainer: Explainer) -> ProvedReasons:
    """The proved reasons for an audit's own model, threat and goal."""
    goal: Any = setup.goal
    goal = ReasonCodes(goal.k, adverse=None) if isinstance(goal, TopK) and goal.signed else goal
    return ProvedReasons(
        explainer, setup.resolved.space.reversible(setup.reference), goal, setup.model, seed=explainer.seed
    )
