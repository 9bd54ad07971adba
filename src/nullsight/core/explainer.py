"""What every explainer provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from nullsight.core.contract import built_in
from nullsight.core.inputs import aligned, as_tensor, is_finite, is_frame
from nullsight.core.instances import instances_of
from nullsight.core.models.model import MODEL_ERRORS, Model, evaluate, predict, require_gradients, rows_per_pass
from nullsight.core.models.opening import open_again, open_model
from nullsight.core.models.targets import as_target
from nullsight.core.models.task import Output
from nullsight.errors import InputError, check_count
from nullsight.registry import families, first

# How attributions respond to a move δ in the kernel: not at all, by δ ⊙ multipliers, or in some other way.
Response = Literal["invariant", "affine", "other"]
# The fields in which explainers hold the inputs that they compare a row with.
_POINTS = ("baseline", "background")
_READY = Tensor | int | float | None


@dataclass(frozen=True, eq=False)
class Explainer(ABC):
    """An attribution method. A new one is a frozen dataclass with a `name` and an `attribute` method.

    `output` says whether the logit or the probability is explained. `seed` fixes any random draws, which all inputs
    share, so that two inputs' explanations differ only because the inputs do.

    A subclass that only evaluates the model sets `uses_gradients = False`, and then sees categories as codes. One that
    a search cannot follow sets `differentiable = False`, and may offer a `surrogate`. A class that mixes its rows, or
    draws at random without saying so in `random`, is run one row at a time, as a `BlackBox` is.
    """

    output: Output = field(default="logit", kw_only=True)
    seed: int = field(default=0, kw_only=True)

    name: ClassVar[str]
    # Gradient methods see a category as its one-hot columns, and their attributions are summed over those.
    uses_gradients: ClassVar[bool] = True
    # Whether a search can follow the derivative of `attribute` itself.
    differentiable: ClassVar[bool] = True
    # Whether it must be given the columns that the model ignores as well.
    reads_every_column: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.output not in ("logit", "probability"):
            raise InputError(f"output is {self.output!r}; expected 'logit' or 'probability'.")
        for name in ("steps", "samples"):
            check_count(name, getattr(self, name, 1))

    def __call__(self, model: Any, x: Any, target: Any = None) -> Tensor:
        """Attributions for the batch `x`. `target` is a class, one class per input, or None for the predicted one."""
        plain = not self.reads_every_column and all(getattr(innermost(self), name, None) is None for name in _POINTS)
        opening = (
            open_again if plain else partial(open_model, others=tables_of(self), every_column=self.reads_every_column)
        )
        with opening(model, x) as (opened, batch):
            parts = [self._explain_checked(*picked, batch) for picked in instances_of(opened).split(target)]
        return sum(parts[1:], parts[0])

    def _explain_checked(self, model: Model, target: Any, batch: Tensor) -> Tensor:
        model, batch, explainer, _ = instances_of(model).localise(batch, suited(self, model))
        explainer = encoded(explainer, model)
        target = model.task.labels(predict(model, batch)) if target is None else as_target(model, target, len(batch))
        # A pass that only checks the model would cost as much as a gradient, so it is run once something is amiss.
        try:
            attributions = explainer.explain(model, batch, target)
        except MODEL_ERRORS:
            predict(model, batch[:1])
            raise
        if not is_finite(attributions):
            predict(model, batch)
            for name, table in tables_of(self).items():
                if not is_finite(evaluate(model, as_points(table, batch, model, name))):
                    raise InputError(f"The model gives NaN for rows of the {name}. If they have blanks, drop them.")
        return model.schema.present(attributions)

    @abstractmethod
    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        """Attributions for a batch of bounded size; differentiable in `x` if it requires gradients."""

    @property
    def response(self) -> Response:
        """How the attributions answer a move in the kernel: `"invariant"`, `"affine"` (see `Affine`) or `"other"`."""
        return "other"

    @property
    def random(self) -> bool:
        """Whether another seed gives other attributions."""
        return False

    @property
    def repeatable(self) -> bool:
        """Whether the same seed gives the same attributions."""
        return True

    def prepare(self, model: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        """This explainer, with whatever it has to learn from examples before it is attacked."""
        return self

    def surrogate(self, x: Tensor) -> Explainer:
        """A differentiable, and if possible cheaper, explainer that moves as this one does on inputs like `x`."""
        return self

    def approximation(self) -> Explainer:
        """A cheaper explainer that moves as this one does, and needs gradients only if this one does."""
        return self

    def linearised(self) -> Explainer | None:
        """An `Affine` explainer that moves exactly, or nearly, as this one does inside the kernel."""
        return None

    def take(self, rows: Tensor | slice, shape: Sequence[int]) -> Self:
        """This explainer for some rows of a batch of this shape. It differs only if each row has its own baseline."""
        baseline: Any = getattr(self, "baseline", None)
        if shape[0] == 1 or tuple(getattr(baseline, "shape", ())) != tuple(shape):
            return self
        changes: dict[str, Any] = {
            "baseline": as_tensor(baseline, "baselines")[rows if isinstance(rows, slice) else rows.cpu()]
        }
        return replace(self, **changes)

    def explain(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        """Attributions for any number of checked inputs."""
        return self._in_batches(model, x, target, lambda explainer, *rest: explainer.attribute(*rest))

    def _in_batches(
        self, model: Model, x: Tensor, target: Tensor, compute: Callable[..., Tensor], *, numbers_only: bool = False
    ) -> Tensor:
        """`compute` on batches of bounded size. With `numbers_only`, categories and blanks get 0."""
        if self.uses_gradients:
            require_gradients(model, self.name)
        if self.uses_gradients and (encoder := model.encoder) is not None:
            points: dict[str, Any] = {
                name: encoder(as_points(getattr(self, name), x, model, name)) for name in _POINTS if hasattr(self, name)
            }
            if hasattr(self, "sigma"):
                points["sigma"] = encoder.of_numbers(as_points(self.sigma, x, model, "sigma"))
            attributions = replace(self, **points)._in_batches(model.body, encoder(x), target, compute)
            return encoder.gather(attributions * encoder.of_numbers(1) if numbers_only else attributions)
        with torch.set_grad_enabled(x.requires_grad):
            if len(x) <= (size := rows_per_pass(x)):
                return compute(self, model, x, target)
            parts = torch.arange(len(x)).split(size)
            return torch.cat([compute(self.take(rows, x.shape), model, x[rows], target[rows]) for rows in parts])


def innermost(explainer: Explainer) -> Explainer:
    """The explainer inside any that wrap it."""
    inner = getattr(explainer, "inner", None)
    return innermost(inner) if isinstance(inner, Explainer) else explainer


def suited(explainer: Explainer, model: Model) -> Explainer:
    """The explainer in the form that the model calls for: for text, one that weighs words."""
    return first(family.suit(explainer, model) for family in families()) or explainer


def tables_of(explainer: Explainer) -> dict[str, Any]:
    """The tables that it holds, whose categories and blanks the model must be ready for."""
    return {name: table for name in _POINTS if is_frame(table := getattr(innermost(explainer), name, None))}


def encoded(explainer: Explainer, model: Model) -> Explainer:
    """A built-in explainer with its background, and a baseline that is a table, converted to tensors once."""
    if not built_in(explainer):
        return explainer
    changes: dict[str, Any] = {}
    for name, value in vars(explainer).items():
        if name == "inner" and (inner := encoded(value, model)) is not value:
            changes[name] = inner
        elif is_frame(value) if name == "baseline" else name == "background" and not isinstance(value, _READY):
            changes[name] = model.cache((explainer, name), partial(as_batch, value, model))
    return replace(explainer, **changes) if changes else explainer


def as_batch(points: Any, model: Model) -> Tensor:
    """A background as a batch of the model's inputs."""
    schema = model.schema
    like = torch.empty(0, *schema.shape, dtype=schema.dtype, device=schema.device)
    return as_points(points, like, model, "background")


