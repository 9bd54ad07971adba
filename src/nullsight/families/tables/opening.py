"""The schema of whatever tables or blocks of numbers a model is given."""

from typing import Any

from torch import Tensor, nn

from nullsight.core.inputs import as_tensor, is_frame, is_sparse
from nullsight.core.models.adapter import Data, expected_by
from nullsight.core.schema import Expected, Schema, block_schema
from nullsight.core.sources import open_source


def schema_of(data: Data, expected: Expected) -> Schema:
    tables = any(is_frame(table) or is_sparse(table) for table in data.tables.values())
    if tables or ((expected.tables or expected.categories) and len(getattr(data.inputs, "shape", "..")) <= 2):
        # pandas is imported only for a model that takes tables.
        from nullsight.families.tables.schema import table_schema

        return table_schema(data.tables, expected)
    return block_schema(as_tensor(data.inputs, next(iter(data.tables))), expected)


def encode(model: nn.Module, inputs: Any, what: str = "inputs") -> Tensor:
    """The inputs as a checked batch for a module, which is not run."""
    inputs = open_source(inputs)
    return schema_of(Data({what: inputs}), expected_by(model)).encode(inputs, what)
