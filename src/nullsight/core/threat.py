"""The threat, as a user states it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal, get_args

import numpy as np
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


@dataclass(frozen=True)
class Percent:
    """In a threat by name, a change of up to this many per cent of the row's own value."""

    percent: float

    def __post_init__(self) -> None:
        if not _is_number(self.percent):
            raise InputError(f"Percent takes a finite number, such as 10; got {self.percent!r}.")


@dataclass(frozen=True)
class Switch:
    """In a threat by name, a column that may take another category, or be blanked or filled in."""


Change = float | Percent | Std | Switch | tuple[float | Percent, float | Percent]


def read_change(column: Any, given: Any) -> Change:
    """One column's entry in a threat by name. Text is read as a settings file has it: 10%, 0.1std, switch, -500..0."""
    if isinstance(given, str):
        with suppress(ValueError, ZeroDivisionError):
            given = _parsed(given)
    if isinstance(given, Switch | Std):
        return given
    pair = isinstance(given, tuple | list) and len(given) == 2
    with suppress(ValueError, ZeroDivisionError):
        ends = [_parsed(end) if isinstance(end, str) else end for end in (given if pair else [given])]
        sizes = [end.percent if isinstance(end, Percent) else end for end in ends]
        if all(map(_is_number, sizes)) and sizes[-1] >= 0 and (not pair or sizes[0] <= 0):
            low, *high = (end if isinstance(end, Percent) else np.array(end).item() for end in ends)
            return (low, high[0]) if pair else low
    raise InputError(
        f"The threat gives {column!r} the change {given!r}; expected a number that is not negative, ns.Percent(10), "
        "ns.Std(0.1), ns.Switch(), or the least and the greatest change with 0 between them, such as (-5000, 0)."
    )


def write_change(change: Change) -> Any:
    """As JSON and TOML hold it, for `read_change`."""
    match change:
        case tuple():
            return list(map(write_change, change))
        case Percent(percent):
            return f"{percent}%"
        case Std(multiple):
            return f"{multiple}std"
    return "switch" if isinstance(change, Switch) else change


def _parsed(text: str) -> Any:
    text = text.strip().lower()
    if ".." in text:
        return text.split("..")
    if text == "switch":
        return Switch()
    size = float(Fraction(text.removesuffix("%").removesuffix("std").strip()))
    size = int(size) if size.is_integer() else size
    return Percent(size) if text.endswith("%") else Std(size) if text.endswith("std") else size


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True, eq=False)
class Threat:
    """What an attacker may do to an input. Numbers are in the inputs' own units, and may be given per feature.

    It has no bounds or frozen columns but those given, except that a named column which is whole or never negative
    throughout the reference stays so, unless `step` or `bounds` say otherwise. Categories change only by a switch.
    Attributes:
        epsilon: How far each number may move: a number, one per feature, or `Std(multiple)`. For text, the share
            of the words that may be swapped. For a table also a dict, in which each column has a number, `Percent`,
            `Std`, `Switch`, or a pair of the least and the greatest change; the other columns are frozen.
        bounds: The lowest and highest valid value; None for an open end.
        keep: What must not change besides the decision: `"logits"` (the raw outputs), `"probabilities"`, or `"label"`
            for nothing more.
        tolerance: How far what is kept may move: a number or, for a regressor, one per output.
        frozen: Features, by name, index or mask, that may not change at all.
        step: The grid that values lie on; 0 for a continuous feature. Unset, it is 1 in a table's columns of
            whole numbers.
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
        if isinstance(self.epsilon, Mapping):
            changes = {column: read_change(column, given) for column, given in self.epsilon.items()}
            object.__setattr__(self, "epsilon", changes)
        elif isinstance(self.epsilon, Percent | Switch):
            raise InputError(f"{self.epsilon} needs a column's name, as in ns.Threat({{'income': ns.Percent(10)}}).")
        elif not isinstance(self.epsilon, Std):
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
            if isinstance(value, Percent | Std | Switch):
                return write_change(value)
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
