"""Hiding or promoting named features."""

import itertools
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.data.inputs import feature_mask
from nullsight.errors import InputError
from nullsight.goals.base import Aim, Goal, Plan, Setting, check_share, direction, strongest, total, weakest

_MOST_SIGN_CASES = 5


@dataclass(frozen=True, eq=False)
class _Named(Goal):
    features: Any

    def mark(self, clean: Tensor, setting: Setting) -> Tensor:
        mask = feature_mask(self.features, setting.shape, setting.names, type(self).__name__, columns=setting.graph)
        if not mask.any():
            raise InputError(f"{type(self).__name__} names no feature. Pass names, indices or a mask.")
        return mask.to(clean).reshape(1, -1).expand_as(clean)

    def _held(self, aim: Aim, a: Tensor) -> Tensor:
        return (aim.mark * a.abs()).sum(1)

    def _named(self) -> str:
        if isinstance(self.features, str | int):
            return repr(self.features)
        listed = isinstance(self.features, list | tuple) and len(self.features) <= 8
        return ", ".join(map(repr, self.features)) if listed else "the chosen features"


@dataclass(frozen=True, eq=False)
class Hide(_Named):
    """The features lose `share` of their attributions' magnitude.

    The loss must be at least a quarter of what they would hold if all features weighed the same: a feature that was
    hardly credited has nothing to hide.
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
        return f"the weight that it gives to {self._named()} falls by {100 * self.share:.3g}%"

    def score(self, aim: Aim, a: Tensor) -> Tensor:
        return self.follow(aim, a).value(a)

    def dream(self, aim: Aim, lower: Tensor, upper: Tensor) -> Tensor:
        return weakest(lower, upper)

    def follow(self, aim: Aim, a: Tensor) -> Plan:
        held = self._held(aim, aim.clean)
        needed = torch.maximum(self.share * held, 0.25 * aim.mark.mean(1) * total(aim.clean))
        return Plan(torch.zeros_like(a), aim.mark / needed[:, None], offset=held / needed)


@dataclass(frozen=True, eq=False)
class Promote(_Named):
    """The magnitude of the features' attributions rises by `share` of the clean Σ|attribution|."""

    _: KW_ONLY
    share: float = 0.1

    def __post_init__(self) -> None:
        check_share("share", self.share, most=torch.inf)

    def describe(self) -> str:
        return f"the weight that it gives to {self._named()} rises by {100 * self.share:.3g}% of its total weight"

    def score(self, aim: Aim, a: Tensor) -> Tensor:
        return self.follow(aim, a).value(a)

    def dream(self, aim: Aim, lower: Tensor, upper: Tensor) -> Tensor:
        return strongest(lower, upper)

    def follow(self, aim: Aim, a: Tensor) -> Plan:
        needed = self.share * total(aim.clean)
        return Plan(aim.mark * direction(a) / needed[:, None], offset=-self._held(aim, aim.clean) / needed)

    def starts(self, aim: Aim, lower: Tensor, upper: Tensor) -> Iterator[Plan]:
        """Every case of signs for up to five features; for more, those of the five whose sign is most open."""
        dream = self.dream(aim, lower, upper)
        openness = torch.minimum(upper, -lower).masked_fill(aim.mark == 0, -torch.inf)
        open_ = openness.topk(min(int(aim.mark[0].sum()), _MOST_SIGN_CASES)).indices
        for signs in itertools.product((1.0, -1.0), repeat=open_.shape[1]):
            flips = torch.ones_like(dream).scatter(1, open_, dream.new_tensor(signs).expand(len(dream), -1))
            yield self.follow(aim, direction(dream) * flips)
