"""From the user's object to a `Model`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.adapter import Adapter, Data
from nullsight.core.models.guard import guarded
from nullsight.core.models.model import Model
from nullsight.core.models.task import Kind
from nullsight.core.sources import open_source
from nullsight.errors import InputError
from nullsight.registry import families, first


def adapt(
    model: Any,
    *,
    task: Kind | None = None,
    cutoff: float | None = None,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
) -> nn.Module:
    """State what cannot be read from a model. The result goes wherever the model does; the model is left as it is.

    Args:
        model: A torch module, a fitted estimator or pipeline, or a function of a table.
        task: What the outputs are: `"classification"`, `"multi-label"` or `"regression"`. Unless the model or this
            says, every raw output is held.
        cutoff: The decision is P(second class) ≥ `cutoff`; for a multi-label model, each label's.
        feature_names: The names of the columns, in order.
        class_names: The names of the classes, in order.
    """
    if not isinstance(model, nn.Module):
        described = first(adapter.describe(model) for adapter in adapters(model))
        if described is None:
            raise InputError(
                f"The model is a {type(model).__name__}; expected a torch.nn.Module, a fitted estimator or a function "
                "of a table. Open a file with ns.load_model."
            )
        model = described
    given = {"task": task, "cutoff": cutoff, "feature_names": feature_names, "class_names": class_names}
    stated: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if not stated:
        return model
    if cutoff is not None and not isinstance(cutoff, bool | str):
        stated["cutoff"] = float(cutoff)
    return model.changed(**stated) if isinstance(model, Adapted) else Adapted(model, **stated)


@contextmanager
def open_model(
    model: Any,
    inputs: Any,
    others: dict[str, Any] | None = None,
    *,
    what: str = "inputs",
    every_column: bool = False,
    classifies: bool = False,
) -> Iterator[tuple[Model, Tensor]]:
    """Guard the model, and give it with the `inputs` as a checked batch.

    `others` are further tables that the model will be given, under what to call them; they may add categories and
    blanks. `classifies` is true once the user has spoken of the model's classes or probabilities.
    """
    described, inputs = adapt(model), open_source(inputs)
    data = Data({what: inputs} | (others or {}), every_column, classifies)
    with guarded(described):
        opened = first(adapter.open(described, data) for adapter in adapters(described, inputs))
        assert opened is not None
        if classifies:
            opened = replace(opened, task=opened.task.classifying())
        yield opened, opened.schema.encode(inputs, what)


def adapters(*subjects: Any) -> list[Adapter]:
    """Those that may take this model and these inputs, in the order in which they are asked."""
    return [adapter for family in families(*subjects) for adapter in family.adapters]
