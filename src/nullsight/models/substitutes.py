"""Quicker ways to do four operations that torch does slowly on a CPU, in the same precision.

Convolutions, batch norms and pooling give the model's own values bit for bit, since a change of rounding in a deep
network tips some ReLUs and so changes the gradient.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nullsight.models.dispatch import onednn_linear, transformed

# Multiplications in a product from which oneDNN repays the time it takes to prepare for a new shape.
WORTHWHILE = 2**22


class Substitutes(TorchFunctionMode):
    """Inside, no gradient reaches a replaced layer's weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        substitute, kwargs = _SUBSTITUTES.get(func), kwargs or {}
        if substitute is not None and args and type(args[0]) is Tensor and args[0].is_cpu and not transformed():
            tensors = (each for each in (*args[1:], *kwargs.values()) if isinstance(each, Tensor))
            if _constant(*tensors):
                # In front of the layer at which a gradient is taken, nothing needs to be kept for it.
                with torch.set_grad_enabled(torch.is_grad_enabled() and args[0].requires_grad):
                    found = substitute(*args, **kwargs)
                    return func(*args, **kwargs) if found is None else found
        return func(*args, **kwargs)


def weights_to_substitute(model: nn.Module) -> int:
    """The number of the model's weights, or 0 if it must be run as it is."""
    count = 0
    for module in model.modules():
        # Torch's encoder fills padded positions in another way once any function may be replaced.
        if isinstance(module, nn.TransformerEncoder):
            return 0
        count += sum(each.numel() for each in module._parameters.values() if type(each) is nn.Parameter)
    return count


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, for weights that need no gradient."""
    found = _linear(x, weight, bias) if x.is_cpu else None
    return functional.linear(x, weight, bias) if found is None else found


@cache
def _blas_lags() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, which alone have SSE4a. There oneDNN is twice as fast."""
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    present = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return present and bool(capabilities.get("avx512_f") and capabilities.get("sse4a"))


def _constant(*parts: Tensor) -> bool:
    """Whether these are plain weights, and not computed from the input."""
    return all(
        type(part) in (Tensor, nn.Parameter) and part.grad_fn is None and part.layout == torch.strided for part in parts
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if weight.dim() != 2 or x.dim() < 2 or x.shape[-1] != weight.shape[1] or not weight.numel():
        return None
    # A narrow layer costs as much as a wider one.
    work = x.numel() // x.shape[-1] * max(weight.numel(), 512)
    if work < WORTHWHILE or not _blas_lags() or torch.is_autocast_enabled("cpu"):
        return None
    if not (x.dtype == weight.dtype == torch.float32 and x.layout == torch.strided):
        return None
    if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype != x.dtype):
        return None
    rows = x.reshape(-1, x.shape[-1])
    found = _Linear.apply(rows, weight.detach(), None if bias is None else bias.detach().contiguous())
    return found if x.dim() == 2 else found.view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return onednn_linear(x, weight if weight.T.is_contiguous() else weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return _Linear.apply(slope, ctx.weight.T, None), None, None


def _pair(value: Any) -> tuple[int, int]:
    return (int(value), int(value)) if isinstance(value, Integral) else (value[0], value[-1])


def _convolution(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor | None:
    if not x.requires_grad or x.dim() != 4 or x.shape[1] > 4 or x[0].numel() < 2**14 or isinstance(padding, str):
        return None
    (step, other), plain = _pair(stride), groups == 1 and _pair(dilation) == (1, 1)
    if not (plain and step == other > 1):
        return None
    return _Stem.apply(x, weight.detach(), None if bias is None else bias.detach(), step, _pair(padding))


class _Stem(torch.autograd.Function):
    """A strided convolution of a photo. Its gradient has three channels, which leave a vector unit nearly idle.

    Each of the stride² phases of the gradient is an ordinary convolution, so they are computed together as channels.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, stride: int, padding: tuple[int, int]) -> Tensor:
        ctx.parts = x.shape[2:], x.dtype, weight, stride, padding
        return functional.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (height, width), dtype, weight, stride, (top, left) = ctx.parts
        rows, columns = (math.ceil(side / stride) for side in weight.shape[2:])
        weight = functional.pad(weight, (0, columns * stride - weight.shape[3], 0, rows * stride - weight.shape[2]))
        phases = functional.pixel_unshuffle(weight, stride).transpose(0, 1).flip(2, 3).to(slope.dtype)
        whole = functional.pixel_shuffle(functional.conv2d(slope, phases, padding=(rows - 1, columns - 1)), stride)
        crop = (-left, width + left - whole.shape[3], -top, height + top - whole.shape[2])
        return functional.pad(whole, crop).to(dtype), None, None, None, None


def _batch_norm(x: Tensor, mean: Any, variance: Any, **options: Any) -> Tensor | None:
    weight, training, eps = (options[name] for name in ("weight", "training", "eps"))
    if training or not x.requires_grad or x.numel() < 2**14:
        return None
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight.detach())
    normalise = partial(functional.batch_norm, running_mean=mean, running_var=variance, **options)
    return _Scaling.apply(x, normalise, scale.view(-1, *[1] * (x.dim() - 2)))


class _Scaling(torch.autograd.Function):
    """A function whose derivative is `scale`. Torch's batch norm also keeps its input, for the weights' gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor], scale: Tensor) -> Tensor:
        ctx.scale = scale
        return function(x)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return slope * ctx.scale.to(slope.dtype), None, None


def _pool(x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Only with the channels last does torch search for the maxima with vector instructions."""
    if x.dim() != 4 or x.shape[1] < 16 or x.numel() < 2**16 or not x.is_contiguous() or len(args) > 5:
        return None
    kwargs.pop("return_indices", None)
    arranged = x.detach().contiguous(memory_format=torch.channels_last)
    values, places = functional.max_pool2d_with_indices(arranged, *args, **kwargs)
    if not x.requires_grad:
        return values.contiguous()
    return x.flatten(2).gather(2, places.contiguous().flatten(2)).view(values.shape)


_SUBSTITUTES: dict[Any, Any] = {
    functional.linear: _linear,
    functional.conv2d: _convolution,
    functional.batch_norm: _batch_norm,
    functional.max_pool2d: _pool,
}
