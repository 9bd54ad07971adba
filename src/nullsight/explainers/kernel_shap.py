"""KernelSHAP (Lundberg and Lee, 2017)."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.explainer import Explainer, as_points
from nullsight.core.inputs import differs
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.explainers.base import Affine
from nullsight.explainers.gradient_shap import GradientSHAP
from nullsight.explainers.integrated_gradients import surrogate_size
from nullsight.explainers.masking import masked_scores

# The regression holds a matrix of features by features.
MOST_FEATURES = 4096
_RUN = 4096


@dataclass(frozen=True, eq=False)
class KernelSHAP(Explainer):
    """Shapley values against a background, by weighted regression on `samples` coalitions.

    They are exact when `samples` covers every coalition. No feature is selected away, as with shap's `l1_reg=False`.
    It takes up to 4,096 features.
    """

    background: Any = 0.0
    samples: int = 2048

    name = "kernel-shap"
    uses_gradients = False

    @property
    def random(self) -> bool:
        return True

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        features = x[0].numel()
        if features > MOST_FEATURES:
            raise InputError(f"KernelSHAP takes at most {MOST_FEATURES} features; got {features}. Use ns.GradientSHAP.")
        if self.samples < min(2 * features, 2**features - 2):
            raise InputError(
                f"KernelSHAP needs at least {2 * features} samples for {features} features; got {self.samples}."
            )
        background = as_points(self.background, x, model, "background")
        masks, weights, solver = (part.to(x.device) for part in coalitions(features, self.samples, self.seed))

        ends = torch.arange(2, device=x.device).bool()[:, None].repeat(1, features)
        moments = x.new_zeros(features, len(x), dtype=torch.float64)
        for batch, weight in zip(masks.split(_RUN), weights.split(_RUN), strict=True):
            every = torch.cat([ends, batch]).view(-1, *x.shape[1:])
            values = masked_scores(model, x, target, self.output, every, background[:, None]).double()
            empty, full = values[:2]
            moments = moments + batch.T.double() @ (weight[:, None] * (values[2:] - empty))
        shares = (solver @ torch.cat([moments, (full - empty)[None]])).T

        # A feature that equals the whole background has no effect; sampling must not give it one.
        flat = background.flatten(1)
        active = differs(x.flatten(1), flat[0]) | differs(flat, flat[0]).any(0)
        stray = (shares * ~active).sum(1, keepdim=True) / active.sum(1, keepdim=True).clamp_min(1)
        return ((shares + stray) * active).to(x.dtype).view_as(x)

    def surrogate(self, x: Tensor) -> Explainer:
        return GradientSHAP(self.background, surrogate_size(x) + 4, output=self.output)

    def approximation(self) -> Explainer:
        return PermutationSHAP(self.background, output=self.output)

    def linearised(self) -> Affine:
        """Expected gradients, which are the Shapley values of features that are split ever more finely."""
        return GradientSHAP(self.background, 64, output=self.output)


@dataclass(frozen=True, eq=False)
class PermutationSHAP(Explainer):
    """Rough Shapley values from a few fixed `walks` from a background row to x, half of them the others' reverse.

    Its errors hardly change with x, so its differences follow KernelSHAP's at a small share of the model calls.
    """

    background: Any
    walks: int = 16

    name = "permutation-shap"
    uses_gradients = False

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        background = as_points(self.background, x, model, "background")
        turns, taken = (part.to(x.device) for part in _walks(self.walks, x[0].numel()))
        starts = background[torch.arange(self.walks).repeat_interleave(taken.shape[1]) % len(background)]
        values = masked_scores(model, x, target, self.output, taken.view_as(starts), starts[None]).T
        steps = values.reshape(len(x), self.walks, -1).diff(dim=2)
        return steps.gather(2, turns.expand_as(steps)).mean(1).to(x.dtype).view_as(x)


def _walks(count: int, features: int) -> tuple[Tensor, Tensor]:
    """Each feature's turn in each walk, and which features are taken after each turn, [walks, turns + 1, features]."""
    turns = torch.rand(count // 2, features, generator=torch.Generator().manual_seed(0)).argsort(1)
    turns = torch.cat([turns, features - 1 - turns])
    return turns, turns[:, None] < torch.arange(features + 1)[:, None]


@lru_cache(maxsize=8)
def coalitions(features: int, samples: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Masks, their Shapley-kernel weights, and the matrix that solves the constrained regression on them.

    The smallest and largest sizes weigh most, and are listed in full while the samples allow. The others are drawn,
    each with its complement.
    """
    sizes = np.arange(1, features // 2 + 1)
    mass = np.where(2 * sizes == features, 1, 2) / (sizes * (features - sizes))
    halves, weights, left = [np.zeros((0, features), bool)], [np.zeros(0)], samples // 2
    everything = features < 40 and 2**features - 2 <= samples
    while len(sizes):
        size = int(sizes[0])
        pairs = math.comb(features, size) // (2 if 2 * size == features else 1)
        if not everything and pairs > left * mass[0] / mass.sum() + 1e-9:
            break
        listed = np.array(list(itertools.islice(itertools.combinations(range(features), size), pairs)))
        halves.append(np.zeros((pairs, features), bool))
        np.put_along_axis(halves[-1], listed, True, 1)
        weights.append(np.full(pairs, mass[0] / pairs))
        sizes, mass, left = sizes[1:], mass[1:], left - pairs
    if len(sizes) and left:
        generator = np.random.default_rng(seed)
        drawn = generator.choice(sizes, left, p=mass / mass.sum())
        halves.append(generator.permuted(np.arange(features) < drawn[:, None], axis=1))
        weights.append(np.full(left, mass.sum() / left))
    half = torch.from_numpy(np.concatenate(halves))
    masks, weight = torch.cat([half, ~half]), torch.from_numpy(np.concatenate(weights)).repeat(2)

    # The last equation makes the values add up to the change in output.
    system = torch.ones(features + 1, features + 1, dtype=torch.float64)
    system[-1, -1], system[:-1, :-1] = 0, 0
    for batch, batch_weights in zip(masks.split(_RUN), weight.split(_RUN), strict=True):
        system[:-1, :-1] += (batch * batch_weights[:, None]).T @ batch.double()
    return masks, weight, torch.linalg.pinv(system, hermitian=True, rtol=1e-12)[:-1]
