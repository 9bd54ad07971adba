"""An upper bound on one objective of the attributions, by Lagrangian relaxation.

The objective is a derivative of the network along a direction. Multipliers cut the ties between layers, on the way
forward and on the way back, and price the held output. What is left is a small problem for each unit, solved exactly.
The first layer's units are tied back to the edit by a linear and a quadratic multiplier each: no edit can push them
all to the ends of their ranges at once, and a semidefinite bound on the resulting quadratic says so.

Every choice of the multipliers gives a sound bound, so the optimiser only makes it tighter.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from nullsight.goals.base import Objective, Rows
from nullsight.proofs.networks.activations import Interval
from nullsight.proofs.networks.enclosures import Enclosure, Units, activation_of
from nullsight.proofs.networks.lines import TINY
from nullsight.proofs.networks.profiles import Curve, Steps, profile
from nullsight.proofs.networks.question import Question

Multipliers = dict[str, Tensor]

# A later layer's relaxation is far looser than nine knots are.
_KNOTS = 9


@dataclass(frozen=True)
class _Later(Rows):
    """A hidden layer after the first: its `Knots`, and the ranges of its `Units`."""

    points: Tensor
    values: Tensor
    slopes: Tensor
    value_error: Tensor
    slope_error: Tensor
    units: Units


@dataclass(frozen=True)
class Relaxation(Rows):
    """The part of the dual problem that depends on the box alone."""

    question: Question
    directions: Tensor
    first: Units
    central_slope: Tensor
    profile: Steps | Curve
    later: tuple[_Later, ...]

    @classmethod
    def of(cls, question: Question, enclosure: Enclosure) -> "Relaxation":
        assert enclosure.directions is not None
        first, *others = enclosure.layers
        activation, later = activation_of(question.chain[0]), []
        for layer, units in zip(question.chain[1:-1], others, strict=True):
            knots = activation_of(layer).knots(units.low, units.high, question.rounding, _KNOTS)
            later.append(_Later(**vars(knots), units=units))
        slope, shape = activation.slope((first.low + first.high) / 2), profile(activation, first, question.rounding)
        return cls(question, enclosure.directions, first, slope, shape, tuple(later))

    def __getitem__(self, rows: Tensor | slice) -> "Relaxation":
        return replace(super().__getitem__(rows), later=tuple(layer[rows] for layer in self.later))


@dataclass(frozen=True)
class Dual(Rows):
    """One objective for each row of a relaxation, over the inputs whose summed gradient is from `lower` to `upper`."""

    relaxation: Relaxation
    objective: Objective
    lower: Tensor
    upper: Tensor

    def start(self) -> Multipliers:
        """Multipliers that suit a network that is nearly linear in the box. Each is scaled to move by about 1."""
        relaxation, question = self.relaxation, self.relaxation.question
        first, features = relaxation.first, question.centre
        gradient = question.points.weights @ (first.upstream * relaxation.central_slope) @ question.chain[0].weight
        gradient = gradient.clamp(self.lower, self.upper)
        sign = gradient.sign() * ((features - question.baseline).sign() if question.points.form == "product" else 1)
        found = {
            "sign": sign,
            "end": (self._gain(sign)[0] * (gradient + 1e-6 * (self.lower + self.upper))).sign(),
            "up": torch.zeros_like(first.low),
            "down": torch.zeros_like(first.low),
            "linear": torch.zeros_like(first.low[:, 0]),
            "quadratic": torch.full_like(first.low[:, 0], 0.2),
            "diagonal": pad(torch.zeros_like(features), (0, 1)),
        }
        for depth, layer in enumerate(relaxation.later):
            found |= {f"{name} {depth}": torch.zeros_like(layer.units.low) for name in ("pivot", "input")}
        if question.window is not None:
            found |= {name: torch.zeros_like(question.window.low) for name in ("floor", "ceiling")}
        return found

    def confine(self, multipliers: Multipliers) -> None:
        """Put the multipliers back in the ranges where the bound holds."""
        for name, least in (("sign", -1), ("end", -1), ("up", 0), ("down", 0)):
            multipliers[name].clamp_(least, 1)
        if (window := self.relaxation.question.window) is not None:
            for name, edge in (("floor", window.low), ("ceiling", window.high)):
                multipliers[name].clamp_min_(0).masked_fill_(edge.isinf(), 0)

    def bound(self, multipliers: Multipliers, softness: float) -> Interval:
        """The bound for each row, and a version for the optimiser whose sharpest corner is rounded by `softness`."""
        relaxation, first = self.relaxation, self.relaxation.first
        question, layer = relaxation.question, relaxation.question.chain[0]
        direction, on_edit, total = self._linearised(multipliers)
        tangent = question.points.weights[:, None] * (direction @ layer.weight.T)[:, None]
        size = (direction.abs() @ layer.weight.abs().T) * (
            question.points.weights @ (first.upstream.abs() + first.spread)
        )
        total = total + 2 * question.rounding * size.sum(1)

        # tangent·slope·upstream is split at a pivot: the pivot's part goes on to the next layer, and the rest is
        # charged here, at the worst upstream. |slope − pivot| is at most the same mixture of its distances from the
        # three slopes that the pivot mixes.
        up, down = multipliers["up"], multipliers["down"] * (1 - multipliers["up"])
        ends, stay = up * first.greatest_slope, 1 - up - down
        pivot = ends + down * first.least_slope + stay * relaxation.central_slope
        known, unknown = tangent * first.upstream, tangent.abs() * first.spread
        total = total + (unknown * (ends - down * first.least_slope) - known * pivot).sum((1, 2))
        on_value, later = self._later_layers(multipliers, tangent * pivot)
        lines, constant = relaxation.profile.lines(known + unknown * (down - up), unknown * stay, on_value)

        with torch.no_grad():
            scale = ((known.abs() + unknown) * (first.greatest_slope - first.least_slope)).sum(1)
            scale = scale + 0.3 * scale.mean(1, keepdim=True) + 0.01 * size.mean(1, keepdim=True)
        activation = activation_of(layer)
        rise = known * (activation.slope(first.high) - activation.slope(first.low))
        chord = (rise + on_value * (activation(first.high) - activation(first.low))).sum(1) / 2
        linear, quadratic = chord + scale * multipliers["linear"] / 2, scale * multipliers["quadratic"]
        total = total + later + constant + lines.peak(linear, quadratic).sum(1)

        directions = relaxation.directions
        on_edit = pad(on_edit, (0, 1)) + (linear[:, None] @ directions)[:, 0]
        shift = multipliers["diagonal"] * scale.sum(1, keepdim=True) / (10 * directions.shape[-1])
        form = directions.mT @ (quadratic[..., None] * directions)
        exact, soft = _box_maximum(form, on_edit, shift, softness)
        return total + exact, total + soft

    def _gain(self, sign: Tensor) -> Interval:
        """Factors and a constant whose linear function of the signed attributions is no less than the objective."""
        objective = self.objective
        gain, slope = objective.gain, 0 * sign if objective.slope is None else objective.slope
        offset = sign.new_zeros(len(sign)) if objective.offset is None else objective.offset
        if self.relaxation.question.points.form != "magnitude":
            return gain - slope * sign, offset
        # A magnitude is below its chord, and above its value times any `sign` from −1 to 1.
        raised, lowered = (gain - slope).relu(), (slope - gain).relu()
        chord = (self.upper.abs() - self.lower.abs()) / (self.upper - self.lower).clamp_min(TINY)
        return raised * chord - lowered * sign, offset + (raised * (self.lower.abs() - chord * self.lower)).sum(1)

    def _linearised(self, multipliers: Multipliers) -> tuple[Tensor, Tensor, Tensor]:
        """The objective from above, as direction·gradient + on_edit·ξ + constant. Products are McCormick's."""
        question, (gain, offset) = self.relaxation.question, self._gain(multipliers["sign"])
        if question.points.form != "product":
            return gain, torch.zeros_like(gain), offset
        end, radius = multipliers["end"], question.radius
        middle, spread = gain * (self.lower + self.upper) / 2, gain.abs() * (self.upper - self.lower) / 2
        direction = gain * (question.centre - question.baseline + end * radius)
        return direction, radius * (middle - spread * end), offset + (radius * (spread - middle * end)).sum(1)

    def _later_layers(self, multipliers: Multipliers, passed: Tensor) -> Interval:
        """The price on the first layer's values, and the bound on everything after them."""
        question, later = self.relaxation.question, self.relaxation.later
        chain, tangents, units = question.chain, [], self.relaxation.first
        total = (passed.abs() * units.upstream_error).sum((1, 2))
        for depth, layer in enumerate(later):
            tangent, units = passed @ chain[depth + 1].weight.T, layer.units
            passed = tangent * torch.lerp(units.least_slope, units.greatest_slope, 0.5 + multipliers[f"pivot {depth}"])
            tangents.append((tangent, passed))
            total = total + (passed.abs() * units.upstream_error).sum((1, 2))
        on_value, held = self._held(multipliers, units)
        total = total + held + (passed * units.upstream).sum((1, 2))

        for depth in reversed(range(len(later))):
            layer, (tangent, passed), units = later[depth], tangents[depth], later[depth].units
            rest = tangent[..., None] * layer.slopes - passed[..., None]
            values = rest * units.upstream[..., None] + rest.abs() * units.spread[..., None]
            values = values + on_value[..., None] * layer.values
            width, size = (
                (units.high - units.low).clamp_min(TINY),
                tangent.abs() * (units.upstream.abs() + units.spread),
            )
            scale = ((size + 0.3 * on_value.abs() * width) * (units.greatest_slope - units.least_slope)).detach()
            on_input = (values[..., -1] - values[..., 0] + scale * multipliers[f"input {depth}"]) / width
            peak = (values - on_input[..., None] * layer.points).max(-1).values
            error = size * layer.slope_error + on_value.abs() * layer.value_error + on_input.abs() * units.error
            total = total + (peak + error + on_input * chain[depth + 1].bias).sum((1, 2))
            on_value = on_input @ chain[depth + 1].weight
        return on_value, total

    def _held(self, multipliers: Multipliers, last: Units) -> Interval:
        """The price that the window puts on the last hidden layer's values, and its constant."""
        question = self.relaxation.question
        window, layer = question.window, question.chain[-1]
        if window is None:
            return torch.zeros_like(last.low), last.low.new_zeros(len(last.low))
        activation = activation_of(question.chain[-2])
        bottom, top = activation(last.low[:, -1]), activation(last.high[:, -1])
        swing = ((window.mix @ layer.weight).abs() @ (top - bottom)[..., None])[..., 0]
        floor, ceiling = (multipliers[name] / (2 * swing).clamp_min(1e-9) for name in ("floor", "ceiling"))
        on_logit = ((floor - ceiling)[:, None] @ window.mix)[:, 0]
        edges = ceiling * window.high.nan_to_num(0, 0, 0) - floor * window.low.nan_to_num(0, 0, 0)
        error = question.rounding * (torch.maximum(-bottom, top) @ layer.weight.abs().T + layer.bias_size)
        constant = (on_logit * layer.bias + on_logit.abs() * error).sum(1) + edges.sum(1)
        return pad((on_logit @ layer.weight)[:, None], (0, 0, last.low.shape[1] - 1, 0)), constant


