"""Which way to move an input so that its explanation serves the goal."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.derivatives import derivative
from nullsight.core.explainer import Explainer, innermost
from nullsight.core.goals.base import Objective, Rows
from nullsight.families.networks.passes.speed import shortcuts
from nullsight.families.networks.response import Linear
from nullsight.families.networks.search.smoothing import curved


@dataclass(frozen=True, eq=False)
class Ascent(Rows):
    """Estimates the user's attributions as offset + scale · those of the explainer's differentiable surrogate."""

    case: Case
    scale: Tensor
    offset: Tensor
    exact: bool

    @classmethod
    def of(cls, case: Case, *, exact: bool = False) -> Ascent | None:
        """None without a differentiable surrogate. With `exact`, a differentiable explainer uses its approximation."""
        exact = exact and case.explainer.differentiable
        surrogate, clean = (
            case.explainer.approximation() if exact else case.explainer.surrogate(case.x),
            case.state.clean,
        )
        if not surrogate.differentiable:
            return None
        if surrogate is case.explainer:
            return cls(case, torch.ones_like(clean[:, :1]), torch.zeros_like(clean[:, :1]), True)
        own = case.explain(case.x, surrogate)
        scale = (clean.norm(dim=1, keepdim=True) / own.norm(dim=1, keepdim=True)).nan_to_num(1, 1, 1)
        # A surrogate that is reseeded errs differently at each step, so there is no one error to subtract.
        return cls(case, scale, torch.zeros_like(scale) if surrogate.random else clean - scale * own, exact)

    @property
    def surrogate(self) -> Explainer:
        return self.case.explainer.approximation() if self.exact else self.case.explainer.surrogate(self.case.x)

    def estimate(self, x: Tensor, draw: int = 0) -> Tensor:
        surrogate = self.surrogate
        if surrogate.random and not self.exact:
            surrogate = replace(surrogate, seed=draw)
        return self.offset + self.scale * self.case.explain(x, surrogate)

    def slope(self, x: Tensor, objective: Objective | None, width: float, draw: int) -> Tensor:
        """The flat gradient at `x` of `objective`, or else of the goal's next one. `width` is that of `curved`."""
        return self.slope_and_estimate(x, objective, width, draw)[0]

    def slope_and_estimate(
        self, x: Tensor, objective: Objective | None, width: float, draw: int
    ) -> tuple[Tensor, Tensor]:
        """The `slope`, and the estimated attributions at `x`, which come with it for nothing."""
        quick = shortcuts(self.case.model, self.case.x)
        with torch.enable_grad(), quick.precision(x):
            x = quick.arranged(x.detach().to(self.case.x.dtype)).requires_grad_()
            with curved(width) if innermost(self.surrogate).uses_gradients else nullcontext():
                attributions = self.estimate(x, draw)
            value = (objective or self.case.goal.follow(self.case.state, attributions.detach())).value(attributions)
            try:
                return derivative(value, x, graph=False).flatten(1).nan_to_num(0, 0, 0), attributions.detach()
            except RuntimeError as error:
                if not re.search("not implemented|not supported|differentiate twice", str(error)):
                    raise
                # A layer without a second derivative gives a zero gradient, and the verdict says so.
                return torch.zeros_like(x).flatten(1), attributions.detach()

    def starts(self) -> Iterator[Objective]:
        """The goal's ways to begin, from a rough idea of how far each attribution can move."""
        case, clean = self.case, self.case.state.clean
        reach = 0.1 * clean.abs() + 0.1 * clean.abs().mean(1, keepdim=True)
        if not case.large:
            low, high = case.box.ends(case.x)
            centre = self.estimate(case.x)
            for draw in (1, 2):
                corner = torch.where(case.draws(draw) > 0, high, low).view_as(case.x)
                reach = reach + (self.estimate(corner) - centre).abs().nan_to_num(0, 0, 0) / 2
            if Linear.applies(case):
                lower, upper = (end.to(clean) for end in Linear.of(case).ranges())
                return case.goal.starts(case.state, lower - reach / 2, upper + reach / 2)
        return case.goal.starts(case.state, clean - reach, clean + reach)
