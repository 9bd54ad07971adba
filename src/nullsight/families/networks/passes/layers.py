"""Finding a model's layers by name, and reading or replacing what they put out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from nullsight.core.models.adapted import named_layers
from nullsight.core.models.model import Model
from nullsight.errors import InputError, suggest
from nullsight.families.networks.passes.dispatch import tree_flatten, tree_unflatten

Layer = str | nn.Module


def find_layer(model: nn.Module, layer: Layer) -> nn.Module:
    """The layer with this name, or the only one whose dotted name ends with it."""
    if isinstance(layer, nn.Module):
        if not any(module is layer for module in model.modules()):
            raise InputError(f"The layer given ({type(layer).__name__}) is not part of the model. Pass its name.")
        return layer
    layers = named_layers(model)
    name = str(layer)
    matches = [name] if name in layers else [dotted for dotted in layers if dotted.endswith("." + name)]
    if len(matches) != 1:
        raise InputError(f"The model has no single layer called {name!r}. {suggest(name, matches or layers)}")
    return layers[matches[0]]


@contextmanager
def tapped(layer: nn.Module, visit: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Call `visit` on each output of the layer (a tuple's first item). A tensor that it returns replaces the output.

    `visit` sees rows first, also where the layer says that it puts time first. The model goes on with a copy, so an
    in-place activation cannot overwrite what `visit` kept. A recurrent layer's final state is read off that copy.
    """
    time_first = _is_time_first(layer)

    def hook(_module: nn.Module, _args: Any, output: Any) -> Any:
        first, *rest = output if isinstance(output, tuple | list) else [output]
        if not isinstance(first, Tensor):
            raise InputError(f"The layer puts out a {type(first).__name__}; choose one that puts out a tensor.")
        turned = time_first and first.dim() == 3
        shown = first.transpose(0, 1) if turned else first
        replaced = visit(shown)
        onward = (shown if replaced is None else replaced).clone()
        recurrent = isinstance(layer, nn.RNNBase) and first.dim() == 3
        if rest and onward.requires_grad:
            onward, rest = _watch_bypass(onward, rest, strict=recurrent)
        if recurrent:
            rest = [_final_state(onward, rest[0], bool(layer.bidirectional))]
        onward = onward.transpose(0, 1).contiguous() if turned else onward
        return (onward, *rest) if isinstance(output, tuple | list) else onward

    refuse_scripted(layer)
    with layer.register_forward_hook(hook):
        yield


def refuse_scripted(layer: nn.Module) -> None:
    """Refuse a layer that takes no hooks."""
    if isinstance(layer, ScriptModule):
        raise InputError(
            "The layers of a TorchScript model cannot be read. Use the original model, or another explainer."
        )


def _is_time_first(layer: nn.Module) -> bool:
    if isinstance(layer, nn.TransformerEncoder | nn.TransformerDecoder):
        layer = layer.layers[-1]
    return getattr(getattr(layer, "self_attn", layer), "batch_first", True) is False


def _final_state(sequence: Tensor, state: Any, bidirectional: bool) -> Any:
    """A recurrent layer's state, with the top layer's part taken from its output, [rows, time, directions × width]."""
    if isinstance(state, tuple):
        return _final_state(sequence, state[0], bidirectional), *state[1:]
    width = state.shape[2]
    ends = [sequence[:, -1, :width], sequence[:, 0, width:]][: 1 + bidirectional]
    return torch.cat([state[: -len(ends)], torch.stack(ends)])


def _watch_bypass(first: Tensor, rest: list[Any], *, strict: bool) -> tuple[Tensor, list[Any]]:
    leaves, tree = tree_flatten(rest)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if places:
        first, *others = _Bypass.apply(strict, first, *(leaves[place] for place in places))
        for place, other in zip(places, others, strict=True):
            leaves[place] = other
    return first, tree_unflatten(leaves, tree)


class _Bypass(torch.autograd.Function):
    """Passes a layer's outputs on, and refuses a gradient that comes back through the later ones alone.

    If `strict`, it refuses any gradient through those: a recurrent layer's states are as much its output as the first.
    """

    @staticmethod
    def forward(ctx: Any, strict: bool, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.strict = strict
        ctx.set_materialize_grads(False)
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        if (ctx.strict or slopes[0] is None) and any(slope is not None and slope.any() for slope in slopes[1:]):
            raise InputError(
                "The layer returns several tensors and only the first can be explained, but the model goes on with "
                "another, such as an LSTM's cell state or a lower layer's state. Choose a layer inside it or after it."
            )
        return None, *slopes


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


def layer_output(model: Model, layer: nn.Module, x: Tensor) -> Tensor:
    """The layer's first output for each input of the batch."""
    if not model.batched:
        return torch.stack([activation(model.logits, layer, graph[None]) for graph in x])
    return activation(model.logits, layer, x)
