"""The canonical point of an orbit: the likeliest input, under the reference data, that the model cannot tell from x."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.core.models.memo import remembered
from nullsight.core.models.model import Model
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

    def __call__(self, network: Model, x: Tensor) -> Tensor:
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
            point = flat - _Projection.apply(flat - mean, _kernel_of(network, x))
        else:
            order = None if self.order is None else self.order.to(x.device)
            blocks = (flat if order is None else flat[:, order]).reshape(-1, len(mean))
            point = torch.addmm(mean, (blocks - mean) @ self.read.to(flat).T, self.write.to(flat)).view_as(flat)
            point = point if order is None else point[:, order.argsort()]
        point = point if self.kept is None else torch.where(self.kept.to(x.device), given, point)
        return point.to(x.dtype).reshape(x.shape)


@remembered(lambda network, x: network.module)
def _kernel_of(network: Model, x: Tensor) -> Kernel:
    return discover(network, x.detach())[0]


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
