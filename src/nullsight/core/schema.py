"""What a model's inputs are, and the passage between the user's form of them and the tensor that searches use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from nullsight.core.inputs import as_tensor, is_finite
from nullsight.errors import InputError, listed
from nullsight.registry import all_families

# Above this many values an input, as in a photo, every pass through the model counts.
LARGE = 4096


@dataclass(frozen=True, eq=False, kw_only=True)
class Schema:
    """Inputs that are blocks of numbers. `shape` is that of one input, and `names` name its last axis.

    The other fields refer to positions on that axis. A column with `levels` holds its category's position among them.
    `marked` columns hold numbers that stand for categories, `whole` ones cannot store a fraction, and `blanks` have a
    missing value (NaN) somewhere. Only the `infinite` columns may hold an infinity, which the model then takes or
    refuses. A model with `interactions` has a term for each of those sets of columns, which an explainer may list
    after the columns.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    names: tuple[str, ...] | None = None
    levels: Mapping[int, tuple[Any, ...]] = field(default_factory=dict)
    marked: frozenset[int] = frozenset()
    whole: frozenset[int] = frozenset()
    blanks: frozenset[int] = frozenset()
    infinite: frozenset[int] = frozenset()
    interactions: tuple[tuple[int, ...], ...] = ()

    things: ClassVar[str] = "rows"
    # Whether the tensor holds quantities, to which noise can be added, and not only codes.
    numeric: ClassVar[bool] = True

    @property
    def tabular(self) -> bool:
        """Whether an input is a row of columns, each with a meaning of its own."""
        return len(self.shape) == 1

    @property
    def by_column(self) -> bool:
        """Whether a feature's index counts along the last axis, and not through all the values of an input."""
        return self.names is not None

    @property
    def large(self) -> bool:
        return math.prod(self.shape) > LARGE

    @property
    def width(self) -> int:
        """How many features a person tells apart in one input."""
        return math.prod(self.shape)

    @property
    def sample_size(self) -> int:
        """How many inputs an audit tests unless told: about a minute's work."""
        return 10 if self.large else 1000 if self.tabular else 100

    @property
    def chunk_size(self) -> int:
        """How many inputs are searched side by side. A table's last few rows cost as many steps as its first."""
        return 4 if self.large else 500 if self.tabular else 50

    def lists_columns(self, shape: Sequence[int]) -> bool:
        """Whether attributions of this shape are one for each column of a table, and maybe for each interaction."""
        return self.tabular and tuple(shape) in ((self.width,), (self.width + len(self.interactions),))

    def absent(self, x: Tensor) -> Tensor | None:
        """Where inputs differ in length, the features that each lacks, [rows, width]. They are never reasons."""
        return None

    def observations(self, x: Tensor) -> Tensor:
        """A batch as the rows that statistics are taken over."""
        return x

    def encode(self, inputs: Any, what: str = "inputs") -> Tensor:
        """The user's inputs as a checked batch, [rows, *shape], in the model's dtype and on its device."""
        values = self._batch(inputs, what)
        if not values.numel():
            raise InputError(f"The {what} are empty (shape {tuple(values.shape)}). Pass at least one row.")
        if self.names is not None and values.shape[-1] != len(self.names):
            raise InputError(
                f"The {what} have {values.shape[-1]} columns; expected {len(self.names)}: {listed(self.names)}."
            )
        if not self._fits(values.shape[1:]):
            raise InputError(
                f"One row of the {what} has shape {tuple(values.shape[1:])}, but one input has {tuple(self.shape)}. "
                "They must be the same kind of data."
            )
        if values.is_inference() or values.dtype != self.dtype or values.device != self.device:
            with torch.inference_mode(False):
                values = values.to(device=self.device, dtype=self.dtype, copy=values.is_inference())
        if not is_finite(values):
            wrong = values.isinf() if self.tabular else ~values.isfinite()
            wrong[..., sorted(self.infinite)] = False
            if wrong.any():
                raise InputError(
                    f"The {what} hold {int(wrong.sum())} {'' if self.tabular else 'missing (NaN) or '}infinite values "
                    f"as {self.dtype}, the first in {self.locate(wrong)}. Mend them, or drop those rows."
                )
        return values

    def decode(self, x: Tensor) -> Any:
        """A batch as the user's own model takes it."""
        return x

    def restore(self, x: Tensor, like: Any) -> Any:
        """A batch that stands in for the inputs `like`, in their form."""
        values = self.present(x)
        return values.cpu().numpy() if isinstance(like, np.ndarray) else values

    def present(self, values: Tensor) -> Tensor:
        """Inputs or attributions, one for each row of a batch, with the axes that the user's inputs had."""
        return values

    def shown(self, x: Tensor) -> Any:
        """A batch as an attack's result gives it."""
        return self.present(x)

    def locate(self, cells: Tensor) -> str:
        """Where the first true entry of a mask over a batch is, in words."""
        row, *place = cells.nonzero()[0].tolist()
        where = f"column {self.names[place[-1]]!r}" if self.names else f"feature {', '.join(map(str, place))}"
        return f"row {row}, {where}"

    def label(self, column: int) -> str | int:
        """What the user calls a column: its name, or else its position."""
        return self.names[column] if self.names else column

    def identity(self) -> list[Any]:
        """What identifies the data, besides its values."""
        return [self.names]

    def stored(self) -> dict[str, Any]:
        """What a report keeps of this schema, as JSON data."""
        names = self.names or ()
        return {
            "things": self.things,
            "shape": list(self.shape),
            "feature_names": list(names) or None,
            "categories": {names[column]: list(map(str, levels)) for column, levels in self.levels.items()},
        }

    @classmethod
    def wrote(cls, stored: Mapping[str, Any]) -> bool:
        """Whether a schema of this class gave what was `stored`."""
        return bool(stored["things"] == cls.things)

    @classmethod
    def restored(cls, stored: Mapping[str, Any], **layout: Any) -> Self:
        """The schema that gave what was `stored`, on the CPU. `layout` has the fields that reports do not keep."""
        names, shape = stored["feature_names"], torch.Size(stored["shape"])
        return cls(shape=shape, dtype=torch.float64, device=torch.device("cpu"), names=names and tuple(names), **layout)

    @classmethod
    def stand_ins(cls, stored: Mapping[str, Any], rows: Tensor | None) -> Any:
        """Inputs in the user's form that give the `stored` schema again, from its encoded `rows` if there are any."""
        return rows

    def _fits(self, shape: torch.Size) -> bool:
        return shape == self.shape

    def _batch(self, inputs: Any, what: str) -> Tensor:
        values = as_tensor(inputs, what)
        if values.dim() < 2:
            raise InputError(
                f"The {what} have shape {tuple(values.shape)}; expected a batch with rows first. For one row, pass "
                "x[None]."
            )
        return values


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageSchema(Schema):
    """[channels, height, width]. `grey` images came without their one channel."""

    grey: bool = False

    things = "images"

    def present(self, values: Tensor) -> Tensor:
        return values[:, 0] if self.grey and values.shape[1:] == self.shape else values

    def _batch(self, inputs: Any, what: str) -> Tensor:
        values = super()._batch(inputs, what)
        if values.dtype == torch.uint8:
            raise InputError(f"The {what} are 8-bit images; expected values in [0, 1]. Divide them by 255.")
        return values[:, None] if values.dim() == 3 and self.grey else values


