"""What networks need to know of a model that makes many predictions from one input, as a graph's does."""

from typing import Protocol, runtime_checkable

from torch import Tensor

from nullsight.core.models.model import Model


@runtime_checkable
class SharedInput(Protocol):
    @property
    def unpicked(self) -> Model:
        """The model with all of its predictions, if one was picked."""

    @property
    def excerpt(self) -> bool:
        """Whether the input is some rows of a larger one, in which the model reads them in further ways."""

    def reach(self, x: Tensor) -> Tensor | bool:
        """The flat mask of the features that the picked prediction can depend on, near the inputs `x`."""
