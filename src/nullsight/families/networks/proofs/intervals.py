"""What provers that bound each attribution have in common."""

from abc import abstractmethod

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.ledger import Effort
from nullsight.core.steps import Prover
from nullsight.families.networks.proofs.activations import Interval

# Stands for infinity, which would give NaN when multiplied by 0.
_UNBOUNDED = 1e30


class IntervalProver(Prover):
    """A goal is out of reach if its best case within the attributions' ranges falls short."""

    @abstractmethod
    def exact_ranges(self, case: Case, tight: Tensor | bool) -> Interval:
        """Ranges for exact arithmetic."""

    def ranges(self, case: Case, tight: Tensor | bool) -> Interval:
        return widened(case, *self.exact_ranges(case, tight))[:2]

    def excludes(self, case: Case, effort: Effort) -> Tensor:
        return out_of_reach(case, *self.ranges(case, False))


def out_of_reach(case: Case, lower: Tensor, upper: Tensor) -> Tensor:
    state = case.state.double()
    return case.goal.score(state, case.goal.best_case(state, lower, upper)) < 1


def widened(case: Case, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ranges for exact arithmetic as ranges for the model's own, and the error that this allows for."""
    error = rounding(case, torch.maximum(lower.abs(), upper.abs()))
    lower, upper = lower - error, upper + error
    # A range that misses the clean attributions describes some other model, and proves nothing.
    sound = ((lower <= case.state.clean) & (case.state.clean <= upper)).all(1, keepdim=True)
    return lower.where(sound, -_UNBOUNDED), upper.where(sound, _UNBOUNDED), error.where(sound, torch.inf)


def rounding(case: Case, largest: Tensor) -> Tensor:
    """How far the model's own arithmetic may put an attribution up to `largest` from the exact one, [rows, 1]."""
    resolution = torch.finfo(case.x.dtype).eps
    nudged = case.once("nudged", lambda subset: subset.explain(subset.nudged(subset.x, 4 * resolution)))
    seen = (nudged - case.state.clean).abs().amax(1, keepdim=True)
    return 4 * seen.double() + 16 * resolution * largest.amax(1, keepdim=True)
