"""What a proof needs to know of an activation: its values and slopes over a range."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

Interval = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Knots:
    """Points across a range, in rising order on the last axis, with the activation's value and slope at each.

    Between two knots the activation and its slope, as the model computes them, are within the errors of the straight
    lines that join them. The errors have no last axis.
    """

    points: Tensor
    values: Tensor
    slopes: Tensor
    value_error: Tensor
    slope_error: Tensor


class Activation(ABC):
    """A rising function of one number. `rounding` is the relative error of the model's own arithmetic."""

    @abstractmethod
    def __call__(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def slope(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def slopes(self, low: Tensor, high: Tensor, rounding: float) -> Interval:
        """The least and the greatest slope between `low` and `high`. Neither is negative."""

    @abstractmethod
    def knots(self, low: Tensor, high: Tensor, rounding: float, count: int) -> Knots:
        """`count` is how many to use for a curve that a few cannot follow exactly."""

    def value_error(self, rounding: float) -> float:
        """How far a computed value may be off, beyond an error in proportion to its size."""
        return 0.0


@dataclass(frozen=True)
class Rectifier(Activation):
    """A ReLU whose slope below zero is `leak`, from 0 to 1. At zero it may have either slope."""

    leak: float

    def __call__(self, z: Tensor) -> Tensor:
        return torch.nn.functional.leaky_relu(z, self.leak)

    def slope(self, z: Tensor) -> Tensor:
        return z.sign().clamp_min_(self.leak)

    def slopes(self, low: Tensor, high: Tensor, rounding: float) -> Interval:
        return self.slope(low), high.sign().add_(1).clamp_(self.leak, 1)

    def knots(self, low: Tensor, high: Tensor, rounding: float, count: int) -> Knots:
        exact = torch.zeros_like(low)
        kink, (left, right) = exact.clamp(low, high), self.slopes(low, high, rounding)
        points = torch.stack([low, kink, kink, high], -1)
        return Knots(points, self(points), torch.stack([left, left, right, right], -1), exact, exact)


@dataclass(frozen=True)
class Sigmoidal(Activation):
    """offset + scale·tanh(scale·z), which is tanh itself or, with a half for both, the logistic function."""

    scale: float
    offset: float

    def __call__(self, z: Tensor) -> Tensor:
        return self.offset + self.scale * torch.tanh(self.scale * z)

    def slope(self, z: Tensor) -> Tensor:
        return self.scale**2 * (1 - torch.tanh(self.scale * z).square())

    def slopes(self, low: Tensor, high: Tensor, rounding: float) -> Interval:
        nearest, farthest = torch.zeros_like(low).clamp(low, high), torch.maximum(-low, high)
        return (self.slope(farthest) - rounding).relu(), self.slope(nearest) + rounding

    def knots(self, low: Tensor, high: Tensor, rounding: float, count: int) -> Knots:
        points = torch.lerp(low[..., None], high[..., None], torch.linspace(0, 1, count).to(low))
        # A chord over a step h is off by at most h²/8 of the second derivative. With s for the slope of tanh, its next
        # two derivatives are at most min(0.77, 2s) and min(2, 4s) in size.
        sag = (self.scale * (high - low) / (count - 1)).square() / 8
        steepest = self.slopes(low, high, rounding)[1] / self.scale**2
        value_error = self.scale * sag * (2 * steepest).clamp_max(0.77) + rounding
        slope_error = self.scale**2 * sag * (4 * steepest).clamp_max(2) + rounding
        return Knots(points, self(points), self.slope(points), value_error, slope_error)

    def value_error(self, rounding: float) -> float:
        return rounding


IDENTITY, TANH, LOGISTIC = Rectifier(1.0), Sigmoidal(1.0, 0.0), Sigmoidal(0.5, 0.5)
