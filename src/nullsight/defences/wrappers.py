"""Explainers that put a defence around another explainer."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor

from nullsight.core.models.model import Model
from nullsight.defences.storage import write_defence
from nullsight.errors import InputError
from nullsight.explainers.adopted.blackbox import prepared
from nullsight.explainers.base import Explainer
from nullsight.explainers.wrapper import Wrapper
from nullsight.families.networks.defences.canonical import Filter
from nullsight.families.networks.symmetry.edits import Response

_COPIES = 16


@dataclass(frozen=True, eq=False)
class Hardened(Wrapper):
    """What every defence shares: it can be saved without the reference data."""

    method: ClassVar[str]

    def tensors(self) -> dict[str, Tensor | None]:
        """What was learned from the reference data."""
        return {}

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.method}-{self.inner.name}"

    def prepare(self, network: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        return replace(self, inner=prepared(self.inner, network, x, target, reference))

    def save(self, path: str | Path) -> None:
        """Write the defence, which holds statistics of the reference data but none of its rows."""
        write_defence(path, "hardened explainer", self.tensors(), method=self.method)

    def _checked(self, x: Tensor, size: int) -> Explainer:
        if x[0].numel() % size:
            raise InputError(f"This explainer was hardened for other inputs than those of shape {tuple(x.shape[1:])}.")
        return self.seeded


@dataclass(frozen=True, eq=False)
class Canonical(Hardened):
    """`inner` at the canonical point of the input's orbit."""

    filter: Filter

    method = "canonical"
    trusts_gradients = False

    @property
    def response(self) -> Response:
        return "invariant" if self.repeatable else "other"

    @property
    def local(self) -> bool:  # type: ignore[override]
        return self.inner.local and self.filter.read is not None and self.filter.order is None

    def narrowed(self, network: Model, x: Tensor) -> tuple[Model, Tensor, Explainer]:
        # A filter that mixes the nodes needs all of them.
        return super().narrowed(network, x) if len(self.filter.mean) == x.shape[-1] else (network, x, self)

    def on_nodes(self, nodes: Tensor, shape: torch.Size) -> Self:
        kept = None if self.filter.kept is None else self.filter.kept.view(shape)[nodes.cpu()].flatten()
        return replace(self, inner=self.inner.on_nodes(nodes, shape), filter=replace(self.filter, kept=kept))

    def covers(self, complete: bool, frozen: Tensor) -> bool:
        return complete and (self.filter.kept is None or not (self.filter.kept.to(frozen.device) & ~frozen).any())

    def tensors(self) -> dict[str, Tensor | None]:
        return vars(self.filter)

    def attribute(self, network: Model, x: Tensor, target: Tensor) -> Tensor:
        return self._checked(x, len(self.filter.mean)).explain(network, self.filter(network, x), target)


@dataclass(frozen=True, eq=False)
class Unchanged(Hardened):
    """`inner` as it is: what `harden` gives where no defence helps."""

    method = "none"
    takes_text = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    def prepare(self, network: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        return prepared(self.inner, network, x, target, reference)

    def attribute(self, network: Model, x: Tensor, target: Tensor) -> Tensor:
        return self.seeded.explain(network, x, target)


@dataclass(frozen=True, eq=False)
class Smooth(Hardened):
    """The mean of `inner` over 16 fixed noisy copies of the input. `sigma` is flat, one number a feature.

    One that is `rough` takes only the one opposite pair that its seed picks, for a search.
    """

    sigma: Tensor
    rough: bool = False

    method = "smooth"

    @property
    def random(self) -> bool:
        return self.rough or self.inner.random

    def tensors(self) -> dict[str, Tensor | None]:
        return {"sigma": self.sigma}

    def attribute(self, network: Model, x: Tensor, target: Tensor) -> Tensor:
        inner = self._checked(x, len(self.sigma))
        noise = torch.randn(_COPIES // 2, len(self.sigma), generator=torch.Generator().manual_seed(0))
        noise = noise[self.seed % len(noise)][None] if self.rough else noise
        offsets = (torch.cat([noise, -noise]) * self.sigma.cpu()).to(x).view(-1, *x.shape[1:])
        return torch.stack([inner.explain(network, x + offset, target) for offset in offsets]).mean(0)

    def guide(self, x: Tensor) -> Explainer:
        return replace(self, inner=self.inner.guide(x), rough=True)
