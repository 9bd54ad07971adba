"""Anybody's explainer, as a function."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from nullsight.core.contract import built_in
from nullsight.core.explainer import Explainer, innermost
from nullsight.core.inputs import as_tensor
from nullsight.core.instances import instances_of
from nullsight.core.models.guard import seeded
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.explainers.adopted.matching import Likeness, closest, common_explainers


@dataclass(frozen=True)
class Behaviour:
    """What trying an explainer showed. Until it has been tried, the worst is assumed."""

    random: bool = True
    repeatable: bool = True
    batches: bool = False
    likeness: Likeness | None = None


@dataclass(frozen=True, eq=False)
class BlackBox(Explainer):
    """`function(model, x, target)` gives attributions, with one row for each of `x`.

    It is given a network as a module with a tensor, and any other model as it is, with rows in the user's own form.
    The global generators of torch, NumPy and Python are seeded before each call, so that its random draws are shared.
    A search follows the built-in explainer that it most resembles, then tries up to `budget` inputs for each row.
    Agreeing on a few inputs proves nothing about the rest, so a function is never certified.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    name: str = "black-box"  # type: ignore[misc]
    budget: int = 200
    behaviour: Behaviour = field(default=Behaviour(), repr=False)

    uses_gradients = False
    differentiable = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"BlackBox got a {type(self.function).__name__}; expected function(model, x, target).")

    @property
    def random(self) -> bool:
        return self.behaviour.random

    @property
    def repeatable(self) -> bool:
        return self.behaviour.repeatable

    def surrogate(self, x: Tensor) -> Explainer:
        return self if self.behaviour.likeness is None else self.behaviour.likeness.explainer.surrogate(x)

    def approximation(self) -> Explainer:
        likeness = self.behaviour.likeness
        # One that takes batches is about as quick as ours, and exact.
        close = likeness is not None and likeness.close and not self.behaviour.batches
        return likeness.explainer.approximation() if likeness is not None and close else self

    def linearised(self) -> Explainer | None:
        return None if self.behaviour.likeness is None else self.behaviour.likeness.explainer.linearised()

    def candidates(self, model: Model, x: Tensor, reference: Tensor) -> Iterator[Explainer]:
        """Built-in explainers that this one might be."""
        return common_explainers(model, x, reference)

    def prepare(self, model: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        x, target = x[: 3 if x.dim() == 2 else 2], target[: 3 if x.dim() == 2 else 2]
        first, again = (self._each(model, x, target) for _ in range(2))
        repeatable = _same(first, again)
        random = not repeatable or not _same(first, replace(self, seed=self.seed + 1)._each(model, x, target))
        batches = not random and model.batched and _same(first, _as_one_batch(self._call, model, x, target), 1e-4)
        likeness = closest(first, self.candidates(model, x, reference), model, x, target)
        return replace(self, behaviour=Behaviour(random, repeatable, batches, likeness))

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        return self._call(model, x, target) if self.behaviour.batches else self._each(model, x, target)

    def run(self, model: Model, x: Tensor, target: Any) -> Any:
        """The user's own code."""
        if model.gradients or model.original is None:
            return self.seeded(model.module, x, target)
        return self.seeded(model.original.subject, model.schema.decode(x), target)

    @property
    def seeded(self) -> Callable[..., Any]:
        """The function. One of our own explainers reads no global generator, so it is given the seed itself."""
        function = self.function
        return replace(function, seed=function.seed + self.seed) if isinstance(function, Explainer) else function

    def _each(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        # One call a row gives every row the same draws, wherever it stands in the batch.
        return torch.cat([self._call(model, x[row, None], target[row, None]) for row in range(len(x))])

    def _call(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        # A model with one output has no column 1 to index.
        columns: Any = target.clamp_max(model.task.outputs - 1)
        given = x.detach().clone()
        if (node := instances_of(model).picked) is not None:
            columns = (node, int(columns[0]))
        with seeded(self.seed), torch.enable_grad():
            result = self.run(model, given if model.batched else given[0], columns)
        attributions = as_tensor(result, f"attributions from {self.name}").to(x)
        attributions = attributions if model.batched else attributions[None]
        if attributions.dim() < 2 or len(attributions) != len(x):
            raise InputError(
                f"The explainer {self.name} returned shape {tuple(attributions.shape)} for inputs of shape "
                f"{tuple(x.shape)}; expected one row of attributions for each input."
            )
        return attributions


def prepared(explainer: Explainer, model: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
    """`explainer.prepare`, except that a user's class that would fool the judge becomes a black box.

    That is one whose results depend on anything but its seed and the row, or that hides its use of the seed.
    """
    ready = trial = explainer.prepare(model, x, target, reference)
    if built_in(explainer) or isinstance(explainer, BlackBox):
        return ready
    if len(shape := getattr(getattr(ready, "baseline", None), "shape", ())) == x.dim():
        trial = ready.take(slice(1), shape)
    alone = torch.cat([trial.explain(model, x[row, None], target[row, None]) for row in range(len(x))])
    consistent = _same(alone, _as_one_batch(trial.explain, model, x, target), 1e-3) and (
        trial.random or _same(alone[:1], replace(trial, seed=trial.seed + 1).explain(model, x[:1], target[:1]))
    )
    return ready if consistent else BlackBox(ready, name=ready.name, budget=64).prepare(model, x, target, reference)


def _as_one_batch(explain: Callable[..., Tensor], model: Model, x: Tensor, target: Tensor) -> Tensor:
    """The rows' attributions when they are explained as one batch. A lone row is given another for company."""
    if len(x) > 1:
        return explain(model, x, target)
    other = x / 2 if model.gradients and model.encoder is None else x
    return explain(model, torch.cat([other, x]), target.repeat(2))[1:]


def _same(first: Tensor, second: Tensor, tolerance: float = 1e-6) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() <= tolerance * first.abs().max())


def is_slow(explainer: Explainer) -> bool:
    """Whether it is somebody's own code, which may take a hundred times as long as ours."""
    return isinstance(innermost(explainer), BlackBox)
