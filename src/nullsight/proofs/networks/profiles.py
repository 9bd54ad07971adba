"""A first-layer unit's whole part in a bound, as one function of its input.

The explainer's points all move with the edit, so one number, η from −1 to 1, fixes the unit's input at every one of
them. Relaxing the sum over the points once is far tighter than relaxing each point's step on its own.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from nullsight.goals.base import Rows
from nullsight.proofs.networks.activations import Activation, Rectifier
from nullsight.proofs.networks.enclosures import Units
from nullsight.proofs.networks.lines import TINY, Lines

# Seventeen knots cost a smooth network's bound about 0.01 of its threshold.
_KNOTS = 17


@dataclass(frozen=True)
class Steps(Rows):
    """A rectifier's profile, exactly. At each point a unit has two events: it may be on, and then it surely is.

    `order` [rows, units, 2·points] sorts the events, and `edges` has the η of each, between a first −1 and a last 1.
    The others are [rows, points, units], but for `barred`, which is −∞ on the pieces that lie out of range.
    """

    leak: float
    middle: Tensor
    reach: Tensor
    error: Tensor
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
        return cls(activation.leak, middle, reach, units.error, order, edges, barred)

    def lines(self, on_slope: Tensor, on_change: Tensor, on_value: Tensor) -> tuple[Lines, Tensor]:
        """Σ on_slope·slope + on_change·|slope − its value at η = 0| + on_value·value, over the points, from above.

        The factors are [rows, points, units], and `on_change` is not negative. The lines are [rows, units, pieces],
        and the constant to add to them all is [rows].
        """
        leak, starts_on = self.leak, self.middle > 0
        jump = (1 - leak) * (on_slope + torch.where(starts_on, -on_change, on_change))
        middle, reach = on_value * self.middle, on_value * self.reach
        # A step is taken early if that raises the bound and late if not, since rounding could tip it either way.
        early = jump.relu()
        intercept = torch.cat([early + (1 - leak) * middle, jump - early], 1)
        gradient = pad((1 - leak) * reach, (0, 0, 0, reach.shape[1]))
        intercept, gradient = (pad(part.mT.gather(-1, self.order), (1, 0)).cumsum(-1) for part in (intercept, gradient))
        constant = leak * (on_slope + middle) + (1 - leak) * on_change * starts_on + 2 * on_value.abs() * self.error
        gradient = gradient + leak * reach.sum(1)[..., None]
        return Lines(self.edges[..., :-1], self.edges[..., 1:], intercept + self.barred, gradient), constant.sum((1, 2))


@dataclass(frozen=True)
class Curve(Rows):
    """A smooth activation's profile, on a grid of η. `table` is [rows, units, 3·points, knots]."""

    table: Tensor
    value_error: Tensor
    slope_error: Tensor

    @classmethod
    def of(cls, activation: Activation, units: Units, rounding: float) -> Self:
        knots = activation.knots(units.low + units.error, units.high - units.error, rounding, _KNOTS)
        change = (knots.slopes - activation.slope((units.low + units.high) / 2)[..., None]).abs()
        table = torch.cat([knots.slopes, change, knots.values], 1).transpose(1, 2).contiguous()
        # Neither the value nor the slope moves faster than the input.
        return cls(table, knots.value_error + units.error, knots.slope_error + units.error)

    def lines(self, on_slope: Tensor, on_change: Tensor, on_value: Tensor) -> tuple[Lines, Tensor]:
        """As `Steps.lines`."""
        values = (torch.cat([on_slope, on_change, on_value], 1).mT[:, :, None] @ self.table)[:, :, 0]
        error = (on_slope.abs() + on_change) * self.slope_error + on_value.abs() * self.value_error
        return Lines.through(torch.linspace(-1, 1, _KNOTS).to(values), values), error.sum((1, 2))


def profile(activation: Activation, units: Units, rounding: float) -> Steps | Curve:
    return Steps.of(activation, units) if isinstance(activation, Rectifier) else Curve.of(activation, units, rounding)
