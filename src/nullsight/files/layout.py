"""Finding the table in a sheet or a text file: below its titles, with or without a header, above its footer."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from nullsight.files.names import fold
from nullsight.files.numbers import is_missing, is_word, readings

Row = Sequence[Any]

# The layout is read from this many rows at the top of a file.
SAMPLE_ROWS = 200
# Rows such as 1, 2, 3 add up by chance, so a row of totals must stand for at least this many additions.
_LEAST_TERMS = 4
_SUMMARY = re.compile(r"(grand |sub)?totals?|sum|summe|gesamt|mean|average", re.IGNORECASE)


@dataclass
class Layout:
    """What has been found out about a file. `start` counts the rows above the data; `width` ends at the last name.

    `decimal` is the mark that a text file's numbers were parsed with, if any. `short` lists its rows that end early.
    """

    header: tuple[str, ...] | None
    start: int
    width: int
    notes: list[str]
    delimiter: str | None = None
    decimal: str | None = None
    short: list[int] = field(default_factory=list)


def text(cell: Any) -> str:
    """A cell as its user sees it."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if pd.isna(cell) else str(cell).strip()


def extent(row: Row) -> int:
    """How far a row runs, to its last filled cell."""
    return next((len(row) - back for back, cell in enumerate(reversed(row)) if text(cell)), 0)


def _is_comment(row: Row) -> bool:
    return bool(row) and text(row[0]).startswith("#") and not any(map(readings, row[1:]))


def _is_data(row: Row, numeric: Sequence[int], *, stray: bool = False) -> bool:
    """Whether a row has numbers in the `numeric` columns, and no words there or, with `stray`, no more words."""
    cells = [row[column] for column in numeric if column < len(row)]
    values, words = [text(cell) for cell in cells if readings(cell)], sum(map(is_word, cells))
    if not (words and stray):
        return bool(values) and not words
    # Numbers that name columns, such as years or wavelengths, stand together and rise from left to right.
    rising = len(values) > 1 and (pd.to_numeric(pd.Series(values), errors="coerce").diff()[1:] > 0).all()
    return len(values) >= words and not (rising and not any(map(is_word, cells[1:-1])))


def _list_rows(rows: Sequence[int]) -> str:
    """'Row 3 was', or 'Rows 3, 4 were'."""
    more = f" and {len(rows) - 5} more" if len(rows) > 5 else ""
    return f"Row {rows[0]} was" if len(rows) == 1 else f"Rows {', '.join(map(str, rows[:5]))}{more} were"


