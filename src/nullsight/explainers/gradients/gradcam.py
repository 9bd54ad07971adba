"""Grad-CAM (Selvaraju et al., 2017)."""

from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from nullsight.errors import InputError
from nullsight.explainers.base import Explainer, Response
from nullsight.explainers.gradients.conductance import layer_slopes
from nullsight.models.model import Model
from nullsight.models.passes.layers import Layer, named_layers


@dataclass(frozen=True, eq=False)
class GradCAM(Explainer):
    """A layer's channels, weighted by their mean gradients. Unnamed, it is the last layer with a spatial map.

    `relu` keeps the positive part. `upsample` resizes the map to the input's shape; without it, it is [rows, 1, ...].
    """

    layer: Layer | None = None
    _: KW_ONLY
    relu: bool = True
    upsample: bool = True

    name = "grad-cam"

    @property
    def response(self) -> Response:
        return "invariant"

    def attribute(self, network: Model, x: Tensor, target: Tensor) -> Tensor:
        layer = _last_map(network, x) if self.layer is None else self.layer
        values, slope = layer_slopes(network, layer, x, target, self.output, graph=x.requires_grad)
        if values.dim() != x.dim() or x.dim() not in (3, 4):
            raise InputError(
                f"Grad-CAM needs a layer with channels over the input's positions, but {layer!r} puts out "
                f"{tuple(values.shape[1:])} for inputs of {tuple(x.shape[1:])}. Choose a convolutional layer."
            )
        cam = (values * slope.mean(tuple(range(2, x.dim())), keepdim=True)).sum(1, keepdim=True)
        cam = cam.relu() if self.relu else cam
        if not self.upsample:
            return cam
        return (
            functional.interpolate(cam, x.shape[2:], mode="bilinear" if x.dim() == 4 else "linear").expand_as(x).clone()
        )

    def prepare(self, network: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        return replace(self, layer=_last_map(network, x)) if self.layer is None else self


def _last_map(network: Model, x: Tensor) -> str:
    """The last layer that runs once and has a spatial map, between the last convolution and the next pooling."""
    if "last map" not in network.memo:
        order: list[tuple[str, nn.Module, bool]] = []

        def note(name: str, module: nn.Module, output: object) -> None:
            order.append(
                (name, module, isinstance(output, Tensor) and output.dim() == x.dim() > 2 and output.shape[-1] > 1)
            )

        hooks = [
            module.register_forward_hook(lambda module, _, output, name=name: note(name, module, output))
            for name, module in named_layers(network.module).items()
        ]
        try:
            with torch.no_grad():
                network.logits(x[:1])
        finally:
            for hook in hooks:
                hook.remove()
        chosen, open_ = None, False
        runs = [module for _, module, _ in order]
        for name, module, spatial in order:
            open_ = (open_ and "Pool" not in type(module).__name__) or (
                spatial and isinstance(module, nn.Conv1d | nn.Conv2d)
            )
            if open_ and spatial and runs.count(module) == 1:
                chosen = name
        if chosen is None:
            raise InputError("Grad-CAM needs a convolutional layer, and the model has none. Use another explainer.")
        network.memo["last map"] = chosen
    return str(network.memo["last map"])
