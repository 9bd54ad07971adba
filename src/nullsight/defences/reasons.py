"""Reasons that cannot be planted: only those that are proved to hold over a submitted row's whole budget."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nullsight.core.case import AttackSpec, Case, make_case
from nullsight.core.constraint import NOTHING_HELD
from nullsight.core.doubts import is_random
from nullsight.core.edits import EditSpace
from nullsight.core.explainer import Explainer
from nullsight.core.goals.base import GoalState
from nullsight.core.goals.displacement import Displacement, mark_top
from nullsight.core.goals.distance import Distance
from nullsight.core.ledger import Effort
from nullsight.core.models.model import Model
from nullsight.core.runner import provers
from nullsight.core.threat import Threat
from nullsight.errors import InputError, check_count
from nullsight.explainers.wrapper import Wrapper
from nullsight.request import AuditRequest, resolve_audit

# For each reason of a row that waits for its answer: enough for the first bounds of a network of 200 units.
_SERVING = Effort(proof=0.5)


def never_displaced(case: Case, goal: Displacement, effort: Effort) -> Tensor:
    """For each row, whether some prover shows that no edit in the case's space meets the goal."""
    marks = mark_top(case.state.clean, goal.k, case.model.task.towards(case.target), signed=goal.signed)
    case = replace(case, goal=goal, constraint=NOTHING_HELD, state=GoalState(case.state.clean, marks))
    proved = torch.zeros_like(case.noise_dominated)
    for prover in provers(case):
        if (left := ~proved & (case.clean_score() < 1)).any():
            proved[left] = prover.excludes(case[left], effort)
    return proved


@dataclass(frozen=True, eq=False)
class ProvedReasons(Wrapper):
    """The attributions of `inner` that are proved to keep their sign and stay in the top `k` over `space`; else 0.

    The honest row lies in the space around any forgery of it, so each reason given is one of the honest row's too.
    """

    space: EditSpace
    k: int
    signed: bool

    differentiable = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"proved-{self.inner.name}"

    def surrogate(self, x: Tensor) -> Explainer:
        return self.inner.surrogate(x)

    def approximation(self) -> Explainer:
        return self.inner.approximation()

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        case = self.case(model, x.detach(), target)
        clean, kept = case.state.clean, torch.zeros_like(case.state.clean, dtype=torch.bool)
        ranks = clean * model.task.towards(target)[:, None] if self.signed else clean.abs()
        for place, holder in enumerate(ranks.topk(min(self.k, clean.shape[1])).indices.split(1, 1)):
            goal = Displacement(self.k, place=place, signed=self.signed)
            kept.scatter_(1, holder, never_displaced(case, goal, _SERVING)[:, None])
        return clean.where(kept, 0).view(len(x), *case.shape)

    def case(self, model: Model, x: Tensor, target: Tensor | None) -> Case:
        if self.space.box is not None and len(self.space.box.epsilon) != x[0].numel():
            raise InputError(
                f"This explainer was made for rows of {len(self.space.box.epsilon)} values, not {x[0].numel()}."
            )
        spec = AttackSpec(self.seeded, Distance(), self.space, NOTHING_HELD, len(x), 0)
        case = make_case(
            model, replace(spec, space=self.space.for_schema(model.schema)), x, target, torch.arange(len(x))
        )
        if is_random(case) or not provers(replace(case, goal=Displacement(self.k))):
            raise InputError(
                f"Nothing can be proved of {self.inner.name} on this model under this threat, so no reason could be "
                "given. Proofs need TreeSHAP on a tree ensemble, or a gradient method on a plain MLP without switches."
            )
        return case


def proved_reasons(
    explainer: Any, model: Any, reference: Any, threat: Threat | None = None, *, k: int = 4, signed: bool = False
) -> ProvedReasons:
    """An explainer to serve, which gives only reasons that an attacker within `threat` cannot have planted.

    Of a submitted row's top `k` reasons it keeps those that are proved to stay among the top k over the row's whole
    budget, and gives 0 for every other feature. An attacker can still suppress a reason. Reasons rank by magnitude or,
    if `signed`, by their contribution towards the explained class. `reference` sets budgets and baselines.
    """
    check_count("k", k)
    with resolve_audit(model, reference, AuditRequest([explainer], threat)) as setup:
        few = setup.x[:3]
        inner = setup.spec(explainer, setup.model, few, None, len(few)).explainer
        served = ProvedReasons(inner, setup.resolved.space.reversible(setup.x), k, signed, seed=inner.seed)
        served.case(setup.model, few, None)
    return served
