"""Cutting a model after its first affine layer, so that explainers can work in that layer's few coordinates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile

import torch
from torch import Tensor, nn
from torch.nn import functional

from nullsight.core.derivatives import derivative, gradient
from nullsight.core.inputs import is_finite
from nullsight.core.models.memo import remembered
from nullsight.core.models.model import MODEL_ERRORS, Model, is_large
from nullsight.core.models.task import Output
from nullsight.families.networks.passes.dispatch import transformed
from nullsight.families.networks.passes.functions import has_backward_hooks
from nullsight.families.networks.passes.layers import activation, tapped
from nullsight.families.networks.passes.perceptron import Dense, Perceptron, called_layers, dense, listed_layers
from nullsight.families.networks.passes.readouts import plain
from nullsight.families.networks.passes.sequences import as_built, is_affine, run_all, sequence
from nullsight.families.networks.symmetry.tracing import Tracer

_LARGEST_MATRIX = 2**18
# Takes seeds, [seeds, rows, outputs], to the gradients of Σ seed·logits, [seeds, rows, ...].
Pull = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Cut:
    """F = tail ∘ head with an affine head. This class's head is the identity, for where no layer qualifies."""

    network: Model

    def head(self, x: Tensor) -> Tensor:
        return x

    def tail(self, z: Tensor) -> Tensor:
        """The logits, from the head's output, which may be overwritten."""
        return self.network.logits(z)

    def scores(self, points: Tensor, target: Tensor, output: Output) -> Tensor:
        """The explained number at head outputs `points`, [samples, rows, ...] -> [samples, rows]."""
        logits = self.tail(points.flatten(0, 1))
        return self.network.task.pick(logits, target.repeat(len(points)), output).view(points.shape[:2])

    def slopes(self, points: Tensor, target: Tensor, output: Output) -> Tensor:
        """The gradients of `scores`, shaped like `points`."""
        return gradient(lambda at: self.scores(at, target, output), points)

    def linearise(self, x: Tensor) -> tuple[Tensor, Pull]:
        """The logits of a batch of inputs, and the way to their gradients."""
        with torch.enable_grad():
            logits = self.network.logits(at := x.detach().requires_grad_())

        @torch.enable_grad()
        def pull(seeds: Tensor) -> Tensor:
            return torch.stack([derivative(logits * seed, at, graph=False) for seed in seeds])

        return logits.detach(), pull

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
class _Dense(Cut):
    """The head is a `first` linear layer of flat rows, after any affine layers in `front`. It needs no hooks."""

    example: Tensor
    front: Sequence[nn.Module]
    first: Dense

    def head(self, x: Tensor) -> Tensor:
        return functional.linear(run_all(self.front, x).flatten(1), *self.first)

    def pull_back(self, x: Tensor, slope: Tensor) -> Tensor:
        return (slope @ self.matrix.T).view(*slope.shape[:-1], *x.shape[1:])

    @cached_property
    def matrix(self) -> Tensor:
        weight = self.first[0].detach()
        if all(type(layer) is nn.Flatten for layer in self.front):
            return weight.T
        rows = self.example.expand(len(weight), *self.example.shape[1:])
        with torch.autocast(weight.device.type, enabled=False):
            return gradient(lambda at: run_all(self.front, at) * weight, rows).flatten(1).T


@dataclass(frozen=True)
class _InSequence(_Dense):
    back: Sequence[nn.Module]

    def tail(self, z: Tensor) -> Tensor:
        return self.network.rows(self.network.run(_expendable(z), partial(run_all, self.back)), len(z))


@dataclass(frozen=True)
class Rectified(_Dense):
    """A ReLU perceptron, whose gradients need no autograd."""

    back: Perceptron

    def tail(self, z: Tensor) -> Tensor:
        return self.back.logits(self.back.hidden(z))

    def slopes(self, points: Tensor, target: Tensor, output: Output) -> Tensor:
        hidden, task = self.back.hidden(points), self.network.task
        if output == "logit":
            return self.back.pull(hidden, target if task.outputs > 1 else torch.zeros_like(target))
        logits, targets = self.back.logits(hidden), target.repeat(len(points))
        return self.back.pull(hidden, gradient(lambda at: task.pick(at.flatten(0, 1), targets, output), logits))

    @torch.no_grad()
    def linearise(self, x: Tensor) -> tuple[Tensor, Pull]:
        hidden = self.back.hidden(self.head(x))
        return self.back.logits(hidden), torch.no_grad()(lambda seeds: self.pull_back(x, self.back.pull(hidden, seeds)))


def linearise(network: Model, x: Tensor) -> tuple[Tensor, Pull]:
    """`Cut.linearise`, also behind an encoder. Only numbers have a gradient."""
    if (encoder := network.encoder) is None:
        return cut(network, x).linearise(x)
    logits, pull = linearise(network.body, encoder(x))
    numbers = encoder.of_numbers(~x.isnan())
    return logits, lambda seeds: encoder.gather((pull(seeds) * numbers).flatten(0, 1)).unflatten(0, seeds.shape[:2])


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
    if not network.gradients or not is_finite(example) or (network.encoder is None and network.schema.blanks):
        return Cut(network)
    return _read(network, example) or _follow(network, example) or _trace(network, example) or Cut(network)


def _read(network: Model, example: Tensor) -> Cut | None:
    """In a plain sequence, the head runs up to the last linear layer that has only affine ones in front of it."""
    layers = [] if network.nodes or network.per_graph else sequence(network.module)
    linear = [place for place, layer in enumerate(takewhile(is_affine, layers)) if type(layer) is nn.Linear]
    if not linear or (example.dim() > 2 and not any(type(layer) is nn.Flatten for layer in layers[:1])):
        return None
    front, (first, *back) = layers[: linear[-1]], layers[linear[-1] :]
    if network.readout is plain and all(map(as_built, back)) and (later := listed_layers(back)):
        return Rectified(network, example, front, dense(first), Perceptron(later))
    return _InSequence(network, example, front, dense(first), back)


def _follow(network: Model, example: Tensor) -> Cut | None:
    if network.nodes or network.per_graph or is_large(example) or has_backward_hooks(network.module):
        return None
    layers = called_layers(network.logits, example)
    return None if layers is None else Rectified(network, example, [], layers[0], Perceptron(layers[1:]))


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
