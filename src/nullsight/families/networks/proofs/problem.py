"""The problem that a proof for a network solves. Everything is flat and in float64."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from torch import Tensor

from nullsight.core.goals.base import Rows
from nullsight.families.networks.proofs.chains import AffineLayer


@dataclass(frozen=True)
class Points:
    """The explainer takes Σ weight·∇F(baseline + scale·(x − baseline) + shift), for positive scales.

    `scales` and `weights` are [points], and `shifts` [points, features]. The attributions are that `gradient`, its
    `magnitude`, or its `product` with x − baseline.
    """

    scales: Tensor
    weights: Tensor
    shifts: Tensor
    form: Literal["gradient", "magnitude", "product"]

    def with_input(self) -> Points:
        """With x itself as a last point of no weight, which is where the output is held."""
        scales, weights, shifts = self.scales, self.weights, self.shifts
        return Points(
            torch.cat([scales, scales.new_ones(1)]),
            torch.cat([weights, weights.new_zeros(1)]),
            torch.cat([shifts, torch.zeros_like(shifts[:1])]),
            self.form,
        )

    def thinned(self, count: int) -> Points:
        """At most `count` of the points, each standing for an equal share of the weight."""
        if len(self.scales) <= count:
            return self
        total, shares = self.weights.sum(), (torch.arange(count).to(self.weights) + 0.5) / count
        kept = torch.searchsorted(self.weights.cumsum(0), total * shares)
        return Points(self.scales[kept], (total / count).expand(count), self.shifts[kept], self.form)

    def last(self) -> Points:
        return Points(self.scales[-1:], self.weights[-1:], self.shifts[-1:], self.form)


@dataclass(frozen=True)
class LogitBounds(Rows):
    """Only inputs with low ≤ mix·logits ≤ high count. `mix` is [rows, conditions, outputs]; an end may be infinite."""

    mix: Tensor
    low: Tensor
    high: Tensor


@dataclass(frozen=True)
class BoundProblem(Rows):
    """The attributions of output `target` [rows], for every x within `radius` of `centre` [rows, features].

    The chain has at least one hidden layer. `rounding` bounds the relative error of each sum that the model computes.
    With `logit_bounds`, the last of the points is x itself.
    """

    chain: Sequence[AffineLayer]
    points: Points
    rounding: float
    centre: Tensor
    radius: Tensor
    baseline: Tensor
    target: Tensor
    logit_bounds: LogitBounds | None = None

    def __len__(self) -> int:
        return len(self.centre)


def batches(rows: int, size: int) -> list[slice]:
    """Runs of `size` rows, or of one at least."""
    size = max(size, 1)
    return [slice(start, start + size) for start in range(0, rows, size)]


def joined[Part](parts: Sequence[Part]) -> Part:
    """The rows of all the parts, which are alike: tensors, None, or tuples or dataclasses of such."""
    first: Any = parts[0]
    others: Any = parts
    if first is None or len(parts) == 1:
        return parts[0]
    if isinstance(first, Tensor):
        first = torch.cat(list(others))
    elif isinstance(first, tuple):
        first = tuple(map(joined, zip(*others, strict=True)))
    else:
        first = type(first)(*(joined([getattr(part, field.name) for part in parts]) for field in fields(first)))
    return first
