"""A threat in the form that searches and the verifier use: every setting filled in, one number per feature."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.threats.threat import Keep


@dataclass(frozen=True, eq=False)
class Limits:
    """The tensors are flat, [columns], and float64. `epsilon` is 0 for a frozen feature, and `step` off the grid.

    `groups` has a row of ones and zeros for each one-hot group, whose sum may not change.
    """

    epsilon: Tensor
    low: Tensor
    high: Tensor
    step: Tensor
    groups: Tensor
    keep: Keep
    tolerance: float

    @property
    def gridded(self) -> Tensor:
        """The features that may move, but only in steps."""
        return (self.step > 0) & (self.epsilon > 0)

    def scaled(self, factor: Tensor | float) -> "Limits":
        return replace(self, epsilon=self.epsilon * factor)

    def continuous(self) -> "Limits":
        """Without the grid, which a move in the kernel cannot respect. One-hot groups then stay where they are."""
        fixed = self.groups.any(0)
        return replace(self, step=torch.zeros_like(self.step), epsilon=self.epsilon.masked_fill(fixed, 0))

    def moves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The exact range lo ≤ δ ≤ hi of each feature's move, [rows, columns] in float64, whatever the grid."""
        flat = x.flatten(1).double()
        lo, hi = torch.maximum(self.low - flat, -self.epsilon), torch.minimum(self.high - flat, self.epsilon)
        return lo.clamp_max(0), hi.clamp_min(0)

    def box(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest value that a search may give each feature: on the grid, and exact in x's dtype."""
        flat = x.flatten(1)
        exact = flat.double()
        lo, hi = (exact + end.masked_fill(self.groups.any(0), 0) for end in self.moves(x))
        low, high = lo.to(x.dtype), hi.to(x.dtype)
        low = torch.where(low < lo, low.nextafter(low.new_tensor(math.inf)), low)
        high = torch.where(high > hi, high.nextafter(high.new_tensor(-math.inf)), high)
        if self.gridded.any():
            slack = self.slack(flat)
            first = (((lo - slack) / self.step).ceil() * self.step).to(x.dtype)
            last = (((hi + slack) / self.step).floor() * self.step).to(x.dtype)
            low = torch.where(self.gridded, first.where(first < last, flat), low)
            high = torch.where(self.gridded, last.where(first < last, flat), high)
        return low, high

    def slack(self, flat: Tensor) -> Tensor:
        """How far storing a value in this dtype can put it from its grid point; 0 for a continuous feature."""
        rounding = torch.finfo(flat.dtype).eps * (flat.abs().double() + self.epsilon)
        return torch.minimum(rounding.clamp_min(1e-6 * self.step), self.step / 4)
