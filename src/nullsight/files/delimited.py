"""CSV and its relatives, as a grid of cells."""

import csv
import io
import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd

from nullsight import limits
from nullsight.errors import InputError
from nullsight.files.layout import SAMPLE_ROWS, Layout, extent, find_layout
from nullsight.files.numbers import marks_shown

# A comma is also a decimal mark and a space is also padding, so they separate columns only if nothing else does.
_DELIMITERS = "\t;|, "
_SAMPLE_BYTES = 2**20
# With a decimal mark that never occurs, pandas parses whole numbers only.
_NO_MARK = "\x01"


@dataclass(frozen=True)
class Dialect:
    """`decimal` is the mark that numbers were parsed with, if any. A workbook has neither."""

    delimiter: str | None = None
    decimal: str | None = None


def read_delimited(path: Path, names: Sequence[str] | None) -> tuple[pd.DataFrame, Layout, Dialect]:
    """The cells below the header, indexed by row number; the layout; and the dialect.

    Numbers are parsed here only where the first rows settle the decimal mark. The rest stay text.
    """
    with path.open("rb") as file:
        # This reads byte-order marks; nothing in it is particular to JSON.
        encoding = json.detect_encoding(file.read(4))
    try:
        return _read(path, encoding, names)
    except UnicodeError as error:
        with path.open(encoding=encoding, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise InputError(
            f"Line {line} of {path} is not UTF-8 text, and its encoding cannot be told for sure. Save it as "
            "'CSV UTF-8' or xlsx. (nullsight reads CSV, TSV, xlsx, Parquet, npy, npz and folders of images.)"
        ) from error
    except (csv.Error, pd.errors.ParserError) as error:
        raise InputError(
            f"{path} is not a regular table: {str(error).strip()}. Mend its quotes or that row."
        ) from error


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _read(path: Path, encoding: str, names: Sequence[str] | None) -> tuple[pd.DataFrame, Layout, Dialect]:
    with path.open(encoding=encoding) as file:
        head = file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES)
    lines = list(islice(io.StringIO(head), SAMPLE_ROWS))
    delimiter = _find_delimiter(lines)
    rows = list(_split(lines, delimiter))
    if not any(map(extent, rows)):
        raise InputError(f"{path} has no table in its first {SAMPLE_ROWS} lines. Check the file.")
    limits.check_columns(path, max(map(extent, rows)))
    layout = find_layout(rows, names)
    shown = marks_shown({cell for row in rows[layout.start :][:30] for cell in row})
    if not shown and delimiter != ";":
        shown = {"."}
    decimal = shown.pop() if len(shown) == 1 else None
    with (
        path.open(encoding=encoding) as file,
        warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning),
    ):
        for _ in islice(_split(file, delimiter), layout.start):
            pass
        try:
            frame = pd.read_csv(
                file,
                sep=delimiter,
                header=None,
                # One spare column takes a stray delimiter at the end of a later row.
                names=range(max(layout.width, *map(len, rows)) + 1),
                skip_blank_lines=False,
                skipinitialspace=True,
                # "NA" and "None" can be categories, so only an empty cell is missing as yet.
                keep_default_na=False,
                na_values=[""],
                decimal=decimal or _NO_MARK,
            )
        except pd.errors.ParserError:
            _check_lengths(path, encoding, delimiter, layout, ())
            raise
    frame.index += layout.start + 1
    # pandas fills a short row from the left, so a value that was left out would shift the others unseen.
    short = frame[layout.width - 1].isna() & (frame.notna().sum(axis=1) > max(1, layout.width // 2))
    if short.any() and frame[layout.width - 1].notna().any():
        _check_lengths(path, encoding, delimiter, layout, frame.index[short])
    return frame, layout, Dialect(delimiter, decimal)


def _find_delimiter(lines: Sequence[str]) -> str:
    later = [line for line in lines if line.strip()]
    later = later[len(later) // 2 :]
    for delimiter in _DELIMITERS:
        # No field is longer than a line, but a wrong delimiter can make one longer than the csv module allows.
        counts = Counter(len(row) > 1 for row in _split((line[:50_000] for line in later), delimiter))
        if counts[True] > counts[False]:
            return delimiter
    return ","


def _check_lengths(path: Path, encoding: str, delimiter: str, layout: Layout, short: Iterable[int]) -> None:
    suspects = set(short)
    with path.open(encoding=encoding) as file:
        for number, row in islice(enumerate(_split(file, delimiter), 1), layout.start, None):
            if extent(row) > layout.width or (number in suspects and len(row) < layout.width):
                raise ragged(path, number, extent(row), layout.width)


def ragged(path: Path, row: int, count: int, width: int) -> InputError:
    """The error for a row whose values cannot be assigned to columns."""
    return InputError(
        f"Row {row} of {path} has {count} values, but the table has {width} columns, so it is unclear which is which. "
        "Give every row one value per column, name every column, and quote values that hold the delimiter."
    )
