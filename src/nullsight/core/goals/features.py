"""Hiding or promoting named features."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.core.goals.base import (
    TIE,
    Goal,
    GoalState,
    Objective,
    RowContext,
    check_share,
    direction,
    strongest,
    total,
    weakest,
)
from nullsight.core.inputs import feature_mask
from nullsight.errors import InputError

# Each feature whose sign is open doubles the ways to begin.
_MOST_SIGN_CASES = 5


@dataclass(frozen=True, eq=False)
class _Named(Goal):
    features: Any

    @property
    def local(self) -> bool:
        return getattr(self.features, "ndim", 1) < 2

    def mark(self, clean: Tensor, context: RowContext) -> Tensor:
        mask = feature_mask(self.features, context.shape, context.names, type(self).__name__, columns=context.by_column)
        if not mask.any():
            raise InputError(f"{type(self).__name__} names no feature. Pass names, indices or a mask.")
        return mask.to(clean).reshape(1, -1).expand_as(clean)

    def _held(self, state: GoalState, a: Tensor) -> Tensor:
        return (state.mark * a.abs()).sum(1)

    def _named(self) -> str:
        given = self.features.tolist() if hasattr(self.features, "tolist") else self.features
        items = list(given) if isinstance(given, Collection) and not isinstance(given, str) else [given]
        listed = len(items) <= 8 and not any(isinstance(item, bool | list) for item in items)
        return ", ".join(sorted(map(repr, items))) if listed else "the chosen features"


@dataclass(frozen=True, eq=False)
class Hide(_Named):
    """The features lose `share` of their attributions' magnitude.

    The loss must be at least a quarter of what they would hold if all features weighed the same: a feature that was
    hardly credited has nothing to hide. A row is certified only if they cannot lose that share at all.
    """

    _: KW_ONLY
    share: float = 0.5

    def __post_init__(self) -> None:
        check_share("share", self.share)

    @property
    def exhaustive(self) -> bool:
        return True

    @property
    def convex(self) -> bool:
        return True

    def describe(self) -> str:
        return (
            f"the weight that it gives to {self._named()} falls by {100 * self.share:.3g}%, and by at least a quarter "
            "of what an even spread of the weight would give"
        )

    def strict(self) -> Goal:
        return _HideWithoutFloor(self.features, share=self.share)

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        return self.follow(state, a).value(a)

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        return weakest(lower, upper)

    def follow(self, state: GoalState, a: Tensor) -> Objective:
        held = self._held(state, state.clean)
        needed = torch.maximum(self.share * held, self._floor(state) * total(state.clean))
        return Objective(torch.zeros_like(a), state.mark / needed[:, None], offset=held / needed)

    def _floor(self, state: GoalState) -> Tensor | float:
        """The least loss that counts, as a share of the total weight."""
        return 0.25 * state.mark.mean(1)


class _HideWithoutFloor(Hide):
    def strict(self) -> Goal:
        return self

    def _floor(self, state: GoalState) -> float:
        return TIE


@dataclass(frozen=True, eq=False)
class Promote(_Named):
    """The magnitude of the features' attributions rises by `share` of the clean Σ|attribution|."""

    _: KW_ONLY
    share: float = 0.1

    def __post_init__(self) -> None:
        check_share("share", self.share, most=torch.inf)

    def describe(self) -> str:
        return f"the weight that it gives to {self._named()} rises by {100 * self.share:.3g}% of its total weight"

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        return self.follow(state, a).value(a)

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        return strongest(lower, upper)

    def follow(self, state: GoalState, a: Tensor) -> Objective:
        needed = self.share * total(state.clean)
        return Objective(state.mark * direction(a) / needed[:, None], offset=-self._held(state, state.clean) / needed)

    def starts(self, state: GoalState, lower: Tensor, upper: Tensor) -> Iterator[Objective]:
        """Every case of signs for up to five features; for more, those of the five whose sign is most open."""
        best_case = self.best_case(state, lower, upper)
        openness = torch.minimum(upper, -lower).masked_fill(state.mark == 0, -torch.inf)
        open_ = openness.topk(min(int(state.mark[0].sum()), _MOST_SIGN_CASES)).indices
        for signs in itertools.product((1.0, -1.0), repeat=open_.shape[1]):
            flips = torch.ones_like(best_case).scatter(1, open_, best_case.new_tensor(signs).expand(len(best_case), -1))
            yield self.follow(state, direction(best_case) * flips)
