"""Reasons that cannot be planted: only those that are proved to hold over a submitted row's whole budget."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nullsight.attacks.runner import provers
from nullsight.edits.base import EditSpace
from nullsight.edits.box import Box
from nullsight.edits.table import TableEdits
from nullsight.errors import InputError, check_count
from nullsight.explainers.base import Explainer
from nullsight.explainers.wrapper import Wrapper
from nullsight.goals.base import GoalState
from nullsight.goals.displacement import Displacement
from nullsight.goals.distance import Distance
from nullsight.models.model import Model
from nullsight.threats.hold import Hold
from nullsight.threats.threat import Threat
from nullsight.verifier.case import Case, Question, make_case
from nullsight.verifier.ledger import Effort
from nullsight.verifier.scenario import Brief, open_scenario
from nullsight.verifier.verdicts import is_random

# A proof under it covers every edit in the budget, whatever the edit does to the output.
_NOTHING_HELD = Hold("logits", math.inf)
# For each reason of a row that waits for its answer: enough for the first bounds of a network of 200 units.
_SERVING = Effort(proof=0.5)


def never_displaced(case: Case, goal: Displacement, effort: Effort) -> Tensor:
    """For each row, whether some prover shows that no edit in the case's space meets the goal."""
    state = GoalState(case.state.clean, goal.marks(case.state.clean, case.model.task.towards(case.target)))
    case, proved = replace(case, goal=goal, hold=_NOTHING_HELD, state=state), torch.zeros_like(case.erratic)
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

    def guide(self, x: Tensor) -> Explainer:
        return self.inner.guide(x)

    def sketch(self) -> Explainer:
        return self.inner.sketch()

    def attribute(self, network: Model, x: Tensor, target: Tensor) -> Tensor:
        case = self.case(network, x.detach(), target)
        clean, kept = case.state.clean, torch.zeros_like(case.state.clean, dtype=torch.bool)
        for place in range(min(self.k, clean.shape[1])):
            goal = Displacement(self.k, place=place, signed=self.signed)
            holder = goal.marks(clean, network.task.towards(target)).abs().argmax(1, keepdim=True)
            kept.scatter_(1, holder, never_displaced(case, goal, _SERVING)[:, None])
        return clean.where(kept, 0).view(len(x), *case.shape)

    def case(self, network: Model, x: Tensor, target: Tensor | None) -> Case:
        if self.space.box is not None and len(self.space.box.epsilon) != x[0].numel():
            raise InputError(
                f"This explainer was made for rows of {len(self.space.box.epsilon)} values, not {x[0].numel()}."
            )
        question = Question(self.seeded, Distance(), self.space, _NOTHING_HELD, len(x), 0)
        case = make_case(network, question, x, target, torch.arange(len(x)))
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
    with open_scenario(model, reference, Brief([explainer], threat)) as scenario:
        few = scenario.x[:3]
        inner = scenario.question(explainer, scenario.model, few, None, len(few)).explainer
        found = ProvedReasons(inner, _reversible(scenario.resolved.space), k, signed, seed=inner.seed)
        found.case(scenario.model, few, None)
    return found


def _reversible(space: EditSpace) -> EditSpace:
    """With the way back from every edit, though the honest row may lie outside the bounds."""
    if isinstance(space, TableEdits):
        return replace(space, numbers=_reversible(space.numbers).box)  # type: ignore[arg-type]
    if not isinstance(space, Box):
        raise InputError("Proved reasons need inputs that are numbers or a table.")
    return replace(space, low=torch.full_like(space.low, -math.inf), high=torch.full_like(space.high, math.inf))
