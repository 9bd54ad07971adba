"""Path methods along any path, in any direction or orthonormal basis (Eqs 6–8 of the algebraic paper)."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nullsight.core.explainer import Explainer, as_points
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.explainers.calculus import along, batches, components, gauss_legendre
from nullsight.explainers.integrated_gradients import surrogate_size
from nullsight.explainers.prefix import AffinePrefix

Path = Callable[[Tensor, Tensor, Tensor], Tensor]


def straight(t: Tensor, baseline: Tensor, x: Tensor) -> Tensor:
    """The path of integrated gradients."""
    return baseline + t * (x - baseline)


@dataclass(frozen=True, eq=False)
class PathMethod(Explainer):
    """∫ ⟨∇F(γ), v⟩⟨γ′, v⟩ dt over [0, 1], for each feature or, as [rows, directions], for each of `directions`.

    `path(t, baseline, x)` gives γ(t) in torch operations; t has an axis of its own in front of the batch's.
    """

    path: Path = straight
    baseline: Any = 0.0
    steps: int = 50
    _: KW_ONLY
    directions: Any = None

    name = "path"

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        baseline = as_points(self.baseline, x, model)
        nodes, weights = gauss_legendre(self.steps)
        total = x.new_zeros(())
        for part in batches(self.steps, x):
            t = along(nodes[part], x)
            with forward_ad.dual_level():
                points, velocity = forward_ad.unpack_dual(self.path(forward_ad.make_dual(t, t * 0 + 1), baseline, x))
            if velocity is None or points.shape != (len(t), *x.shape):
                raise InputError(
                    f"The path gave shape {tuple(points.shape)} for t of shape {tuple(t.shape)}; expected "
                    f"{(len(t), *x.shape)}, computed from t with torch operations."
                )
            slope = AffinePrefix(model).slopes(points, target, self.output)
            product = components(slope, self.directions, x) * components(velocity, self.directions, x)
            total = total + torch.tensordot(weights[part].to(x), product, 1)
        return total

    def surrogate(self, x: Tensor) -> Explainer:
        return replace(self, steps=min(self.steps, 2 * surrogate_size(x)))
