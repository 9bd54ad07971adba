"""Integrated gradients (Sundararajan, Taly and Yan, 2017)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.explainer import Explainer, as_points
from nullsight.core.models.model import Model, is_large
from nullsight.explainers.base import Affine
from nullsight.explainers.calculus import along, batches, gauss_legendre
from nullsight.explainers.prefix import affine_prefix


@dataclass(frozen=True, eq=False)
class IntegratedGradients(Affine):
    """(x − baseline) ⊙ the gradient averaged along the line between them, by Gauss–Legendre quadrature.

    An affine map takes lines to lines, so the integral is taken after the model's first layer and pulled back once.
    """

    baseline: Any = 0.0
    steps: int = 50

    name = "ig"

    def nodes(self) -> tuple[Tensor, Tensor]:
        return gauss_legendre(self.steps)

    def factors(self, model: Model, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        baseline = as_points(self.baseline, x, model)
        prefix = affine_prefix(model, x)
        start = prefix.head(baseline)
        span = prefix.head(x) - start
        nodes, weights = (part.to(span) for part in self.nodes())
        mean = span.new_zeros(span.numel())
        for part in batches(self.steps, span):
            slopes = prefix.slopes(torch.addcmul(start, along(nodes[part], span), span), target, self.output)
            mean = torch.addmv(mean, slopes.flatten(1).T, weights[part])
        mean = prefix.pull_back(x, mean.view_as(span))
        return (x - baseline) * mean, mean

    def surrogate(self, x: Tensor) -> Explainer:
        steps = surrogate_size(x)
        return self if self.steps <= steps else EstimatedIG(self.baseline, steps, output=self.output)


@dataclass(frozen=True, eq=False)
class EstimatedIG(IntegratedGradients):
    """An unbiased estimate from a few evenly spaced nodes. A search reseeds it, so that it cannot fit those few."""

    @property
    def random(self) -> bool:
        return True

    def nodes(self) -> tuple[Tensor, Tensor]:
        # Successive seeds fill the gaps that earlier ones left.
        offset = (0.5 + self.seed * (np.sqrt(5) - 1) / 2) % 1
        return (torch.arange(self.steps) + offset) / self.steps, torch.full((self.steps,), 1 / self.steps)


def surrogate_size(x: Tensor) -> int:
    """How many gradients for each input one step of a search can afford."""
    return 12 if x.dim() == 2 else 6 if not is_large(x) else 2
