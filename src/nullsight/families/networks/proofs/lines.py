"""Functions of one number that are straight between given points, and how far they rise above a parabola."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# Keeps divisors above 0. Its square is still above 0 in float64.
TINY = 1e-100


@dataclass(frozen=True)
class Lines:
    """intercept + gradient·η for left ≤ η ≤ right. The last axis counts the pieces of one function."""

    left: Tensor
    right: Tensor
    intercept: Tensor
    gradient: Tensor

    @classmethod
    def through(cls, points: Tensor, values: Tensor) -> Self:
        """Joining `points`, in rising order; where two coincide, so must their values."""
        left, right = points[..., :-1], points[..., 1:]
        gradient = values.diff() / (right - left).clamp_min(1e-9)
        return cls(left, right, values[..., :-1] - gradient * left, gradient)

    def peak(self, linear: Tensor, quadratic: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The greatest value of the function less linear·η + quadratic·η², exactly; its η; and its piece's middle."""
        quadratic, gradient, ends = quadratic[..., None], self.gradient - linear[..., None], self.left + self.right
        # On a piece that does not curve downwards, this runs off to the higher of the two ends.
        numerator = torch.addcmul(gradient, quadratic.clamp_max(0), ends, value=-1)
        places = numerator.add_(TINY).div_(2 * quadratic.clamp_min(TINY**2)).clamp_(self.left, self.right)
        value, best = torch.addcmul(self.intercept, gradient.addcmul_(quadratic, places, value=-1), places).max(-1)
        place, ends = (per_piece.expand_as(places).gather(-1, best[..., None])[..., 0] for per_piece in (places, ends))
        return value, place, ends / 2
