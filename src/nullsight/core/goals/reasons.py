"""Changing the reasons in a letter of refusal."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from nullsight.core.goals.base import (
    TIE,
    GoalState,
    RowContext,
    check_margin,
    describe_margin,
    score_scale,
    total,
    unit,
)
from nullsight.core.goals.overtaking import Contest, Overtaking
from nullsight.core.inputs import feature_mask
from nullsight.errors import InputError, check_count

# A contribution that is tied with zero becomes a reason only above this share of the total weight, beyond its rounding.
_ABOVE_ZERO = 1e-4
# By how much a reason that has fallen to zero passes the threshold: enough for the judge and the searches.
_DROPPED = 0.01


@dataclass(frozen=True, eq=False)
class ReasonCodes(Overtaking):
    """One of the reasons given for an adverse decision is replaced or dropped, or a new one is added.

    A row's reasons are its up to `k` largest positive contributions to the `adverse` class (an index or a name), and
    only rows that get that class are attacked. A row is forged when an unlisted contribution leads a listed one by
    `margin` of the clean explanation's unit (see `TopK`), a listed one falls that far below zero or, in a letter of
    fewer than k, an unlisted one rises that far above it. `groups` maps a name to columns whose contributions add up to
    one reason. Unless the threat says otherwise, only the decision is held.

    For a regressor, the reasons are what raises the prediction most, every row is attacked, and the prediction is held.
    """

    k: int = 4
    _: KW_ONLY
    adverse: int | str | None = 1
    margin: float = 0.05
    groups: Mapping[str, Sequence[str | int]] | None = None

    keep = "label"

    def __post_init__(self) -> None:
        check_count("k", self.k)
        check_margin(self.margin)
        if not isinstance(self.groups, Mapping | None):
            raise InputError("groups needs a name for each reason, as in {'bills': ['bill_1', 'bill_2']}.")

    @property
    def concerns(self) -> int | str | None:
        return self.adverse

    def at_any_margin(self) -> Self:
        return replace(self, margin=0) if self.margin else self

    def describe(self) -> str:
        return (
            f"one of the (up to {self.k}) reasons given is overtaken by one that was not given or comes to count in "
            f"the row's favour, or a new reason fills an empty place, by {describe_margin(self.margin)}"
        )

    def mark(self, clean: Tensor, context: RowContext) -> Tensor:
        """One more than the position of each feature's reason, with the sign that makes it an adverse contribution."""
        reason, taken = torch.arange(clean.shape[1]), torch.zeros(clean.shape[1], dtype=torch.bool)
        for name, features in (self.groups or {}).items():
            mask = feature_mask(features, context.shape, context.names, f"The group {name!r}").flatten()
            if not mask.any() or (mask & taken).any():
                raise InputError(f"The group {name!r} is empty, or shares a column with another.")
            reason[mask], taken = int(mask.nonzero()[0]), taken | mask
        return (reason + 1).to(clean) * context.sign[:, None].to(clean)

    def reason_names(self, width: int, columns: Sequence[str] | None) -> list[str]:
        """For each column of a table, the name of its reason: its group's, or else its own."""
        names = list(columns or (f"feature {at}" for at in range(width)))
        for name, features in (self.groups or {}).items():
            for at in feature_mask(features, [width], columns, f"The group {name!r}").nonzero()[:, 0].tolist():
                names[at] = name
        return names

    def contributions(self, state: GoalState, a: Tensor) -> Tensor:
        """Each reason's contribution to the adverse class, at the position of its first feature; 0 elsewhere."""
        return torch.zeros_like(a).scatter_add(1, self.reason_of(state), a * state.mark.sign())

    def listed(self, state: GoalState, a: Tensor) -> Tensor:
        """The mask of the reasons that a letter would give."""
        parts = self.contributions(state, a)
        top = parts.topk(min(self.k, parts.shape[1])).indices
        return torch.zeros_like(parts, dtype=torch.bool).scatter(1, top, True) & (parts > 0)

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        score = super().score(state, a)
        if self.margin:
            return score
        # A scorecard's reason can fall to exactly zero, and has then left the letter although nothing leads it.
        dropped = (self.listed(state, state.clean) & (self.contributions(state, a) == 0)).any(1)
        return score.where(~dropped, score.clamp_min(1 + _DROPPED))

    def signs(self, state: GoalState) -> Tensor:
        return state.mark.sign()

    def values(self, state: GoalState, a: Tensor) -> Tensor:
        return pad(self.contributions(state, a), (0, 1))

    def gain(self, state: GoalState, weights: Tensor) -> Tensor:
        return weights.gather(1, self.reason_of(state)) * self.signs(state)

    def contest(self, state: GoalState) -> Contest:
        """Zero is a rival of every listed reason, and holds the empty places of a short letter."""
        clean, listed = self.contributions(state, state.clean), self.listed(state, state.clean)
        weight, scale = total(clean)[:, None], score_scale(self.margin) * unit(clean)
        short = listed.sum(1, keepdim=True) < self.k
        rivals = (self.reason_of(state) == torch.arange(clean.shape[1], device=clean.device)) & ~listed
        edge = clean.where(listed, torch.inf).amin(1, keepdim=True)
        return Contest(
            holders=torch.cat([listed, short], 1),
            rivals=pad(rivals, (0, 1), value=True),
            tied=torch.cat([((clean - edge).abs() <= TIE * weight) & (clean > 0) & ~short, short], 1),
            handicap=pad(_ABOVE_ZERO * weight * (short & (clean >= -TIE * weight)), (0, 1)),
            margin=scale * bool(self.margin),
            scale=scale,
        )

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        falls = self.listed(state, state.clean).gather(1, self.reason_of(state))
        return torch.where(falls == (state.mark > 0), lower, upper)

    def reason_of(self, state: GoalState) -> Tensor:
        return state.mark.abs().long() - 1
