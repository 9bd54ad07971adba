"""An upper bound on one objective of the attributions, by Lagrangian relaxation.

The objective is a derivative of the network along a direction. Multipliers cut the ties between layers, on the way
forward and on the way back, and enforce the output constraint. Each unit is left a small problem, solved exactly.
The first layer's units are tied back to the edit by a linear and a quadratic multiplier each: no edit can push them
all to the ends of their ranges at once, and a semidefinite bound on the resulting quadratic says so.

Every choice of the multipliers gives a sound bound, so the optimiser only makes it tighter.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from nullsight.core.goals.base import Objective, Rows
from nullsight.families.networks.proofs.activations import Interval
from nullsight.families.networks.proofs.lines import TINY
from nullsight.families.networks.proofs.profiles import Duals
from nullsight.families.networks.proofs.relaxation import Relaxation

Multipliers = dict[str, Tensor]


@dataclass(frozen=True)
class Dual(Rows):
    """One objective for each row of a relaxation, over the inputs whose summed gradient is from `lower` to `upper`."""

    relaxation: Relaxation
    objective: Objective
    lower: Tensor
    upper: Tensor

    def start(self) -> Multipliers:
        """Multipliers that suit a network that is nearly linear in the box. Each is scaled to move by about 1."""
        relaxation, problem = self.relaxation, self.relaxation.problem
        first, features = relaxation.first, problem.centre
        gradient = first.gradient.clamp(self.lower, self.upper)
        sign = gradient.sign() * ((features - problem.baseline).sign() if problem.points.form == "product" else 1)
        multipliers = {
            "sign": sign,
            "end": (self._gain(sign)[0] * (gradient + 1e-6 * (self.lower + self.upper))).sign(),
            "lean": relaxation.profile.central_lean(),
            "linear": torch.zeros_like(first.scale),
            "quadratic": torch.full_like(first.scale, 0.35),
            "diagonal": pad(torch.zeros_like(features), (0, 1)),
        }
        for depth, layer in enumerate(relaxation.later):
            multipliers[f"input {depth}"] = torch.zeros_like(layer.width)
        for depth, layer in enumerate(relaxation.later[:-1]):
            multipliers[f"pivot {depth}"] = torch.zeros_like(layer.width)
        if problem.logit_bounds is not None:
            multipliers |= {name: torch.zeros_like(problem.logit_bounds.low) for name in ("floor", "ceiling")}
        return multipliers

    def confine(self, multipliers: Multipliers) -> None:
        """Put the multipliers back in the ranges where the bound holds."""
        for name in ("sign", "end", "lean"):
            multipliers[name].clamp_(-1, 1)
        if (logit_bounds := self.relaxation.problem.logit_bounds) is not None:
            for name, edge in (("floor", logit_bounds.low), ("ceiling", logit_bounds.high)):
                multipliers[name].clamp_min_(0).masked_fill_(edge.isinf(), 0)

    def bound(self, multipliers: Multipliers, softness: float) -> Interval:
        """The bound for each row, and a differentiable stand-in whose top eigenvalue is smoothed by `softness`."""
        relaxation, first = self.relaxation, self.relaxation.first
        problem, layer = relaxation.problem, relaxation.problem.chain[0]
        direction, on_edit, total = self._linearised(multipliers)
        tangent, lean = direction @ layer.weight.T, multipliers["lean"]

        # tangent·slope·upstream is split at a pivot: the pivot's part goes on to the next layer, and the rest is
        # charged here, at the worst upstream.
        known, unknown = tangent[:, None] * first.known, tangent.abs()[:, None] * first.unknown
        pivot, (on_value, held) = relaxation.profile.pivot(lean), self._output_constraint(multipliers)
        if relaxation.later:
            passed = tangent[:, None] * (problem.points.weights[:, None] * pivot)
            on_value, later, later_soft = self._later_layers(multipliers, passed, on_value)
        else:
            later = later_soft = (known * pivot).sum((1, 2))

        with torch.no_grad():
            error = ((direction.abs() @ layer.weight.abs().T) * first.error).sum(1)
            scale = tangent.abs() * first.scale
            scale = scale + 0.3 * scale.mean(1, keepdim=True)
        chord = (on_value * first.value_rise).sum(1).addcmul(tangent, first.slope_rise)
        linear, quadratic = chord.addcmul(scale, multipliers["linear"]) / 2, scale * multipliers["quadratic"]
        units, units_soft = relaxation.profile.maximum(lean, pivot, Duals(known, unknown, on_value, linear, quadratic))

        directions = relaxation.directions
        on_edit = pad(on_edit, (0, 1)) + (linear[:, None] @ directions)[:, 0]
        shift = multipliers["diagonal"] * (scale.sum(1, keepdim=True) / (10 * directions.shape[-1]))
        form = directions.mT @ (quadratic[..., None] * directions)
        edit, edit_soft = _box_maximum(form, on_edit, shift, softness)
        total = total + held
        return (total + error + later + units + edit).detach(), total + later_soft + units_soft + edit_soft

    def _gain(self, sign: Tensor) -> Interval:
        """Factors and a constant whose linear function of the signed attributions is no less than the objective."""
        objective = self.objective
        gain, slope = objective.gain, 0 * sign if objective.slope is None else objective.slope
        offset = sign.new_zeros(len(sign)) if objective.offset is None else objective.offset
        if self.relaxation.problem.points.form != "magnitude":
            return gain - slope * sign, offset
        # A magnitude is below its chord, and above its value times any `sign` from −1 to 1.
        raised, lowered = (gain - slope).relu(), (slope - gain).relu()
        chord = (self.upper.abs() - self.lower.abs()) / (self.upper - self.lower).clamp_min(TINY)
        return raised * chord - lowered * sign, offset + (raised * (self.lower.abs() - chord * self.lower)).sum(1)

    def _linearised(self, multipliers: Multipliers) -> tuple[Tensor, Tensor, Tensor]:
        """The objective from above, as direction·gradient + on_edit·ξ + constant. Products are McCormick's."""
        problem, (gain, offset) = self.relaxation.problem, self._gain(multipliers["sign"])
        if problem.points.form != "product":
            return gain, torch.zeros_like(gain), offset
        end, radius = multipliers["end"], problem.radius
        middle, spread = gain * (self.lower + self.upper) / 2, gain.abs() * (self.upper - self.lower) / 2
        direction = gain * (problem.centre - problem.baseline + end * radius)
        return direction, radius * (middle - spread * end), offset + (radius * (spread - middle * end)).sum(1)

    def _later_layers(self, multipliers: Multipliers, passed: Tensor, on_value: Tensor) -> tuple[Tensor, ...]:
        """The duals of the first layer's values, the bound on the later layers, and its differentiable stand-in."""
        chain, later = self.relaxation.problem.chain, self.relaxation.later
        tangents, pivots = [passed @ chain[1].weight.T], []
        total = error = passed.new_zeros(len(passed))
        for depth, layer in enumerate(later[:-1]):
            pivots.append(layer.units.least_slope.lerp(layer.units.greatest_slope, 0.5 + multipliers[f"pivot {depth}"]))
            passed = tangents[-1] * pivots[-1]
            tangents.append(passed @ chain[depth + 2].weight.T)
            error = error + (passed.detach().abs() * layer.units.upstream_error).sum((1, 2))

        for depth in reversed(range(len(later))):
            layer, tangent, units = later[depth], tangents[depth], later[depth].units
            known, unknown = tangent * units.upstream, tangent.abs() * units.spread
            # The last layer passes nothing on, so its pivot is 0, below every slope.
            if depth == len(pivots):
                on_slope = known + unknown
                terms, chord = on_slope[:, None] * layer.slopes, on_slope * layer.slope_chord
            else:
                change = layer.slopes - pivots[depth][:, None]
                terms = known[:, None] * change + unknown[:, None] * change.abs()
                chord = (terms[:, -1] - terms[:, 0]) / layer.width
            with torch.no_grad():
                size, on_value_size = known.abs() + unknown, on_value.abs()
                scale = (
                    (size / layer.width).add_(on_value_size, alpha=0.3).mul_(units.greatest_slope - units.least_slope)
                )
            on_input = chord.addcmul(on_value, layer.value_chord).addcmul(scale, multipliers[f"input {depth}"])
            terms = terms.addcmul(on_value[:, None], layer.values).addcmul((-on_input)[:, None], layer.points)
            total = total + terms.amax(1).addcmul(on_input, chain[depth + 1].bias).sum((1, 2))
            with torch.no_grad():
                errors = (size * layer.slope_error).addcmul_(on_value_size, layer.value_error)
                error = error + errors.addcmul_(on_input.abs(), units.error).sum((1, 2))
            on_value = on_input @ chain[depth + 1].weight
        return on_value, total + error, total

    def _output_constraint(self, multipliers: Multipliers) -> Interval:
        """The duals that the logit bounds put on the last hidden layer's values, and the constant that they add."""
        relaxation, problem = self.relaxation, self.relaxation.problem
        logit_bounds, layer, points = problem.logit_bounds, problem.chain[-1], len(problem.points.scales)
        if logit_bounds is None or relaxation.swing is None:
            return layer.bias.new_zeros(len(problem), points, layer.weight.shape[1]), layer.bias.new_zeros(len(problem))
        swing = (2 * relaxation.swing).clamp_min(1e-9)
        floor, ceiling = multipliers["floor"] / swing, multipliers["ceiling"] / swing
        on_logit = ((floor - ceiling)[:, None] @ logit_bounds.mix)[:, 0]
        edges = ceiling * logit_bounds.high.nan_to_num(0, 0, 0) - floor * logit_bounds.low.nan_to_num(0, 0, 0)
        constant = (on_logit * layer.bias + on_logit.detach().abs() * relaxation.noise).sum(1) + edges.sum(1)
        return pad((on_logit @ layer.weight)[:, None], (0, 0, points - 1, 0)), constant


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
