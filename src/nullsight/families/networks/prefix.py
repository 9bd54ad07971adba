"""Finding a network's affine prefix: all up to its first linear layer, if that is affine and no path skips it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from nullsight.core.derivatives import derivative
from nullsight.core.inputs import is_finite
from nullsight.core.models.model import MODEL_ERRORS, Model, rows_per_pass
from nullsight.explainers.prefix import AffinePrefix
from nullsight.families.networks.passes.dispatch import transformed
from nullsight.families.networks.passes.functions import has_backward_hooks
from nullsight.families.networks.passes.layers import layer_output, tapped
from nullsight.families.networks.passes.sequences import as_built, sequence
from nullsight.families.networks.symmetry.tracing import Tracer
from nullsight.registry import first

# The most entries of a head's linear part that is worth forming.
_LARGEST_MATRIX = 2**18
# Larger passes leave the processor's cache, and have their memory handed back to the system each time.
_CACHED_BYTES = 2**20


@dataclass(frozen=True)
class _AfterLayer(AffinePrefix):
    """The model is run whole, with a hook that reads or replaces the layer's output.

    `matrix` is the head's `linear_part`, where it has been formed.
    """

    layer: nn.Module
    example: Tensor
    matrix: Tensor | None = None

    def head(self, x: Tensor) -> Tensor:
        return layer_output(self.model, self.layer, x)

    def tail(self, z: Tensor) -> Tensor:
        # The head runs on one row, for nothing.
        model = self.model
        if model.batched:
            with self.layer.register_forward_hook(lambda *_: _expendable(z)):
                return model.rows(model.run(self.example.clone()), len(z))
        pending = list(z)
        with (
            self.layer.register_forward_pre_hook(lambda _, args: args[0][:1]),
            tapped(self.layer, lambda _: pending.pop(0)),
        ):
            return model.rows(torch.stack([model.run(self.example[0]) for _ in z]), len(z))

    def pull_back(self, x: Tensor, slope: Tensor) -> Tensor:
        return self._through_head(x, slope) if self.matrix is None else (slope @ self.matrix.T).view(x.shape)

    def mixer(self, masks: Tensor, background: Tensor) -> Callable[[Tensor], Tensor]:
        """The head is affine, so the parts from a row and from the background go through it apart."""
        kept, origin = masks.to(background), self._origin

        def moved(points: Tensor) -> Tensor:
            flat = points.flatten(0, 1)
            change = self.head(flat) - origin if self.matrix is None else flat.flatten(1) @ self.matrix
            return change.unflatten(0, points.shape[:2])

        absent = moved(background * (1 - kept)) + origin
        return lambda rows: moved(rows[:, None] * kept)[:, None] + absent

    def mixtures_per_pass(self, x: Tensor) -> int:
        size = rows_per_pass(self._origin)
        return min(size, _CACHED_BYTES // self._origin.nbytes) if self.matrix is not None and x.is_cpu else size

    @cached_property
    def _origin(self) -> Tensor:
        return self.head(torch.zeros_like(self.example)).detach()

    def _through_head(self, x: Tensor, slope: Tensor) -> Tensor:
        with torch.enable_grad():
            at = x.detach().requires_grad_()
            return derivative(self.head(at) * slope, at, graph=slope.requires_grad)

    def linear_part(self) -> Tensor | None:
        """The head's linear part, [features, outputs], if the head is one layer of a table's model."""
        weight = self.layer.get_parameter("weight")
        if not self.model.batched or weight.numel() > _LARGEST_MATRIX:
            return None
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            move = (self.example.abs() + 1) * torch.linspace(1, 2, self.example.numel()).to(weight).view_as(
                self.example
            )
            if (heads := self.head(torch.cat([self.example, self.example + move]))).shape != (2, len(weight)):
                return None
            rows = self.example.expand(len(weight), *self.example.shape[1:])
            matrix = self._through_head(rows, torch.eye(len(weight)).to(heads)).flatten(1).T
            # The gradient is not the linear part where the model freezes its head, or alters its backward pass.
            change = heads[1] - heads[0]
            return matrix if (change - move.flatten() @ matrix).norm() <= 1e-4 * change.norm() else None


def find_prefix(model: Model, example: Tensor) -> AffinePrefix | None:
    # Nothing is linear in a blank, and only the model itself knows what to make of one.
    if not model.gradients or not is_finite(example) or (model.encoder is None and model.schema.blanks):
        return None
    modules = list(model.module.modules())
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules) or has_backward_hooks(model.module):
        return None
    weighted = [module for module in modules if getattr(module._parameters.get("weight"), "ndim", 0) > 1]
    # The first may lie in one branch of a pipeline's preprocessing, so the first outside any branch is tried too.
    outermost = [layer for layer in sequence(model.module) if layer in weighted]
    return first(_after(model, layer, example) for layer in dict.fromkeys(weighted[:1] + outermost[:1]))


def _after(model: Model, layer: nn.Module, example: Tensor) -> AffinePrefix | None:
    # A table's columns may be encoded or dropped on their way to the layer.
    shape, width = layer.get_parameter("weight").shape, example.numel() if model.batched else example.shape[-1]
    if len(shape) != 2 or (example.dim() != 2 and shape[1] != width):
        return None
    first_layer, *later = sequence(model.module)
    opens = first_layer is layer and type(layer) is nn.Linear and as_built(layer) and example.dim() == 2
    if opens and not any(part is layer for module in later for part in module.modules()):
        # Nothing is in front of it, which spares a small job the trace.
        return _AfterLayer(model, layer, example, layer.get_parameter("weight").detach().T)
    tracer, source = Tracer(), example.clone().requires_grad_()
    seen: list[int | None] = []

    def pin(output: Tensor) -> None:
        # A checkpointed layer is run again without the hook that replaces its output.
        seen.append(None if tracer.pinned or transformed() else tracer.node(output))
        tracer.pin(output)

    tracer.follow(source)
    with torch.enable_grad(), tapped(layer, pin), tracer.watch():
        tracer.pin(model.logits(source))
    if len(seen) != 1 or tracer.pinned != {seen[0]} or tracer.branched:
        return None
    prefix = _AfterLayer(model, layer, example)
    return replace(prefix, matrix=prefix.linear_part()) if _agrees(prefix) else None


@torch.no_grad()
def _agrees(prefix: _AfterLayer) -> bool:
    """Whether the tail runs on more rows than the head did: it cannot if it takes the batch size from the input."""
    x = torch.cat([prefix.example, prefix.example / 2, prefix.example + 1])
    try:
        whole, joined = prefix.model.logits(x), prefix.tail(prefix.head(x))
    except MODEL_ERRORS:
        return False
    return torch.equal(whole, joined)


def _expendable(z: Tensor) -> Tensor:
    """An in-place activation may overwrite z, unless a gradient is to be taken there."""
    return z.clone() if z.requires_grad else z
