"""The threat, as a user states it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from nullsight.errors import InputError

Keep = Literal["logits", "probabilities", "label"]


@dataclass(frozen=True)
class Std:
    """A budget in standard deviations of each feature of the reference data."""

    multiple: float

    def __post_init__(self) -> None:
        _check_size("epsilon", self.multiple)


@dataclass(frozen=True, eq=False)
class Threat:
    """What an attacker may do to an input. Numbers are in the inputs' own units, and may be given per feature.

    It is taken literally: it has no bounds or frozen columns but those given. Categories change only by a switch.

    Attributes:
        epsilon: How far each number may move: a number, one per feature, or `Std(multiple)`. For text, the share
            of the words that may be swapped.
        bounds: The lowest and highest valid value; None for an open end.
        keep: What must not change besides the decision: `"logits"` (the raw outputs), `"probabilities"`, or `"label"`
            for nothing more.
        tolerance: How far what is kept may move: a number or, for a regressor, one per output.
        frozen: Features, by name, index or mask, that may not change at all.
        step: The grid that values lie on; 0 for a continuous feature. Unset, it is 1 in a table's integer and
            boolean columns.
        switches: The most columns of a row that may take another category, be blanked or be filled in.
        edits: The most columns of a row that may change at all.
        one_hot: Groups of columns of which exactly one is 1. Each counts as one column of categories. A group that
            also lists `None` may be all 0, as when its first category was dropped. Unset, they are read from the data.
        categorical: Columns of numbers that stand for categories, each with the values that it may take.
        blankable: The columns that may be blanked. Unset, those in which the reference data has blanks.
        synonyms: For text, the words that may stand for each word. Unset, nullsight's own list for English.
    """

    epsilon: Any
    _: KW_ONLY
    bounds: tuple[Any, Any] | None = None
    keep: Keep | None = None
    tolerance: float | Sequence[float] | None = None
    frozen: Sequence[str | int] | Tensor | None = None
    step: Any = None
    switches: int = 0
    edits: int | None = None
    one_hot: Sequence[Sequence[str | int | None]] | None = None
    categorical: Mapping[str | int, Sequence[float]] | None = None
    blankable: Sequence[str | int] | None = None
    synonyms: Mapping[str, Sequence[str]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.epsilon, Std):
            _check_size("epsilon", self.epsilon)
        for name in ("step", "tolerance"):
            if getattr(self, name) is not None:
                _check_size(name, getattr(self, name))
        for name, count in (("switches", self.switches), ("edits", self.edits or 0)):
            if isinstance(count, bool) or not isinstance(count, Integral) or count < 0:
                raise InputError(f"{name} is {count!r}; expected a whole number of columns, from 0 up.")
        if self.keep not in (None, *get_args(Keep)):
            raise InputError(f"keep is {self.keep!r}; expected one of {', '.join(map(repr, get_args(Keep)))}.")
        if self.synonyms is not None and not (
            isinstance(self.synonyms, Mapping) and all(map(_is_entry, self.synonyms.items()))
        ):
            raise InputError("synonyms must give each word a list of words, such as {'film': ['movie']}.")
        if self.bounds is not None:
            if not hasattr(self.bounds, "__len__") or len(self.bounds) != 2:
                raise InputError(f"bounds is {self.bounds!r}; expected a pair (lowest, highest).")
            low, high = self.ends()
            if low.isnan().any() or high.isnan().any() or (low.min() > high.max()):
                raise InputError(f"bounds is {self.bounds!r}; expected (lowest, highest), in that order, without NaN.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Threat) and self.settings() == other.settings()

    def ends(self) -> tuple[Tensor, Tensor]:
        """The bounds, with infinity for an end that is open."""
        low, high = (None, None) if self.bounds is None else self.bounds
        return numbers("bounds", -math.inf if low is None else low), numbers(
            "bounds", math.inf if high is None else high
        )

    def settings(self) -> dict[str, Any]:
        """The fields as plain Python values."""

        def plain(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {str(key): plain(item) for key, item in value.items()}
            if isinstance(value, tuple | list):
                return [plain(item) for item in value]
            return value.tolist() if hasattr(value, "tolist") else value

        return {name: plain(value) for name, value in vars(self).items()}


def numbers(name: str, value: Any) -> Tensor:
    """A number, or one per feature, in float64."""
    try:
        plain = value.tolist() if hasattr(value, "tolist") and not isinstance(value, Tensor) else value
        return torch.as_tensor(plain, dtype=torch.float64).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is {value!r}; expected a number, or one number per feature.") from error


def _is_entry(entry: tuple[Any, Any]) -> bool:
    return isinstance(entry[1], list | tuple) and all(isinstance(word, str) for word in (entry[0], *entry[1]))


def _check_size(name: str, value: Any) -> None:
    values = numbers(name, value)
    if (wrong := ~(values.isfinite() & (values >= 0))).any():
        raise InputError(
            f"{name} is {values[wrong].flatten()[0].item()}; expected a finite number that is not negative."
        )
