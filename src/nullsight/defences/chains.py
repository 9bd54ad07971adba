"""Reading a model as a plain chain of affine maps and activations, if it is one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.models.dispatch import Watch, tree_leaves
from nullsight.models.network import Network, is_large
from nullsight.symmetries.operations import name_of
from nullsight.symmetries.operator import Operator
from nullsight.symmetries.tracing import Tracer

# The steepest slope of each activation, rounded up.
_STEEPEST = {"relu": 1.0, "leaky_relu": 1.0, "tanh": 1.0, "softplus": 1.0, "sigmoid": 0.25, "gelu": 1.13, "silu": 1.1}
_MOST_ENTRIES = 2**23


@dataclass(frozen=True)
class Link:
    """z = weight·h + bias, in float64, and the activation that follows.

    `leak` is its slope below zero (1 after the last layer), or None if it is not piecewise linear.
    """

    weight: Tensor
    bias: Tensor
    leak: float | None
    steepest: float


def read_chain(network: Network, x: Tensor) -> list[Link] | None:
    """None for a model with skip connections, branches or any other operation, or with layers too large to store."""
    if network.graph or is_large(x):
        return None
    reader = _Reader(x[:1].clone().requires_grad_())
    with torch.no_grad():
        network.logits(x[:1])
    with torch.enable_grad(), Watch(reader.handle):
        logits = network.logits(reader.source)
    reader.close(logits, 1.0, 1.0)
    if not reader.plain:
        return None
    links = []
    for tracer, source, result, leak, steepest in reader.stretches:
        if source.shape[:1] != (1,):
            return None
        operator = Operator.from_tracers([tracer], source)
        if operator.outputs != result.numel() or operator.outputs * operator.columns > _MOST_ENTRIES:
            return None
        weight = operator.matrix()
        links.append(Link(weight, result.flatten().double() - weight @ source.flatten().double(), leak, steepest))
    return links


class _Reader:
    """Traces each stretch between two activations on its own."""

    def __init__(self, source: Tensor) -> None:
        self.stretches: list[tuple[Tracer, Tensor, Tensor, float | None, float]] = []
        self.plain = True
        self._open(source)

    def _open(self, source: Tensor) -> None:
        self.source, self._start, self._tracer = source, source.detach().clone(), Tracer()
        self._tracer.follow(source)

    def close(self, result: Tensor, leak: float | None, steepest: float) -> None:
        self.plain &= not self._tracer.pinned and self._tracer.node(result) is not None
        self._tracer.pin(result)
        self.stretches.append((self._tracer, self._start, result.detach().clone(), leak, steepest))

    def handle(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(operation)
        if not self.plain or name == "detach":
            return self._tracer.handle(operation, args, kwargs) if self.plain else operation(*args, **kwargs)
        for leaf in tree_leaves((args, kwargs)):
            if not self._tracer.varies(leaf) and any(stretch[0].varies(leaf) for stretch in self.stretches):
                self.plain = False
        if name not in _STEEPEST or not self._tracer.varies(args[0]):
            return self._tracer.handle(operation, args, kwargs)
        leak = {"relu": 0.0, "leaky_relu": args[1] if len(args) > 1 else 0.01}.get(name)
        self.plain &= leak is None or 0 <= leak <= 1
        self.close(args[0], leak, _STEEPEST[name])
        result = operation(*args, **kwargs)
        self._open(result)
        return result
