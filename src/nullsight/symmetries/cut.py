"""Cutting a model after its first affine layer, so that explainers can work in that layer's few coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from nullsight.models.memo import remembered
from nullsight.models.model import MODEL_ERRORS, Model
from nullsight.models.passes.derivatives import derivative
from nullsight.models.passes.dispatch import transformed
from nullsight.models.passes.functions import has_backward_hooks
from nullsight.models.passes.layers import activation, tapped
from nullsight.models.passes.readouts import plain
from nullsight.models.passes.sequences import is_affine, run_all, sequence
from nullsight.symmetries.tracing import Tracer

_LARGEST_MATRIX = 2**18


@dataclass(frozen=True)
class Cut:
    """F = tail ∘ head with an affine head. This class's head is the identity, for where no layer qualifies."""

    network: Model

    def head(self, x: Tensor) -> Tensor:
        return x

    def tail(self, z: Tensor) -> Tensor:
        """The logits, from the head's output, which may be overwritten."""
        return self.network.logits(z)

    def mean_tail(self, z: Tensor) -> Tensor:
        """`tail` of [groups, rows, ...], averaged over each group's rows."""
        return self.tail(z.flatten(0, 1)).unflatten(0, z.shape[:2]).mean(1)

    def pull_back(self, x: Tensor, slope: Tensor) -> Tensor:
        """A gradient with respect to the head's output, as one with respect to inputs like `x`."""
        return slope

    @property
    def matrix(self) -> Tensor | None:
        """The head's linear part, [features, outputs], if the head is one layer of a table's model."""
        return None


@dataclass(frozen=True)
class _AfterLayer(Cut):
    """The model is run whole, with a hook that reads or replaces the layer's output."""

    layer: nn.Module
    example: Tensor

    def head(self, x: Tensor) -> Tensor:
        return layer_output(self.network, self.layer, x)

    def tail(self, z: Tensor) -> Tensor:
        # The head runs on one row, for nothing.
        network = self.network
        if not network.per_graph:
            with self.layer.register_forward_hook(lambda *_: _expendable(z)):
                return network.rows(network.run(self.example.clone()), len(z))
        pending = list(z)
        with (
            self.layer.register_forward_pre_hook(lambda _, args: args[0][:1]),
            tapped(self.layer, lambda _: pending.pop(0)),
        ):
            return network.rows(torch.stack([network.run(self.example[0]) for _ in z]), len(z))

    def pull_back(self, x: Tensor, slope: Tensor) -> Tensor:
        return self._through_head(x, slope) if self.matrix is None else (slope @ self.matrix.T).view(x.shape)

    def _through_head(self, x: Tensor, slope: Tensor) -> Tensor:
        with torch.enable_grad():
            at = x.detach().requires_grad_()
            return derivative(self.head(at) * slope, at, graph=slope.requires_grad)

    @cached_property
    def matrix(self) -> Tensor | None:
        weight = self.layer.get_parameter("weight")
        if self.network.per_graph or weight.numel() > _LARGEST_MATRIX:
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


@dataclass(frozen=True)
class _InSequence(_AfterLayer):
    """A plain sequence of layers needs neither hooks nor a trace."""

    front: Sequence[nn.Module]
    back: Sequence[nn.Module]

    def head(self, x: Tensor) -> Tensor:
        return self.layer(run_all(self.front, x))

    def tail(self, z: Tensor) -> Tensor:
        return self.network.rows(self.network.run(_expendable(z), partial(run_all, self.back, spare=True)), len(z))

    def mean_tail(self, z: Tensor) -> Tensor:
        if self.network.readout is not plain or not self.back or not is_affine(last := self.back[-1]):
            return super().mean_tail(z)
        # An affine last layer gives the mean's output, so it runs once a group.
        hidden = run_all(self.back[:-1], _expendable(z.flatten(0, 1)), spare=True)
        return self.network.rows(last(hidden.unflatten(0, z.shape[:2]).mean(1)), len(z))

    @cached_property
    def matrix(self) -> Tensor | None:
        if self.example.dim() == 2 and not self.front:
            return self.layer.get_parameter("weight").detach().T
        return super().matrix


def _expendable(z: Tensor) -> Tensor:
    """An in-place activation may overwrite z, unless a gradient is to be taken there."""
    return z.clone() if z.requires_grad else z


def layer_output(network: Model, layer: nn.Module, x: Tensor) -> Tensor:
    """The layer's first output for each input of the batch."""
    if network.per_graph:
        return torch.stack([activation(network.logits, layer, graph[None]) for graph in x])
    return activation(network.logits, layer, x)


@remembered(lambda network, x: (network, x.shape[1:]))
def cut(network: Model, x: Tensor) -> Cut:
    """Cut after the first linear layer if everything in front of it is affine and all paths lead through it."""
    example = x[:1].detach().clone()
    # Nothing is linear in a blank, and only the model itself knows what to make of one.
    if not network.gradients or example.isnan().any() or (network.encoder is None and network.schema.blanks):
        return Cut(network)
    return _read(network, example) or _trace(network, example) or Cut(network)


def _read(network: Model, example: Tensor) -> Cut | None:
    layers = sequence(network.module)
    for place, layer in enumerate(layers):
        if network.nodes or network.per_graph or not is_affine(layer):
            break
        if isinstance(layer, nn.Linear):
            fits = layer.in_features == example.numel()
            return _InSequence(network, layer, example, layers[:place], layers[place + 1 :]) if fits else None
    return None


def _trace(network: Model, example: Tensor) -> Cut | None:
    modules = list(network.module.modules())
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        return None
    layer = next((each for each in modules if getattr(each._parameters.get("weight"), "ndim", 0) > 1), None)
    width = example.shape[-1] if network.per_graph else example.numel()
    if layer is None or layer.get_parameter("weight").shape[1:] != (width,) or has_backward_hooks(network.module):
        return None
    tracer, source = Tracer(), example.clone().requires_grad_()
    seen: list[int | None] = []

    def pin(output: Tensor) -> None:
        # A checkpointed layer is run again without the hook that replaces its output.
        seen.append(None if tracer.pinned or transformed() else tracer.node(output))
        tracer.pin(output)

    tracer.follow(source)
    with torch.enable_grad(), tapped(layer, pin), tracer.watch():
        tracer.pin(network.logits(source))
    if len(seen) != 1 or tracer.pinned != {seen[0]} or tracer.branched:
        return None
    found = _AfterLayer(network, layer, example)
    return found if _agrees(found) else None


@torch.no_grad()
def _agrees(found: _AfterLayer) -> bool:
    """Whether the tail runs on more rows than the head did: it cannot if it takes the batch size from the input."""
    x = torch.cat([found.example, found.example / 2, found.example + 1])
    try:
        whole, joined = found.network.logits(x), found.tail(found.head(x))
    except MODEL_ERRORS:
        return False
    return torch.equal(whole, joined)