@dataclass(frozen=True)
class Expected:
    """What a model says of its inputs, which the data must fit.

    `columns` are all that it takes, in order, and `names` those of them that are audited. `categories` has the levels
    that it knows for some names. Unless it takes `tables`, it takes a tensor, in which text has no place.
    """

    names: Sequence[str] | None = None
    columns: Sequence[Any] | None = None
    categories: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    tables: bool = False
    dtype: torch.dtype | None = None
    device: torch.device | None = None


def block_schema(values: Tensor, expected: Expected) -> Schema:
    """The schema of a batch of plain numbers."""
    kind = ImageSchema if values.dim() == 4 else Schema
    return kind(
        shape=values.shape[1:],
        dtype=expected.dtype or (values.dtype if values.is_floating_point() else torch.get_default_dtype()),
        device=expected.device or values.device,
        names=None if expected.names is None else tuple(expected.names),
    )


def schema_class(stored: Mapping[str, Any]) -> type[Schema]:
    """The class of the schema that gave what was `stored`."""
    classes = (kind for family in all_families() for kind in family.schemas)
    return next((kind for kind in classes if kind.wrote(stored)), Schema)


def attribution_names(
    shape: Sequence[int], inputs: Sequence[int], names: Sequence[str] | None, interactions: Sequence[Sequence[int]]
) -> Sequence[str] | None:
    """For attributions of this `shape`, given that of the `inputs` and their columns' `names`, if any."""
    if names is None or tuple(shape) == tuple(inputs):
        return names
    joint = [*names, *(" & ".join(names[column] for column in columns) for columns in interactions)]
    return joint if tuple(shape) == (len(joint),) else None
