"""One question for an attack and its judge: these inputs, this explainer, this threat, this goal."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nullsight.data.inputs import as_batch
from nullsight.data.summary import summarise
from nullsight.errors import InputError
from nullsight.explainers.base import Explainer
from nullsight.explainers.foreign.blackbox import prepared
from nullsight.explainers.foreign.libraries import adopt
from nullsight.goals.base import Goal, GoalState, RowContext, Rows
from nullsight.goals.region import Region
from nullsight.goals.topk import top_reason
from nullsight.models.adapted import adapt
from nullsight.models.model import Model, is_large, open_network, predict, rows_per_pass
from nullsight.models.targets import as_target, split_node
from nullsight.threats.limits import Limits
from nullsight.threats.resolve import Resolved, infer_threat, resolve
from nullsight.threats.threat import Threat

SCOPES = ("symmetry", "any")


@dataclass(frozen=True, eq=False)
class Case(Rows):
    """Everything is fixed here before any search. `shape` is that of one row's attributions, which are kept flat."""

    network: Model
    explainer: Explainer
    goal: Goal
    limits: Limits
    shape: torch.Size
    x: Tensor
    target: Tensor
    logits: Tensor
    seeds: Tensor
    state: GoalState

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(super().__getitem__(rows), explainer=self.explainer.take(rows, self.x.shape))

    @property
    def large(self) -> bool:
        return is_large(self.x)

    @property
    def steady(self) -> bool:
        """Whether the explainer averages over so many points that it moves without jumps."""
        return self.explainer.linearised() is not None and self.explainer.guide(self.x) is not self.explainer

    def clean_score(self) -> Tensor:
        """Where each row's score stands before any attack."""
        return self.goal.score(self.state, self.state.clean)

    def explain(self, x: Tensor, explainer: Explainer | None = None) -> Tensor:
        """Flat attributions for inputs that stand in for this case's, row by row."""
        found = (explainer or self.explainer).explain(self.network, x, self.target)
        return found.flatten(1).to(self.state.clean.dtype)

    def nudged(self, x: Tensor, roundings: int) -> Tensor:
        """`x` with each feature that may move changed at random by up to this many units of rounding."""
        resolution = min(torch.finfo(x.dtype).eps, torch.finfo(torch.float32).eps)
        shares = roundings * resolution * self.noise(4).double() * (self.limits.epsilon > 0)
        return (x.double() * (1 + shares.view(x.shape))).to(x.dtype)

    def noise(self, draw: int) -> Tensor:
        """Uniform numbers in (−1, 1), [rows, columns]. Each row has its own stream, whatever batch it is in."""
        size = self.x[0].numel()
        rows = [np.random.default_rng((seed, draw)).random(size, np.float32) for seed in self.seeds.tolist()]
        return (2 * torch.from_numpy(np.stack(rows)) - 1).to(self.x.device)


@dataclass(frozen=True, eq=False)
class Scenario:
    """The user's model and data, checked, with the threat resolved. `x` is a batch, even for a lone graph.

    `declared` names the columns that the model or the table marks as categories.
    """

    network: Model
    x: Tensor
    names: tuple[str, ...] | None
    reference: Tensor
    resolved: Resolved
    lone_graph: bool
    declared: tuple[str, ...]

    @property
    def images(self) -> bool:
        return self.x.dim() == 4

    def default_goal(self) -> Goal:
        width = self.x.shape[-1] if self.network.graph else self.x[0].numel()
        return Region() if self.images else top_reason(width)

    def prepare(self, explainer: Any, network: Model, x: Tensor, target: Any) -> Explainer:
        """The user's explainer, ready to be attacked, after trying it on the first rows of `x`."""
        classes = as_target(network, predict(network, x[:3]), target, len(x))[:3]
        return prepared(adopt(explainer), network, x[:3], classes, self.reference)


