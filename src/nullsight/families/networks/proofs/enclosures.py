"""Sound ranges for every hidden unit at every point of the explainer, and from them for the attributions.

Write the edited input as centre + radius·ξ, with ξ in [−1, 1]ⁿ. Beside its interval, a unit's value is kept as a
polynomial in ξ with an error, which remembers how units move together. The output is such a polynomial too. Where
it is held, any multiple of it can be taken off a unit's, which removes the part of the unit's range that only a change
of output could reach. The gradient is then propagated back as an interval.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.core.goals.base import Rows
from nullsight.families.networks.proofs.activations import Activation, Interval, Rectifier
from nullsight.families.networks.proofs.chains import AffineLayer
from nullsight.families.networks.proofs.lines import TINY, Lines
from nullsight.families.networks.proofs.problem import BoundProblem, batches, joined

# Nine knots follow tanh to within 0.01 over the ranges for which a proof has any hope.
_KNOTS = 9
# Each pass narrows the units that the output's own polynomial rests on. A fourth changes nothing that counts.
_OUTPUT_PASSES = 3
# Numbers in one tensor, to stay in the processor's cache. The units' intervals take as much room as a few terms.
_BATCH, _LEAST_TERMS = 2**19, 8


@dataclass(frozen=True)
class Units(Rows):
    """One hidden layer, [rows, points, units]. What is the same at all points may have just one.

    A unit's input lies between `low` and `high`, of which up to `error` is this layer's own rounding. The explained
    output's derivative with respect to the unit's value is within `spread` of `upstream`, of which up to
    `upstream_error` is the rounding of the last step back.
    """

    low: Tensor
    high: Tensor
    error: Tensor
    least_slope: Tensor
    greatest_slope: Tensor
    upstream: Tensor
    spread: Tensor
    upstream_error: Tensor


@dataclass(frozen=True)
class Enclosure:
    """At every point, a first-layer unit's exact input is the same share of the way through its range.

    That share, from −1 to 1, is η = `directions`·(ξ, 1), with `directions` [rows, units, features + 1].
    `gradients` is the range of the explainer's weighted sum of gradients, [rows, features].
    """

    layers: tuple[Units, ...]
    directions: Tensor | None
    gradients: Interval


@dataclass(frozen=True)
class _Polynomial(Rows):
    """middle + terms·m ± error, where each monomial m of ξ is scaled to [−1, 1]. `terms` has one more axis."""

    middle: Tensor
    terms: Tensor
    error: Tensor

    def range(self) -> Interval:
        width = self.terms.abs().sum(-1) + self.error
        return self.middle - width, self.middle + width

    def narrowed(self, zero: _Polynomial | None) -> Interval:
        """The range where `zero`, [rows, 1, conditions], is 0. Any multiplier is sound; these are least squares."""
        low, high = self.range()
        if zero is None:
            return low, high
        count = self.terms.shape[-1]
        terms, others = zero.terms[..., :count], zero.terms[..., count:].abs().sum(-1) + zero.error
        # The error is charged in full and the terms by their sum, which is a few times their length.
        ridge = torch.diag_embed(others.square() / 16 + 1e-9 * terms.square().sum(-1) + TINY)
        multipliers = self.terms @ torch.linalg.solve_ex(terms @ terms.mT + ridge, terms).result.mT.nan_to_num(0, 0, 0)
        less = _Polynomial(
            self.middle - (multipliers @ zero.middle[..., None])[..., 0],
            self.terms - multipliers @ terms,
            self.error + (multipliers.abs() @ others[..., None])[..., 0],
        )
        return _intersection((low, high), less.range())


def enclose(problem: BoundProblem, degree: int) -> Enclosure:
    """`degree` is that of the polynomials: 0 for intervals alone, which cannot use the logit bounds; 1 or 2."""
    return joined(list(_in_batches(problem, degree)))


def gradient_range(problem: BoundProblem, degree: int) -> Interval:
    """The range of the explainer's weighted sum of gradients, without keeping the units' ranges."""
    return joined([enclosure.gradients for enclosure in _in_batches(problem, degree)])


def multiplications(problem: BoundProblem, degree: int) -> int:
    """About how many multiplications `enclose` takes for one row."""
    weights = sum(layer.weight.numel() for layer in problem.chain[1:])
    return (len(problem.points.scales) + _OUTPUT_PASSES) * weights * _terms(problem, degree)


def _terms(problem: BoundProblem, degree: int) -> int:
    features = problem.centre.shape[1]
    return (1, features, features * (features + 3) // 2)[degree]


def _in_batches(problem: BoundProblem, degree: int) -> Iterator[Enclosure]:
    size = max(len(layer.weight) for layer in problem.chain) * max(_terms(problem, degree), _LEAST_TERMS)
    for rows in batches(len(problem), _BATCH // size):
        batch = problem[rows]
        zero = _output_conditions(batch, degree) if degree and batch.logit_bounds is not None else None
        for part in batches(len(batch), _BATCH // (size * len(problem.points.scales))):
            yield _enclosed(batch[part], degree, None if zero is None else zero[part])


def _output_conditions(problem: BoundProblem, degree: int) -> _Polynomial | None:
    """Polynomials that are 0 for every input within the logit bounds, [rows, 1, conditions]."""
    logit_bounds, at_input, zero = problem.logit_bounds, replace(problem, points=problem.points.last()), None
    assert logit_bounds is not None
    for _ in range(_OUTPUT_PASSES):
        *_, logits = _forward(at_input, problem.chain, degree, zero)
        assert logits is not None
        mix = logit_bounds.mix[:, None]
        middle, error = (mix @ logits.middle[..., None])[..., 0], (mix.abs() @ logits.error[..., None])[..., 0]
        held = _Polynomial(middle, mix @ logits.terms, error)
        low, high = _intersection(held.range(), (logit_bounds.low[:, None], logit_bounds.high[:, None]))
        zero = _Polynomial(middle - (low + high) / 2, held.terms, error + (high - low) / 2)
    return zero


def _enclosed(problem: BoundProblem, degree: int, zero: _Polynomial | None) -> Enclosure:
    ranges, directions, _ = _forward(problem, problem.chain[:-1], degree, zero)

    last = problem.chain[-1].weight
    upstream = last[problem.target.clamp_max(len(last) - 1), None]
    spread, size, layers = torch.zeros_like(upstream), upstream.abs(), []
    for layer, (low, high, error) in zip(problem.chain[-2::-1], ranges[::-1], strict=True):
        slopes, noise = activation_of(layer).slopes(low, high, problem.rounding), problem.rounding * size
        layers.append(Units(low, high, error, *slopes, upstream, spread + noise, noise))
        middle, spread = _derivative(layers[-1])
        size = middle.abs() + spread
        if len(layers) < len(ranges):
            upstream, spread, size = middle @ layer.weight, spread @ layer.weight.abs(), size @ layer.weight.abs()
    weights, weight = problem.points.weights, problem.chain[0].weight
    middle, spread = weights @ middle @ weight, (weights @ spread + problem.rounding * (weights @ size)) @ weight.abs()
    if degree and len(layers) > 1:
        spread = spread - _cancelled(problem, layers[-1], layers[-2])
    return Enclosure(tuple(layers[::-1]), directions, (middle - spread, middle + spread))


def _cancelled(problem: BoundProblem, first: Units, second: Units) -> Tensor:
    """How much of the gradient's half-width is spurious, [rows, features].

    A first-layer slope is its least plus a remainder, and the range of its product with the upstream derivative is the
    sum of those two parts' ranges. Through the least slopes, a second-layer unit reaches a feature by paths of known
    weight, which intervals add by their magnitudes although they cancel.
    """
    inner, outer = problem.chain[0].weight, problem.chain[1].weight
    doubt = problem.points.weights[:, None] * _derivative(second)[1]
    paths = (outer * first.least_slope[:, :, None]) @ inner
    apart = ((doubt @ outer.abs()) * first.least_slope).sum(1) @ inner.abs()
    return apart - (doubt.flatten(1)[:, None] @ paths.abs_().flatten(1, 2))[:, 0]


def attribution_range(problem: BoundProblem, gradients: Interval) -> Interval:
    lower, upper = gradients
    if problem.points.form == "product":
        span = problem.centre - problem.baseline
        return _product(gradients, (span - problem.radius, span + problem.radius))
    if problem.points.form == "magnitude":
        return torch.maximum(lower, -upper).clamp_min(0), torch.maximum(-lower, upper)
    return gradients


def activation_of(layer: AffineLayer) -> Activation:
    assert layer.activation is not None
    return layer.activation


def _forward(
    problem: BoundProblem, chain: Sequence[AffineLayer], degree: int, zero: _Polynomial | None
) -> tuple[list[tuple[Tensor, Tensor, Tensor]], Tensor | None, _Polynomial | None]:
    """Each layer's lowest and highest input and its rounding; the first layer's directions; the last polynomial."""
    first, points, rounding = chain[0], problem.points, problem.rounding
    weight, magnitude, scales = first.weight.T, first.weight.abs().T, points.scales[:, None]
    centre, baseline = (problem.centre @ weight)[:, None], (problem.baseline @ weight)[:, None]
    middle = torch.lerp(baseline, centre, scales) + (points.shifts @ weight + first.bias)
    size = problem.baseline.abs() + problem.centre.abs() + problem.radius
    error = rounding * ((size @ magnitude)[:, None] + (points.shifts.abs() @ magnitude + first.bias_size)) + TINY
    reach, directions, polynomial = (problem.radius @ magnitude)[:, None], None, None
    if degree:
        terms = first.weight * problem.radius[:, None, None]
        bottom, top = _Polynomial(0 * reach, terms, 0 * reach).narrowed(zero)
        shift, reach = (bottom + top) / 2, torch.maximum((top - bottom) / 2, 1e-3 * reach) + TINY
        middle = middle + scales * shift
        directions = (torch.cat([terms, -shift[..., None]], -1) / reach[..., None])[:, 0]
    reach = scales * reach + error
    ranges = [(middle - reach, middle + reach, error)]

    for layer, following in itertools.pairwise(chain):
        low, high, _ = ranges[-1]
        activation, weight, magnitude = activation_of(layer), following.weight.T, following.weight.abs().T
        bottom, top = activation(low), activation(high)
        size = torch.maximum(-bottom, top) * rounding + activation.value_error(rounding)
        error = size @ magnitude + rounding * following.bias_size
        middle, reach = (bottom + top) / 2 @ weight + following.bias, (top - bottom) / 2 @ magnitude + error
        interval = middle - reach, middle + reach
        if directions is not None:
            if polynomial is None:
                polynomial = _from_first(activation, ranges[0], directions, following.weight, degree, rounding)
            else:
                polynomial = _from_later(activation, low, high, polynomial, following.weight, rounding)
            polynomial = replace(polynomial, middle=polynomial.middle + following.bias, error=polynomial.error + error)
            interval = _intersection(interval, polynomial.narrowed(zero))
        ranges.append((*interval, error))
    return ranges, directions, polynomial


def _fit(activation: Activation, low: Tensor, high: Tensor, degree: int, rounding: float) -> tuple[Tensor, ...]:
    """The activation over its range, as constant + linear·η + quadratic·η² ± error for η from −1 to 1."""
    bottom, top = activation(low), activation(high)
    linear, chord = (top - bottom) / 2, (top + bottom) / 2
    if degree == 1 and isinstance(activation, Rectifier):
        # It lies between its chord and that chord lowered to the kink.
        gap = (1 - activation.leak) * (-low).relu() * high.relu() / (2 * (high - low).clamp_min(TINY))
        return chord - gap, linear, torch.zeros_like(gap), gap
    knots, quadratic = (
        activation.knots(low, high, rounding, _KNOTS),
        (chord - activation((low + high) / 2)) * (degree == 2),
    )
    shares = (2 * (knots.points - low[..., None]) / (high - low).clamp_min(TINY)[..., None] - 1).clamp(-1, 1)
    above = Lines.through(shares, knots.values).peak(linear, quadratic)[0]
    below = Lines.through(shares, -knots.values).peak(-linear, -quadratic)[0]
    # Knots that nearly coincide are joined by too flat a line, which misses less than this.
    return (above - below) / 2, linear, quadratic, (above + below) / 2 + knots.value_error + 1e-9 * (high - low)


def _from_first(
    activation: Activation,
    first: tuple[Tensor, Tensor, Tensor],
    directions: Tensor,
    weight: Tensor,
    degree: int,
    rounding: float,
) -> _Polynomial:
    low, high, noise = first
    constant, linear, quadratic, error = _fit(activation, low + noise, high - noise, degree, rounding)
    along, offset = directions[..., :-1], directions[:, None, :, -1]
    constant = constant + linear * offset + quadratic * (offset.square() + along.square().sum(-1)[:, None] / 2)
    parts = [(linear + 2 * quadratic * offset, along)]
    if degree == 2:
        one, other = torch.triu_indices(along.shape[-1], along.shape[-1], device=along.device)
        parts.append((quadratic, along[..., one] * along[..., other] * torch.where(one == other, 0.5, 2.0)))
    by_degree = [(weight * factor[:, :, None]).flatten(1, 2) @ monomials for factor, monomials in parts]
    terms = torch.cat(by_degree, -1) if degree == 2 else by_degree[0]
    return _Polynomial(constant @ weight.T, terms.unflatten(1, (-1, len(weight))), (error + noise) @ weight.abs().T)


def _from_later(
    activation: Activation, low: Tensor, high: Tensor, value: _Polynomial, weight: Tensor, rounding: float
) -> _Polynomial:
    constant, linear, _, error = _fit(activation, low, high, 1, rounding)
    chord = 2 * linear / (high - low).clamp_min(TINY)
    return _Polynomial(
        (constant + chord * (value.middle - (low + high) / 2)) @ weight.T,
        (weight * chord[:, :, None]) @ value.terms,
        (error + chord.abs() * value.error) @ weight.abs().T,
    )


def _derivative(units: Units) -> Interval:
    """The middle and half-width of the explained output's derivative with respect to the units' inputs."""
    bottom, top = units.upstream - units.spread, units.upstream + units.spread
    lower = torch.minimum(bottom * units.least_slope, bottom * units.greatest_slope)
    upper = torch.maximum(top * units.least_slope, top * units.greatest_slope)
    return (lower + upper) / 2, (upper - lower) / 2


def _product(one: Interval, other: Interval) -> Interval:
    a, b, c, d = (first * second for first in one for second in other)
    return a.minimum(b).minimum(c).minimum(d), a.maximum(b).maximum(c).maximum(d)


def _intersection(one: Interval, other: Interval) -> Interval:
    """Where the two do not meet, no input is left, and any range is true."""
    low = torch.maximum(one[0], other[0])
    return low, torch.minimum(one[1], other[1]).maximum(low)
