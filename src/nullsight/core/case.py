"""What a search and its judge work on: some inputs, an explainer, a threat and a goal."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nullsight.core.constraint import OutputConstraint
from nullsight.core.edits import Box, EditSpace
from nullsight.core.explainer import Explainer, encoded
from nullsight.core.goals.base import Goal, GoalState, RowContext, Rows
from nullsight.core.instances import instances_of
from nullsight.core.models.model import Model, predict
from nullsight.core.schema import attribution_names
from nullsight.errors import InputError

# Enough other seeds to see an explainer's noise, at the price of as many explanations.
RESEEDS = 4


@dataclass(frozen=True, eq=False)
class AttackSpec:
    """What holds for every row of a job. `total` is the number of the user's rows.

    If the user has `locked` columns that could move, it is their choice that some rows have nothing left to move.
    """

    explainer: Explainer
    goal: Goal
    space: EditSpace
    constraint: OutputConstraint
    total: int
    seed: int
    locked: bool = False


@dataclass(frozen=True, eq=False)
class Case(Rows):
    """Everything is fixed here before any search. `shape` is that of one row's attributions, which are kept flat.

    `noise` is the most that a row's score moves when nothing changes but the explainer's seed, and `strict_noise`
    the same for the goal's strict form. An `noise_dominated` row's explanation is mostly such noise.
    """

    model: Model
    explainer: Explainer
    goal: Goal
    space: EditSpace
    constraint: OutputConstraint
    shape: torch.Size
    x: Tensor
    target: Tensor
    logits: Tensor
    seeds: Tensor
    state: GoalState
    noise: Tensor
    strict_noise: Tensor
    noise_dominated: Tensor
    locked: bool
    kept: dict[Hashable, Tensor] = field(default_factory=dict, kw_only=True, repr=False)

    @property
    def lists_columns(self) -> bool:
        """Whether each attribution belongs to known columns of a table."""
        return self.model.schema.lists_columns(self.shape)

    @property
    def interactions(self) -> Sequence[Sequence[int]]:
        """The sets of columns whose attributions follow those of the single columns."""
        return () if self.shape == self.x.shape[1:] else self.model.schema.interactions

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(
            super().__getitem__(rows), explainer=self.explainer.take(rows, self.x.shape), space=self.space.take(rows)
        )

    @property
    def box(self) -> Box:
        """For a search or a prover that applies only where the inputs are numbers."""
        assert self.space.box is not None
        return self.space.box

    @property
    def large(self) -> bool:
        return self.model.schema.large

    @property
    def is_smooth(self) -> bool:
        """Whether the explainer averages over so many points that it moves without jumps."""
        return self.explainer.linearised() is not None and self.explainer.surrogate(self.x) is not self.explainer

    def strict(self) -> Self:
        """The case that a proof must exclude for a row to be certified; this one, if its goal has no margin."""
        goal = self.goal.strict()
        return self if goal is self.goal else replace(self, goal=goal, noise=self.strict_noise)

    def clean_score(self) -> Tensor:
        """Where each row's score stands before any attack."""
        return self.goal.score(self.state, self.state.clean)

    def drift(self, logits: Tensor) -> Tensor:
        return self.constraint.drift(self.model.task, self.logits, logits)

    def explain(self, x: Tensor, explainer: Explainer | None = None) -> Tensor:
        """Flat attributions for inputs that stand in for this case's, row by row."""
        attributions = (explainer or self.explainer).explain(self.model, x, self.target)
        return attributions.flatten(1).to(self.state.clean.dtype)

    def once(self, what: str, compute: Callable[[Case], Tensor]) -> Tensor:
        """Something of each clean row that does not depend on the budget. For large inputs it is `kept`, in one store
        for all cases that are made from this one, since it costs an explanation."""
        if not self.large:
            return compute(self)
        rows = zip(self.x.flatten(1).double().cpu().numpy(), self.target.tolist(), strict=True)
        keys = [(what, self.model, self.explainer, target, hashlib.sha256(x.tobytes()).digest()) for x, target in rows]
        if missing := [row for row, key in enumerate(keys) if key not in self.kept]:
            computed = compute(self[torch.tensor(missing, device=self.x.device)])
            self.kept.update(zip((keys[row] for row in missing), computed, strict=True))
        return torch.stack([self.kept[key] for key in keys])

    def reseeded(self, x: Tensor, draw: int) -> Tensor:
        return self.explain(x, replace(self.explainer, seed=self.explainer.seed + draw))

    def nudged(self, x: Tensor, share: float) -> Tensor:
        """`x` with each feature that may move changed at random, as rounding by this `share` of its size would."""
        epsilon = self.box.epsilon
        # A changed value is rounded at its own size, even where the clean one is 0.
        sizes = (x.flatten(1).double().abs() + epsilon) * (epsilon > 0)
        return (x.double() + (share * sizes * self.draws(4)).view(x.shape)).to(x.dtype)

    def draws(self, stream: int, size: int | None = None) -> Tensor:
        """Uniform numbers in (−1, 1), one for each value of a row unless told. A row's do not depend on its batch."""
        size = self.x[0].numel() if size is None else size
        rows = [np.random.default_rng((seed, stream)).random(size, np.float32) for seed in self.seeds.tolist()]
        return (2 * torch.from_numpy(np.stack(rows)) - 1).to(self.x.device)


