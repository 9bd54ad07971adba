"""Reading what a vendor hands over in place of a model: rows, their outputs and their attributions."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from nullsight.errors import InputError
from nullsight.files import columns
from nullsight.files.tables import read_table


def read_headed(path: Path, left_out: Sequence[str]) -> pd.DataFrame:
    """A table with a header, without these columns. Numbers and blanks are read as they are for a model."""
    frame = read_table(path)
    if not columns.has_header(frame):
        raise InputError(f"{path} has no header, and the files are matched by their columns' names. Add one.")
    notes, dropped = frame.attrs["notes"], columns.locate(frame, left_out, path, "to leave out")
    frame = frame.drop(columns=frame.columns[dropped]).reset_index(drop=True)
    frame.attrs["notes"] = notes
    return frame


def read_vendor_files(
    data: Path, outputs: str, attributions: Path, left_out: Sequence[str]
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame, list[str]]:
    """The three tables, in the order of their files, and notes. `outputs` names a file, or a column of `data`.

    A column that is `left_out` of the rows, such as an id, must be the same wherever another file has it too.
    """
    rows, claimed = read_headed(data, ()), read_headed(attributions, ())
    notes = [*rows.attrs["notes"], *claimed.attrs["notes"]]
    if Path(outputs).is_file():
        scores = read_table(Path(outputs)).reset_index(drop=True)
    else:
        scores = rows.iloc[:, columns.locate(rows, [outputs], data, "of outputs")]
        rows = rows.drop(columns=scores.columns)
    keys = list(rows.columns[columns.locate(rows, left_out, data, "to leave out")])
    for table, path in ((scores, outputs), (claimed, attributions)):
        for key in keys:
            if key in table and not table[key].equals(rows[key]):
                raise InputError(
                    f"The column {key!r} of {path} is not that of {data}. Put their rows in the same order."
                )
    rows, scores, claimed = (table.drop(columns=keys, errors="ignore") for table in (rows, scores, claimed))
    return rows, scores, claimed, notes
