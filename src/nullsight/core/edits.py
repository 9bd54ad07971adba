"""What every edit space provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

from torch import Tensor

if TYPE_CHECKING:
    from nullsight.core.box import Box


class EditSpace(ABC):
    """The inputs that an attacker may put in a row's place. The batches `x` and `changed` match row by row."""

    # Whether the model cannot see any of these edits, so that none needs its output restored.
    invisible = False
    # How far the output may move where the threat does not say, if these edits call for a default of their own.
    usual_tolerance: ClassVar[float | None] = None

    @property
    def box(self) -> Box | None:
        """How far each number may move, if the inputs are numbers. The space may allow less, or other edits besides."""
        return None

    @property
    def units(self) -> Tensor | None:
        """For each value of an input, the number of the edit that it belongs to; None if edits cannot be told apart."""
        return None

    @abstractmethod
    def contains(self, x: Tensor, changed: Tensor) -> Tensor:
        """For each row, whether the change is allowed."""

    @abstractmethod
    def has_room(self, x: Tensor) -> Tensor:
        """For each row, whether any change is allowed."""

    @abstractmethod
    def sample(self, x: Tensor, draws: Tensor) -> Tensor:
        """One random edit of each row, from uniform `draws` in (−1, 1), [rows, values]."""

    @abstractmethod
    def scaled(self, factor: float) -> Self:
        """The same space at a multiple of its budget."""

    @abstractmethod
    def size(self, x: Tensor, changed: Tensor) -> Tensor:
        """For each row, the least multiple of the budget that allows the change, in float64."""

    def around(self, x: Tensor, reasons: Tensor, invariant: bool) -> Self:
        """This space, once the rows' top `reasons` are known, and whether disguises leave them `invariant`."""
        return self

    def describe(self) -> list[str]:
        """What a reader should know of this space, beyond its threat."""
        return []

    def without(self, frozen: Tensor) -> Self:
        """The same space with the values of this flat mask frozen too. Only one that has `units` need offer it."""
        raise NotImplementedError

    def project(self, x: Tensor, wish: Tensor, only: Tensor | None = None) -> Tensor:
        """An allowed input near `wish`, which differs from x `only` where that flat mask says."""
        return wish

    def toward(self, x: Tensor, changed: Tensor, share: Tensor | float) -> Tensor:
        """An allowed input that goes about `share` of the way from x to `changed`."""
        return changed


@dataclass(frozen=True, eq=False)
class Narrowed(EditSpace):
    """The edits of `inner` that the model cannot see. A subclass says which those are."""

    inner: EditSpace

    invisible = True

    @property
    def box(self) -> Box | None:
        return self.inner.box

    @property
    def units(self) -> Tensor | None:
        return self.inner.units

    def has_room(self, x: Tensor) -> Tensor:
        return self.inner.has_room(x)

    def sample(self, x: Tensor, draws: Tensor) -> Tensor:
        return self.project(x, self.inner.sample(x, draws))

    def scaled(self, factor: float) -> Self:
        return replace(self, inner=self.inner.scaled(factor))

    def size(self, x: Tensor, changed: Tensor) -> Tensor:
        return self.inner.size(x, changed)

    def project(self, x: Tensor, wish: Tensor, only: Tensor | None = None) -> Tensor:
        return self.inner.project(x, wish, only)

    def toward(self, x: Tensor, changed: Tensor, share: Tensor | float) -> Tensor:
        return self.inner.toward(x, changed, share)
