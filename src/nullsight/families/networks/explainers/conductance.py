"""Conductance (Dhamdhere, Sundararajan and Yan, 2018), in any direction (Eqs 15–17 of the algebraic paper)."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nullsight.core.derivatives import derivative
from nullsight.core.explainer import Explainer, Response, as_points
from nullsight.core.models.model import Model
from nullsight.core.models.task import Output
from nullsight.errors import InputError
from nullsight.explainers.base import Affine
from nullsight.explainers.calculus import along, as_directions, batches, components, gauss_legendre
from nullsight.explainers.integrated_gradients import surrogate_size
from nullsight.families.networks.passes.layers import Layer, find_layer, tapped


def layer_slopes(
    model: Model, layer: Layer, x: Tensor, target: Tensor, output: Output, *, graph: bool
) -> tuple[Tensor, Tensor]:
    """A layer's output on `x`, still attached to `x`, and the gradient of the explained number with respect to it."""
    seen: list[Tensor] = []

    def keep(activation: Tensor) -> Tensor:
        seen.append(activation if activation.requires_grad else activation.detach().requires_grad_())
        return seen[-1]

    with torch.enable_grad():
        with tapped(find_layer(model.module, layer), keep):
            score = model.score(x, target, output)
        if len(seen) != (1 if model.batched else len(x)):
            raise InputError(
                f"The layer {layer!r} runs {len(seen) // (1 if model.batched else len(x))} times in one pass, so "
                "it has no single output to explain. Choose a layer that runs once."
            )
        if model.batched and seen[0].shape[:1] != x.shape[:1]:
            raise InputError(
                f"The layer {layer!r} puts out shape {tuple(seen[0].shape)} for {len(x)} inputs; expected one row an "
                "input. Choose a layer whose output has the batch first, or the recurrent or attention layer itself."
            )
        slope = [derivative(score, activation, graph=graph) for activation in seen]
        return (seen[0], slope[0]) if model.batched else (torch.stack(seen), torch.stack(slope))


@dataclass(frozen=True, eq=False)
class LayerConductance(Explainer):
    """How much of integrated gradients flows through each neuron of a layer, shaped like the layer's output.

    With `directions` in that output, through each of them, [rows, directions]. The sum over the path is Captum's.
    """

    layer: Layer
    baseline: Any = 0.0
    steps: int = 50
    _: KW_ONLY
    directions: Any = None

    name = "layer-conductance"

    @property
    def response(self) -> Response:
        return "invariant"

    def _in_batches(self, model: Model, x: Tensor, target: Tensor, compute: Any, **options: bool) -> Tensor:
        if model.encoder is not None:
            raise InputError("Layer conductance needs a path between inputs, which a column of categories lacks.")
        return super()._in_batches(model, x, target, compute, **options)

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        baseline = as_points(self.baseline, x, model)
        nodes, _ = gauss_legendre(self.steps + 1)
        total, carried = x.new_zeros(()), None
        for part in batches(self.steps + 1, x):
            points = torch.addcmul(baseline, along(nodes[part], x), x - baseline)
            at_layer = layer_slopes(
                model,
                self.layer,
                points.flatten(0, 1),
                target.repeat(len(points)),
                self.output,
                graph=x.requires_grad,
            )
            values, slope = (
                components(tensor, self.directions, tensor).unflatten(0, points.shape[:2]) for tensor in at_layer
            )
            if carried is not None:
                total = total + carried[1] * (values[0] - carried[0])
            total = total + (slope[:-1] * values.diff(dim=0)).sum(0)
            carried = values[-1].clone(), slope[-1].clone()
        return total

    def surrogate(self, x: Tensor) -> Explainer:
        return replace(self, steps=min(self.steps, 2 * surrogate_size(x)))


@dataclass(frozen=True, eq=False)
class NeuronConductance(Affine):
    """The part of each input feature's integrated gradient that flows through one neuron, shaped like the input.

    `neuron` is an index into the layer's output for one input, or a tensor of that shape: a direction.
    """

    layer: Layer
    neuron: Any
    baseline: Any = 0.0
    steps: int = 50

    name = "neuron-conductance"

    def factors(self, model: Model, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        baseline = as_points(self.baseline, x, model)
        nodes, weights = gauss_legendre(self.steps)
        graph, mean = x.requires_grad, torch.zeros_like(x)
        for part in batches(self.steps, x):
            points = torch.addcmul(baseline, along(nodes[part], x), x - baseline)
            with torch.enable_grad():
                flat = points.flatten(0, 1) if graph else points.flatten(0, 1).detach().requires_grad_()
                values, slope = layer_slopes(
                    model, self.layer, flat, target.repeat(len(points)), self.output, graph=graph
                )
                unit = self._direction(values)
                inward = derivative(values.flatten(1) @ unit, flat, graph=graph)
            flow = along(slope.flatten(1) @ unit, x[0]) * inward
            mean = mean + torch.tensordot(weights[part].to(x), flow.reshape(points.shape), 1)
        return (x - baseline) * mean, mean

    def _direction(self, values: Tensor) -> Tensor:
        if not isinstance(self.neuron, int | tuple | list):
            return as_directions(self.neuron, values)[0]
        unit = torch.zeros_like(values[0], requires_grad=False)
        try:
            (unit.view(-1) if isinstance(self.neuron, int) else unit)[
                self.neuron if isinstance(self.neuron, int) else tuple(self.neuron)
            ] = 1
        except IndexError as error:
            raise InputError(f"The neuron is {self.neuron}, but the layer puts out {tuple(unit.shape)}.") from error
        return unit.flatten()

    def surrogate(self, x: Tensor) -> Explainer:
        return replace(self, steps=min(self.steps, 2 * surrogate_size(x)))
