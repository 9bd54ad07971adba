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
from nullsight.files.numbers import is_missing, is_word, readings

_ID = re.compile(r"(.*[ .-])?(id|uuid)|index|idx|row|row ?(no|number)|#|no\.?|nr\.?")
_LABEL = re.compile(r"labels?|target")
_MAYBE_LABEL = re.compile(r"y|class\d*|outcome")
# Among words, "none" and "-" are often answers, so fewer spellings mean a blank than among numbers.
_BLANKS = frozenset({"?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"})
# Up to this share of words among numbers are slips; more make it a column of codes, such as 1, 2 and 3+.
_STRAY_SHARE = 0.05


def has_header(frame: pd.DataFrame) -> bool:
    """Whether the columns have names."""
    return not isinstance(frame.columns, pd.RangeIndex)


def locate(frame: pd.DataFrame, wanted: Iterable[str], path: Path, purpose: str) -> list[int]:
    """The position of each wanted column. Without a header, columns are numbered from 0, or back from -1."""
    width, header, positions = frame.shape[1], Names(frame.columns), []
    for name in wanted:
        if has_header(frame):
            matches = header.find(name)
        elif re.fullmatch(r"-?\d+", str(name)) and -width <= int(name) < width:
            matches = [int(name) % width]
        else:
            raise InputError(
                f"{path} has no header, so it has no column {name!r} {purpose}. Add a header row, or give the "
                f"column's number, from 0 to {width - 1}."
            )
        if len(matches) > 1:
            raise InputError(f"{path} has {len(matches)} columns called {name!r}. Rename or remove all but one.")
        if not matches:
            raise InputError(f"{path} has no column {name!r} {purpose}. {suggest(name, frame.columns)}")
        positions += matches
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


def as_values(column: pd.Series, name: str, levels: Sequence[Any], path: Path, *, finite: bool) -> pd.Series:
    """The column as the model's input `name`, whose known categories, if any, are `levels`. A blank is NaN."""
    if len(levels):
        known = Names(levels)
        return _respelled(column, lambda cell: _level(cell, levels, known))
    if column.dtype == "category":
        return column.cat.remove_categories(list(_BLANKS.intersection(column.cat.categories)))
    if column.dtype.kind != "O":
        if finite and column.dtype.kind == "f" and (infinite := column.abs() == np.inf).any():
            raise InputError(
                f"Row {infinite.idxmax()} of {path} has an infinite value in the column {column.name!r}. Mend the "
                "cell, or leave it blank."
            )
        return column
    cells = [cell for cell in column.unique() if not is_missing(cell)]
    if all(map(pd.api.types.is_number, cells)):
        return pd.to_numeric(column, errors="coerce")
    if {str(cell).lower() for cell in cells} <= {"true", "false"}:
        return _respelled(column, lambda cell: np.nan if is_missing(cell) else int(str(cell).lower() == "true"))
    words = column[column.isin(list(filter(is_word, cells)))]
    if 0 < len(words) <= max(1, _STRAY_SHARE * len(column)) and any(map(readings, cells)):
        raise InputError(
            f"Row {words.index[0]} of {path} has {text(words.iloc[0])!r} in the column {column.name!r}, among numbers. "
            "Mend the cell, leave it blank, or leave the column out with --label or --drop."
        )
    # A model whose column is called " job" was fitted on a file read with the spaces after its commas.
    padding = name[: len(name) - len(name.lstrip())]
    return _respelled(
        column,
        lambda cell: (
            np.nan if cell in _BLANKS else padding + cell.lstrip() if padding and isinstance(cell, str) else cell
        ),
    )


def _respelled(column: pd.Series, spell: Callable[[Any], Any]) -> pd.Series:
    codes, cells = pd.factorize(column, use_na_sentinel=False)
    return pd.Series([spell(cell) for cell in cells]).take(codes).set_axis(column.index)


def _level(cell: Any, levels: Sequence[Any], known: Names) -> Any:
    """The model's own spelling of a category: a file has TRUE for True, and 7 for '007'. An unseen one is kept."""
    matches = [levels[position] for position in known.find(text(cell)) if not pd.isna(levels[position])]
    matches = matches or [level for level in levels if _same_number(cell, level)]
    return matches[0] if len(matches) == 1 else np.nan if is_missing(cell) else cell


def _same_number(cell: Any, level: Any) -> bool:
    try:
        return float(cell) == float(level)
    except TypeError, ValueError:
        return False
