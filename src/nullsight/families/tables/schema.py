"""The schema of a table: names, dtypes, categories and blanks."""

import datetime
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pandas.api.extensions import take
from torch import Tensor

from nullsight.core.inputs import as_json, differs, is_frame, is_sparse
from nullsight.core.schema import Expected, Schema
from nullsight.errors import InputError, listed, suggest
from nullsight.families.tables.frames import as_frame, in_library, library_of, take_rows
from nullsight.files.labels import restored_labels, stored_labels

_TIMES = (datetime.date, datetime.time, datetime.timedelta, pd.Period)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableSchema(Schema):
    """`template` is one row with every column that the model takes, in the user's dtypes.

    `places` are the audited columns' positions in it; the model ignores the rest. The model takes tables of `library`,
    of which `sample` is an empty one. `markers` says how a column of objects spells a blank, where that is not NaN.
    The levels of `dates` are times, which are no categories to choose from.
    """

    template: pd.DataFrame
    places: tuple[int, ...]
    library: str = "pandas"
    sample: Any = None
    markers: Mapping[int, Any] = field(default_factory=dict)
    dates: frozenset[int] = frozenset()

    @property
    def storable(self) -> Mapping[int, tuple[int, int]]:
        """The least and greatest value of each column whose dtype holds no others."""
        dtypes = {column: self.template.dtypes.iloc[self.places[column]] for column in self.whole}
        flags = {column: (0, 1) for column, dtype in dtypes.items() if dtype.kind == "b"}
        ranges = {at: np.iinfo(getattr(dtype, "numpy_dtype", dtype)) for at, dtype in dtypes.items() if at not in flags}
        return flags | {at: (info.min, info.max) for at, info in ranges.items() if info.bits < 64 or not info.min}

    def decode(self, x: Tensor) -> Any:
        frame = self.frame(x)
        return in_library(frame, self.library, self.sample)

    def frame(self, x: Tensor) -> pd.DataFrame:
        """A batch as a pandas table with every column of the template."""
        values = np.ascontiguousarray(x.detach().cpu().double().numpy().T)
        dtypes = self.template.dtypes.tolist()
        columns = {
            place: self._cells(values[column], column, dtypes[place]) for column, place in enumerate(self.places)
        }
        for place in set(range(len(dtypes))) - set(columns):
            columns[place] = self.template.iloc[np.zeros(len(x), int), place].reset_index(drop=True)
        return pd.DataFrame(dict(sorted(columns.items())), copy=False).set_axis(self.template.columns, axis=1)

    def as_given(self, table: Any, rows: np.ndarray, what: str) -> Any:
        """Some rows of one of the user's tables, with its own cells, dtypes and index, in the model's columns."""
        given = take_rows(table, rows)
        frame = as_frame(given, what)
        places = self._find(frame, what)
        same_columns = tuple(places) == self.places and frame.shape[1] == self.template.shape[1]
        if same_columns and (not is_frame(table) or library_of(table) == self.library):
            return given
        arranged = self.frame(self.encode(given, what)).set_axis(frame.index)
        for place, source in zip(self.places, places, strict=True):
            arranged.isetitem(place, frame.iloc[:, source])
        return in_library(arranged, self.library, self.sample)

    def restore(self, x: Tensor, like: Any) -> Any:
        if isinstance(like, Tensor):
            return x
        frame, exact = as_frame(like, "inputs").copy(), self._batch(like, "inputs")
        # A cell that was not edited keeps the digits that the model's dtype drops.
        changed = differs(x, exact.to(x)).cpu()
        values = x.detach().cpu().double().where(changed, exact).numpy()
        for column, place in enumerate(self._find(frame, "inputs")):
            if changed[:, column].any():
                cells = self._cells(values[:, column], column, frame.dtypes.iloc[place])
                frame.isetitem(place, pd.Series(cells).set_axis(frame.index))
        restored = in_library(frame, library_of(like), like)
        return type(like)(restored) if is_sparse(like) else restored

    def stored(self) -> dict[str, Any]:
        dtypes = self.template.dtypes.tolist()
        columns = [{"name": as_json(name), "dtype": str(dtype)} for name, dtype in self.template.dtypes.items()]
        for column, place in enumerate(self.places):
            columns[place] |= {"audited": True, "blanks": column in self.blanks, "none": column in self.markers}
            if column in self.infinite:
                columns[place]["infinite"] = True
            if column in self.levels:
                levels, kinds = stored_labels(pd.Index(self.levels[column], dtype=object, tupleize_cols=False))
                columns[place] |= {"levels": levels, "kinds": kinds}
            if isinstance(dtypes[place], pd.CategoricalDtype):
                columns[place]["categories"] = list(map(as_json, dtypes[place].categories))
        return super().stored() | {"table": {"library": self.library, "columns": columns}}

    @classmethod
    def wrote(cls, stored: Mapping[str, Any]) -> bool:
        return "table" in stored

    @classmethod
    def stand_ins(cls, stored: Mapping[str, Any], rows: Tensor | None) -> Any:
        schema = cls.restored(stored)
        row = torch.zeros(1, *schema.shape) if rows is None else rows[:1]
        row = row.double().nan_to_num(0).index_fill(1, torch.tensor(list(schema.levels)).long(), 0)
        return schema.decode(schema.specimens(row))

    @classmethod
    def restored(cls, stored: Mapping[str, Any], **layout: Any) -> Self:
        """The schema that a report stored. Columns that the model ignores come back blank."""
        columns = [dict(entry) for entry in stored["table"]["columns"]]
        for column, key in itertools.product(columns, ("levels", "categories")):
            if key in column:
                column[key] = restored_labels(column[key], column.get("kinds", ()))
        places = tuple(place for place, entry in enumerate(columns) if entry.get("audited"))
        audited = dict(enumerate(columns[place] for place in places))

        def empty(column: Mapping[str, Any]) -> pd.Series:
            if not column.get("audited"):
                return pd.Series([np.nan])
            dtype = pd.CategoricalDtype(column["categories"]) if "categories" in column else column["dtype"]
            return pd.Series([(column.get("categories") or column.get("levels") or [0])[0]], dtype=dtype)

        return cls(
            shape=torch.Size([len(places)]),
            dtype=torch.float64,
            device=torch.device("cpu"),
            names=stored["feature_names"] and tuple(stored["feature_names"]),
            levels={column: tuple(entry["levels"]) for column, entry in audited.items() if "levels" in entry},
            blanks=frozenset(column for column, entry in audited.items() if entry["blanks"]),
            infinite=frozenset(column for column, entry in audited.items() if entry.get("infinite")),
            template=pd.concat(map(empty, columns), axis=1).set_axis([entry["name"] for entry in columns], axis=1),
            places=places,
            library=stored["table"]["library"],
            markers={column: None for column, entry in audited.items() if entry["none"]},
        )

    def specimens(self, row: Tensor) -> Tensor:
        """Copies of one row that between them hold every level, blank and infinity, and so give this schema again."""
        rows = row.repeat(1 + max(map(len, self.levels.values()), default=1), 1)
        for column, levels in self.levels.items():
            rows[: len(levels), column] = torch.arange(len(levels))
        rows[-1, sorted(self.blanks)] = torch.nan
        if self.infinite:
            rows = torch.cat([rows, row.view(1, -1)])
            rows[-1, sorted(self.infinite)] = torch.inf
        return rows

    def _cells(self, values: np.ndarray, column: int, dtype: Any) -> Any:
        if column in self.levels:
            levels, codes = list(self.levels[column]), np.nan_to_num(values, nan=-1).round().astype(np.intp)
            if isinstance(dtype, pd.CategoricalDtype) and not set(levels) <= set(dtype.categories):
                dtype = pd.CategoricalDtype(list(dict.fromkeys([*dtype.categories, *levels])), dtype.ordered)
            if not isinstance(dtype, np.dtype):
                return pd.array(levels, dtype).take(codes, allow_fill=True)
            numeric = dtype.kind != "O" and not any(isinstance(level, str) for level in levels)
            blank = self.markers.get(column, np.nan)
            cells = np.array([*levels, blank], object)[codes] if not numeric else None
            return take(np.array(levels, dtype), codes, allow_fill=True) if numeric else pd.Series(cells, dtype=object)
        if isinstance(dtype, np.dtype) and dtype.kind == "f":
            return values.astype(dtype, copy=False)
        try:
            with np.errstate(invalid="ignore"):
                cells = pd.Series(values).astype(dtype)
            # A mean or a sampled point need not fit the column's dtype.
            return cells if np.array_equal(cells.to_numpy(float, na_value=np.nan), values, equal_nan=True) else values
        except TypeError, ValueError:
            return values

    def _find(self, frame: pd.DataFrame, what: str) -> Sequence[int]:
        """The position in `frame` of each audited column: by name, or by position where either has no names."""
        if self.names is None or isinstance(frame.columns, pd.RangeIndex):
            if frame.shape[1] in (self.template.shape[1], len(self.places)):
                return self.places if frame.shape[1] == self.template.shape[1] else range(len(self.places))
            expected = f"{len(self.places)}: {listed(self.names)}" if self.names else len(self.places)
            raise InputError(f"The {what} have {frame.shape[1]} columns; expected {expected}.")
        columns = [str(column) for column in frame.columns]
        if repeated := [name for name, count in Counter(columns).items() if count > 1]:
            raise InputError(f"The {what} have several columns called {listed(repeated)}. Rename them.")
        places = {name: place for place, name in enumerate(columns)}
        if missing := [name for name in self.names if name not in places]:
            raise InputError(f"The {what} lack the column {missing[0]!r}. {suggest(missing[0], columns)}")
        return [places[name] for name in self.names]

    def _batch(self, inputs: Any, what: str) -> Tensor:
        # A tensor holds the positions of categories; any other table holds the categories themselves.
        if isinstance(inputs, Tensor) and inputs.shape[1:] == self.shape:
            return inputs.detach()
        frame = as_frame(inputs, what)
        values, columns = np.empty((len(frame), len(self.places))), [cells for _, cells in frame.items()]
        for column, place in enumerate(self._find(frame, what)):
            values[:, column] = self._numbers(columns[place], column, what)
        return torch.from_numpy(values)

    def _numbers(self, cells: pd.Series, column: int, what: str) -> np.ndarray:
        if column in self.levels:
            codes, seen = pd.factorize(cells)
            places = {level: place for place, level in enumerate(self.levels[column])}
            positions = np.array([places.get(level, -1) for level in seen.tolist()], int)
            if (positions < 0).any():
                value = seen[positions < 0][0]
                raise InputError(
                    f"The column {self.label(column)!r} of the {what} holds {value!r}, a category that neither the "
                    f"model nor the inputs have. {suggest(value, self.levels[column])}"
                )
            return np.append(positions, np.nan)[codes]
        converted = cells if cells.dtype.kind in "fiub" else pd.to_numeric(cells.astype(object), errors="coerce")
        if converted is not cells and (text := converted.isna() & cells.notna()).any():
            raise InputError(
                f"The column {self.label(column)!r} of the {what} holds text, such as {cells[text].iloc[0]!r}, but the "
                "model takes numbers there. Mend or drop it, or audit the pipeline that encodes it."
            )
        plain = isinstance(converted.dtype, np.dtype)
        return converted.to_numpy() if plain else converted.to_numpy(dtype=float, na_value=np.nan)


