"""`ns.attack`: forge the explanations of a batch of inputs."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.attacks.stages import inherit, search_kernel, search_level_set
from nullsight.errors import InputError, suggest
from nullsight.goals.base import Goal
from nullsight.searches.published import PUBLISHED, Published
from nullsight.symmetries.discovery import discover
from nullsight.threats.threat import Threat
from nullsight.verifier.case import Case, check_scope, open_scenario, whole_case
from nullsight.verifier.checks import drift
from nullsight.verifier.ledger import Ledger, reseeding
from nullsight.verifier.response import confirm_response
from nullsight.verifier.verdicts import is_random, obstacles, verdicts


@dataclass(frozen=True)
class AttackResult:
    """What the verifier kept. Every field has one entry for each row of x.

    inputs: the best valid input found, and x itself where there is none.
    forged: whether that input meets the goal's threshold.
    score: how far it gets; the threshold is 1.
    clean, attributions: the explanations of x and of `inputs`.
    drift: how far the output moved, in the terms of the threat's `keep`.
    sources: the attack that found it.
    reasons: why the search could not work, where it could not, and otherwise an empty string.
    """

    inputs: Tensor
    forged: Tensor
    score: Tensor
    clean: Tensor
    attributions: Tensor
    drift: Tensor
    sources: tuple[str, ...]
    reasons: tuple[str, ...]


def attack(
    model: Any,
    x: Any,
    explainer: Any,
    threat: Threat | None = None,
    goal: Goal | None = None,
    *,
    scope: str = "any",
    target: Any = None,
    reference: Any = None,
    seed: int = 0,
    method: str | Published | None = None,
    time_budget: float | None = None,
) -> AttackResult:
    """Search for inputs within `threat` of `x` that keep the output and whose explanation meets `goal`.

    The predicted class is explained unless `target` says otherwise. `method` runs one published attack in place of the
    ensemble. After `time_budget` seconds the search stops with what it has.
    """
    check_scope(scope)
    deadline = deadline_after(time_budget)
    if isinstance(method, str):
        if method not in PUBLISHED:
            raise InputError(f"There is no attack called {method!r}. {suggest(method, PUBLISHED)}")
        method = PUBLISHED[method]
    if method is not None and scope != "any":
        raise InputError(f"{method.name} does not stay in the kernel. Use scope='any'.")
    with open_scenario(model, x, threat, reference) as scenario:
        case = whole_case(scenario, explainer, goal, target, seed)
        ledger, reasons = _search(case, scope, method, deadline)

        def shaped(values: Tensor, shape: torch.Size) -> Tensor:
            return values.reshape(shape) if scenario.lone_graph else values.reshape(len(case), *shape)

        return AttackResult(
            shaped(ledger.inputs, case.x.shape[1:]),
            ledger.forged,
            ledger.score,
            shaped(case.state.clean, case.shape),
            shaped(ledger.attributions, case.shape),
            drift(case.network, case.limits, case.logits, ledger.logits),
            tuple(ledger.sources),
            tuple(reasons),
        )


def deadline_after(time_budget: float | None) -> float | None:
    if time_budget is not None and not time_budget >= 0:
        raise InputError(f"time_budget is {time_budget}; expected a number of seconds that is not negative.")
    return None if time_budget is None else time.time() + time_budget


def _search(case: Case, scope: str, method: Published | None, deadline: float | None) -> tuple[Ledger, list[str]]:
    noise, random_model = reseeding(case), is_random(case)
    narrow = None
    if method is None and not random_model and (scope == "symmetry" or case.explainer.response != "invariant"):
        kernel, _ = discover(case.network, case.x)
        narrow = Ledger(case, kernel, noise, thorough=True, deadline=deadline)
        blocked = obstacles(narrow, random_model=False)
        response = confirm_response(case, kernel) if kernel.dim_without(case.limits.epsilon == 0) else "invariant"
        search_kernel(narrow, response)
        if scope == "symmetry":
            # Where the search is exact, finding nothing is an answer and not a failure.
            narrow.closed |= response == "invariant" or (response == "affine" and not case.large)
            return narrow, verdicts(narrow, blocked)[1]
    ledger = Ledger(case, None, noise, thorough=True, deadline=deadline)
    blocked = obstacles(ledger, random_model=random_model)
    if narrow is not None:
        inherit(ledger, narrow)
    if method is None:
        search_level_set(ledger)
    elif len(rows := ledger.open_rows()):
        ledger.submit(rows, method.propose(case[rows], ledger.out_of_time), method.name)
    return ledger, verdicts(ledger, blocked)[1]
