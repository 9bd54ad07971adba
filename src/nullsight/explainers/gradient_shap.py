"""GradientSHAP, also called expected gradients (Erion et al., 2021)."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.explainer import Explainer, as_points
from nullsight.core.models.model import Model
from nullsight.explainers.base import Affine
from nullsight.explainers.calculus import along, batches
from nullsight.explainers.integrated_gradients import surrogate_size
from nullsight.explainers.prefix import affine_prefix


@dataclass(frozen=True, eq=False)
class GradientSHAP(Affine):
    """The mean of (x − b) ⊙ the gradient at a random point between x and a random row b of the background."""

    background: Any = 0.0
    samples: int = 50

    name = "gradient-shap"

    @property
    def random(self) -> bool:
        return True

    def draws(self, rows: int) -> tuple[Tensor, Tensor]:
        """For each sample, the background row and how far along the line the point lies. Both are stratified."""
        generator = np.random.default_rng(self.seed)
        chosen = generator.permutation(rows)[np.arange(self.samples) % rows]
        places = (generator.permutation(self.samples) + generator.random(self.samples)) / self.samples
        return torch.from_numpy(chosen), torch.from_numpy(places)

    def factors(self, model: Model, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        background = as_points(self.background, x, model, "background")
        prefix = affine_prefix(model, x)
        end = prefix.head(x)
        chosen, places = self.draws(len(background))
        weighted, mean = torch.zeros_like(x), torch.zeros_like(x)
        for part in batches(self.samples, x):
            rows = background[chosen[part]]
            start = prefix.head(rows)[:, None]
            slope = prefix.slopes(torch.addcmul(start, along(places[part], end), end - start), target, self.output)
            slope = prefix.pull_back(x.expand(len(rows), *x.shape).flatten(0, 1), slope.flatten(0, 1))
            slope = slope.reshape(len(rows), *x.shape)
            weighted, mean = weighted + (rows[:, None] * slope).sum(0), mean + slope.sum(0)
        return (x * mean - weighted) / self.samples, mean / self.samples

    def surrogate(self, x: Tensor) -> Explainer:
        return self if x.dim() == 2 and self.samples <= 64 else replace(self, samples=2 * surrogate_size(x))
