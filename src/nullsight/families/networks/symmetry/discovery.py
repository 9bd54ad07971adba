"""Tracing a model for its kernel, and confirming the result on the model itself."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nullsight.core.models.model import Model, examples_of
from nullsight.families.networks.passes.layers import layer_output, tapped
from nullsight.families.networks.shared_input import SharedInput
from nullsight.families.networks.symmetry.kernels import Kernel
from nullsight.families.networks.symmetry.operator import Operator
from nullsight.families.networks.symmetry.structure import find_kernel, no_kernel
from nullsight.families.networks.symmetry.tracing import Tracer

# Each input that refutes the kernel is traced too. After this many traces, no kernel is claimed.
_MOST_BRANCHES = 8


def discover(model: Model, x: Tensor, layer: nn.Module | None = None) -> tuple[Kernel, torch.Size]:
    """The kernel of the model, or of what follows `layer`, and the shape of one point that it moves."""
    whole, excerpt = (model.unpicked, model.excerpt) if isinstance(model, SharedInput) else (model, False)
    return whole.cache(("kernel", x, layer), lambda: _trace(whole, x, layer, excerpt))


def _trace(model: Model, x: Tensor, layer: nn.Module | None, excerpt: bool) -> tuple[Kernel, torch.Size]:
    # A kernel of complete rows is one of rows with blanks too, which stay as they are.
    x = examples_of(x).nan_to_num(0)
    with torch.no_grad():
        points = x if layer is None else layer_output(model, layer, x)

    def run(rows: slice, values: Tensor) -> Tensor:
        if layer is None:
            return model.logits(values)
        pending = [values] if model.batched else list(values)
        with tapped(layer, lambda _: pending.pop(0) if pending else None):
            return model.logits(x[rows])

    tracers: list[Tracer] = []
    row: int | None = 0
    while row is not None and len(tracers) < _MOST_BRANCHES:
        tracer, source = Tracer(), points[row : row + 1].clone().requires_grad_()
        tracer.follow(source)
        with torch.enable_grad(), tracer.watch():
            tracer.pin(run(slice(row, row + 1), source))
        tracers.append(tracer)
        kernel = find_kernel(Operator.from_tracers(tracers, source), points.dtype, by_row=excerpt)
        # Inputs that were not traced may take branches that read the input in other ways.
        kernel.branched = any(tracer.branched for tracer in tracers)
        row = _first_counterexample(kernel, run, points, one_by_one=tracer.branched) if kernel.dim else None
    return (kernel if row is None else no_kernel(points[0].numel(), x.device)), points.shape[1:]


@torch.no_grad()
def _first_counterexample(
    kernel: Kernel, run: Callable[[slice, Tensor], Tensor], points: Tensor, *, one_by_one: bool
) -> int | None:
    """The first row whose output a move in the kernel changes by more than rounding does."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1, kernel.columns, generator=generator).to(points.device, torch.float64)
    flat = points.flatten(1).double()
    # Projection mixes the features, so the move is sized for the typical feature's units, not the largest's.
    sizes = flat.abs().mean(0)
    size = 0.1 * (float(sizes[sizes > 0].median()) if sizes.any() else 1.0)
    jitter = flat * torch.finfo(points.dtype).eps * noise.sign()

    def outputs(move: Tensor) -> Tensor:
        moved = (flat + move).to(points.dtype).reshape(points.shape)
        parts = [slice(row, row + 1) for row in range(len(points))] if one_by_one else [slice(None)]
        return torch.cat([run(rows, moved[rows]) for rows in parts]).double()

    clean = outputs(0 * noise)
    inside, outside, rounding = (
        (outputs(move) - clean).abs().amax(1) for move in (size * kernel.project(noise), size * noise, jitter)
    )
    resolution = torch.finfo(points.dtype).eps
    allowed = min(8 * rounding.max(), 0.1 * outside.max()) + 8 * resolution * clean.abs().max() + 1e-4 * outside.max()
    failed = (~(inside <= allowed)).nonzero()
    return int(failed[0]) if len(failed) else None
