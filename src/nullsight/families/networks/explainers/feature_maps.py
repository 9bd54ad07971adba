"""Which of a model's layers hold channels over the input's positions, and along which axes.

Sizes cannot tell: an output of [rows, 8, 8, 8] may have its channels first or last. So one input is run with a dye.
Each operation whose channel axis is known, such as a convolution, has its first channel set to NaN and the others
cleaned. A layer's channel axis is then the one along which the dye has not spread.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nullsight.core.models.adapted import named_layers
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.families.networks.passes.dispatch import Watch, tree_leaves, unwatched
from nullsight.families.networks.passes.functions import call_name
from nullsight.families.networks.passes.layers import Layer, find_layer, refuse_scripted

_CHANNEL_AXES = {"convolution": 1, "native_batch_norm": 1, "cudnn_batch_norm": 1, "native_group_norm": 1}
_CHANNEL_AXES |= {"addmm": -1, "mm": -1, "native_layer_norm": -1, "mkldnn_rnn_layer": -1, "_cudnn_rnn": -1}


class Layout(NamedTuple):
    """How a layer holds its map. If it is a sequence of tokens, those from `first` on are the patches of `grid`."""

    channels_last: bool = False
    grid: Sequence[int] | None = None
    first: int = 0

    def channels_first(self, output: Tensor) -> Tensor:
        """The layer's output as [rows, channels, *positions], without class and register tokens."""
        output = output.movedim(-1, 1) if self.channels_last else output
        if self.grid is None:
            return output
        return output.narrow(2, self.first, math.prod(self.grid)).unflatten(2, tuple(self.grid))


def find_map(model: Model, x: Tensor, layer: Layer | None) -> tuple[Layer, Layout]:
    """The layer, or else the one that Grad-CAM is usually shown for, and its layout on inputs like `x`."""
    if x.dim() not in (3, 4) or not model.batched:
        raise InputError(
            "Grad-CAM needs a convolutional layer or patches, over images or signals, but the inputs have shape "
            f"{tuple(x.shape[1:])}. Use another explainer."
        )
    wanted = None if layer is None else find_layer(model.module, layer)
    probe = _LayoutProbe(model.module, x, wanted)
    if layer is None:
        runs = Counter(module for _, module, _ in probe.finished)
        for name, module, layout in reversed(probe.finished[: probe.end]):
            if layout is not None and runs[module] == 1 and name in probe.extended:
                return name, layout
        raise InputError(
            "Grad-CAM needs a convolutional layer or patches, and the model has none. Use another explainer."
        )
    if probe.finished and (layout := probe.finished[0][2]) is not None:
        return layer, layout
    raise InputError(
        f"Grad-CAM needs a layer with channels over the input's positions, and {layer!r} has none. Choose a "
        "convolutional layer, or one between a transformer's blocks, or leave the choice to Grad-CAM."
    )


