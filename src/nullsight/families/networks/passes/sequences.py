"""Reading a model that only calls its layers one after another, without running it."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from nullsight.core.models.adapted import Adapted
from nullsight.families.networks.twins.blocks import Branches, Select, Standardise


def sequence(model: nn.Module) -> list[nn.Module]:
    """Layers that, called in this order, are the model. A module that is not a plain sequence is its own one layer."""
    if type(model) is nn.Sequential and as_built(model):
        return [layer for part in model for layer in sequence(part)]
    if type(model) is Adapted and as_built(model) and model.body is not None:
        return [*([] if model.encoder is None else [model.encoder]), *sequence(model.body)]
    return [model]


def run_all(layers: Iterable[nn.Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def is_affine(layer: nn.Module) -> bool:
    """Whether the layer, in evaluation mode, is known to map each row affinely and to leave its input alone."""
    if type(layer) is nn.Flatten:
        known = (layer.start_dim, layer.end_dim) == (1, -1)
    elif type(layer) is nn.BatchNorm1d:
        known = layer.running_mean is not None
    elif type(layer) is Branches:
        known = all(is_affine(each) for branch in layer for each in sequence(branch))
    else:
        known = type(layer) in (nn.Linear, nn.Identity, nn.Dropout, nn.ZeroPad1d, Standardise, Select)
    return known and as_built(layer)


def as_built(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooked and "forward" not in vars(module) and not nn.modules.module._has_any_global_hook()
