"""What an adapter provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from nullsight.core.inputs import as_tensor, is_frame, is_sparse
from nullsight.core.models.adapted import Adapted
from nullsight.core.models.guard import placement
from nullsight.core.models.model import Model
from nullsight.core.schema import Expected, Schema, block_schema


@dataclass(frozen=True)
class Data:
    """Every table that a job will give the model, under what to call it in a message; the inputs come first.

    With `every_column`, columns that the model ignores are inputs too, since somebody's explainer reads them.
    With `classifies`, a function's results are probabilities.
    """

    tables: Mapping[str, Any]
    every_column: bool = False
    classifies: bool = False

    @property
    def inputs(self) -> Any:
        return next(iter(self.tables.values()))

    def schema(self, expected: Expected) -> Schema:
        """The schema of tables and of blocks of numbers."""
        tables = any(is_frame(each) or is_sparse(each) for each in self.tables.values())
        if tables or ((expected.tables or expected.categories) and len(getattr(self.inputs, "shape", "..")) <= 2):
            from nullsight.families.tables.schema import table_schema

            return table_schema(self.tables, expected)
        return block_schema(as_tensor(self.inputs, next(iter(self.tables))), expected)


class Adapter(ABC):
    """Makes a `Model` of one kind of object. Both methods return None to leave the object to a later adapter."""

    def describe(self, subject: Any) -> Adapted | None:
        """What an object that is not a module says of itself, before any data is at hand."""
        return None

    @abstractmethod
    def open(self, described: nn.Module, data: Data) -> Model | None:
        """The model for this data. `described` is the user's module, or an `Adapted`."""


def spelled_as_in(described: Adapted, inputs: Any) -> Adapted:
    """The model with its columns named as the user's are: LightGBM stores each space in a name as an underscore."""
    given = [str(name) for name in getattr(inputs, "columns", ())]
    spelling = {name.replace(" ", "_"): name for name in given if name.replace(" ", "_") not in given}
    if described.columns is None or described.feature_names is None or not spelling:
        return described
    return described.changed(
        columns=[spelling.get(name, name) for name in described.columns],
        feature_names=[spelling.get(name, name) for name in described.feature_names],
        categories={spelling.get(name, name): levels for name, levels in described.categories.items()},
    )


def expected_by(module: nn.Module) -> Expected:
    return module.expected() if isinstance(module, Adapted) else Expected(None, None, {}, False, *placement(module))


def is_built_in(module: nn.Module) -> bool:
    """Whether it is made of torch's own layers alone, whose forward passes are known."""
    own = type(module).__module__.startswith(("torch.nn.", "nullsight.models."))
    return own and all(part is None or is_built_in(part) for part in module._modules.values())
