"""The part of the dual problem that depends on the box alone, worked out once for all objectives and steps."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from nullsight.core.goals.base import Rows
from nullsight.families.networks.proofs.activations import Activation
from nullsight.families.networks.proofs.enclosures import Enclosure, Units, activation_of
from nullsight.families.networks.proofs.problem import BoundProblem
from nullsight.families.networks.proofs.profiles import SmoothProfile, StepProfile, profile

# A later layer's relaxation is far looser than nine knots are.
_KNOTS = 9


@dataclass(frozen=True)
class FirstRelaxation(Rows):
    """The first hidden layer, for a tangent of 1 at each unit, with the explainer's weights multiplied in.

    `known` and `unknown` are the middle and half-width of the upstream derivative, and `value_rise` is how much a value
    rises over its range, [rows, points, units]. The others are summed over the points: the same rise of known·slope,
    how much the unit's term can vary at all, and its rounding. `gradient` [rows, features] is that at the centre.
    """

    known: Tensor
    unknown: Tensor
    value_rise: Tensor
    slope_rise: Tensor
    scale: Tensor
    error: Tensor
    gradient: Tensor

    @classmethod
    def of(cls, problem: BoundProblem, units: Units) -> Self:
        activation, weights = activation_of(problem.chain[0]), problem.points.weights[:, None]
        known, unknown = weights * units.upstream, weights.abs() * units.spread
        size = known.abs() + unknown
        scale = (size * (units.greatest_slope - units.least_slope + 0.01)).sum(1)
        return cls(
            known,
            unknown,
            activation(units.high) - activation(units.low),
            (known * (activation.slope(units.high) - activation.slope(units.low))).sum(1),
            scale,
            (2 * problem.rounding * size + weights.abs() * units.greatest_slope * units.upstream_error).sum(1),
            (known * activation.slope((units.low + units.high) / 2)).sum(1) @ problem.chain[0].weight,
        )


@dataclass(frozen=True)
class LaterRelaxation(Rows):
    """A hidden layer after the first. Its knots are [rows, knots, points, units], and the rest has no such axis.

    The chords are the rises of the slope and the value over a unit's range, for each unit of its `width`.
    """

    points: Tensor
    values: Tensor
    slopes: Tensor
    value_error: Tensor
    slope_error: Tensor
    value_chord: Tensor
    slope_chord: Tensor
    width: Tensor
    units: Units

    @classmethod
    def of(cls, activation: Activation, units: Units, rounding: float) -> Self:
        knots = activation.knots(units.low, units.high, rounding, _KNOTS)
        tables = (table.movedim(-1, 1).contiguous() for table in (knots.points, knots.values, knots.slopes))
        points, values, slopes = tables
        width = units.high - units.low + units.error + 1e-30
        value_chord, slope_chord = ((table[:, -1] - table[:, 0]) / width for table in (values, slopes))
        return cls(points, values, slopes, knots.value_error, knots.slope_error, value_chord, slope_chord, width, units)


@dataclass(frozen=True)
class Relaxation(Rows):
    """`swing` [rows, conditions] is how far the bounded mixes of logits can move; `noise` is the logits' rounding."""

    problem: BoundProblem
    directions: Tensor
    first: FirstRelaxation
    profile: StepProfile | SmoothProfile
    later: tuple[LaterRelaxation, ...]
    swing: Tensor | None
    noise: Tensor

    @classmethod
    def of(cls, problem: BoundProblem, enclosure: Enclosure) -> Self:
        assert enclosure.directions is not None
        (first, *others), chain, rounding = enclosure.layers, problem.chain, problem.rounding
        later = tuple(
            LaterRelaxation.of(activation_of(layer), units, rounding)
            for layer, units in zip(chain[1:-1], others, strict=True)
        )
        last, activation, swing = enclosure.layers[-1], activation_of(chain[-2]), None
        bottom, top = activation(last.low[:, -1]), activation(last.high[:, -1])
        if problem.logit_bounds is not None:
            swing = ((problem.logit_bounds.mix @ chain[-1].weight).abs() @ (top - bottom)[..., None])[..., 0]
        noise = rounding * (torch.maximum(-bottom, top) @ chain[-1].weight.abs().T + chain[-1].bias_size)
        shape = profile(activation_of(chain[0]), first, rounding)
        return cls(problem, enclosure.directions, FirstRelaxation.of(problem, first), shape, later, swing, noise)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(super().__getitem__(rows), later=tuple(layer[rows] for layer in self.later))
