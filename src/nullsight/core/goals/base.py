"""What every goal provides: a score against a fixed threshold, and objectives that a search can follow."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from nullsight.errors import InputError

# A relative difference that is only rounding.
TIE = 1e-5
# A margin's unit is at most this many times the top reason. Where many features matter alike, a share of their sum
# would be out of any one's reach.
_TOP_REASONS = 2.5
# A goal without a margin is scored in steps of the default one, which the searches and provers are tuned for.
_DEFAULT_MARGIN = 0.1


class Rows:
    """For a dataclass whose tensors all have one row per input: `whole[rows]` takes those rows of each."""

    def __getitem__(self, rows: Tensor | slice) -> Self:
        this: Any = self
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            # Indexing by a mask would look for its rows again in every tensor.
            rows = rows.nonzero()[:, 0]
        parts = {name: getattr(self, name) for name in this.__dataclass_fields__}
        return type(self)(**{name: part[rows] if isinstance(part, _ROWS) else part for name, part in parts.items()})


_ROWS = Tensor, Rows


@dataclass(frozen=True)
class RowContext:
    """What a goal may need to know of the inputs: one attribution's shape and names; each row's index and seed.

    `sign` is −1 for a row whose class is favoured by a *low* output (class 0 of a one-logit model), and 1 otherwise.
    `absent` marks the padding of rows that have fewer features than others.
    """

    shape: torch.Size
    names: Sequence[str] | None
    total: int
    indices: Tensor
    seeds: Tensor
    sign: Tensor
    by_column: bool = False
    absent: Tensor | None = None


@dataclass(frozen=True)
class GoalState(Rows):
    """A goal, fixed for some rows before any search: their clean attributions and the goal's own `mark` on them.

    `counted` is for `Partial`: the attributions whose change counts.
    """

    clean: Tensor
    mark: Tensor
    absent: Tensor | None = None
    counted: Tensor | None = None

    def double(self) -> Self:
        return replace(self, clean=self.clean.double(), mark=self.mark.double())

    def cpu(self) -> Self:
        parts = {part.name: getattr(self, part.name) for part in fields(self)}
        return replace(self, **{name: part.cpu() for name, part in parts.items() if part is not None})

    @cached_property
    def remembered(self) -> dict[Any, Any]:
        """What goals have worked out from this state, since a proof asks them about it hundreds of times."""
        return {}

    @cached_property
    def unit(self) -> Tensor:
        return unit(self.clean)


@dataclass(frozen=True)
class Objective(Rows):
    """A concave function of the attributions a, one a row: offset + Σ gain·a − slope·|a| − ½ curvature·a²."""

    gain: Tensor
    slope: Tensor | None = None
    curvature: Tensor | None = None
    offset: Tensor | None = None

    def terms(self, a: Tensor) -> Tensor:
        terms = self.gain * a
        if self.slope is not None:
            terms = terms - self.slope * a.abs()
        return terms if self.curvature is None else terms - self.curvature * a * a / 2

    def value(self, a: Tensor) -> Tensor:
        return self.terms(a).sum(1) + (0 if self.offset is None else self.offset)

    def ceiling(self, lower: Tensor, upper: Tensor) -> Tensor:
        """The greatest value between `lower` and `upper`, of an objective without curvature."""
        best = torch.maximum(torch.maximum(self.terms(lower), self.terms(upper)), self.terms(weakest(lower, upper)))
        return best.sum(1) + (0 if self.offset is None else self.offset)


class Goal(ABC):
    """What a forger wants. Attributions are flat here, [rows, features]."""

    # What is held where the threat does not say.
    keep: ClassVar[Literal["label"] | None] = None

    @property
    def concerns(self) -> int | str | None:
        """The class that a row must get to be attacked at all, and that is explained; None for every row."""
        return None

    def at_any_margin(self) -> Goal | None:
        """For a goal of changing the stated reasons, that of changing them at all. It reads the same `GoalState`."""
        return None

    def strict(self) -> Goal:
        """What a proof must exclude for a row to be certified. Whatever meets this goal meets that one."""
        return self.at_any_margin() or self

    @property
    def exhaustive(self) -> bool:
        """Whether the score is at most the best objective from `starts`; all but the first come in falling promise."""
        return False

    @property
    def local(self) -> bool:
        """Whether it scores a graph's attributions the same without the nodes whose attributions are always zero."""
        return False

    @property
    def convex(self) -> bool:
        """Whether the one objective from `starts` is the whole goal."""
        return False

    @abstractmethod
    def describe(self) -> str:
        """The threshold in plain words, to follow "An explanation counts as forged when"."""

    @abstractmethod
    def mark(self, clean: Tensor, context: RowContext) -> Tensor:
        """What the goal needs to remember for each row, shaped like `clean`."""

    @abstractmethod
    def score(self, state: GoalState, a: Tensor) -> Tensor:
        """How far the attributions `a` get. The threshold is met at 1, and never by the clean ones."""

    def leaders(self, state: GoalState) -> Tensor:
        """The clean explanation's top reasons, with those that only rounding keeps out of them."""
        return state.clean.abs() >= (1 - TIE) * state.clean.abs().amax(1, keepdim=True)

    def reason_of(self, state: GoalState) -> Tensor:
        """For each attribution, the position of the reason that it adds to."""
        return torch.arange(state.clean.shape[1], device=state.clean.device).expand(state.clean.shape)

    def merit(self, state: GoalState, a: Tensor) -> Tensor:
        """Which of two results is better, when both or neither meet the threshold."""
        return self.score(state, a)

    @abstractmethod
    def best_case(self, state: GoalState, lower: Tensor, upper: Tensor) -> Tensor:
        """The attributions between `lower` and `upper` with the highest score. Certificates rest on this."""

    @abstractmethod
    def follow(self, state: GoalState, a: Tensor) -> Objective:
        """An objective for improving on `a`."""

    def starts(self, state: GoalState, lower: Tensor, upper: Tensor) -> Iterator[Objective]:
        """Different ways to begin, for attributions that can reach from about `lower` to about `upper`."""
        yield self.follow(state, self.best_case(state, lower, upper))


