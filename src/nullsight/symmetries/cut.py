"""Cutting a model after its first affine layer, so that explainers can work in that layer's few coordinates."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nullsight.models.functions import has_backward_hooks
from nullsight.models.layers import activation, tapped
from nullsight.models.network import Network, predict
from nullsight.symmetries.tracing import Tracer


@dataclass(frozen=True)
class Cut:
    """F = tail ∘ head with an affine head. Where no layer qualifies, the head is the identity."""

    network: Network
    layer: nn.Module | None
    example: Tensor

    def head(self, x: Tensor) -> Tensor:
        return x if self.layer is None else layer_output(self.network, self.layer, x)

    def tail(self, z: Tensor) -> Tensor:
        """The logits, from the head's output. The head runs on one row, for nothing. `z` may be overwritten."""
        if self.layer is None:
            return self.network.logits(z)
        if not self.network.per_graph:
            # An in-place activation may overwrite z, unless a gradient is to be taken there.
            with self.layer.register_forward_hook(lambda *_: z.clone() if z.requires_grad else z):
                return self.network.rows(self.network.run(self.example.clone()), len(z))
        pending = list(z)
        with (
            self.layer.register_forward_pre_hook(lambda _, args: args[0][:1]),
            tapped(self.layer, lambda _: pending.pop(0)),
        ):
            return self.network.rows(torch.stack([self.network.run(self.example[0]) for _ in z]), len(z))


def layer_output(network: Network, layer: nn.Module, x: Tensor) -> Tensor:
    """The layer's first output for each input of the batch."""
    if network.per_graph:
        return torch.stack([activation(network.logits, layer, graph[None]) for graph in x])
    return activation(network.logits, layer, x)


def cut(network: Network, x: Tensor) -> Cut:
    """Cut after the first linear layer if everything in front of it is affine and all paths lead through it."""
    key = ("cut", x.shape[1:])
    if key not in network.memo:
        example = x[:1].detach().clone()
        layer = _first_linear(network, example)
        found = Cut(network, layer, example)
        network.memo[key] = found if layer is None or _agrees(found) else Cut(network, None, example)
    return network.memo[key]


def _first_linear(network: Network, example: Tensor) -> nn.Module | None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in network.module.modules()):
        return None
    weighted = (each for each in network.module.modules() if getattr(each._parameters.get("weight"), "ndim", 0) > 1)
    layer = next(weighted, None)
    width = example.shape[-1] if network.per_graph else example.numel()
    if layer is None or has_backward_hooks(network.module) or layer.get_parameter("weight").shape[1:] != (width,):
        return None
    tracer, source = Tracer(), example.clone().requires_grad_()
    seen: list[int | None] = []

    def pin(output: Tensor) -> None:
        seen.append(None if tracer.pinned else tracer.node(output))
        tracer.pin(output)

    if network.squashed is None:
        predict(network, example)
    tracer.follow(source)
    with torch.enable_grad(), tapped(layer, pin), tracer.watch():
        tracer.pin(network.logits(source))
    return layer if len(seen) == 1 and tracer.pinned == {seen[0]} and not tracer.branched else None


@torch.no_grad()
def _agrees(found: Cut) -> bool:
    """Whether the tail runs on more rows than the head did: it cannot if it takes the batch size from the input."""
    x = torch.cat([found.example, found.example / 2, found.example + 1])
    try:
        whole, joined = found.network.logits(x), found.tail(found.head(x))
    except (RuntimeError, IndexError, ValueError):
        return False
    return torch.equal(whole, joined)
