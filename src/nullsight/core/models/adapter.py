"""What an adapter provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.guard import placement
from nullsight.core.models.model import Model
from nullsight.core.schema import Expected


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


class Adapter(ABC):
    """Makes a `Model` of one kind of object. Each method returns None to leave the object to a later adapter."""

    def describe(self, subject: Any) -> Adapted | None:
        """What an object that is not a module says of itself, before any data is at hand."""
        return None

    def things(self, described: nn.Module) -> str | None:
        """What the model takes, as in `Schema.things`, if it says so before any data is at hand."""
        return None

    @abstractmethod
    def open(self, described: nn.Module, data: Data) -> Model | None:
        """The model for this data. `described` is the user's module, or an `Adapted`."""


def expected_by(module: nn.Module) -> Expected:
    return module.expected() if isinstance(module, Adapted) else Expected(None, None, {}, False, *placement(module))


def is_built_in(module: nn.Module) -> bool:
    """Whether it is made of torch's own layers alone, whose forward passes are known."""
    own = type(module).__module__.startswith(("torch.nn.", "nullsight."))
    return own and all(part is None or is_built_in(part) for part in module._modules.values())
