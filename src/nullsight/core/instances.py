"""The instances that a model predicts for, which an audit samples and a report calls rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from nullsight.core.constraint import OutputConstraint
from nullsight.core.edits import EditSpace
from nullsight.core.models.model import Model
from nullsight.registry import families, first


class PartWitness(NamedTuple):
    """A witness for an `instance` and the class `target`, found on the model of a `part` of the input."""

    instance: int
    part: Model
    inputs: Tensor
    target: Tensor


@dataclass(frozen=True)
class Instances:
    """Usually each input is one instance, as here. A family whose models predict for many in one input, such as the
    nodes of a graph, has a subclass. It may attack an instance on only the part of the input that it depends on."""

    model: Model

    @property
    def things(self) -> str:
        """What they are called, in the plural."""
        return self.model.schema.things

    @property
    def count(self) -> int | None:
        """How many one input holds; None if each input is one."""
        return None

    @property
    def picked(self) -> int | None:
        """The one that this model has been narrowed to by `at`."""
        return None

    @property
    def part_rows(self) -> Tensor | None:
        """For the model of a part, the rows of the whole input that it takes."""
        return None

    def at(self, index: int) -> Model:
        """The model of this instance."""
        return self.model

    def part(self, index: int) -> Model:
        """The model of this instance that takes only the part of the input that it depends on, if there is one."""
        return self.model

    def undivided(self) -> Model:
        """This model, but never to be cut into parts."""
        return self.model

    def pick(self, target: Any) -> tuple[Model, Any]:
        """The model of the one instance that the user's target names, and the class that it names."""
        return self.model, target

    def split(self, target: Any) -> list[tuple[Model, Any]]:
        """As `pick`, for every instance that the target may mean."""
        return [self.pick(target)]

    def select(self, target: Any, order: Tensor) -> tuple[Any, Tensor, bool]:
        """For an audit: the target's class, the instances to sample from, and whether the user listed them."""
        return target, order, False

    def localise[Explainer](
        self, x: Tensor, explainer: Explainer, space: EditSpace | None = None
    ) -> tuple[Model, Tensor, Explainer, Any]:
        """The model, the inputs, the explainer and the space for only the part that the picked instance depends on."""
        return self.model, x, explainer, space

    def refuted(
        self, x: Tensor, constraint: OutputConstraint, witnesses: Sequence[PartWitness], *, invisible: bool
    ) -> list[int]:
        """The instances whose witnesses do not stand on the whole input."""
        return []


def instances_of(model: Model) -> Instances:
    return first(family.instances(model) for family in families()) or Instances(model)
