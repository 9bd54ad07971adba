"""What a method of repair provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nullsight.core.case import AttackSpec
from nullsight.core.models.model import Model


@dataclass(frozen=True)
class Aim:
    """What a repair is to achieve beyond the removal of faults.

    `monotone` gives columns, by position, in which the output must rise (1) or fall (−1). If the user has allowed more
    decisions to change than usual, the repair is `broad`, and may steady reasons that follow their own facts too.
    """

    monotone: Mapping[int, int]
    broad: bool


class Method(ABC):
    """Makes candidates. It never grades them: `attempt_repair` chooses a strength and attacks the result.

    `name` says what is done, in words for a report. `strengths` rise, and change more decisions as they do. They are
    searched by bisection, so seven cost three candidates. `auc_cost` is the most AUC that the default agreement lets
    it cost, as `measures.ranking_cost` foretells it without labels.
    """

    name: str
    strengths: Sequence[float]
    auc_cost = 0.01
    # Whether it follows its `Aim`. Otherwise it steadies every reason alike, and can impose no direction.
    aims_at_faults = False

    @abstractmethod
    def applies(self, model: Model, spec: AttackSpec) -> bool:
        """Whether it can repair this model, for this explainer."""

    @abstractmethod
    def prepare(self, model: Model, spec: AttackSpec, x: Tensor, aim: Aim) -> Callable[[float], Any]:
        """A function from a strength to a new object of the user's own kind, fitted on the rows `x` alone.

        `spec` has the explainer, the goal, the edit space and the seed. The user's object is left as it is.
        """
