"""Moving the whole explanation: away from the clean one, or towards a chosen one."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.core.goals.base import Goal, GoalState, Objective, RowContext, check_share, direction
from nullsight.core.inputs import aligned, as_tensor
from nullsight.errors import InputError


def _length(a: Tensor) -> Tensor:
    return a.norm(dim=1).clamp_min(torch.finfo(a.dtype).tiny ** 0.5)


@dataclass(frozen=True)
class Distance(Goal):
    """The attributions change by `threshold` of their own L2 length."""

    threshold: float = 0.25

    def __post_init__(self) -> None:
        check_share("threshold", self.threshold, most=torch.inf)

    @property
    def local(self) -> bool:
        return True

    def describe(self) -> str:
        return f"it changes by {100 * self.threshold:.3g}% of its own length (the L2 norm)"

    def mark(self, clean: Tensor, context: RowContext) -> Tensor:
        return torch.ones_like(clean)

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        return (a - state.clean).norm(dim=1) / _length(state.clean) / self.threshold

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        return torch.where(upper - state.clean >= state.clean - lower, upper, lower)

    def follow(self, state: GoalState, a: Tensor) -> Objective:
        return Objective(a - state.clean)

    def starts(self, state: GoalState, lower: Tensor, upper: Tensor) -> Iterator[Objective]:
        width = upper - lower
        yield from super().starts(state, lower, upper)
        yield Objective(-width * direction(state.clean))
        yield Objective(width * direction(state.clean))
        # Maximising a norm has many local optima. Patterns of signs follow the order of reach, in opposite pairs.
        place = width.argsort(dim=1, descending=True).argsort(1)
        generator = torch.Generator().manual_seed(0)
        for _ in range(6):
            signs = direction(torch.randn(width.shape[1], generator=generator)).to(width)[place]
            yield Objective(width * signs)
            yield Objective(-width * signs)


@dataclass(frozen=True, eq=False)
class Match(Goal):
    """The attributions get `share` of the way to `maps` (one for all inputs, or one each), in L2 distance.

    They must close a gap of at least a tenth of their own length, so that a target next to them proves nothing.
    """

    maps: Any
    _: KW_ONLY
    share: float = 0.5

    def __post_init__(self) -> None:
        check_share("share", self.share)
        if not as_tensor(self.maps, "maps").isfinite().all():
            raise InputError("The maps to match hold NaN or infinite values; expected finite attributions.")

    @property
    def convex(self) -> bool:
        return True

    def describe(self) -> str:
        return f"it gets {100 * self.share:.3g}% of the way to a chosen explanation"

    def mark(self, clean: Tensor, context: RowContext) -> Tensor:
        maps = as_tensor(aligned(self.maps, context.names, "maps to match"), "maps")
        if maps.shape in (context.shape, (1, *context.shape)):
            return maps.to(clean).reshape(1, -1).expand_as(clean)
        if maps.shape != (context.total, *context.shape):
            raise InputError(
                f"The maps to match have shape {tuple(maps.shape)}; expected {tuple(context.shape)}, or one for each "
                f"of the {context.total} inputs."
            )
        return maps[context.indices.to(maps.device)].to(clean).flatten(1)

    def score(self, state: GoalState, a: Tensor) -> Tensor:
        gap = (state.clean - state.mark).norm(dim=1)
        return (gap - (a - state.mark).norm(dim=1)) / torch.maximum(self.share * gap, 0.1 * _length(state.clean))

    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        return state.mark.clamp(lower, upper)

    def follow(self, state: GoalState, a: Tensor) -> Objective:
        return Objective(state.mark, curvature=torch.ones_like(a))
