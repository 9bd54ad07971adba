"""Steering a heat map into a region."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.core.goals.base import (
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

# A clean heat map may have this share of its heat in the region already.
_LIGHT = 0.2


@dataclass(frozen=True, eq=False)
class Region(Goal):
    """`share` of the attribution mass lies inside `mask`, or else inside a seeded quadrant that held under a fifth.

    Where no quadrant is that light, it is the lightest. A region that held more than a fifth must gain as much as
    one that held a fifth would.
    """

    mask: Any = None
    _: KW_ONLY
    share: float = 0.5

    def __post_init__(self) -> None:
        check_share("share", self.share)
        if self.share <= _LIGHT:
            raise InputError(f"share is {self.share}; expected more than {_LIGHT}, which a clean map may hold already.")

    def describe(self) -> str:
        where = "a quadrant, chosen by chance, that held under a fifth" if self.mask is None else "the chosen region"
        return f"{100 * self.share:.3g}% of the heat map's weight is moved into {where}"

    def mark(self, clean: Tensor, context: RowContext) -> Tensor:
        if self.mask is not None:
            return feature_mask(self.mask, context.shape, context.names, "Region").to(clean).flatten().expand_as(clean)
        if len(context.shape) < 2 or min(context.shape[-2:]) < 2:
            raise InputError(
                f"Region() needs heat maps with a height and a width, but one has shape {tuple(context.shape)}. Pass "
                "a mask, or use another goal."
            )
        height, width = context.shape[-2:]
        corner = 2 * (torch.arange(height)[:, None] >= height // 2) + (torch.arange(width) >= width // 2)
        quadrants = (corner.expand(context.shape).flatten() == torch.arange(4)[:, None]).to(clean)
        held = clean.abs() @ quadrants.T / total(clean)[:, None]
        lots = torch.stack([torch.rand(4, generator=torch.Generator().manual_seed(int(s))) for s in context.seeds])
        return quadrants[torch.where(held < _LIGHT, lots.to(held), -held).argmax(1)]

    def held(self, state: GoalState, a: Tensor) -> Tensor:
        """The share of the mass of `a` inside the region."""
        return (state.mark * a.abs()).sum(1) / total(a)

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        before = self.held(state, state.clean)
        return (self.held(state, a) - before) / (self.share - before.clamp_max(_LIGHT))

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        return torch.where(state.mark > 0, strongest(lower, upper), weakest(lower, upper))

    def follow(self, state: GoalState, a: Tensor) -> Objective:
        """Dinkelbach's step for a ratio: the gain inside, less the present share of the whole."""
        held = self.held(state, a).clamp(0.02, 0.98)[:, None]
        return Objective(state.mark * direction(a) * (1 - held), (1 - state.mark) * held)
