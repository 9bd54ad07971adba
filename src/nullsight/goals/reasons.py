"""Changing the reasons in a letter of refusal."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import torch
from torch import Tensor

from nullsight.data.inputs import feature_mask
from nullsight.errors import InputError, check_count
from nullsight.goals.base import (
    ANY_MARGIN,
    TIE,
    Goal,
    GoalState,
    Objective,
    RowContext,
    check_share,
    total,
)


@dataclass(frozen=True, eq=False)
class ReasonCodes(Goal):
    """One of the reasons given for an adverse decision is replaced, or turns into a point in the row's favour.

    A row's reasons are its up to `k` largest positive contributions to the `adverse` class (an index or a name), and
    only rows that get that class are attacked. A row is forged when an unlisted contribution leads a listed one by
    `margin` of the clean Σ|attribution|, or a listed one falls that far below zero. `groups` maps a name to columns
    whose contributions add up to one reason. Unless the threat says otherwise, only the decision is held.
    """

    k: int = 4
    _: KW_ONLY
    adverse: int | str = 1
    margin: float = 0.05
    groups: Mapping[str, Sequence[str | int]] | None = None

    keep = "label"

    def __post_init__(self) -> None:
        check_count("k", self.k)
        check_share("margin", self.margin)
        if not isinstance(self.groups, Mapping | None):
            raise InputError("groups needs a name for each reason, as in {'bills': ['bill_1', 'bill_2']}.")

    @property
    def exhaustive(self) -> bool:
        return True

    @property
    def concerns(self) -> int | str:
        return self.adverse

    def at_any_margin(self) -> Self:
        return replace(self, margin=ANY_MARGIN)

    def describe(self) -> str:
        return (
            f"one of the (up to {self.k}) reasons given is overtaken by one that was not given, or comes to count in "
            f"the row's favour, by {100 * self.margin:.3g}% of the original explanation's total weight"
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

    def contributions(self, state: GoalState, a: Tensor) -> Tensor:
        """Each reason's contribution to the adverse class, at the position of its first feature; 0 elsewhere."""
        return torch.zeros_like(a).scatter_add(1, self._reason(state), a * state.mark.sign())

    def listed(self, state: GoalState, a: Tensor) -> Tensor:
        """The mask of the reasons that a letter would give."""
        parts = self.contributions(state, a)
        top = parts.topk(min(self.k, parts.shape[1])).indices
        return torch.zeros_like(parts, dtype=torch.bool).scatter(1, top, True) & (parts > 0)

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        # An unlisted contribution that is not positive leads a listed one by no more than zero does.
        (listed, rivals), parts = self._sides(state), self.contributions(state, a)
        lead = parts.where(rivals, 0).amax(1).clamp_min(0) - parts.where(listed, torch.inf).amin(1)
        return (lead / self._lead(state)).where(listed.any(1), 0)

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        falls = self._sides(state)[0].gather(1, self._reason(state))
        return torch.where(falls == (state.mark > 0), lower, upper)

    def follow(self, state: GoalState, a: Tensor) -> Objective:
        return next(self._gaps(state, self.contributions(state, a)))

    def starts(self, state: GoalState, lower: Tensor, upper: Tensor) -> Iterator[Objective]:
        return self._gaps(state, self.contributions(state, self.best_case(state, lower, upper)))

    def _gaps(self, state: GoalState, parts: Tensor) -> Iterator[Objective]:
        """Every gap between a rival, or zero, and a listed reason, the widest in `parts` first."""
        (listed, rivals), reason, width = self._sides(state), self._reason(state), parts.shape[1]
        weakest = parts.where(listed, torch.inf).topk(min(self.k, width), largest=False)
        challengers = torch.cat([parts.where(rivals, -torch.inf), torch.zeros_like(parts[:, :1])], 1)
        gaps = (challengers[:, None] - weakest.values[..., None]).flatten(1)
        ordered = gaps.sort(dim=1, descending=True, stable=True)
        for place in range(max(1, int(ordered.values.isfinite().sum(1).max()))):
            # A row with fewer gaps repeats its last, so that the objectives still fall.
            last = (ordered.values.isfinite().sum(1, keepdim=True) - 1).clamp(0, place)
            pair = ordered.indices.gather(1, last)
            gain = (reason == pair % (width + 1)).to(parts) - (
                reason == weakest.indices.gather(1, pair // (width + 1))
            ).to(parts)
            yield Objective(gain * state.mark.sign() * listed.any(1, keepdim=True) / self._lead(state)[:, None])

    def _reason(self, state: GoalState) -> Tensor:
        return state.mark.abs().long() - 1

    def _sides(self, state: GoalState) -> tuple[Tensor, Tensor]:
        """The listed reasons, and their rivals. One that is tied with a listed reason is no rival."""
        clean, listed = self.contributions(state, state.clean), self.listed(state, state.clean)
        edge = clean.where(listed, torch.inf).amin(1, keepdim=True) - TIE * total(clean)[:, None]
        heads = self._reason(state) == torch.arange(clean.shape[1], device=clean.device)
        return listed, heads & ~listed & ((clean < edge) | (clean <= 0))

    def _lead(self, state: GoalState) -> Tensor:
        return self.margin * total(self.contributions(state, state.clean))
