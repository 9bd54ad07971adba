"""Grad-CAM (Selvaraju et al., 2017)."""

from dataclasses import KW_ONLY, dataclass, replace

from torch import Tensor
from torch.nn import functional

from nullsight.core.explainer import Explainer, Response
from nullsight.core.models.model import Model
from nullsight.families.networks.explainers.conductance import layer_slopes
from nullsight.families.networks.explainers.feature_maps import Layout, find_map
from nullsight.families.networks.passes.layers import Layer


@dataclass(frozen=True, eq=False)
class GradCAM(Explainer):
    """A layer's channels, weighted by their mean gradients over its grid of positions or patches.

    Unnamed, the layer is the end of the last convolutional stage, or the input of a transformer's last attention.
    `relu` keeps the positive part. `upsample` resizes the map to the input's shape; without it, it is [rows, 1, ...].
    `layout` is found from the model; `prepare` keeps it here, so that an attack need not find it at every step.
    """

    layer: Layer | None = None
    _: KW_ONLY
    relu: bool = True
    upsample: bool = True
    layout: Layout | None = None

    name = "grad-cam"

    @property
    def response(self) -> Response:
        return "invariant"

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        layer, layout = self._map(model, x)
        at_layer = layer_slopes(model, layer, x, target, self.output, graph=x.requires_grad)
        values, slope = (layout.channels_first(tensor) for tensor in at_layer)
        cam = (values * slope.mean(tuple(range(2, x.dim())), keepdim=True)).sum(1, keepdim=True)
        cam = cam.relu() if self.relu else cam
        if not self.upsample:
            return cam
        return (
            functional.interpolate(cam, x.shape[2:], mode="bilinear" if x.dim() == 4 else "linear").expand_as(x).clone()
        )

    def prepare(self, model: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        layer, layout = self._map(model, x)
        return replace(self, layer=layer, layout=layout)

    def _map(self, model: Model, x: Tensor) -> tuple[Layer, Layout]:
        if self.layer is None or self.layout is None:
            return find_map(model, x, self.layer)
        return self.layer, Layout(*self.layout)
