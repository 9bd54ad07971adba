"""Choosing the columns of a table that a model takes, and checking their values."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nullsight.errors import InputError, listed, suggest
from nullsight.files.layout import text
from nullsight.files.names import Names, fold
from nullsight.files.numbers import is_missing, readings

_ID = re.compile(r"(.*[ .-])?(id|uuid)|index|idx|row|row ?(no|number)|#|no\.?|nr\.?")
_LABEL = re.compile(r"labels?|target")
_MAYBE_LABEL = re.compile(r"y|class\d*|outcome")


def has_header(frame: pd.DataFrame) -> bool:
    """Whether the columns have names."""
    return not isinstance(frame.columns, pd.RangeIndex)


def locate(frame: pd.DataFrame, wanted: Iterable[str], path: Path, purpose: str) -> list[int]:
    """The position of each wanted column. Without a header, columns are numbered from 0, or back from -1."""
    width, header, positions = frame.shape[1], Names(frame.columns), []
    for name in wanted:
        if has_header(frame):
            found = header.find(name)
        elif re.fullmatch(r"-?\d+", str(name)) and -width <= int(name) < width:
            found = [int(name) % width]
        else:
            raise InputError(
                f"{path} has no header, so it has no column {name!r} {purpose}. Add a header row, or give the "
                f"column's number, from 0 to {width - 1}."
            )
        if len(found) > 1:
            raise InputError(f"{path} has {len(found)} columns called {name!r}. Rename or remove all but one.")
        if not found:
            raise InputError(f"{path} has no column {name!r} {purpose}. {suggest(name, frame.columns)}")
        positions += found
    return positions


def by_position(
    frame: pd.DataFrame, reasons: dict[int, str], takes: Callable[[int], bool], path: Path, *, labelled: bool
) -> dict[int, str]:
    """For a model without names: why each column is left out, given the `reasons` that the user stated.

    Columns are left out only on the evidence of their names or values, and never just to make the count fit.
    """
    ids, labels, maybe_ids, maybe_labels, texts = (dict[int, str]() for _ in range(5))
    for position, (name, column) in enumerate(frame.items()):
        # customerID and PassengerId are names of ids, but "paid" is not.
        words = fold(re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", str(name)))
        wordy = column.dtype.kind not in "fiub" and not any(map(readings, column.head(100)))
        if _ID.fullmatch(words) and not (column.dtype.kind == "f" and (column.dropna() % 1).any()):
            (ids if column.is_unique else maybe_ids)[position] = "an id"
        elif position == 0 and len(column) > 2 and (column.is_unique if wordy else _counts_up(column)):
            maybe_ids[position] = "an id"
        elif not labelled and _LABEL.fullmatch(words):
            labels[position] = "taken for the label"
        elif not labelled and (_MAYBE_LABEL.fullmatch(words) or (wordy and position == frame.shape[1] - 1)):
            maybe_labels[position] = "taken for the label"
        elif wordy:
            texts[position] = "text, which the model does not take"
    sure = ids | labels | reasons
    maybe_labels = maybe_labels if len(maybe_labels) == 1 and not labels else {}
    # While the label is unknown, it could be filling the place of a feature that is held as text.
    texts = texts if labelled or labels or maybe_labels else {}
    for guessed in ({}, maybe_ids, maybe_labels, maybe_ids | maybe_labels, maybe_ids | maybe_labels | texts):
        if takes(frame.shape[1] - len(guessed | sure)):
            return guessed | sure
    rest = [name for position, name in enumerate(frame.columns) if position not in sure]
    width = next((count for count in range(len(rest) + 20, 0, -1) if takes(count)), None)
    besides = f", besides {listed([frame.columns[position] for position in sure])}" if sure else ""
    raise InputError(
        f"{path} has {len(rest)} columns ({listed(rest)}){besides}, but the model "
        f"{'does not take that many' if width is None else f'takes {width}'}, and there are no names to match them "
        "by. Name the label with --label and other extra columns with --drop, or add what is missing."
    )


def _counts_up(column: pd.Series) -> bool:
    return column.dtype.kind in "fiu" and bool((np.diff(column.to_numpy(float, na_value=np.nan)) == 1).all())


def as_numbers(column: pd.Series, path: Path) -> pd.Series:
    """The column as numbers, or an error that names the first cell that is not one."""
    if column.dtype.kind not in "fiub":
        cells = column.astype(object)
        truth = cells.astype(str).str.lower().map({"true": 1.0, "false": 0.0})
        values = pd.to_numeric(cells.where(truth.isna(), truth) if column.dtype.kind == "O" else truth, errors="coerce")
        unread = cells[values.isna()]
        words = unread[~unread.map(is_missing).astype(bool)]
        if len(words):
            # In a column of decimal commas, the cell at fault is the one that is no number in any notation.
            row = next((row for row, cell in words.items() if not readings(cell)), words.index[0])
            raise InputError(
                f"Row {row} of {path} has {text(cells[row])!r} in the column {column.name!r}, where the model takes a "
                "number, written like the others. Mend the cell, leave the column out with --label or --drop, or "
                "audit the pipeline that encodes it."
            )
        column = values.astype(float).astype("category") if column.dtype == "category" else values
    _check_present(column, ~np.isfinite(column.to_numpy(float, na_value=np.nan)), path)
    return column


def _check_present(column: pd.Series, absent: np.ndarray, path: Path) -> None:
    if absent.any():
        raise InputError(
            f"Row {column.index[absent][0]} of {path} has a missing or infinite value in the column {column.name!r} "
            f"({absent.sum()} of its {len(column)} rows do). Fill in as you do for the model, or remove the rows."
        )


def as_levels(column: pd.Series, levels: Sequence[Any], path: Path) -> pd.Series:
    """The column in the model's own spelling of its categories: a file has TRUE for True, and 7 for '007'."""
    codes, values = pd.factorize(column, use_na_sentinel=False)
    known, spelled = Names(levels), np.empty(len(values), dtype=object)
    for code, value in enumerate(values):
        found = [] if pd.isna(value) else known.find(value)
        found = found or [position for position, level in enumerate(levels) if _alike(value, level)]
        if len(found) != 1:
            _check_present(column, (codes == code) & pd.isna(value), path)
            raise InputError(
                f"Row {column.index[codes == code][0]} of {path} has {text(value)!r} in the column {column.name!r}, "
                f"which is not one of the model's categories. {suggest(value, levels)}"
            )
        spelled[code] = levels[found[0]]
    return pd.Series(spelled[codes], index=column.index, name=column.name, dtype=object)


def _alike(value: Any, level: Any) -> bool:
    if pd.isna(level):
        return is_missing(value)
    try:
        return float(value) == float(level)
    except (TypeError, ValueError):
        return False
