"""Finding, by its numbers, the built-in explainer that somebody else's resembles."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.core.explainer import Explainer
from nullsight.core.inputs import thinned
from nullsight.core.models.model import Model, is_large
from nullsight.core.summary import typical_row
from nullsight.errors import InputError
from nullsight.explainers.gradient import Gradient, InputXGradient
from nullsight.explainers.gradient_shap import GradientSHAP
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.explainers.kernel_shap import KernelSHAP
from nullsight.explainers.occlusion import Occlusion
from nullsight.explainers.smoothgrad import SmoothGrad
from nullsight.explainers.wrapper import Wrapper
from nullsight.registry import families

# The cosine from which a search gains by following the built-in explainer.
_CLOSE = 0.9


@dataclass(frozen=True)
class Likeness:
    """A built-in explainer, its mean cosine to the user's, and whether the two are equal up to rounding."""

    explainer: Explainer
    cosine: float
    exact: bool

    @property
    def close(self) -> bool:
        """Whether it moves nearly as the user's does."""
        return self.cosine >= _CLOSE


@dataclass(frozen=True, eq=False)
class Displayed(Wrapper):
    """An explainer as people often show it: in magnitude, and for images summed over the channels."""

    absolute: bool
    pooled: bool

    name = "displayed"

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        attributions = self.seeded.explain(model, x, target)
        attributions = attributions.abs() if self.absolute else attributions
        return attributions.sum(1, keepdim=True) if self.pooled else attributions


def common_explainers(model: Model, x: Tensor, reference: Tensor) -> Iterator[Explainer]:
    """The explainers that people most often wrap, cheapest first."""
    mean = typical_row(model.schema, reference)[None] if x.dim() == 2 else reference.mean(0, keepdim=True)
    particular = [explainer for family in families() for explainer in family.lookalikes(model, x) or ()]
    if not model.gradients:
        yield from particular
        yield from (
            KernelSHAP(thinned(reference, 16), max(512, 4 * x[0].numel())),
            Occlusion(baseline=mean),
        )
        return
    yield from (Gradient(), InputXGradient(), IntegratedGradients())
    yield from particular
    if not is_large(x):
        yield IntegratedGradients(mean)
        yield GradientSHAP(reference[:64], 128)
        yield SmoothGrad(0.3 * reference.std(0).nan_to_num(0.3) if len(reference) > 1 else 0.1)
    if x.dim() == 2 and x.shape[1] <= 256:
        yield from (Occlusion(), Occlusion(baseline=mean))


def closest(
    theirs: Tensor, candidates: Iterable[Explainer], model: Model, x: Tensor, target: Tensor
) -> Likeness | None:
    """The candidate, on logits or on probabilities, whose attributions on `x` are most like `theirs`."""
    best, absolute = None, bool((theirs >= 0).all())
    for candidate in candidates:
        for output in ("logit", "probability"):
            explainer = replace(candidate, output=output)
            try:
                ours = explainer.explain(model, x, target)
            except InputError:
                continue  # It does not apply to this model.
            pooled = ours.dim() == 4 and ours[:, 0].numel() == theirs.numel() != ours.numel()
            if (absolute and (ours < 0).any()) or pooled:
                explainer, ours = Displayed(explainer, absolute, pooled), ours.abs() if absolute else ours
                ours = ours.sum(1) if pooled else ours
            if ours.numel() != theirs.numel() or not ours.isfinite().all():
                continue
            ours, flat = ours.flatten(1).double(), theirs.flatten(1).double()
            cosine = float(torch.cosine_similarity(ours, flat, eps=1e-30).mean())
            if flat.any() and ((ours - flat).norm(dim=1) <= 1e-3 * flat.norm(dim=1)).all():
                return Likeness(explainer, cosine, True)
            if best is None or cosine > best.cosine + 1e-6:
                best = Likeness(explainer, cosine, False)
    return best
