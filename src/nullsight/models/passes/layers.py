"""Finding a model's layers by name, and reading or replacing what they put out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from nullsight.errors import InputError, suggest

Layer = str | nn.Module


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The model's layers, under the names that they had before nullsight wrapped the model (in `.body`)."""
    while type(model).__module__.startswith("nullsight.") and isinstance(getattr(model, "body", None), nn.Module):
        model = model.get_submodule("body")
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if name}


def find_layer(model: nn.Module, layer: Layer) -> nn.Module:
    """The layer with this name, or the only one whose dotted name ends with it."""
    if isinstance(layer, nn.Module):
        if not any(module is layer for module in model.modules()):
            raise InputError(f"The layer given ({type(layer).__name__}) is not part of the model. Pass its name.")
        return layer
    layers = named_layers(model)
    name = str(layer)
    matches = [name] if name in layers else [each for each in layers if each.endswith("." + name)]
    if len(matches) != 1:
        raise InputError(f"The model has no single layer called {name!r}. {suggest(name, matches or layers)}")
    return layers[matches[0]]


@contextmanager
def tapped(layer: nn.Module, visit: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Call `visit` on each output of the layer (a tuple's first item). A tensor that it returns replaces the output.

    The model goes on with a copy, so an in-place activation cannot overwrite what `visit` kept.
    """

    def hook(_module: nn.Module, _args: Any, output: Any) -> Any:
        first = output[0] if isinstance(output, tuple | list) else output
        if not isinstance(first, Tensor):
            raise InputError(f"The layer puts out a {type(first).__name__}; choose one that puts out a tensor.")
        replaced = visit(first)
        onward = (first if replaced is None else replaced).clone()
        return (onward, *output[1:]) if isinstance(output, tuple | list) else onward

    if isinstance(layer, ScriptModule):
        raise InputError(
            "The layers of a TorchScript model cannot be read. Use the original model, or another explainer."
        )
    with layer.register_forward_hook(hook):
        yield


class _Reached(Exception):
    """Ends a forward pass early."""


def activation(model: Callable[[Tensor], Any], layer: nn.Module, x: Tensor) -> Tensor:
    """The layer's first output on `x`. The rest of the model is not run."""
    seen: list[Tensor] = []

    def stop(output: Tensor) -> None:
        seen.append(output)
        raise _Reached

    with tapped(layer, stop), suppress(_Reached):
        model(x)
    if not seen:
        raise InputError(f"The layer ({type(layer).__name__}) is never run by the model. Choose another.")
    return seen[0]
