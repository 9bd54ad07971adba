"""Reading a model as a plain chain of affine maps and activations, if it is one."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nullsight.core.models.model import Model, is_large
from nullsight.core.models.readout import plain
from nullsight.explainers.calculus import gradient
from nullsight.families.networks.passes.dispatch import Watch, tree_leaves
from nullsight.families.networks.passes.functions import ESCAPES, Calls, call_name, has_backward_hooks
from nullsight.families.networks.proofs.activations import IDENTITY, LOGISTIC, TANH, Activation, Rectifier
from nullsight.families.networks.shared_input import SharedInput
from nullsight.families.networks.symmetry.operator import Operator
from nullsight.families.networks.symmetry.tracing import Tracer

# The steepest slope of each activation, rounded up.
_STEEPEST = dict.fromkeys(("relu", "leaky_relu", "tanh", "softplus", "_softmax"), 1.0) | {
    "sigmoid": 0.25,
    "gelu": 1.13,
    "silu": 1.1,
}
# Each layer's weight is formed as a dense matrix in float64.
_MOST_ENTRIES = 2**23


@dataclass(frozen=True)
class AffineLayer:
    """z = weight·h + bias, in float64, and the activation that follows.

    `activation` is the identity after the last layer, and None if proofs do not know it. The bias is read off a rounded
    result, and `bias_size` is the size of the numbers that it was rounded at.
    """

    weight: Tensor
    bias: Tensor
    bias_size: Tensor
    activation: Activation | None
    steepest: float


def read_chain(model: Model, x: Tensor) -> list[AffineLayer] | None:
    """None for a model with skip connections, branches, altered gradients or any other operation, or a huge layer."""
    return model.cache("chain", lambda: _read(model, x))


def _read(model: Model, x: Tensor) -> list[AffineLayer] | None:
    if not model.gradients or isinstance(model, SharedInput) or is_large(x) or has_backward_hooks(model.module):
        return None
    reader = _Reader(x[:1].clone().requires_grad_())
    with torch.enable_grad(), Calls(ESCAPES | {"detach"}, reader.escape), Watch(reader.handle):
        logits = model.logits(reader.source)
    if model.readout is plain:
        reader.close(logits, IDENTITY, 1.0)
    if not reader.plain or not reader.stretches or not torch.equal(reader.stretches[-1][2].flatten(), logits.flatten()):
        return None
    layers = []
    for tracer, source, result, activation, steepest in reader.stretches:
        if source.shape[:1] != (1,):
            return None
        operator = Operator.from_tracers([tracer], source)
        if operator.outputs != result.numel() or operator.outputs * operator.columns > _MOST_ENTRIES:
            return None
        weight, start = operator.matrix(), source.flatten().double()
        bias = result.flatten().double() - weight @ start
        layers.append(AffineLayer(weight, bias, bias.abs() + weight.abs() @ start.abs(), activation, steepest))
    layers[-1] = replace(layers[-1], activation=IDENTITY, steepest=1.0)
    return layers if any(layer.activation is None for layer in layers) or _agrees(layers, model, x) else None


def _agrees(layers: list[AffineLayer], model: Model, x: Tensor) -> bool:
    """Whether the chain has the model's gradients at and around its inputs, which a custom backward pass may not."""
    generator = torch.Generator().manual_seed(0)
    x = x[torch.arange(64) % len(x)]
    x = x * (
        1 + (torch.linspace(0, 1, 64)[:, None] * torch.randn(64, x[0].numel(), generator=generator)).view_as(x).to(x)
    )
    mix = torch.randn(len(layers[-1].weight), generator=generator).to(layers[-1].weight)

    def chained(h: Tensor) -> Tensor:
        for layer in layers:
            h = (layer.activation or IDENTITY)(h @ layer.weight.T + layer.bias)
        return h @ mix

    real = gradient(lambda at: model.logits(at).double() @ mix, x).flatten(1).double()
    error = (gradient(chained, x.flatten(1).double()) - real).norm(dim=1)
    # Rounding may tip a unit that sits on its kink, but not in several rows.
    return int((error > max(1e-3, 8 * torch.finfo(x.dtype).eps) * real.norm(dim=1)).sum()) <= 1


class _Reader:
    """Traces each stretch between two activations on its own."""

    def __init__(self, source: Tensor) -> None:
        self.stretches: list[tuple[Tracer, Tensor, Tensor, Activation | None, float]] = []
        self.plain = True
        self._open(source)

    def _open(self, source: Tensor) -> None:
        self.source, self._start, self._tracer = source, source.detach().clone(), Tracer()
        self._tracer.follow(source)

    def close(self, result: Tensor, activation: Activation | None, steepest: float) -> None:
        self.plain &= not self._tracer.pinned and self._tracer.node(result) is not None
        self._tracer.pin(result)
        self.stretches.append((self._tracer, self._start, result.detach().clone(), activation, steepest))

    def escape(self, tensor: Tensor) -> None:
        self.plain &= not (self._tracer.varies(tensor) or self._is_stale(tensor))

    def handle(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = call_name(operation)
        if not self.plain:
            return operation(*args, **kwargs)
        # Autograd itself detaches what it saves, and the search for a final softmax looks at the output.
        if name not in ("detach", "view") and any(map(self._is_stale, tree_leaves((args, kwargs)))):
            self.plain = False
        if name not in _STEEPEST or not self._tracer.varies(args[0]):
            return self._tracer.handle(operation, args, kwargs)
        leak = {"relu": 0.0, "leaky_relu": args[1] if len(args) > 1 else 0.01}.get(name)
        self.plain &= leak is None or 0 <= leak <= 1
        activation = {"tanh": TANH, "sigmoid": LOGISTIC}.get(name) if leak is None else Rectifier(leak)
        self.close(args[0], activation, _STEEPEST[name])
        result = operation(*args, **kwargs)
        self._open(result)
        return result

    def _is_stale(self, value: Any) -> bool:
        """Whether it belongs to an earlier stretch, as a skip connection's does."""
        return not self._tracer.varies(value) and any(stretch[0].varies(value) for stretch in self.stretches)
