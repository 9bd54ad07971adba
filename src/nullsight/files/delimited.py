"""CSV and its relatives, as a grid of cells."""

import csv
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd

from nullsight import limits
from nullsight.errors import InputError
from nullsight.files.layout import SAMPLE_ROWS, Layout, extent, find_layout
from nullsight.files.names import Names
from nullsight.files.numbers import readings

# In order of preference. One accent is too little to tell Windows-1252 from the other code pages, so they are left out.
_ENCODINGS = ("utf_8", "utf_16", "cp1252")
# A comma is also a decimal mark and a space is also padding, so they separate columns only if nothing else does.
_DELIMITERS = "\t;|, "
# Files are read in blocks, so that a sample of a long file takes little memory.
_BLOCK_BYTES = 2**20
_BLOCK_CELLS = 2**18
# With a decimal mark that never occurs, pandas parses whole numbers only.
_NO_MARK = "\x01"
# A sample leaves out the last rows, since a row of totals cannot be recognised without all the others.
_FOOT_ROWS = 10


def read_delimited(
    path: Path, names: Sequence[str] | None, texts: Collection[str], most: int | None
) -> tuple[pd.DataFrame, Layout]:
    """The cells below the header, indexed by row number, and the layout. See `read_table` for the options.

    Numbers are parsed here only where the first rows settle the decimal mark. The rest stay text.
    """
    encoding = _find_encoding(path)
    with path.open(encoding=encoding) as file:
        lines = (file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES)).split("\n")[:SAMPLE_ROWS]
    # Sentences are full of spaces, so only the header can show that they are the file's one column.
    alone = any(Names([lines[0].strip('"')]).find(name) for name in texts)
    delimiter = "," if alone else _find_delimiter(lines)
    rows = list(_split(lines, delimiter))
    if not any(map(extent, rows)):
        raise InputError(f"{path} has no table in its first {SAMPLE_ROWS} lines. Check the file.")
    limits.check_columns(path, max(map(extent, rows)))
    layout = find_layout(rows, names)
    cells = {cell for row in rows[layout.start :][:30] for cell in row}
    shown = {mark for marks in map(readings, cells) if len(marks) == 1 for mark in marks}
    layout.delimiter = delimiter
    layout.decimal = min(shown) if len(shown) == 1 else None if shown or delimiter == ";" else "."

    with path.open(encoding=encoding) as file:
        count, longest = _measure(path, _split(file, delimiter), layout)
    kept = np.ones(count, dtype=bool)
    if most is not None and count > most + _FOOT_ROWS:
        kept[:] = False
        kept[np.random.default_rng(0).choice(count - _FOOT_ROWS, most, replace=False)] = True
        layout.notes.append(f"A random {most:,} of the file's {count:,} rows were read.")
    header = Names(layout.header or ())
    with path.open(encoding=encoding) as file, warnings.catch_warnings(action="ignore"):
        for _ in islice(_split(file, delimiter), layout.start):
            pass
        blocks = pd.read_csv(
            file,
            sep=delimiter,
            header=None,
            names=range(longest),
            dtype={position: str for name in texts for position in header.find(name)},
            skip_blank_lines=False,
            skipinitialspace=True,
            # "NA" and "?" can be a model's categories, so only an empty cell is missing as yet.
            keep_default_na=False,
            na_values=[""],
            decimal=layout.decimal or _NO_MARK,
            chunksize=_BLOCK_CELLS // longest,
        )
        frame = pd.concat(block.iloc[kept[block.index], : layout.width] for block in blocks)
    return frame.set_axis(frame.index + layout.start + 1), layout


def _find_encoding(path: Path) -> str:
    with path.open("rb") as file:
        # Only a block that is not plain ASCII tells encodings apart, and it must not end inside a character.
        while (block := file.read(_BLOCK_BYTES)) and block.isascii():
            pass
        while not block[-1:].isascii() and len(block) < _BLOCK_BYTES + 1024 and (pair := file.read(2)):
            block += pair
    # Tables are not prose, so no reading is turned down for looking messy.
    matches = charset_normalizer.from_bytes(block, cp_isolation=list(_ENCODINGS), threshold=np.inf)
    if not matches:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as 'CSV UTF-8' or xlsx. (nullsight reads "
            "CSV, TSV, xlsx, Parquet, npy, npz and folders of images.)"
        )
    return min((match.encoding for match in matches), key=_ENCODINGS.index).replace("utf_8", "utf_8_sig")


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _find_delimiter(lines: Sequence[str]) -> str:
    # No field is longer than a line, but a wrong delimiter can make one longer than the csv module allows.
    filled = [line[:50_000] for line in lines if line.strip()]
    for delimiter in _DELIMITERS:
        parted = [len(row) > 1 for row in _split(filled[len(filled) // 2 :], delimiter)]
        if 2 * sum(parted) > len(parted):
            return delimiter
    return ","


def _measure(path: Path, rows: Iterable[list[str]], layout: Layout) -> tuple[int, int]:
    """How many rows are below the header, and the most cells in one, counting empty ones.

    A row that is too long or a little short is refused, since pandas would shift its values unseen.
    """
    number, width, longest = layout.start, layout.width, layout.width
    for number, row in islice(enumerate(rows, 1), layout.start, None):
        if len(row) == width:
            continue
        longest = max(longest, len(row))
        if len(row) < width:
            layout.short.append(number)
        if extent(row) > (width if len(row) > width else max(1, width // 2)):
            raise InputError(
                f"Row {number} of {path} has {extent(row)} values, but the table has {width} columns, so it is unclear "
                "which is which. Give every row one value per column, name every column, and quote values that hold "
                "the delimiter."
            )
    limits.check_columns(path, longest)
    return number - layout.start, longest
