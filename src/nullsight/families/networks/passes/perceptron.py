"""A ReLU perceptron's passes, written out. On such small layers most of autograd's time is its own bookkeeping."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nullsight.families.networks.passes.dispatch import tree_leaves, writes
from nullsight.families.networks.passes.functions import call_name

# A weight, [outputs, inputs], and its bias.
Dense = tuple[Tensor, Tensor | None]

_RESHAPES = frozenset({"clone", "contiguous", "flatten", "reshape", "squeeze", "view"})
_gate = torch.ops.aten.threshold_backward.default


@dataclass(frozen=True)
class Perceptron:
    """All that follows a first linear layer, if it is a ReLU and then one of the `layers`, in turn."""

    layers: Sequence[Dense]

    @property
    def width(self) -> int:
        """The most units in any layer."""
        return max(max(weight.shape) for weight, _ in self.layers)

    def hidden(self, z: Tensor) -> list[Tensor]:
        """What enters each ReLU, from the first layer's output `z` on."""
        found = [z]
        for layer in self.layers[:-1]:
            found.append(functional.linear(found[-1].relu(), *layer))
        return found

    def logits(self, hidden: list[Tensor]) -> Tensor:
        return functional.linear(hidden[-1].relu(), *self.layers[-1])

    def pull(self, hidden: list[Tensor], seed: Tensor) -> Tensor:
        """The gradient of Σ seed·logits at the first layer's output. Leading axes broadcast.

        An integer `seed` names one logit for each row.
        """
        for z, (weight, _) in zip(hidden[::-1], self.layers[::-1], strict=True):
            seed = _gate(seed @ weight if seed.is_floating_point() else weight.index_select(0, seed), z, 0)
        return seed

    @torch.no_grad()
    def mean_of_sums(self, own: Tensor, shared: Tensor, link: Callable[[Tensor], Tensor] | None, size: int) -> Tensor:
        """The logits, or their `link`, at own[:, i, k] + shared[:, j, k], averaged over j: [i, k, outputs].

        Units come first, so that every pass runs along a long axis. Since relu(a + b) = max(a, −b) + b, the small term
        is carried apart, and a layer costs one pass over the large one besides its product. A pass takes `size` of the
        i, in memory that is used again.
        """
        floors = []
        for weight, bias in self.layers:
            floors.append(-own[:, :, None])
            own = torch.tensordot(weight, own, 1) + (0 if bias is None else bias[:, None, None])
        *weights, last = (weight for weight, _ in self.layers)
        stores = [shared.new_empty(len(floor) * size * shared[0].numel()) for floor in floors]
        means = []
        for part, first, *others in zip(*(each.split(size, 1) for each in (own, *floors)), strict=True):
            shape = part.shape[1], *shared.shape[1:]
            hidden = torch.maximum(shared[:, None], first, out=_viewed(stores[0], len(first), *shape))
            for weight, floor, store in zip(weights, others, stores[1:], strict=True):
                product = torch.mm(weight, hidden.flatten(1), out=_viewed(store, len(weight), math.prod(shape)))
                hidden = product.view(-1, *shape).clamp_min_(floor)
            if link is None:
                means.append(torch.addmm(part.flatten(1), last, hidden.sum(2).flatten(1), alpha=1 / shape[1]))
            else:
                logits = (last @ hidden.flatten(1)).view(-1, *shape).add_(part[:, :, None])
                means.append(link(logits.flatten(1).T).T.view_as(logits).mean(2).flatten(1))
        return torch.cat(means, 1).T.unflatten(0, own.shape[1:])


def _viewed(store: Tensor, *shape: int) -> Tensor:
    return store[: math.prod(shape)].view(shape)


def dense(layer: Any) -> Dense:
    return layer.weight, layer.bias


def listed_layers(modules: Sequence[nn.Module]) -> list[Dense] | None:
    """The linear layers of a sequence of modules without hooks, if it is a ReLU and one of them in turn."""
    steps = [each for each in modules if type(each) not in (nn.Dropout, nn.Identity)]
    alternate = list(map(type, steps)) == [nn.ReLU, nn.Linear] * (len(steps) // 2)
    return list(map(dense, steps[1::2])) if alternate else None


def called_layers(logits: Callable[[Tensor], Tensor], example: Tensor) -> list[Dense] | None:
    """All linear layers of any module that is a perceptron, from its calls on two rows: one may be treated apart."""
    calls = _Calls(torch.cat([example, example]).requires_grad_())
    with torch.enable_grad(), calls:
        result = logits(calls.current)
    complete = calls.plain and calls.continues(result) and not calls.rectified
    return calls.layers if complete and len(calls.layers) > 1 else None


class _Calls(TorchFunctionMode):
    """Follows a batch through a model. Any call on it but the next step of a perceptron ends `plain`."""

    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.current, self.writes, self.seen = source, writes(source), [source]
        self.layers: list[Dense] = []
        self.plain, self.rectified = True, True

    def continues(self, value: Any) -> bool:
        """Whether it is the last step's result, which no code that is hidden from this mode has written to."""
        return value is self.current and writes(value) == self.writes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, call_name(func)
        touched = self.plain and sum(leaf is each for leaf in tree_leaves((args, kwargs)) for each in self.seen)
        # A step that autograd does not record belongs to somebody's own backward pass.
        follows = touched == 1 and args and self.continues(args[0]) and torch.is_grad_enabled()
        result = func(*args, **kwargs)
        if touched and not (name in ("size", "dim", "__len_") or isinstance(result, torch.Size)):
            self.plain = bool(follows) and self._take(name, args[1:], kwargs) and result.dtype == self.current.dtype
            if self.plain:
                self.seen += [result] * (result is not self.current)
                self.current, self.writes = result, writes(result)
        return result

    def _take(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if name == "linear" and len(args) == 2 and self.rectified and self.current.shape[:-1] == (2,):
            self.layers.append(args)
            self.rectified, (weight, bias) = False, args
            stored = all(isinstance(each, nn.Parameter | None) for each in args)
            return stored and weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
        if name == "relu" and not self.rectified:
            self.rectified = True
            return True
        return kwargs.get("training") is False if name == "dropout" else name in _RESHAPES