class _LayoutProbe:
    """One dyed pass. `finished` lists the layers as they end, and the first `end` of them are candidates for Grad-CAM.

    `extended` names those with more than one position. If one layer is `wanted`, no other is looked at.
    """

    def __init__(self, model: nn.Module, x: Tensor, wanted: nn.Module | None) -> None:
        self.finished: list[tuple[str, nn.Module, Layout | None]] = []
        self.extended: set[str] = set()
        self.end = 0
        # The input's grid, and each convolution's.
        self._grids = [tuple(x.shape[2:])]
        # For each length of a sequence that was joined from patches and other tokens: its grid and first patch.
        self._joined: dict[int, tuple[Sequence[int], int]] = {}
        # For each running layer with weights, how many layers had finished when it began.
        self._running: dict[nn.Module, int] = {}
        self._in_stage = False
        names = {module: name for name, module in reversed(named_layers(model).items())}
        with ExitStack() as stack, torch.enable_grad():
            for module, name in (names if wanted is None else {wanted: ""}).items():
                refuse_scripted(module)
                stack.enter_context(module.register_forward_pre_hook(self._begin))
                stack.enter_context(module.register_forward_hook(partial(self._finish, name)))
            # With a gradient, torch's transformers take the same unfused path as when they are explained.
            sample = x[:1].detach().requires_grad_().clone()
            with Watch(self._dye):
                model(sample)

    def _dye(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = call_name(operation)
        # The values of the costly operations are about to be overwritten, so only their shapes are worked out.
        if name == "convolution":
            result = args[0].new_empty(len(args[0]), *operation(args[0][:0], *args[1:]).shape[1:])
        elif name in ("addmm", "mm"):
            result = args[-1].new_empty(len(args[-2]), args[-1].shape[1])
        else:
            result = operation(*args, **kwargs)
        if name in _CHANNEL_AXES and not (name == "native_layer_norm" and len(args[1]) > 1):
            out = tree_leaves(result)[0]
            out.zero_().select(_CHANNEL_AXES[name], 0).fill_(torch.nan)
            if name == "convolution" and out.dim() == len(self._grids[0]) + 2 and out.shape[-1] > 1:
                self._grids.append(tuple(out.shape[2:]))
                self._in_stage = True
        elif name == "cat" and result.dim() == 3 and len(args) > 1 and args[1] % 3 == 1:
            lengths = [part.shape[1] for part in args[0] if part.dim() == 3]
            if patches := self._patches(max(lengths)):
                self._joined[sum(lengths)] = patches[0], patches[1] + sum(lengths[: lengths.index(max(lengths))])
        elif self._running and ("attention" in name or (name.endswith("softmax") and _is_square(result))):
            # After the last attention, a class token's head no longer reads the patches, whose gradients are zero.
            self.end, self._in_stage = next(reversed(self._running.values())), False
        return result

    def _begin(self, module: nn.Module, _args: Any) -> None:
        if next(module.parameters(), None) is not None:
            self._running[module] = len(self.finished)

    def _finish(self, name: str, module: nn.Module, _args: Any, output: Any) -> None:
        self._running.pop(module, None)
        first = output[0] if isinstance(output, tuple | list) and output else output
        with unwatched():
            layout = self._layout(first) if isinstance(first, Tensor) and first.shape[:1] == (1,) else None
            if layout is not None and layout.channels_first(first).shape[-1] > 1:
                self.extended.add(name)
        self.finished.append((name, module, layout))
        self._in_stage &= "Pool" not in type(module).__name__
        self.end = len(self.finished) if self._in_stage else self.end

    def _layout(self, output: Tensor) -> Layout | None:
        axes = len(self._grids[0]) + 2
        if output.dim() not in (3, axes):
            return None
        values, others = output[0].detach(), range(output.dim() - 1)
        # The share of an axis's indices that hold no dye is 0 for positions, bar padding and class tokens.
        first, last = (float((~values.sum(tuple(rest)).isnan()).float().mean()) for rest in (others[1:], others[:-1]))
        if first == last:
            # No weights have run yet, or there is one channel.
            return Layout() if tuple(output.shape[2:]) == self._grids[-1] else None
        positions = tuple(output.shape[1:-1] if last > first else output.shape[2:])
        if output.dim() < axes:
            patches = self._patches(positions[0])
            return patches and Layout(last > first, *patches)
        # Inside attention, the axes in front of the channels are heads and tokens, which are no grid.
        return Layout(last > first) if first > last or axes == 3 or positions in self._coarser() else None

    def _coarser(self) -> list[tuple[int, ...]]:
        """The grids that merging or pooling can make of those seen, the latest first."""
        return [
            tuple(rounded(side / factor) for side in grid)
            for grid in dict.fromkeys(reversed(self._grids))
            for factor in range(1, min(grid) + 1)
            for rounded in (math.ceil, math.floor)
        ]

    def _patches(self, tokens: int) -> tuple[Sequence[int], int] | None:
        grids = ((grid, 0) for grid in self._coarser() if math.prod(grid) == tokens > 1)
        return self._joined.get(tokens) or next(grids, None)


def _is_square(scores: Tensor) -> bool:
    """Whether a softmax is one of tokens over tokens, and not one over classes, positions or branches."""
    return scores.dim() > 2 and scores.shape[-1] == scores.shape[-2] > 1
