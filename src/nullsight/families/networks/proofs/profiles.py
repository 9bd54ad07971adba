"""A first-layer unit's whole part in a bound, as one function of its input.

The explainer's points all move with the edit, so one number, η from −1 to 1, fixes the unit's input at every one of
them. Relaxing the sum over the points once is far tighter than relaxing each point's step on its own. The function is

    Σ known·(slope − pivot) + unknown·|slope − pivot| + on_value·value − linear·η − quadratic·η²,

summed over the points. Each pivot is a slope that the unit can have, chosen by a `lean` from −1 to 1.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from nullsight.core.goals.base import Rows
from nullsight.families.networks.proofs.activations import Activation, Rectifier
from nullsight.families.networks.proofs.enclosures import Units
from nullsight.families.networks.proofs.lines import TINY, Lines

# Seventeen knots cost a smooth network's bound about 0.01 of its threshold.
_KNOTS = 17


class Duals(NamedTuple):
    """The function's factors: [rows, points, units], and the last two [rows, units]. `unknown` is not negative."""

    known: Tensor
    unknown: Tensor
    on_value: Tensor
    linear: Tensor
    quadratic: Tensor


@dataclass(frozen=True)
class StepProfile(Rows):
    """A rectifier's profile, exactly. At each point a unit has two events: it may be on, and then it surely is.

    `order` [rows, units, 2·points + 1] sorts the events, after a blank one, and `edges` has the η of each, from a first
    −1 to a last 1. `barred` is −∞ on the pieces that lie out of range. The others are [rows, points, units].
    """

    activation: Rectifier
    middle: Tensor
    reach: Tensor
    error: Tensor
    mean_slope: Tensor
    swing: Tensor
    order: Tensor
    edges: Tensor
    barred: Tensor

    @classmethod
    def of(cls, activation: Rectifier, units: Units) -> Self:
        middle, reach = (units.low + units.high) / 2, ((units.high - units.low) / 2 - units.error).clamp_min(TINY)
        events, order = torch.cat([-(middle + units.error) / reach, (units.error - middle) / reach], 1).mT.sort()
        outside = pad(events < -1, (0, 1)) | pad(events > 1, (1, 0))
        edges = pad(pad(events.clamp(-1, 1), (1, 0), value=-1), (0, 1), value=1)
        barred = torch.zeros_like(edges[..., 1:]).masked_fill(outside, -torch.inf)
        slopes = (units.greatest_slope + units.least_slope) / 2, (units.greatest_slope - units.least_slope) / 2
        return cls(activation, middle, reach, units.error, *slopes, pad(order + 1, (1, 0)), edges, barred)

    def central_lean(self) -> Tensor:
        return self.middle.sign()

    def pivot(self, lean: Tensor) -> Tensor:
        return torch.addcmul(self.mean_slope, self.swing, lean)

    def maximum(self, lean: Tensor, pivot: Tensor, duals: Duals) -> tuple[Tensor, Tensor]:
        """A bound on the sum of the units' greatest values, [rows], and a stand-in that has its gradient."""
        known, unknown, on_value, linear, quadratic = duals
        leak = self.activation.leak
        with torch.no_grad():
            off = (unknown - known) * (pivot - leak)
            jump = (known + unknown) * (1 - pivot) - off
            middle, reach = on_value * self.middle, on_value * self.reach
            # A step is taken early if that raises the bound and late if not, since rounding could tip it either way.
            early, blank = jump.relu(), torch.zeros_like(jump[:, :1])
            intercept = torch.cat([blank, early.add(middle, alpha=1 - leak), jump - early], 1)
            gradient = pad((1 - leak) * reach, (0, 0, 1, reach.shape[1]))
            intercept, gradient = (part.mT.gather(-1, self.order).cumsum_(-1) for part in (intercept, gradient))
            lines = Lines(self.edges[..., :-1], self.edges[..., 1:], intercept.add_(self.barred), gradient)
            peak, place, inside = lines.peak(linear - leak * reach.sum(1), quadratic)
            exact = peak.sum(1) + off.add_(middle, alpha=leak).addcmul_(on_value.abs(), self.error, value=2).sum((1, 2))
            tipped = torch.addcmul(self.middle, self.reach, inside[:, None]).addcmul_(self.error, jump.sign())
            side = tipped.sign_()
            value = self.activation(torch.addcmul(self.middle, self.reach, place[:, None]))
        change = self.swing * (side - lean)
        return exact, _attained(torch.addcmul(known, unknown, side) * change, value, place, duals)