def as_points(value: Any, x: Tensor, model: Model, what: str = "baseline") -> Tensor:
    """A baseline or a background as a batch like `x`, from a number, one input, or several."""
    schema = model.schema
    if isinstance(value, int | float) and math.isfinite(value):
        return x.new_full((1, *x.shape[1:]), value)
    # As in the inputs, a tensor holds the positions of categories, and an array or a Series the categories themselves.
    if schema.levels and what != "sigma" and not isinstance(value, Tensor | int | float) and not is_frame(value):
        value = np.atleast_2d(np.array(aligned(value, schema.names, what), dtype=object))
        value = schema.encode(value, what)
    if is_frame(value):
        value = schema.encode(value, what)
    value = aligned(value, schema.names, what)
    points = as_tensor(value, what).to(x)
    finite = is_finite(points)
    try:
        points = points.expand(len(points) if points.dim() == x.dim() else 1, *x.shape[1:])
    except RuntimeError as error:
        raise InputError(
            f"The {what} has shape {tuple(points.shape)}; expected a number, or inputs of shape {tuple(x.shape[1:])}."
        ) from error
    takes = finite or (schema.tabular and set(points.isinf().any(0).nonzero()[:, 0].tolist()) <= schema.infinite)
    if not len(points) or not takes:
        raise InputError(f"The {what} is empty, or holds NaN or infinite values; expected finite inputs.")
    if not finite and model.gradients and not schema.blanks:
        raise InputError(f"The {what} holds NaN values. Pass it as a DataFrame if the model takes blanks.")
    if what == "baseline" and len(points) not in (1, len(x)):
        raise InputError(
            f"There are {len(points)} baselines for {len(x)} inputs. Pass one, or one each; ns.GradientSHAP averages "
            "over a background of several."
        )
    return points