def _box_maximum(quadratic: Tensor, linear: Tensor, shift: Tensor, softness: float) -> Interval:
    """A bound on yᵀ·quadratic·y + linear·y over y = (ξ, 1), and a smoothed one.

    With M for the matrix of the whole form, any diagonal D that leaves D − M positive semi-definite gives the bound
    Σ max(D, 0). D starts as what is exact for a linear form, moves by `shift`, and is raised by the top eigenvalue.
    """
    border = pad(linear[:, None] / 2, (0, 0, linear.shape[1] - 1, 0))
    matrix, halves = quadratic + border + border.mT, linear[:, :-1].abs() / 2
    diagonal = matrix.diagonal(0, 1, 2) + torch.cat([halves, halves.sum(1, keepdim=True)], 1) + shift
    values = torch.linalg.eigvalsh((matrix - diagonal.diag_embed()).nan_to_num(0, 0, 0))
    heat = softness / linear.shape[1]
    tops = values[:, -1] + 1e-12 * values.abs().amax(1), heat * (values / heat).logsumexp(1)
    # The last coordinate is exactly 1, so its entry counts even when it is negative.
    exact, soft = ((diagonal[:, :-1] + top[:, None]).relu().sum(1) + diagonal[:, -1] + top for top in tops)
    return exact.where(matrix.isfinite().all((1, 2)), torch.inf), soft
