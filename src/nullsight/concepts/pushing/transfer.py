"""What the two pushes lower on a surrogate, so that the edit also works on a model that the attacker does not have.

A plain push finds the surrogate's own quirks: single positions, faint channels, the exact side of each ReLU. Here all
that is averaged away, and what remains is texture that other models see too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nullsight.concepts.activations.reader import Reader, by_channel
from nullsight.concepts.pushing.descent import Loss
from nullsight.concepts.visualization.parameterization import jitter
from nullsight.families.networks.passes.functions import call_name, in_place

# These were chosen on stripes and zebra, pushed between ResNet-18 and ResNet-50 in both directions.
STEPS, MOMENTUM = 30, 0.9
# The width of the softplus that gives a ReLU its gradient, as a share of its input's root mean square.
_SOFTPLUS_WIDTH = 0.4
# The standard deviation of the noise on each view, as a share of ε.
_NOISE = 0.5
# The power of the channels' covariance by which a gradient is multiplied.
_POWER = 0.35
# Activations count by their square root above this share of their mean, and variances count from it upwards.
_FLOOR = 0.2
_MOST_POSITIONS = 2048


def pooled_distance_loss(reader: Reader, layer: nn.Module, centroid: Tensor) -> Loss:
    """The squared distance of each activation's channel means from those of `centroid` [1, ...]."""
    goal = by_channel(centroid).mean(2)
    return lambda x: (by_channel(reader.search(layer, x)).mean(2) - goal).square().sum(1)


def pooled_height_loss(reader: Reader, layer: nn.Module, gradient: Tensor, activations: Tensor) -> Loss:
    """The height along `gradient` [1, ...], turned towards the ways in which real `activations` [rows, ...] vary."""
    positions = by_channel(activations).transpose(1, 2).flatten(0, 1)
    positions = positions[torch.linspace(0, len(positions) - 1, min(len(positions), _MOST_POSITIONS)).long()]
    _, spread, axes = torch.linalg.svd(positions - positions.mean(0), full_matrices=False)
    gains = (1 + spread.square() / (_FLOOR * spread.square().mean() + 1e-30)) ** _POWER
    slope = by_channel(gradient).mean(2)[0]
    direction = nn.functional.normalize(slope + ((gains - 1) * (axes @ slope)) @ axes, dim=0, eps=1e-30)

    def loss(x: Tensor) -> Tensor:
        out = by_channel(reader.search(layer, x))
        size = out.detach().abs()
        # The slope of a square root: driving one channel ever higher soon stops paying.
        return (out * (size + _FLOOR * size.mean() + 1e-30).rsqrt()).mean(2) @ direction

    return loss


def over_views(loss: Loss, epsilon: float, generator: torch.Generator) -> Loss:
    """The loss on a new shifted, scaled, turned and noisy view at every call, with softplus gradients for ReLUs."""

    def viewed(x: Tensor) -> Tensor:
        view = jitter(x, generator) if x.dim() == 4 else x
        view = view + _NOISE * epsilon * torch.randn(x.shape, generator=generator).to(x)
        with _SoftplusGradients():
            return loss(view)

    return viewed


class _SoftplusGradients(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call_name(func) != "relu" or not args:
            return func(*args, **(kwargs or {}))
        result = _SoftplusGradientReLU.apply(args[0])
        return args[0].copy_(result) if in_place(func, args, kwargs or {}) else result


class _SoftplusGradientReLU(torch.autograd.Function):
    """A ReLU with a softplus's gradient."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward((z / (_SOFTPLUS_WIDTH * z.square().mean().sqrt()).clamp_min(1e-30)).sigmoid_())
        return z.clamp_min(0)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Tensor:
        return slope * ctx.saved_tensors[0]
