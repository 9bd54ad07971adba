"""Tables from CSV, TSV, Excel and Parquet files. Nothing here imports torch."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nullsight import limits
from nullsight.errors import InputError, require
from nullsight.files import numbers
from nullsight.files.delimited import Dialect, ragged, read_delimited
from nullsight.files.layout import SAMPLE_ROWS, Layout, drop_furniture, extent, find_layout, text
from nullsight.files.names import fold


def read_table(path: str | Path, *, names: Sequence[str] | None = None) -> pd.DataFrame:
    """A table, indexed by the row numbers that a spreadsheet shows. Without a header, its columns are a RangeIndex.

    `names` are columns to expect; they help to find the header and the sheet. `.attrs["notes"]` says what was left out.
    """
    path = Path(path)
    limits.check_file(path, limits.DATA_BYTES)
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            frame, notes = _read_parquet(path), list[str]()
        elif magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            frame, notes = _read_workbook(path, names)
        else:
            frame, layout, dialect = read_delimited(path, names)
            if len(over := frame.index[frame.iloc[:, layout.width :].notna().any(axis=1)]):
                raise ragged(path, over[0], extent(frame.loc[over[0]].tolist()), layout.width)
            frame, notes = _finish(path, frame, layout, dialect, names)
    except InputError:
        raise
    except Exception as error:
        # The readers' exceptions for a damaged file share no base class.
        raise InputError(
            f"{path} cannot be read as a table ({type(error).__name__}: {error}). Save it again."
        ) from error
    if frame.empty:
        raise InputError(f"{path} has no rows of data. Check the file.")
    if list(map(str, frame.columns)) == list(map(str, range(frame.shape[1]))):
        frame.columns = pd.RangeIndex(frame.shape[1])
    frame.attrs = {"notes": tuple(notes)}
    return frame


def _read_parquet(path: Path) -> pd.DataFrame:
    metadata = require("pyarrow.parquet", "tables").read_metadata(path)
    limits.check_columns(path, metadata.num_columns)
    limits.check_size(path, 8 * metadata.num_rows * metadata.num_columns, limits.DATA_BYTES)
    frame = pd.read_parquet(path)
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _read_workbook(path: Path, names: Sequence[str] | None) -> tuple[pd.DataFrame, list[str]]:
    require("python_calamine", "tables")
    if zipfile.is_zipfile(path):
        _check_sheets(path)
    sheets = pd.read_excel(
        path, sheet_name=None, header=None, dtype=object, engine="calamine", keep_default_na=False, na_values=[""]
    )
    sheets = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    if not sheets:
        raise InputError(f"{path} has no filled sheet. Check the file.")
    wanted = set(map(fold, names or ()))

    def merit(name: str) -> tuple[int, int]:
        return len(wanted.intersection(map(fold, sheets[name].head(20).to_numpy().ravel()))), sheets[name].count().sum()

    chosen = max(sheets, key=merit)
    sheet = sheets.pop(chosen).dropna(axis=1, how="all")
    limits.check_columns(path, sheet.shape[1])
    sheet = sheet.set_axis(range(sheet.shape[1]), axis=1).set_axis(pd.RangeIndex(1, len(sheet) + 1))
    layout = find_layout(sheet.head(SAMPLE_ROWS).to_numpy().tolist(), names)
    frame, notes = _finish(path, sheet.iloc[layout.start :], layout, Dialect(), names)
    if sheets:
        notes.insert(0, f"The sheet {chosen!r} was read, and not {', '.join(map(repr, sheets))}.")
    return frame, notes


def _check_sheets(path: Path) -> None:
    """A sheet is loaded as a full rectangle, so one far-off cell in a small file can ask for gigabytes."""
    members = limits.check_archive(path, limits.DATA_BYTES)
    with zipfile.ZipFile(path) as archive:
        for member in (name for name in members if name.startswith("xl/worksheets/")):
            with archive.open(member) as file:
                corner = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', file.read(4096))
            if corner:
                columns = sum((letter - ord("@")) * 26**place for place, letter in enumerate(corner[1][::-1]))
                limits.check_columns(path, columns)
                limits.check_size(path, 8 * columns * int(corner[2]), limits.DATA_BYTES)


def _finish(
    path: Path, frame: pd.DataFrame, layout: Layout, dialect: Dialect, names: Sequence[str] | None
) -> tuple[pd.DataFrame, list[str]]:
    for column in frame.columns[[dtype.kind == "O" for dtype in frame.dtypes]]:
        frame[column] = _strip(frame[column])
    frame, notes = drop_furniture(frame, layout.header)
    notes = [*layout.notes, *notes]
    header = dict(enumerate(layout.header or ()))
    kept = [column for column in frame.columns if header.get(column) or frame[column].notna().any()]
    if kept and not header:
        # Positions are all that such a file has, so an empty column inside it keeps its place.
        kept = list(range(kept[0], kept[-1] + 1))
    # Each trip through pandas' to_csv and read_csv adds one more of these.
    while header and len(kept) > 1 and re.fullmatch(r"(Unnamed: 0(\.\d+)?)?", header.get(kept[0], "")):
        if header.get(kept[0]) in (names or ()) or not frame[kept[0]].is_unique:
            break
        notes.append(f"Column {kept.pop(0) + 1} was left out: it has no name, and labels the rows.")
    labels = [header.get(column) or f"Unnamed: {column}" for column in kept] if header else range(len(kept))
    frame = frame[kept].set_axis(labels, axis=1)
    _parse_numbers(path, frame, dialect)
    return frame, notes


def _strip(column: pd.Series) -> pd.Series:
    if column.dtype == object:
        return column.map(lambda cell: (cell.strip() or np.nan) if isinstance(cell, str) else cell).astype(object)
    return column.str.strip().replace("", np.nan)


def _parse_numbers(path: Path, frame: pd.DataFrame, dialect: Dialect) -> None:
    """Turn each column that holds only numbers and missing values into floats, in place."""
    pending: dict[int, tuple[pd.Series, set[str]]] = {}
    for position in np.flatnonzero([dtype.kind == "O" for dtype in frame.dtypes]).tolist():
        column = frame.iloc[:, position].dropna()
        if not all(numbers.is_missing(cell) or numbers.readings(cell) for cell in column.head(20)):
            continue
        written = column.map(type).eq(str) if column.dtype == object else column.notna()
        if not all(map(pd.api.types.is_number, column[~written])):
            continue
        cells = column[written].astype("string")
        cells = numbers.tidy(cells[~cells.str.lower().isin(numbers.MISSING)])
        if marks := {mark for mark, fit in numbers.fits(cells).items() if fit.all()}:
            pending[position] = cells, marks
    shown = {mark for _, marks in pending.values() if len(marks) == 1 for mark in marks}
    if dialect.decimal and any((values % 1 > 0).any() for _, values in frame.select_dtypes(float).items()):
        shown.add(dialect.decimal)
    for position, (cells, marks) in pending.items():
        mark = min(marks) if len(marks) == 1 else _settle(path, frame.columns[position], cells, shown, dialect)
        column = frame.iloc[:, position]
        values = column.map(lambda cell: np.nan if isinstance(cell, str) else cell).astype(float)
        values[cells.index] = numbers.parse(cells, mark)
        frame.isetitem(position, values)


def _settle(path: Path, name: Any, cells: pd.Series, shown: set[str], dialect: Dialect) -> str:
    """The decimal mark of a column, such as one of 1.234 and 5.678, that reads either way."""
    marked = cells[cells.str.contains("[.,]")]
    if marked.empty or len(shown) == 1:
        return min(shown or ".")
    sign = "," if "," in marked.iloc[0] else "."
    if not shown and (sign == ",") == (dialect.delimiter == ";"):
        return sign
    raise InputError(
        f"Row {marked.index[0]} of {path} has {marked.iloc[0]} in the column {text(name)!r}, and nothing in the file "
        f"shows whether {sign!r} marks decimals or thousands. Save the numbers without thousands separators, with "
        "commas between columns and points for decimals."
    )