def weakest(lower: Tensor, upper: Tensor) -> Tensor:
    """The value of least magnitude in each range."""
    return torch.zeros_like(lower).clamp(lower, upper)


def strongest(lower: Tensor, upper: Tensor) -> Tensor:
    """The value of greatest magnitude in each range."""
    return torch.where(upper >= -lower, upper, lower)


def direction(a: Tensor) -> Tensor:
    """The sign, with 0 counted as positive."""
    return torch.where(a < 0, -1, 1).to(a.dtype)


def total(a: Tensor) -> Tensor:
    """Σ|a| of each row, kept above zero so that it can divide."""
    return a.abs().sum(1).clamp_min(torch.finfo(a.dtype).tiny ** 0.5)


def unit(clean: Tensor) -> Tensor:
    """What each row's margin is a share of: its Σ|attribution|, or 2.5 times the largest if that is less."""
    return total(clean).minimum(_TOP_REASONS * total(clean.abs().amax(1, keepdim=True)))


def score_scale(margin: float) -> float:
    """The lead that raises a score by 1, as a share of the `unit`."""
    return margin or _DEFAULT_MARGIN


def describe_margin(margin: float) -> str:
    """To follow "by"."""
    if not margin:
        return "any amount"
    return (
        f"{100 * margin:.3g}% of the original explanation's total weight (or, if that is less, "
        f"{100 * _TOP_REASONS * margin:.3g}% of its top reason's)"
    )


def check_margin(margin: float) -> None:
    if not isinstance(margin, int | float) or not 0 <= margin <= 1:
        raise InputError(f"margin is {margin!r}; expected a number from 0 to 1.")


def check_share(name: str, value: float, *, most: float = 1.0) -> None:
    if not isinstance(value, int | float) or not 0 < value <= most:
        raise InputError(f"{name} is {value!r}; expected a number above 0 and at most {most}.")
