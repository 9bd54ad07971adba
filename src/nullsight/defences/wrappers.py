"""Explainers that put a defence around another explainer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from nullsight.core.explainer import Explainer
from nullsight.core.inputs import feature_mask
from nullsight.core.models.model import Model
from nullsight.core.summary import summarise
from nullsight.defences.storage import write_defence
from nullsight.errors import InputError
from nullsight.explainers.adopted.blackbox import prepared
from nullsight.explainers.wrapper import Wrapper

# Enough for the mean to move smoothly, at as many times the cost.
_COPIES = 16
# In standard deviations: twice the default budget, so that an edit moves the noisy copies by little of their spread.
_NOISE = 0.5


class NothingToDefend(UserWarning):
    """A defence would change nothing on this model."""


@dataclass(frozen=True, eq=False)
class Hardened(Wrapper):
    """What every defence shares: it can be saved without the reference data."""

    method: ClassVar[str]

    @classmethod
    def fit(cls, explainer: Explainer, model: Model, reference: Tensor, frozen: Any) -> Self:
        """The defence around `explainer`, learned from the reference rows. It leaves `frozen` features as they are."""
        return cls(explainer, seed=explainer.seed)

    @classmethod
    def restored(cls, inner: Explainer, tensors: Mapping[str, Tensor]) -> Self:
        """The defence around `inner`, from what `tensors` gave."""
        return cls(inner, **tensors, seed=inner.seed)  # type: ignore[arg-type]

    def tensors(self) -> dict[str, Tensor | None]:
        """What was learned from the reference data."""
        return {}

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.method}-{self.inner.name}"

    def prepare(self, model: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        return replace(self, inner=prepared(self.inner, model, x, target, reference))

    def save(self, path: str | Path) -> None:
        """Write the defence, which holds statistics of the reference data but none of its rows."""
        write_defence(path, "hardened explainer", self.tensors(), method=self.method)

    def _checked(self, x: Tensor, size: int) -> Explainer:
        if x[0].numel() % size:
            raise InputError(f"This explainer was hardened for other inputs than those of shape {tuple(x.shape[1:])}.")
        return self.seeded


@dataclass(frozen=True, eq=False)
class Unchanged(Hardened):
    """`inner` as it is: what `harden` gives where no defence helps."""

    method = "none"
    takes_text = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    def prepare(self, model: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        return prepared(self.inner, model, x, target, reference)

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        return self.seeded.explain(model, x, target)


@dataclass(frozen=True, eq=False)
class Smooth(Hardened):
    """The mean of `inner` over 16 fixed noisy copies of the input. `sigma` is flat, one number a feature.

    One that is `rough` takes only the one opposite pair that its seed picks, for a search.
    """

    sigma: Tensor
    rough: bool = False

    method = "smooth"

    @classmethod
    def fit(cls, explainer: Explainer, model: Model, reference: Tensor, frozen: Any) -> Self:
        if len(reference) < 2 or not reference.is_floating_point() or not model.schema.numeric:
            raise InputError("Smoothing needs several reference rows of numbers, to learn each feature's spread.")
        finite = reference.where(reference.isfinite(), torch.nan).flatten(1)
        spread = summarise(finite).std.to(reference.device, torch.float32).nan_to_num(0)
        return cls(explainer, _NOISE * spread * ~kept_features(model, reference, frozen), seed=explainer.seed)

    @property
    def random(self) -> bool:
        return self.rough or self.inner.random

    def tensors(self) -> dict[str, Tensor | None]:
        return {"sigma": self.sigma}

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        inner = self._checked(x, len(self.sigma))
        noise = torch.randn(_COPIES // 2, len(self.sigma), generator=torch.Generator().manual_seed(0))
        noise = noise[self.seed % len(noise)][None] if self.rough else noise
        offsets = (torch.cat([noise, -noise]) * self.sigma.cpu()).to(x).view(-1, *x.shape[1:])
        return torch.stack([inner.explain(model, x + offset, target) for offset in offsets]).mean(0)

    def surrogate(self, x: Tensor) -> Explainer:
        return replace(self, inner=self.inner.surrogate(x), rough=True)


def kept_features(model: Model, reference: Tensor, frozen: Any) -> Tensor:
    """The flat mask of what a fix leaves as it is: categories and the `frozen` features."""
    schema = model.schema
    kept = feature_mask(frozen, schema.shape, schema.names, "frozen")
    if schema.tabular:
        summary = summarise(reference)
        # In sparse data such as pixels, a column that is rarely lit may hold only 0 and 1 by chance.
        sparse = bool((~summary.whole & (summary.levels == 2) & (summary.low == 0)).any())
        kept |= summary.categorical & summary.whole & (summary.std > (0.1 if sparse else 0))
        kept[[*schema.levels, *schema.marked]] = True
    return kept.flatten().to(reference.device)
