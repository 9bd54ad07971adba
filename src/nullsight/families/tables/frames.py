"""Tables of any library as pandas ones, and back."""

import sys
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from nullsight.core.inputs import is_frame, is_sparse
from nullsight.errors import InputError
from nullsight.limits import DATA_BYTES


def library_of(table: Any) -> str:
    """`pandas`, `sparse`, `numpy`, or the name of the library that a DataFrame belongs to."""
    if isinstance(table, pd.DataFrame):
        return "pandas"
    if is_frame(table):
        return type(table).__module__.partition(".")[0]
    return "sparse" if is_sparse(table) else "numpy"


def as_frame(table: Any, what: str) -> pd.DataFrame:
    """Columns that had no names are numbered by a RangeIndex."""
    if isinstance(table, pd.DataFrame):
        return table
    if is_frame(table):
        import narwhals

        frame = narwhals.from_native(table).lazy().collect()
        return pd.DataFrame({name: _as_series(frame[name]) for name in frame.columns})
    if is_sparse(table):
        if 8 * table.shape[0] * table.shape[1] > DATA_BYTES:
            raise InputError(f"The {what} are a sparse matrix of shape {table.shape}, too large to fill in. Sample it.")
        table = table.toarray()
    if isinstance(table, str | dict | None) or (isinstance(table, tuple) and any(map(is_frame, table))):
        raise InputError(f"The {what} are a {type(table).__name__}; expected one table, without its labels.")
    array = table.detach().cpu().numpy() if isinstance(table, Tensor) else np.asarray(table)
    if array.ndim != 2:
        raise InputError(
            f"The {what} have shape {array.shape}; expected a table with rows first. For one row, pass a table of one."
        )
    return pd.DataFrame(array).infer_objects()


def take_rows(table: Any, rows: np.ndarray) -> Any:
    """Some rows of a table, in its own library and exactly as it stores them."""
    if isinstance(table, pd.DataFrame):
        return table.iloc[rows].copy()
    if is_frame(table):
        import narwhals

        return narwhals.from_native(table).lazy().collect()[rows].to_native()
    return table.tocsr()[rows] if is_sparse(table) else np.asarray(table)[rows]


def rows_with_stored_zeros(table: Any) -> np.ndarray:
    """The rows in which a sparse matrix stores a zero, which a model may tell from an entry that is left out."""
    if not is_sparse(table):
        return np.zeros(0, int)
    entries = table.tocoo()
    return np.unique(entries.row[entries.data == 0])


def _as_series(column: Any) -> pd.Series:
    values = column.to_numpy()
    return pd.Series(values, dtype=object if values.dtype.kind in "OUT" else None)


def in_library(frame: pd.DataFrame, library: str, like: Any = None) -> Any:
    """`frame` as a table of that library. Columns keep the dtypes that they have in `like`, where they can."""
    if library == "pandas":
        return frame
    if library == "numpy":
        # Among floats a whole number would become one, which CatBoost refuses as a category.
        return frame.to_numpy(object if getattr(like, "dtype", None) == np.dtype(object) else None)
    if library == "sparse":
        from scipy.sparse import csr_matrix

        return csr_matrix(frame.to_numpy())
    import narwhals

    dtypes = {} if like is None else narwhals.from_native(like).collect_schema()
    columns = {}
    for name, values in frame.items():
        complete = values.dtype.kind in "fiub" and not values.hasnans
        cells = values.to_numpy() if complete else values.astype(object).where(values.notna(), None).tolist()
        column = narwhals.new_series(str(name), cells, backend=sys.modules[library])
        fraction = values.dtype.kind == "f" and (values.dropna() % 1).any()
        if name in dtypes and column.dtype != dtypes[str(name)] and (dtypes[str(name)].is_float() or not fraction):
            column = column.cast(dtypes[str(name)])
        columns[str(name)] = column
    table = narwhals.from_dict(columns)
    # Arrow has several spellings of one dtype.
    exact = library == "pyarrow" and table.schema == dtypes
    return table.to_native().cast(like.schema) if exact else table.to_native()