@dataclass(frozen=True)
class SmoothProfile(Rows):
    """A smooth activation's profile, on a grid of η. `table` is [rows, units, 3·points, knots].

    A lean of 0 puts the pivot at the central slope, which the least and greatest are `fall` below and `rise` above.
    """

    activation: Activation
    middle: Tensor
    reach: Tensor
    central: Tensor
    rise: Tensor
    fall: Tensor
    table: Tensor
    value_error: Tensor
    slope_error: Tensor

    @classmethod
    def of(cls, activation: Activation, units: Units, rounding: float) -> Self:
        middle, reach = (units.low + units.high) / 2, (units.high - units.low) / 2
        knots = activation.knots(units.low + units.error, units.high - units.error, rounding, _KNOTS)
        central = activation.slope(middle)
        change = knots.slopes - central[..., None]
        table = torch.cat([column.transpose(1, 2) for column in (change, change.abs(), knots.values)], 2)
        # Neither the value nor the slope moves faster than the input.
        errors = knots.value_error + units.error, knots.slope_error + units.error
        rise, fall = units.greatest_slope - central, central - units.least_slope
        return cls(activation, middle, reach, central, rise, fall, table, *errors)

    def central_lean(self) -> Tensor:
        return torch.zeros_like(self.middle)

    def pivot(self, lean: Tensor) -> Tensor:
        return self.central + lean.clamp_min(0) * self.rise + lean.clamp_max(0) * self.fall

    def maximum(self, lean: Tensor, pivot: Tensor, duals: Duals) -> tuple[Tensor, Tensor]:
        """A bound on the sum of the units' greatest values, [rows], and a stand-in that has its gradient.

        The pivot mixes two slopes, so |slope − pivot| is at most the same mixture of the distances from those two.
        """
        known, unknown, on_value, linear, quadratic = duals
        offset = pivot - self.central
        on_slope, on_change = torch.addcmul(known, unknown, lean, value=-1), unknown * (1 - lean.abs())
        constant = unknown * offset.abs() - known * offset
        with torch.no_grad():
            values = (torch.cat([on_slope, on_change, on_value], 1).mT.contiguous()[:, :, None] @ self.table)[:, :, 0]
            peak, place, _ = Lines.through(torch.linspace(-1, 1, _KNOTS).to(values), values).peak(linear, quadratic)
            error = (on_slope.abs() + on_change) * self.slope_error + on_value.abs() * self.value_error
            exact = peak.sum(1) + (constant + error).sum((1, 2))
            at = torch.addcmul(self.middle, self.reach, place[:, None])
            change, value = self.activation.slope(at) - self.central, self.activation(at)
        return exact, _attained(
            constant.addcmul(on_slope, change).addcmul(on_change, change.abs()), value, place, duals
        )


def _attained(on_slopes: Tensor, value: Tensor, place: Tensor, duals: Duals) -> Tensor:
    """The function at a fixed η. Where that is its peak, it has the peak's gradient (Danskin's theorem)."""
    units = on_slopes.addcmul(duals.on_value, value).sum(1) - place * duals.linear.addcmul(duals.quadratic, place)
    return units.sum(1)


def profile(activation: Activation, units: Units, rounding: float) -> StepProfile | SmoothProfile:
    return (
        StepProfile.of(activation, units)
        if isinstance(activation, Rectifier)
        else SmoothProfile.of(activation, units, rounding)
    )
