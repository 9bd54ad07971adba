"""Choosing the layers at which to look for concepts."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.concepts.activations.reader import Reader
from nullsight.core.models.adapted import named_layers
from nullsight.errors import InputError
from nullsight.families.networks.passes.layers import Layer, find_layer

# Early layers hold edges and colours only, and cost the most memory.
_DEPTHS = (0.5, 0.7, 0.9)


def resolve_layers(reader: Reader, layers: Layer | Sequence[Layer] | None, x: Tensor) -> dict[str, nn.Module]:
    """The layers by name: those asked for, or else up to three from the later half of the model."""
    if layers is None:
        names, places = default_layers(reader, x)
        layers = [names[place] for place in places]
    asked = [layers] if isinstance(layers, str | int | nn.Module) else list(layers)
    if not asked:
        raise InputError("layers is empty. Name at least one, or leave it out to have them chosen.")
    known = {module: name for name, module in reversed(named_layers(reader.model).items())}
    modules = [find_layer(reader.model, layer) for layer in asked]
    return {
        known.get(module, "") if isinstance(layer, nn.Module) else str(layer): module
        for layer, module in zip(asked, modules, strict=True)
    }


def default_layers(reader: Reader, x: Tensor) -> tuple[list[str], list[int]]:
    """The model's stages, and the places among them of the up to three that are used unless others are named."""
    names = stages(reader, x)
    if not names:
        raise InputError("The model has no hidden layer that could be chosen for it. Name one with layers=[...].")
    return names, sorted({math.ceil(depth * len(names)) - 1 for depth in _DEPTHS})


def in_running_order(reader: Reader, layers: dict[str, nn.Module], x: Tensor) -> dict[str, nn.Module]:
    """The same layers, shallowest first."""
    modules = named_layers(reader.model)
    places = {modules[name]: place for place, name in reversed(list(enumerate(run_order(reader, x))))}
    return dict(sorted(layers.items(), key=lambda item: places.get(item[1], 0)))


def stages(reader: Reader, x: Tensor) -> list[str]:
    """The names of the model's main hidden stages, in running order.

    A stage is a block with weights, or a lone weighted layer with the activations and pooling that follow it.
    """
    modules = named_layers(reader.model)
    order = run_order(reader, x)
    runs = Counter(order)
    ends: list[str] = []
    open_ended = False
    for name in sorted(_units("", modules, runs), key=order.index):
        if any(parameter.dim() > 1 for parameter in modules[name].parameters()):
            ends.append(name)
            open_ended = not any(modules[name].children())
        elif open_ended:
            ends[-1] = name
    return ends[:-1]


@torch.no_grad()
def run_order(reader: Reader, x: Tensor) -> list[str]:
    """The names of the layers that put out one row of numbers an input, as they finish, once for every call."""
    order: list[str] = []
    sample = x[:2]

    def note(name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(first, Tensor) and first.is_floating_point() and first.shape[:1] == sample.shape[:1]:
            order.append(name)

    with ExitStack() as stack:
        for name, module in named_layers(reader.model).items():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(partial(note, name)))
        reader.run(sample)
    return order


def _units(prefix: str, modules: dict[str, nn.Module], runs: Counter[str]) -> list[str]:
    """The children of `prefix` that run once, with containers and any that is most of the model opened up."""
    units = []
    for name in modules:
        if name.startswith(prefix) and "." not in name.removeprefix(prefix):
            inside = sum(count for inner, count in runs.items() if inner.startswith(name + "."))
            if inside and (not runs[name] or inside + 1 > runs.total() / 2):
                units += _units(name + ".", modules, runs)
            elif runs[name] == 1:
                units.append(name)
    return units
