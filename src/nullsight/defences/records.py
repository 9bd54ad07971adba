"""Rows as a service gets them: records with nulls, and with categories that nobody has seen."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import narwhals
import numpy as np
import torch
from torch import Tensor

from nullsight.core.inputs import is_frame
from nullsight.core.models.model import Model
from nullsight.core.models.opening import open_model
from nullsight.core.schema import Schema
from nullsight.errors import InputError
from nullsight.request import ResolvedAudit

# They sort after the real categories, which therefore keep their codes.
_UNSEEN_TEXT, _UNSEEN_NUMBER = "\uffffunseen", 99_999_999


def ready_for_anything(setup: ResolvedAudit) -> Model:
    """The model, opened again with a category that stands for all unseen ones, and with blanks, if it takes those."""
    model, (given, reference), schema = setup.model, setup.given, setup.model.schema
    if not hasattr(schema, "frame"):
        return model
    row = schema.frame(setup.x[:1])
    labels = [row.columns[place] for place in schema.places]  # type: ignore[attr-defined]
    unseen, blank = row.copy(), row.copy()
    for column, label in enumerate(labels):
        blank[label] = blank[label].shift()
        if (levels := schema.levels.get(column)) and not isinstance(levels[0], bool):
            unseen[label] = [_UNSEEN_TEXT if isinstance(levels[0], str) else _UNSEEN_NUMBER]
            unseen[label] = unseen[label].astype("category" if row[label].dtype == "category" else object)
    odd = {"blank row": blank, "unseen categories": unseen} if schema.levels else {"blank row": blank}
    for names in (odd, list(odd)[1:], ["blank row"]):
        with suppress(InputError), open_model(given, reference, {name: odd[name] for name in names}) as (wider, _):
            same = all(wider.schema.levels.get(column, ())[: len(own)] == own for column, own in schema.levels.items())
            if (
                names
                and same
                and type(wider) is type(model)
                and wider.white_box == model.white_box
                and wider.schema.shape == schema.shape
            ):
                return replace(wider, task=model.task)
    return model


def read_records(rows: Any, schema: Schema) -> Tensor:
    """A dict, a Series or a table as a batch. An unseen category is a blank, unless the model has a place for it."""
    if getattr(rows, "ndim", 2) == 1:
        rows = rows.to_dict() if hasattr(rows, "to_dict") and schema.names else np.asarray(rows)[None]
    if not schema.names or not (isinstance(rows, Mapping) or is_frame(rows)):
        return schema.encode(rows)
    records = [rows] if isinstance(rows, Mapping) else narwhals.from_native(rows).rows(named=True)
    columns = [_column(records, name, schema.levels.get(column)) for column, name in enumerate(schema.names)]
    x = torch.tensor(columns, dtype=schema.dtype, device=schema.device).T.contiguous()
    return schema.encode(x) if x.isinf().any() or not len(x) else x


def _column(records: Sequence[Mapping[str, Any]], name: str, levels: Sequence[Any] | None) -> list[float]:
    if any(name not in record for record in records):
        raise InputError(f"The row has no {name!r}. Pass every column that the model reads, with None for a blank.")
    cells = [record[name] for record in records]
    # Only a blank differs from itself, and pandas' own blank refuses even that comparison.
    cells = [None if type(cell).__name__ == "NAType" or cell != cell else cell for cell in cells]
    if levels is not None:
        codes = {_spelling(level, levels): code for code, level in enumerate(levels)}
        if isinstance(levels[0], bool) and any(
            cell is not None and _spelling(cell, levels) not in codes for cell in cells
        ):
            raise InputError(f"The row's {name!r} is neither true nor false. Pass None for a blank.")
        unseen = len(levels) - 1 if levels[-1] in (_UNSEEN_TEXT, _UNSEEN_NUMBER) else math.nan
        return [math.nan if cell is None else codes.get(_spelling(cell, levels), unseen) for cell in cells]
    try:
        return [math.nan if cell is None else float(cell) for cell in cells]
    except (TypeError, ValueError) as error:
        raise InputError(f"The row's {name!r} is not a number ({error}). Pass None for a blank.") from error


def _spelling(cell: Any, levels: Sequence[Any]) -> str:
    """Among numbers or truth values, 1, 1.0, "1", True and "true" are one category. Text is matched as it is."""
    if isinstance(levels[0], str):
        return str(cell).removesuffix(".0")
    text = str(cell).lower().removesuffix(".0")
    return {"true": "1", "false": "0"}.get(text, text)