def table_schema(tables: Mapping[str, Any], expected: Expected) -> TableSchema:
    """The schema of the first of `tables`, with the categories and blanks of them all. The keys say what each is."""
    (what, given), *_ = tables.items()
    first = as_frame(given, what)
    if not first.size:
        raise InputError(f"The {what} are empty (shape {first.shape}). Pass at least one row.")
    schema = _layout(first, expected, what)
    frames = {name: first if name == what else as_frame(table, name) for name, table in tables.items()}
    places = {name: schema._find(frame, name) for name, frame in frames.items()}
    template = pd.DataFrame(np.nan, [0], range(schema.template.shape[1]))
    markers: dict[int, Any] = {}
    levels, marked, whole, dates, blanks, infinite = {}, set(), set(), set(), set(), set()
    for column, place in enumerate(schema.places):
        parts = {name: frame.iloc[:, places[name][column]] for name, frame in frames.items()}
        cells, known = parts[what], expected.categories.get(str(schema.label(column)))
        template[place] = cells.iloc[:1].reset_index(drop=True)
        if holed := [part for part in parts.values() if part.hasnans]:
            blanks.add(column)
            if cells.dtype == object and holed[0][holed[0].isna()].iloc[0] is None:
                markers[column] = None
        if known is not None or (expected.tables and _holds_categories(cells)):
            own = [part for name, part in parts.items() if not isinstance(tables[name], Tensor)]
            levels[column] = _levels(own, known)
            if known is None and any(isinstance(level, _TIMES) for level in levels[column][:1]):
                dates.add(column)
        elif isinstance(cells.dtype, pd.CategoricalDtype) or (expected.tables and cells.dtype.kind == "b"):
            marked.add(column)
        elif cells.dtype.kind in "iub":
            whole.add(column)
        floats = (part for part in parts.values() if part.dtype.kind == "f")
        if expected.tables and column not in levels and any(np.isinf(part).any() for part in floats):
            infinite.add(column)
    labels = schema.template.columns
    for place in set(range(len(labels))) - set(schema.places):
        if labels[place] in first.columns:
            template[place] = first[labels[place]].iloc[:1].reset_index(drop=True)
    library = library_of(given)
    return replace(
        schema,
        names=schema.names or (tuple(f"x{column}" for column in schema.places) if levels else None),
        template=template.set_axis(labels, axis=1),
        levels=levels,
        markers=markers,
        marked=frozenset(marked),
        whole=frozenset(whole),
        dates=frozenset(dates),
        blanks=frozenset(blanks),
        infinite=frozenset(infinite),
        library="pandas" if library == "numpy" and not isinstance(labels, pd.RangeIndex) else library,
        sample=given[:0] if library not in ("pandas", "sparse") and hasattr(given, "__len__") else None,
    )


