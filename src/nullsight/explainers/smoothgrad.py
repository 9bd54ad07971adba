"""SmoothGrad (Smilkov et al., 2017), with any covariance and in any direction."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.explainer import Explainer, Response, as_points
from nullsight.core.inputs import as_tensor
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.explainers.calculus import batches, components
from nullsight.explainers.integrated_gradients import surrogate_size
from nullsight.explainers.prefix import AffinePrefix, affine_prefix


@dataclass(frozen=True, eq=False)
class Smoothed(Explainer):
    """An explainer that looks at the model under Gaussian noise: `sigma` (a number, or one per feature), or a full
    `covariance` over the flattened input."""

    sigma: Any = 0.1
    samples: int = 50
    _: KW_ONLY
    covariance: Any = None

    @property
    def response(self) -> Response:
        return "invariant"

    @property
    def random(self) -> bool:
        return True

    def noisy(self, prefix: AffinePrefix, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Runs of draws, [samples, *input shape], each with the head's output at x plus them, [samples, rows, ...]."""
        generator = np.random.default_rng(self.seed)
        root = None if self.covariance is None else self._root(x)
        sigma = as_points(self.sigma, x[:1], prefix.model, "sigma")
        centre, origin = prefix.head(x), prefix.head(torch.zeros_like(x[:1]))
        for part in batches(self.samples, centre):
            noise = torch.from_numpy(generator.standard_normal((part.stop - part.start, *x.shape[1:]), np.float32)).to(
                x
            )
            noise = (
                noise * sigma * _numeric(prefix.model, x) if root is None else (noise.flatten(1) @ root).view_as(noise)
            )
            yield noise, centre + (prefix.head(noise) - origin)[:, None]

    def _root(self, x: Tensor) -> Tensor:
        covariance, size = as_tensor(self.covariance, "covariances").double(), x[0].numel()
        if covariance.shape != (size, size):
            raise InputError(f"The covariance has shape {tuple(covariance.shape)}; expected ({size}, {size}).")
        values, vectors = torch.linalg.eigh(covariance)
        if values[0] < -1e-6 * values[-1] or (covariance - covariance.T).abs().max() > 1e-6 * values[-1]:
            raise InputError("The covariance is not symmetric and positive semi-definite. Check how it was computed.")
        return (vectors * values.clamp_min(0).sqrt() @ vectors.T).to(x)


def _numeric(model: Model, x: Tensor) -> Tensor:
    """0 for the columns of categories, between which there is nothing for noise to reach; 1 for the others."""
    return x.new_ones(x.shape[-1]).index_fill(0, x.new_tensor([*model.schema.levels, *model.schema.marked]).long(), 0)


@dataclass(frozen=True, eq=False)
class SmoothGrad(Smoothed):
    """The mean gradient under noise. With `directions`, its component along each (Eq 20), [rows, directions]."""

    _: KW_ONLY
    directions: Any = None

    name = "smoothgrad"

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        prefix = affine_prefix(model, x)
        total = sum(prefix.slopes(points, target, self.output).sum(0) for _, points in self.noisy(prefix, x))
        return components(prefix.pull_back(x, torch.as_tensor(total) / self.samples), self.directions, x)

    def surrogate(self, x: Tensor) -> Explainer:
        return self if x.dim() == 2 and self.samples <= 64 else replace(self, samples=2 * surrogate_size(x))
