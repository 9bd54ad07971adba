"""Giving a piecewise-linear model a second derivative, without the user rewriting it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from nullsight.families.networks.passes.dispatch import Rewriting
from nullsight.families.networks.passes.functions import call_name, in_place

# A ramp is the identity between two kinks, and has the slope `leak` outside them.
Ramp = tuple[float, float, Any]
_RELU: Ramp = (0.0, math.inf, 0.0)


def _ramp(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ramp | None:
    def argument(position: int, keyword: str, default: float | None) -> Any:
        value = args[position] if len(args) > position else kwargs.get(keyword)
        return default if value is None else value

    ramp: tuple[Any, Any, Any]
    match name:
        case "relu":
            return _RELU
        case "relu6":
            return 0.0, 6.0, 0.0
        case "abs":
            return 0.0, math.inf, -1.0
        case "prelu":
            return 0.0, math.inf, args[1].detach().reshape(-1, *[1] * (args[0].dim() - 2))
        case "leaky_relu":
            ramp = 0.0, math.inf, argument(1, "negative_slope", 0.01)
        case "hardtanh":
            ramp = argument(1, "min_val", -1.0), argument(2, "max_val", 1.0), 0.0
        case "clamp" | "clip" | "clamp_min":
            ramp = argument(1, "min", -math.inf), argument(2, "max", math.inf), 0.0
        case _:
            return None
    return ramp if all(isinstance(part, int | float) for part in ramp) else None


class _Kinks(Rewriting):
    def __init__(self, width: float, softplus: bool) -> None:
        super().__init__()
        self.width, self.softplus = width, softplus

    def rewrite(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = call_name(func)
        # A bump matters only to a gradient, but a softplus changes the values too.
        bent = self.softplus or any(getattr(arg, "requires_grad", False) for arg in args[:2])
        if name == "hardsigmoid":
            # torch has no second derivative for it, but it is a ramp.
            result = _Ramp.apply(args[0] / 6 + 0.5, (0.0, 1.0, 0.0), self.width)
            return args[0].copy_(result) if in_place(func, args, kwargs) else result
        ramp = _ramp(name, args, kwargs) if args and bent else None
        if ramp is None or args[0].dim() < 2 or (self.softplus and ramp is not _RELU):
            return func(*args, **kwargs)
        overwrite = in_place(func, args, kwargs)
        z = args[0].clone() if overwrite else args[0]
        result = functional.softplus(z, 1 / self.width) if self.softplus else _Ramp.apply(z, ramp, self.width)
        return args[0].copy_(result) if overwrite else result


@contextmanager
def curved(width: float, *, softplus: bool = False) -> Iterator[None]:
    """Inside, values and gradients are the model's own, but each kink's second derivative is a bump.

    The bump's width is `width` times the layer's root mean square. With `softplus`, each ReLU is replaced outright by
    a softplus with β = 1/width, as the published attacks do.
    """
    with sdpa_kernel(SDPBackend.MATH), _Kinks(width, softplus):
        yield


def _gate(slope: Tensor, z: Tensor, ramp: Ramp) -> Tensor:
    low, high, leak = ramp
    if ramp is _RELU:
        return torch.ops.aten.threshold_backward(slope, z, 0)
    return torch.where((z > low) & (z < high), slope, slope * leak)


class _Ramp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, ramp: Ramp, width: float) -> Tensor:
        ctx.save_for_backward(z)
        ctx.ramp, ctx.width = ramp, width
        if ramp is _RELU:
            return z.relu()
        inside = z.clamp(ramp[0], ramp[1])
        return inside + ramp[2] * (z - inside)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        layer = tuple(range(1, slope.dim()))
        return _Gate.apply(slope, *ctx.saved_tensors, ctx.ramp, ctx.width, layer), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slope: Tensor, z: Tensor, ramp: Ramp, width: float, layer: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(slope, z)
        ctx.ramp, ctx.width, ctx.layer = ramp, width, layer
        return _gate(slope, z, ramp)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        (slope, z), (low, high, leak) = ctx.saved_tensors, ctx.ramp
        size = torch.linalg.vector_norm(z, dim=ctx.layer, keepdim=True)
        scale = (ctx.width * math.sqrt(size.numel() / z.numel()) * size).clamp_min(1e-12)

        def bump(kink: float) -> Tensor:
            # Cauchy's density: its heavy tails let a far unit still feel a pull towards its kink.
            offset = z - kink if kink else z
            return (scale / math.pi) / torch.addcmul(scale.square(), offset, offset)

        bend = bump(low) if high == math.inf else -bump(high) if low == -math.inf else bump(low) - bump(high)
        bend = bend if ctx.ramp is _RELU else bend * (1 - leak)
        return _gate(outer, z, ctx.ramp), bend.mul_(outer).mul_(slope), None, None, None
