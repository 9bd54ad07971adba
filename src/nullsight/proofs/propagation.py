"""Sound ranges for the attributions of a piecewise-linear MLP, over every move in a box.

Bounds on each layer say which ReLUs can switch. The gradient is then propagated back as an interval, in which a ReLU
that can switch has any slope between its two.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from nullsight.explainers.base import Explainer, as_points
from nullsight.explainers.calculus import along
from nullsight.explainers.gradients.gradient import Gradient, InputXGradient
from nullsight.explainers.gradients.integrated_gradients import IntegratedGradients
from nullsight.explainers.gradients.smoothgrad import SmoothGrad
from nullsight.proofs.chains import AffineLayer
from nullsight.symmetries.cut import Cut
from nullsight.verifier.case import Case

Interval = tuple[Tensor, Tensor]


def propagates(explainer: Explainer, chain: Sequence[AffineLayer] | None) -> bool:
    """Whether `attribution_ranges` applies."""
    known = type(explainer) in (Gradient, InputXGradient, IntegratedGradients, SmoothGrad)
    plain = explainer.output == "logit" and getattr(explainer, "directions", None) is None
    return known and plain and chain is not None and all(link.leak is not None for link in chain)


def attribution_ranges(case: Case, chain: Sequence[AffineLayer], lo: Tensor, hi: Tensor, *, tight: bool) -> Interval:
    """The range of each attribution over lo ≤ δ ≤ hi, flat and in float64. `tight` tracks how units move together."""
    explainer = case.explainer
    centre, radius = case.x.flatten(1).double() + (lo + hi) / 2, (hi - lo) / 2
    baseline = torch.zeros_like(centre)
    # The explainer averages gradients at the points shift + scale·x.
    scales = weights = centre.new_ones(1)
    shifts = baseline[None, :1]
    if isinstance(explainer, IntegratedGradients):
        baseline = as_points(explainer.baseline, case.x, case.model).flatten(1).double().expand_as(centre)
        scales, weights = (each.to(centre) for each in explainer.nodes())
    elif isinstance(explainer, SmoothGrad):
        draws = torch.cat([noise for noise, _ in explainer.noisy(Cut(case.model), case.x[:1])])
        shifts = draws.flatten(1).double()[:, None]
        scales = centre.new_ones(len(draws))
        weights = scales / len(draws)

    first, rounding = chain[0], 32 * torch.finfo(case.x.dtype).eps
    tight, scale = tight and len(chain) > 2, along(scales, centre)
    widest = max(len(link.weight) for link in chain) * (centre.shape[1] if tight else 1)
    middle, spread = (centre.new_empty(len(centre), len(first.weight)) for _ in range(2))
    weight, magnitude = first.weight.T, first.weight.abs().T
    offset, offset_size = shifts @ weight + first.bias, shifts.abs() @ magnitude + first.bias.abs()
    for rows in torch.arange(len(centre), device=centre.device).split(max(1, 2**17 // (widest * len(scales)))):
        slopes = _slopes(
            chain,
            offset + torch.lerp(baseline[rows] @ weight, centre[rows] @ weight, scale),
            scale * (radius[rows] @ magnitude),
            rounding * (offset_size + (baseline[rows].abs() + centre[rows].abs() + radius[rows]) @ magnitude),
            scale[..., None] * first.weight * radius[rows][:, None] if tight else None,
            rounding,
        )
        found = _backward(chain, slopes, case.target[rows].expand(len(scales), -1))
        middle[rows], spread[rows] = (torch.tensordot(weights, each, 1) for each in found)
    spread = (spread + rounding * middle.abs()) @ first.weight.abs()
    middle = middle @ first.weight
    lower, upper = middle - spread, middle + spread
    if isinstance(explainer, InputXGradient | IntegratedGradients):
        return _product((lower, upper), (centre - radius - baseline, centre + radius - baseline))
    if isinstance(explainer, Gradient) and explainer.absolute:
        return torch.maximum(lower, -upper).clamp_min(0), torch.maximum(-lower, upper)
    return lower, upper


def _slopes(
    chain: Sequence[AffineLayer],
    centre: Tensor,
    radius: Tensor,
    error: Tensor,
    generators: Tensor | None,
    rounding: float,
) -> list[Interval]:
    """The least and greatest slope of each hidden unit, from the first layer's values: centre ± radius ± error.

    With `generators`, values are also kept as a zonotope: centre + generators·u ± error, for u in [−1, 1]ⁿ.
    """
    low, high, slopes = centre - radius - error, centre + radius + error, []
    for link, following in itertools.pairwise(chain):
        leak = link.leak or 0.0
        slopes.append((torch.where(low > 0, 1.0, leak).double(), torch.where(high >= 0, 1.0, leak).double()))
        if following is chain[-1]:
            break
        weight, magnitude = following.weight.T, following.weight.abs().T
        bottom, top = (torch.nn.functional.leaky_relu(end, leak) for end in (low, high))
        slack = rounding * (torch.maximum(-bottom, top) @ magnitude + following.bias.abs())
        middle, reach = (bottom + top) / 2 @ weight + following.bias, (top - bottom) / 2 @ magnitude + slack
        if generators is not None:
            # The activation lies between its chord and that chord lowered to the kink.
            chord = torch.where(high > low, (top - bottom) / (high - low), slopes[-1][1])
            gap = (bottom - chord * low) * ((low < 0) & (high > 0)) / 2
            centre, error = (chord * centre + gap) @ weight + following.bias, (chord * error + gap) @ magnitude + slack
            generators = following.weight @ (chord[..., None] * generators)
            width = generators.abs().sum(-1) + error
            low, high = torch.maximum(middle - reach, centre - width), torch.minimum(middle + reach, centre + width)
        else:
            low, high = middle - reach, middle + reach
    return slopes


def _backward(chain: Sequence[AffineLayer], slopes: list[Interval], target: Tensor) -> Interval:
    """The middle and half-width of the explained output's gradient with respect to the first layer's values."""
    outputs = len(chain[-1].weight)
    middle = torch.nn.functional.one_hot(target.clamp_max(outputs - 1), outputs).double()
    spread = torch.zeros_like(middle)
    for link, slope in zip(chain[:0:-1], slopes[::-1], strict=True):
        middle, spread = middle @ link.weight, spread @ link.weight.abs()
        lower, upper = _product((middle - spread, middle + spread), slope)
        middle, spread = (lower + upper) / 2, (upper - lower) / 2
    return middle, spread


def _product(one: Interval, other: Interval) -> Interval:
    a, b, c, d = (first * second for first in one for second in other)
    return torch.minimum(torch.minimum(a, b), torch.minimum(c, d)), torch.maximum(
        torch.maximum(a, b), torch.maximum(c, d)
    )
