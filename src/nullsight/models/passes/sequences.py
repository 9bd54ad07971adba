"""Reading a model that only calls its layers one after another, without running it."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from nullsight.models.adapted import Adapted
from nullsight.models.scikit.blocks import Select, Standardise


def sequence(model: nn.Module) -> list[nn.Module]:
    """Layers that, called in this order, are the model. A module that is not a plain sequence is its own one layer."""
    if type(model) is nn.Sequential and _as_built(model):
        return [layer for part in model for layer in sequence(part)]
    if type(model) is Adapted and _as_built(model) and model.body is not None:
        return [*([] if model.encoder is None else [model.encoder]), *sequence(model.body)]
    return [model]


def run_all(layers: Iterable[nn.Module], x: Any, *, spare: bool = False) -> Any:
    """Call the layers in turn. A `spare` input is not needed again, so a ReLU may overwrite it."""
    for layer in layers:
        kind = type(layer) if _as_built(layer) else None
        x = x.relu_() if spare and kind is nn.ReLU and not x.requires_grad else layer(x)
        spare = kind is nn.Linear or (spare and kind in (nn.ReLU, nn.Dropout))
    return x


def is_affine(layer: nn.Module) -> bool:
    """Whether the layer, in evaluation mode, is known to map each row affinely and to leave its input alone."""
    if type(layer) is nn.Flatten:
        known = layer.start_dim == 1
    elif type(layer) is nn.BatchNorm1d:
        known = layer.running_mean is not None
    else:
        known = type(layer) in (nn.Linear, nn.Identity, nn.Dropout, Standardise, Select)
    return known and _as_built(layer)


def _as_built(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooked and "forward" not in vars(module)
