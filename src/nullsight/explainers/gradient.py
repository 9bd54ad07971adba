"""The plain gradient, and its product with the input."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from nullsight.core.explainer import Explainer, Response
from nullsight.core.models.model import Model
from nullsight.explainers.base import Affine
from nullsight.explainers.calculus import gradient


def _slope(explainer: Explainer, model: Model, x: Tensor, target: Tensor) -> Tensor:
    return gradient(lambda at: model.score(at, target, explainer.output), x)


@dataclass(frozen=True, eq=False)
class Gradient(Explainer):
    """The gradient of the explained output. With `absolute`, its magnitude: a saliency map."""

    _: KW_ONLY
    absolute: bool = False

    name = "gradient"

    @property
    def response(self) -> Response:
        return "invariant"

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        slope = _slope(self, model, x, target)
        return slope.abs() if self.absolute else slope


@dataclass(frozen=True, eq=False)
class InputXGradient(Affine):
    """The input times the gradient."""

    name = "input-x-gradient"

    def factors(self, model: Model, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        slope = _slope(self, model, x, target)
        return x * slope, slope
