"""Explainers whose attributions are an affine function of a move in the model's kernel."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from nullsight.core.explainer import Explainer, Response
from nullsight.core.models.model import Model


@dataclass(frozen=True, eq=False)
class Affine(Explainer):
    """An explainer whose attributions change by δ ⊙ m under a move δ in the kernel, with m itself unchanged."""

    @abstractmethod
    def factors(self, model: Model, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The attributions and m, both shaped like `x`."""

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        return self.factors(model, x, target)[0]

    def multipliers(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        """m, for any number of checked inputs."""
        return self._in_batches(
            model, x, target, lambda explainer, *rest: explainer.factors(*rest)[1], numbers_only=True
        )

    @property
    def response(self) -> Response:
        return "affine"

    def linearised(self) -> Affine | None:
        return self