def row_seeds(seed: int, indices: Tensor) -> Tensor:
    """A seed for each of the user's rows, which does not depend on the rows beside it."""
    return torch.tensor([int(np.random.SeedSequence((seed, index)).generate_state(1)[0]) for index in indices.tolist()])


def make_case(model: Model, spec: AttackSpec, x: Tensor, target: Tensor | None, indices: Tensor) -> Case:
    """Explain the clean inputs and fix the goal. `indices` says which of the user's rows these are."""
    explainer = spec.explainer.take(indices, (spec.total, *x.shape[1:]))
    space = spec.space
    if spec.goal.local:
        model, x, explainer, space = instances_of(model).localise(x, explainer, space)
    explainer = encoded(explainer, model)
    logits, task, schema = predict(model, x), model.task, model.schema
    classes = task.labels(logits) if target is None else target
    clean = explainer.explain(model, x, classes)
    if not clean.isfinite().all():
        row = int((~clean.isfinite()).flatten(1).any(1).nonzero()[0])
        cause = ", which has a blank. KernelSHAP takes blanks" if x[row].isnan().any() else ""
        raise InputError(
            f"The explainer {explainer.name} gives NaN or infinite attributions for row {indices[row]}{cause}."
        )
    seeds = row_seeds(spec.seed, indices)
    shape = clean.shape[1:]
    names = attribution_names(shape, x.shape[1:], schema.names, schema.interactions)
    context = RowContext(
        shape, names, spec.total, indices, seeds, task.towards(classes), schema.by_column, schema.absent(x)
    )
    clean = clean.flatten(1).to(torch.promote_types(clean.dtype, torch.float32))
    state, calm = GoalState(clean, spec.goal.mark(clean, context), context.absent), torch.zeros_like(clean[:, 0])
    space = space.around(x, spec.goal.leaders(state), explainer)
    parts: Any = spec.goal, space, spec.constraint, shape, x, classes, logits, seeds.to(x.device), state
    case = Case(model, explainer, *parts, calm, calm, calm.bool(), spec.locked)  # type: ignore[call-arg, arg-type]
    return _with_noise(case) if explainer.random else case


def _with_noise(case: Case) -> Case:
    clean, ranks, strict = case.state.clean, case.goal.at_any_margin() is not None, case.strict()
    others = [case.reseeded(case.x, draw) for draw in range(1, RESEEDS + 1)]
    scores, strict_scores = (
        torch.stack([goal.score(case.state, other) for other in others]) for goal in (case.goal, strict.goal)
    )
    upsets = torch.stack([(other - clean).norm(dim=1) > clean.norm(dim=1) for other in others])
    return replace(
        case,
        noise=(scores - case.clean_score()).abs().amax(0),
        strict_noise=(strict_scores - strict.clean_score()).abs().amax(0),
        noise_dominated=2 * (upsets | ((strict_scores > 1) & ranks)).sum(0) >= RESEEDS,
    )
