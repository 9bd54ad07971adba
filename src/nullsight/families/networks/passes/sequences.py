"""Reading a model that only calls its layers one after another, without running it."""

from torch import nn

from nullsight.core.models.adapted import Adapted


def sequence(model: nn.Module) -> list[nn.Module]:
    """Layers that, called in this order, are the model. A module that is not a plain sequence is its own one layer."""
    if type(model) is nn.Sequential and as_built(model):
        return [layer for part in model for layer in sequence(part)]
    if type(model) is Adapted and as_built(model) and model.body is not None:
        return [*([] if model.encoder is None else [model.encoder]), *sequence(model.body)]
    return [model]


def as_built(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooked and "forward" not in vars(module) and not nn.modules.module._has_any_global_hook()
