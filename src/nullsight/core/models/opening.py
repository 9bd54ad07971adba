"""From the user's object to a `Model`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.adapter import Adapter, Data
from nullsight.core.models.cache import Cache
from nullsight.core.models.guard import guarded
from nullsight.core.models.model import Model
from nullsight.core.models.original import state_digest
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


@contextmanager
def open_again(model: Any, inputs: Any) -> Iterator[tuple[Model, Tensor]]:
    """`open_model`, for a service that explains a row at a time.

    Opening an adapted estimator is not repeated while it is unchanged, and the rows are like those it was checked on.
    """
    layout = _layout(inputs) if isinstance(model, Adapted) and model.body is None else None
    digest = layout and state_digest(model.original)
    known, blanks = (model.opened if digest else {}).get((digest, layout), (None, frozenset()))
    x = None
    if known is not None:
        with suppress(InputError):
            x = known.schema.encode(inputs)
    if x is not None and blanks.issuperset(x.isnan().any(0).nonzero()[:, 0].tolist()):
        with guarded(model):
            yield known, x
        return
    with open_model(model, inputs) as (opened, x):
        if digest and opened.schema.tabular:
            model.opened = Cache({(digest, layout): (opened, blanks | opened.schema.blanks)})
        yield opened, x


def _layout(inputs: Any) -> Any:
    """A pandas table's columns and dtypes, or an array's; None for other inputs."""
    if isinstance(inputs, np.ndarray) and inputs.ndim == 2:
        return inputs.shape[1], inputs.dtype
    if not (hasattr(inputs, "iloc") and inputs.ndim == 2):
        return None
    # Two categorical dtypes are equal whatever the order of their categories, which a model may go by.
    return tuple(inputs.columns), tuple(tuple(getattr(dtype, "categories", [dtype])) for dtype in inputs.dtypes)


def adapters(*subjects: Any) -> list[Adapter]:
    """Those that may take this model and these inputs, in the order in which they are asked."""
    return [adapter for family in families(*subjects) for adapter in family.adapters]
