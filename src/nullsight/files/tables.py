"""Tables from CSV, TSV, Excel and Parquet files. Nothing here imports torch."""

import re
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from nullsight import limits
from nullsight.errors import Caution, InputError, require
from nullsight.files.delimited import read_delimited
from nullsight.files.layout import SAMPLE_ROWS, Layout, drop_non_data_rows, ends_in_totals, find_layout, text
from nullsight.files.names import Names, fold
from nullsight.files.numbers import is_missing, is_word, readings


def read_table(
    path: str | Path, *, names: Sequence[str] | None = None, texts: Collection[str] = (), most: int | None = None
) -> pd.DataFrame:
    """A table, indexed by the row numbers that a spreadsheet shows. Without a header, its columns are a RangeIndex.

    `names` are columns to expect; they help to find the header and the sheet. The columns in `texts` are not read as
    numbers. Of a text file with over `most` rows, that many are drawn, the same ones each time. `.attrs["notes"]` says
    what was left out.
    """
    path = Path(path)
    limits.check_file(path, limits.DATA_BYTES)
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            frame, notes = _read_parquet(path), list[str]()
        elif magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            frame, notes = _finish(path, *_read_workbook(path, names), names, texts)
        else:
            frame, notes = _finish(path, *read_delimited(path, names, texts, most), names, texts)
    except InputError:
        raise
    except Exception as error:
        # The readers' exceptions for a damaged file share no base class.
        raise InputError(
            f"{path} cannot be read as a table ({type(error).__name__}: {error}). Save it again."
        ) from error
    if frame.empty:
        raise InputError(f"{path} has no rows of data. Check the file.")
    if ends_in_totals(frame):
        notes.append(Caution(f"Row {frame.index[-1]} was left out: its numbers are the totals of their columns."))
        frame = frame.iloc[:-1]
    for position, (_, column) in enumerate(frame.items()):
        # A blank row or a footer makes floats of whole numbers. Parquet states its own types.
        if magic != b"PAR1" and column.dtype == float and ((column == column.round()) & (column.abs() < 2**53)).all():
            frame.isetitem(position, column.astype(np.int64))
    if list(map(str, frame.columns)) == list(map(str, range(frame.shape[1]))):
        frame.columns = pd.RangeIndex(frame.shape[1])
    frame.attrs = {"notes": tuple(notes)}
    return frame


def _read_parquet(path: Path) -> pd.DataFrame:
    metadata = require("pyarrow.parquet").read_metadata(path)
    limits.check_columns(path, metadata.num_columns)
    limits.check_size(path, 8 * metadata.num_rows * metadata.num_columns, limits.DATA_BYTES)
    frame = pd.read_parquet(path)
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _read_workbook(path: Path, names: Sequence[str] | None) -> tuple[pd.DataFrame, Layout]:
    require("python_calamine")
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
    if sheets:
        layout.notes.insert(0, f"The sheet {chosen!r} was read, and not {', '.join(map(repr, sheets))}.")
    return sheet.iloc[layout.start :], layout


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
    path: Path, frame: pd.DataFrame, layout: Layout, names: Sequence[str] | None, texts: Collection[str]
) -> tuple[pd.DataFrame, list[str]]:
    for column in frame.columns[[dtype.kind == "O" for dtype in frame.dtypes]]:
        frame[column] = _strip(frame[column])
    frame, notes = drop_non_data_rows(frame, layout)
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
    _parse_numbers(path, frame, layout, {position for name in texts for position in Names(labels).find(name)})
    return frame, notes


def _strip(column: pd.Series) -> pd.Series:
    if column.dtype == object:
        return column.map(lambda cell: (cell.strip() or np.nan) if isinstance(cell, str) else cell).astype(object)
    return column.str.strip().replace("", np.nan)


def _parse_numbers(path: Path, frame: pd.DataFrame, layout: Layout, texts: Collection[int]) -> None:
    """Turn each column that holds only numbers and missing values into floats, in place."""
    pending: dict[int, pd.DataFrame] = {}
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind != "O" or position in texts or any(map(is_word, column.head(20))):
            continue
        cells = [cell for cell in column.unique() if not is_missing(cell)]
        # A column for each decimal mark under which every cell is a number.
        values = pd.DataFrame(map(readings, cells), pd.Index(cells, dtype=object), [".", ","], float).dropna(axis=1)
        if values.shape[1]:
            pending[position] = values
    shown = {values.columns[0] for values in pending.values() if values.shape[1] == 1}
    if layout.decimal and any((column % 1 > 0).any() for _, column in frame.select_dtypes(float).items()):
        shown.add(layout.decimal)
    for position, values in pending.items():
        column, mark = frame.iloc[:, position], values.columns[0]
        # Cells such as 1.234 read either way, and go by the rest of the file.
        if len(unclear := values.index[values.iloc[:, 0] != values.iloc[:, -1]]):
            mark = min(shown) if len(shown) == 1 else "," if "," in unclear[0] else "."
            if len(shown) > 1 or not (shown or (mark == ",") == (layout.delimiter == ";")):
                raise InputError(
                    f"Row {(column == unclear[0]).idxmax()} of {path} has {unclear[0]} in the column "
                    f"{text(column.name)!r}, and nothing in the file shows whether {mark!r} marks decimals or "
                    "thousands. Save the numbers without thousands separators, with commas between columns and points "
                    "for decimals."
                )
        frame.isetitem(position, column.map(values[mark]).astype(float))