def find_layout(rows: Sequence[Row], names: Sequence[str] | None) -> Layout:
    """Read the layout from a file's first rows, of which one at least is filled. `names` are the expected columns."""
    filled = [index for index, row in enumerate(rows) if extent(row)]
    # Later rows show what data looks like, since titles and the header come first.
    later = [rows[index] for index in filled[len(filled) // 2 :]][:30]
    usual = max(Counter(map(extent, later)).items(), key=lambda pair: pair[::-1])[0]
    votes: Counter[int] = Counter()
    for row in later:
        votes.update({column: -1 if is_word(cell) else int(not is_missing(cell)) for column, cell in enumerate(row)})
    numeric = sorted(column for column, count in votes.items() if count > 0)

    first = next(
        (index for index in filled if 2 * extent(rows[index]) > usual and _is_data(rows[index], numeric)), None
    )
    while first and extent(rows[first - 1]) == usual and _is_data(rows[first - 1], numeric, stray=True):
        first -= 1
    above = [index for index in filled if first is None or index < first]
    wanted = set(map(fold, names or ()))
    named = [i for i in filled[:20] if 2 * len(wanted & {fold(text(cell)) for cell in rows[i]}) > len(wanted) > 0]
    wide = [i for i in above if extent(rows[i]) >= min(usual, max(2, usual - 1))]
    if named:
        top: int | None = named[0]
    elif first is None:
        # Without numbers to go by, a header is a row whose values do not come again.
        first = (wide or filled)[0]
        recurs = any(
            text(a) == text(b) != "" for row in rows[first + 1 :] for a, b in zip(rows[first], row, strict=False)
        )
        top = None if recurs else first
    else:
        # Of a title, a row of groups, the names and a row of units, the names vary the most.
        top = max(wide, key=lambda i: (len(set(map(text, rows[i])) - {""}), not _is_comment(rows[i])), default=None)
        if top is None and _counts_columns(rows[first]):
            top = first
    layout = _describe(rows, filled, top, first or 0, later)
    # A second line of the header has no numbers over the columns of numbers, but words, or dashes for "no unit".
    below = rows[layout.start] if layout.header and layout.start < len(rows) else ()
    words = [text(below[column]) for column in numeric if column < len(below) and is_word(below[column])]
    units = (
        (bool(words) and len(numeric) > 1)
        or any(word[0] in "[(" for word in words)
        or set(map(text, below)) - {""} == {"-"}
    )
    if units and not any(map(readings, below)):
        layout.start += 1
        layout.notes.append(f"Row {layout.start} was left out, as units or a second line of the header.")
    return layout


def _counts_columns(row: Row) -> bool:
    """Whether this is the header that pandas writes for columns without names, or a run of years or positions."""
    cells = [text(cell) for cell in row[not text(row[0]) : extent(row)]]
    start = int(cells[0]) if cells and cells[0].isdecimal() else 0
    counting = cells == [str(start + column) for column in range(len(cells))]
    # A short run of small numbers could be data.
    return counting and len(cells) >= (2 if start == 0 else 3 if start >= 1000 else 8)


def _describe(rows: Sequence[Row], filled: Sequence[int], top: int | None, first: int, later: Sequence[Row]) -> Layout:
    notes = []
    if titles := [index + 1 for index in filled if index < (first if top is None else top)]:
        notes.append(f"{_list_rows(titles)} left out, as text above the table.")
    if top is None:
        return Layout(None, first, Counter(map(len, later)).most_common(1)[0][0], notes)
    header = [text(cell) for cell in rows[top][: extent(rows[top])]]
    # numpy.savetxt writes its header as a comment.
    header[0] = header[0].removeprefix("# ")
    if any(map(readings, header)):
        notes.append(f"Row {top + 1} was taken for the header, though it holds numbers.")
    return Layout(tuple(header), top + 1, len(header), notes)


def drop_non_data_rows(frame: pd.DataFrame, layout: Layout) -> tuple[pd.DataFrame, list[str]]:
    """Remove the rows that are not data, and say which they were. The index holds row numbers."""
    header, counts = layout.header, frame.count(axis=1)
    dropped = {"blank": frame.index[counts == 0].tolist()}
    filled = frame.index[counts > 0]
    used = [name for name, column in frame.items() if column.notna().any()]
    if len(used) > 1 and frame[used[0]].dtype.kind == "O":
        lead = frame[used[0]].astype("string").fillna("")
        suspects = filled[lead[filled].str.startswith("#")]
        dropped["comments"] = [
            row for row in suspects if 2 * counts[row] <= len(used) and _is_comment(frame.loc[row].tolist())
        ]
        suspects = filled[lead[filled] == header[used[0]]] if header and used[0] < len(header) else filled[:0]
        dropped["the header again"] = [
            row for row in suspects if tuple(map(text, frame.loc[row]))[: len(header or ())] == header
        ]
        dropped["a footer"] = []
        for row in filled[::-1]:
            summary = _SUMMARY.fullmatch(lead[row].rstrip(":")) and (lead == lead[row]).sum() == 1
            remark = counts[row] == 1 and is_word(lead[row])
            if not (summary or remark):
                break
            if row not in dropped["comments"]:
                dropped["a footer"].insert(0, row)
    # Read as rows with blanks, a remark or a line that was cut off would be audited as a person.
    dropped["too few values"] = (
        frame.index.intersection(layout.short).difference(list(chain(*dropped.values()))).tolist()
    )
    notes = [f"{_list_rows(rows)} left out: {reason}." for reason, rows in dropped.items() if rows]
    return frame.drop(index=[row for rows in dropped.values() for row in rows]) if notes else frame, notes


def ends_in_totals(frame: pd.DataFrame) -> bool:
    """Whether each number in the last row is the total of its column, in too many places for that to be chance."""
    terms = 0
    for _, column in frame.select_dtypes("number").items():
        values = column.to_numpy(float, na_value=np.nan)
        above = np.nan_to_num(values[:-1])
        if not np.isnan(values[-1]):
            # A spreadsheet saves its totals as rounded as it shows them.
            if not np.isclose(values[-1], above.sum(), rtol=1e-3, atol=1e-6 * np.abs(above).sum()):
                return False
            terms += max(int(np.count_nonzero(above)) - 1, 0)
    return terms >= _LEAST_TERMS