@contextmanager
def open_scenario(
    model: Any,
    inputs: Any,
    threat: Threat | None,
    reference: Any,
    names: Sequence[str] | None = None,
    **amendments: Any,
) -> Iterator[Scenario]:
    """Check everything that the user passed. `amendments` (epsilon, frozen) apply to an inferred threat."""
    model = adapt(model)
    batch = as_batch(inputs, model, names=names)
    with open_network(model, batch.values) as (network, x):
        network.memo["names"] = batch.names
        others = x
        if reference is not None:
            others = as_batch(reference, model, what="reference data", names=batch.names).values
            others = others[None] if network.per_graph and others.dim() == 2 else others
            if others.shape[1:] != x.shape[1:]:
                raise InputError(
                    f"One row of the reference data has shape {tuple(others.shape[1:])}, but one input has "
                    f"{tuple(x.shape[1:])}. They must be the same kind of data."
                )
        network.settled |= getattr(threat, "keep", None) in ("probabilities", "label")
        typical = predict(network, others[:: max(1, len(others) // min(1000, rows_per_pass(x)))])
        network.settled = True
        if network.nodes is not None:
            typical = typical.reshape(len(typical) * network.nodes, -1)
        own = summarise(x.flatten(0, 1) if network.graph else x)
        summary = own if reference is None else summarise(others.flatten(0, 1) if network.graph else others)
        choices: list[str] = []
        if threat is None:
            threat, choices = infer_threat(batch, own, summary, **amendments)
        elif given := [name for name, value in amendments.items() if value is not None]:
            raise InputError(
                f"Both a threat and {given[0]} were passed. Put {given[0]} in the threat, or drop the threat."
            )
        resolved = resolve(threat, network, batch, own, None if reference is None else summary, typical)
        resolved = replace(resolved, choices=(*choices, *resolved.choices))
        yield Scenario(network, x, batch.names, others, resolved, x.dim() > batch.values.dim(), tuple(batch.categories))


def make_case(
    network: Model,
    explainer: Explainer,
    goal: Goal,
    limits: Limits,
    x: Tensor,
    target: Any,
    *,
    indices: Tensor,
    total: int,
    names: tuple[str, ...] | None,
    seed: int,
) -> Case:
    """Explain the clean inputs and fix the goal. `indices` says which of the user's `total` rows these are."""
    if not isinstance(goal, Goal):
        raise InputError(f"The goal is {goal!r}; expected one such as ns.TopK(5), ns.Distance() or ns.Hide(['age']).")
    check_seed(seed)
    logits = predict(network, x)
    classes = as_target(network, logits, target)
    clean = explainer.explain(network, x, classes)
    if not clean.isfinite().all():
        row = int(indices[(~clean.isfinite()).flatten(1).any(1).cpu()][0])
        raise InputError(f"The explainer {explainer.name} gives NaN or infinite attributions for row {row}.")
    seeds = torch.tensor(
        [int(np.random.SeedSequence((seed, index)).generate_state(1)[0]) for index in indices.tolist()]
    )
    sign = 2 * classes - 1 if logits.shape[1] == 1 and not network.regressor else torch.ones_like(classes)
    shape = clean.shape[1:]
    context = RowContext(shape, names if shape == x.shape[1:] else None, total, indices, seeds, sign, network.graph)
    clean = clean.flatten(1).to(torch.promote_types(clean.dtype, torch.float32))
    state = GoalState(clean, goal.mark(clean, context))
    return Case(network, explainer, goal, limits, shape, x, classes, logits, seeds.to(x.device), state)


def whole_case(scenario: Scenario, explainer: Any, goal: Goal | None, target: Any, seed: int) -> Case:
    """The case of all of the user's rows."""
    network, target = split_node(scenario.network, target)
    return make_case(
        network,
        scenario.prepare(explainer, network, scenario.x, target),
        scenario.default_goal() if goal is None else goal,
        scenario.resolved.limits,
        scenario.x,
        target,
        indices=torch.arange(len(scenario.x)),
        total=len(scenario.x),
        names=scenario.names,
        seed=seed,
    )


def check_scope(scope: str) -> None:
    if scope not in SCOPES:
        raise InputError(f"scope is {scope!r}; expected 'symmetry' or 'any'.")


def check_seed(seed: int) -> None:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed is {seed!r}; expected a whole number that is not negative.")
