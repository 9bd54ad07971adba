"""An additive model's terms on the user's columns: looked up in tables where they are stepwise."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sklearn
import torch
from torch import Tensor

from nullsight.core.inputs import thinned
from nullsight.core.models.model import Model
from nullsight.core.schema import Schema
from nullsight.families.tables.schema import TableSchema
from nullsight.families.trees.additive.readers import Reading, read_terms
from nullsight.families.trees.reading import takes_blanks

# How many rows are tried on steps that are not known, to see which column each feature comes from.
_EXAMPLES = 64


@dataclass(frozen=True, eq=False)
class Table:
    """A stepwise term of these `columns`. `values` is [*bins, outputs], and a column's last bin is its blank.

    A number lies in the bin that the greatest of its `cuts` at or below it begins. A category is a number here.
    """

    columns: tuple[int, ...]
    cuts: Sequence[np.ndarray]
    values: np.ndarray

    def bins(self, axis: int, values: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.cuts[axis], values, "right") + np.isnan(values)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.values[tuple(self.bins(axis, x[:, column]) for axis, column in enumerate(self.columns))]


@dataclass(frozen=True, eq=False)
class Additive:
    """The model that the `reading` describes, on rows of this `schema`, such as the `usual` one."""

    reading: Reading
    schema: Schema
    usual: np.ndarray

    @property
    def count(self) -> int:
        """Of the terms."""
        return self.schema.width + len(self.reading.interactions)

    @property
    def stepwise(self) -> bool:
        return len(self.tables) == self.count

    @property
    def bounded(self) -> bool:
        """Whether every term's range over an interval is known."""
        return len(self.tables) + len(self.reading.breaks) == self.count

    def values(self, x: np.ndarray) -> np.ndarray:
        """[rows, columns] -> [rows, outputs, terms]."""
        if self.stepwise:
            return np.stack([self.tables[term](x) for term in range(self.count)], 2)
        return self.library_values(x)

    def library_values(self, x: np.ndarray) -> np.ndarray:
        """Not finite where a step cannot take a value, as a logarithm cannot take zero."""
        with warnings.catch_warnings(action="ignore"), sklearn.config_context(assume_finite=True):
            return self.reading.respond(self._exact.decode(torch.from_numpy(x)))

    def alone(self, points: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Some values of each column -> its own term at each, [values, outputs]. One call asks about all columns."""
        rows = np.tile(self.usual, (max(1, *map(len, points)), 1))
        for column, values in enumerate(points):
            rows[: len(values), column] = values
        terms = self.library_values(rows)
        return [terms[: len(values), :, column] for column, values in enumerate(points)]

    @cached_property
    def tables(self) -> dict[int, Table]:
        """By term. One that differs between the two ends of a bin is not what it was read to be, and is left out."""
        width, tables = self.schema.width, {}
        single = [
            self._axis(column, self.reading.cuts[column][0]) if column in self.reading.cuts else None
            for column in range(width)
        ]
        ends = self.alone([np.zeros(0) if axis is None else axis[1].ravel() for axis in single])
        for column, axis in enumerate(single):
            lowest, highest = np.split(ends[column], 2)
            if axis is not None and np.array_equal(lowest, highest):
                tables[column] = Table((column,), [axis[0]], lowest)
        for term, columns in enumerate(self.reading.interactions if tables else (), width):
            cuts, points = zip(*map(self._axis, columns, self.reading.cuts[term], strict=True), strict=True)
            grid = np.meshgrid(*(lowest for lowest, _ in points), indexing="ij")
            rows = np.tile(self.usual, (grid[0].size, 1))
            rows[:, list(columns)] = np.stack(grid, -1).reshape(len(rows), -1)
            tables[term] = Table(columns, cuts, self.library_values(rows)[..., term].reshape(*grid[0].shape, -1))
        return tables

    def _axis(self, column: int, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A column's cuts, and the lowest and highest value of each bin, [2, bins]."""
        if column in self.schema.levels:
            cuts = np.arange(1.0, len(self.schema.levels[column]))
            ends = np.tile(np.append(0, cuts), (2, 1))
        else:
            below, above = cuts.min(initial=0), cuts.max(initial=0)
            ends = np.stack([np.append(2 * below - 1, cuts), np.append(np.nextafter(cuts, -np.inf), 2 * above + 1)])
        # A model that refuses a blank has no term for it, so any value will do.
        return cuts, np.column_stack([ends, [np.nan] * 2 if self._takes_blanks[column] else ends[:, 0]])

    @cached_property
    def _takes_blanks(self) -> np.ndarray:
        return takes_blanks(lambda rows: np.asarray_chkfinite(self.library_values(rows)), self.usual)

    @cached_property
    def _exact(self) -> Schema:
        """The schema with every number in float64, so that a table holds the very values that it is given."""
        schema = self.schema
        if not isinstance(schema, TableSchema):
            return replace(schema, dtype=torch.float64)
        names = [
            schema.template.columns[place] for column, place in enumerate(schema.places) if column not in schema.levels
        ]
        return replace(schema, template=schema.template.astype(dict.fromkeys(names, float)), whole=frozenset())


def additive_of(model: Model, x: Tensor) -> Additive | None:
    """The model as a sum of terms, or None if it is not one. `x` are some rows that it takes."""

    def read() -> Additive | None:
        if model.original is None or not model.schema.tabular:
            return None
        reading = read_terms(model.original.subject, model.schema, thinned(x, _EXAMPLES))
        return None if reading is None else Additive(reading, model.schema, x[0].detach().cpu().double().numpy())

    return getattr(model, "terms", None) or model.cache("additive", read)
