"""The canonical point of an orbit: the likeliest input, under the reference data, that the model cannot tell from x."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from nullsight.core.explainer import Explainer, Response
from nullsight.core.models.model import Model, require_gradients
from nullsight.defences.wrappers import Hardened, NothingToDefend, kept_features
from nullsight.errors import InputError
from nullsight.families.networks.defences.population import Population
from nullsight.families.networks.symmetry.discovery import discover
from nullsight.families.networks.symmetry.kernels import Blocks, Kernel


@dataclass(frozen=True, eq=False)
class Filter:
    """x ↦ mean + (x − mean)·readᵀ·write on each block of the input, with the `kept` features left as they are.

    `order` lists the input's positions block by block. Without `read` and `write`, it removes x − mean's part in the
    model's own kernel, which serves where that kernel has no blocks.
    """

    mean: Tensor
    read: Tensor | None
    write: Tensor | None
    order: Tensor | None
    kept: Tensor | None

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        flat = x.flatten(1).to(torch.promote_types(x.dtype, torch.float32))
        given, mean = flat, self.mean.to(flat)
        if (flat.isnan() if self.kept is None else flat.isnan() & ~self.kept.to(x.device)).any():
            raise InputError(
                "A row has a blank in a column that had none when this explainer was hardened. Harden it again, with "
                "reference rows that have blanks there, or with that column in `frozen`."
            )
        # Every blank is kept, so what stands in for it changes nothing.
        flat = flat.nan_to_num(0)
        if self.read is None or self.write is None:
            point = flat - _Projection.apply(flat - mean, model.cache("kernel", lambda: discover(model, x.detach())[0]))
        else:
            order = None if self.order is None else self.order.to(x.device)
            blocks = (flat if order is None else flat[:, order]).reshape(-1, len(mean))
            point = torch.addmm(mean, (blocks - mean) @ self.read.to(flat).T, self.write.to(flat)).view_as(flat)
            point = point if order is None else point[:, order.argsort()]
        point = point if self.kept is None else torch.where(self.kept.to(x.device), given, point)
        return point.to(x.dtype).reshape(x.shape)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, v: Tensor, kernel: Kernel) -> Tensor:
        ctx.kernel = kernel
        return kernel.project(v.double()).to(v.dtype)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        return _Projection.apply(slope, ctx.kernel), None


def canonical_filter(kernel: Kernel, reference: Tensor, kept: Tensor) -> tuple[Filter, Population | None]:
    """x̂ = μ + ΣWᵀ(WΣWᵀ)⁺W(x − μ). The `kept` features count as read by W, so x̂ agrees with x on them.

    Patches and nodes share one mean and covariance. `kept` is flat, and must then be the same in every block.
    """
    flat = reference.flatten(1).double().nan_to_num(0)
    if not isinstance(kernel, Blocks):
        return Filter(flat.mean(0), None, None, None, None), None
    blocks = kernel.split(flat).flatten(0, 1)
    # One small graph is a single row, but its nodes show how each feature varies.
    lone = len(blocks) == 1 and reference.dim() == 3
    population = Population.fit(reference[0]).repeated(reference.shape[1]) if lone else Population.fit(blocks)
    columns = kernel.split(kept[None])[0].any(0).nonzero()[:, 0]
    rows = torch.cat([kernel.rows, torch.nn.functional.one_hot(columns, kernel.size).to(flat)])
    return Filter(population.mean, *population.given(rows), kernel.order, kept if kept.any() else None), population


@dataclass(frozen=True, eq=False)
class Canonical(Hardened):
    """`inner` at the canonical point of the input's orbit."""

    filter: Filter

    method = "canonical"

    @classmethod
    def fit(cls, explainer: Explainer, model: Model, reference: Tensor, frozen: Any) -> Self:
        """Without a kernel each orbit is one point, and the explainer is unchanged."""
        require_gradients(model, "The canonical fix")
        kernel, kept = discover(model, reference)[0], kept_features(model, reference, frozen)
        if model.schema.tabular:
            # A blank has no place in the affine map to the canonical point.
            kept |= reference.isnan().any(0)
            kept[list(model.schema.blanks)] = True
        if not kernel.dim:
            warnings.warn(
                "The model has no kernel, so the canonical fix changes nothing. Try method='smooth'.",
                NothingToDefend,
                4,
            )
            one = torch.ones(1, 1, dtype=torch.float64)
            return cls(explainer, Filter(0 * one[0], one, one, None, kept=one[0].bool()), seed=explainer.seed)
        if isinstance(kernel, Blocks) and kernel.rank * kernel.blocks <= 1:
            raise InputError(
                "The model reads its input through a single direction (its first layer has rank 1), so the canonical "
                "point would give every input the same ranking of features. This fix does not suit it."
            )
        if kept.any() and not isinstance(kernel, Blocks):
            raise InputError("Features cannot be frozen in the canonical point of a large overlapping convolution.")
        return cls(explainer, canonical_filter(kernel, reference, kept)[0], seed=explainer.seed)

    @classmethod
    def restored(cls, inner: Explainer, tensors: Mapping[str, Tensor]) -> Self:
        optional = (tensors.get(name) for name in ("read", "write", "order", "kept"))
        return cls(inner, Filter(tensors["mean"], *optional), seed=inner.seed)

    @property
    def response(self) -> Response:
        return "invariant" if self.repeatable else "other"

    def keeps_only(self, frozen: Tensor) -> bool:
        """Whether every feature that it leaves as it is lies in this flat mask."""
        return self.filter.kept is None or not (self.filter.kept.to(frozen.device) & ~frozen).any()

    def tensors(self) -> dict[str, Tensor | None]:
        return vars(self.filter)

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        return self._checked(x, len(self.filter.mean)).explain(model, self.filter(model, x), target)