def _layout(first: pd.DataFrame, expected: Expected, what: str) -> TableSchema:
    """A schema that knows only which columns there are."""
    named = not isinstance(first.columns, pd.RangeIndex)
    columns = expected.columns or expected.names or first.columns
    labels = columns if isinstance(columns, pd.Index) else pd.RangeIndex(len(columns))
    if any(isinstance(name, str) for name in columns):
        labels = pd.Index(columns)
    elif named and len(labels) != first.shape[1]:
        raise InputError(f"The {what} have {first.shape[1]} columns; the model takes {len(labels)}, without names.")
    elif named:
        labels = first.columns
    names = None if isinstance(labels, pd.RangeIndex) else tuple(map(str, labels))
    places = tuple(range(len(labels)))
    if expected.names is not None and len(expected.names) < len(labels):
        places = tuple(map((names or ()).index, expected.names))
    return TableSchema(
        shape=torch.Size([len(places)]),
        dtype=expected.dtype or torch.float64,
        device=expected.device or torch.device("cpu"),
        names=names if expected.names is None else tuple(expected.names),
        template=pd.DataFrame(columns=labels),
        places=places,
    )


def _holds_categories(cells: pd.Series) -> bool:
    if cells.dtype == object:
        return pd.api.types.infer_dtype(cells) not in ("integer", "floating", "mixed-integer-float", "decimal", "empty")
    return cells.dtype.kind not in "fiub"


def _levels(parts: Sequence[pd.Series], known: Sequence[Any] | None) -> tuple[Any, ...]:
    """The levels that the model knows, or else the dtype's, and then any others in an order that no row decides."""
    if known is None:
        known = parts[0].dtype.categories.tolist() if isinstance(parts[0].dtype, pd.CategoricalDtype) else []
    seen = {value for part in parts for value in part.dropna().unique().tolist()}
    return (*known, *sorted(seen.difference(known), key=str))
