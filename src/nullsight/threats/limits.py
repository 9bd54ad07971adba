"""A threat in the form that searches and the verifier use: every setting filled in, one number per feature."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.threats.threat import Keep

# In steps: 8/255 over 1/255 is not exactly 8.
GRID_SLACK = 1e-4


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
        epsilon = self.epsilon.masked_fill(self.groups.any(0), 0)
        lo, hi = (
            torch.maximum(exact - epsilon, self.low).clamp_max(exact),
            torch.minimum(exact + epsilon, self.high).clamp_min(exact),
        )
        # Rounding, even in float64, may have put an end just outside the budget.
        low, high = lo.to(x.dtype), hi.to(x.dtype)
        low = torch.where((low < lo) | (exact - low > epsilon), low.nextafter(flat), low)
        high = torch.where((high > hi) | (high - exact > epsilon), high.nextafter(flat), high)
        if self.gridded.any():
            home, _ = self.on_grid(flat)
            first = (torch.maximum(home - epsilon, self.low) / self.step - GRID_SLACK).ceil()
            last = (torch.minimum(home + epsilon, self.high) / self.step + GRID_SLACK).floor()
            low = torch.where(self.gridded, (first * self.step).to(x.dtype).where(first < last, flat), low)
            high = torch.where(self.gridded, (last * self.step).to(x.dtype).where(first < last, flat), high)
        return low, high

    def on_grid(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """The exact values that stored ones stand for, in float64, and which of them are grid points."""
        values = flat.double()
        nearest = (values / self.step).round() * self.step
        found = (values - nearest).abs() <= self.slack(flat)
        return nearest.where(found, values), found

    def slack(self, flat: Tensor) -> Tensor:
        """How far storing a value in this dtype can put it from its grid point; 0 for a continuous feature."""
        return (torch.finfo(flat.dtype).eps * flat.abs().double()).clamp(GRID_SLACK * self.step, self.step / 2)
