"""Turning tensors, arrays and DataFrames into a checked batch that a model can take."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nullsight.errors import InputError, listed, suggest
from nullsight.models.guard import placement
from nullsight.models.model import is_finite


@dataclass(frozen=True)
class Batch:
    """Inputs in the model's dtype and on its device. `categories` lists the values behind columns of codes."""

    values: Tensor
    names: tuple[str, ...] | None = None
    categories: Mapping[str, Sequence[Any]] = field(default_factory=dict)


def as_batch(inputs: Any, model: nn.Module, *, what: str = "inputs", names: Sequence[str] | None = None) -> Batch:
    """Check and convert `inputs`. A DataFrame's columns are matched by name to the model's, or else to `names`."""
    known = getattr(model, "feature_names", None) or names
    categories = dict(getattr(model, "categories", None) or {})
    if categories and isinstance(inputs, np.ndarray) and inputs.ndim == 2:
        import pandas as pd

        # An array holds the categories themselves, as it did for the pipeline; only a tensor holds their codes.
        inputs = pd.DataFrame(inputs).infer_objects()
    if hasattr(inputs, "columns") and hasattr(inputs, "iloc"):
        known, inputs, categories = _from_frame(inputs, known, categories, what)
    values = as_tensor(inputs, what)
    if values.dim() < 2:
        raise InputError(
            f"The {what} have shape {tuple(values.shape)}; expected a batch with rows first. For one row, pass x[None]."
        )
    if not values.numel():
        raise InputError(f"The {what} are empty (shape {tuple(values.shape)}). Pass at least one row.")
    if known is not None and values.shape[-1] != len(known):
        raise InputError(f"The {what} have {values.shape[-1]} columns; expected {len(known)}: {listed(known)}.")
    if values.dtype == torch.uint8 and values.dim() == 4:
        raise InputError(f"The {what} are 8-bit images; expected values in [0, 1]. Divide them by 255.")
    dtype, device = placement(model)
    dtype = dtype or (values.dtype if values.is_floating_point() else torch.get_default_dtype())
    if values.is_inference() or values.dtype != dtype or values.device != device:
        with torch.inference_mode(False):
            values = values.to(device=device, dtype=dtype, copy=values.is_inference())
    _check_finite(values, known, what)
    return Batch(values, None if known is None else tuple(known), categories)


def as_tensor(inputs: Any, what: str) -> Tensor:
    """A tensor of any shape, from a tensor, an array or nested lists."""
    if isinstance(inputs, Tensor):
        return inputs.detach()
    try:
        array = np.array(inputs)
        return torch.from_numpy(array.astype(float) if array.dtype == object else array)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The {what} are a {type(inputs).__name__} that does not hold a block of numbers ({error}). "
            "Pass a tensor, an array or a DataFrame."
        ) from error


def _check_finite(values: Tensor, names: Sequence[str] | None, what: str) -> None:
    if is_finite(values):
        return
    bad = ~values.isfinite()
    place = bad.nonzero()[0].tolist()
    where = f"column {names[place[-1]]!r}" if names else f"feature {', '.join(map(str, place[1:]))}"
    raise InputError(
        f"The {what} hold {int(bad.sum())} missing (NaN) or infinite values as {values.dtype}, the first in row "
        f"{place[0]}, {where}. Fill them in as you do for the model, or drop those rows."
    )


def _from_frame(
    frame: Any, known: Sequence[str] | None, categories: dict[str, Sequence[Any]], what: str
) -> tuple[Sequence[str] | None, np.ndarray, dict[str, Sequence[Any]]]:
    import pandas as pd

    columns = [str(column) for column in frame.columns]
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise InputError(f"The {what} have several columns called {listed(repeated)}. Rename them.")
    if isinstance(frame.columns, pd.RangeIndex) and known is not None and len(known) == len(columns):
        columns = list(known)
    places = {name: place for place, name in enumerate(columns)}
    for name in known or ():
        if name not in places:
            raise InputError(f"The {what} lack the column {name!r}. {suggest(name, columns)}")
    numbers = {}
    for name in known or columns:
        column = frame.iloc[:, places[name]]
        if name in categories:
            numbers[name] = _codes(column, name, categories[name], what)
            continue
        converted = pd.to_numeric(column.astype(object), errors="coerce") if column.dtype.kind not in "fiub" else column
        if (text := converted.isna() & column.notna()).any():
            raise InputError(
                f"The column {name!r} of the {what} holds text, such as {column[text].iloc[0]!r}, but the model takes "
                "numbers. Encode or drop it, or audit the pipeline that encodes it."
            )
        numbers[name] = converted.to_numpy(dtype=float, na_value=np.nan)
        if isinstance(column.dtype, pd.CategoricalDtype):
            # Numbers that the user marked as categories stand for themselves.
            categories[name] = ()
    return list(numbers), np.column_stack(list(numbers.values())) if numbers else np.empty((0, 0)), categories


def _codes(column: Any, name: str, levels: Sequence[Any], what: str) -> np.ndarray:
    import pandas as pd

    codes = pd.Index(levels).get_indexer(column.astype(object))
    if (codes < 0).any():
        value = column[codes < 0].iloc[0]
        raise InputError(
            f"The column {name!r} of the {what} holds {value!r}, a category that the model does not know. "
            f"{suggest(value, levels)}"
        )
    return codes.astype(float)


def aligned(value: Any, names: Sequence[str] | None, what: str) -> Any:
    """A pandas Series or DataFrame with one labelled entry a feature, put in the order of `names`; else `value`."""
    labels = value.axes[-1] if hasattr(value, "iloc") else None
    if labels is None or not names or type(labels).__name__ == "RangeIndex":
        return value
    places = {str(label): place for place, label in enumerate(labels)}
    if missing := [name for name in names if name not in places]:
        raise InputError(f"There is no entry for {missing[0]!r} in the {what}. {suggest(missing[0], places)}")
    return value.take([places[name] for name in names], axis=value.ndim - 1)


def feature_mask(
    features: Any, shape: Sequence[int], names: Sequence[str] | None, what: str, *, columns: bool = False
) -> Tensor:
    """A boolean mask over one input, from a mask, or from names and indices.

    Names and indices refer to the last axis if there are names, or for the `columns` of a node-feature matrix, and
    otherwise to positions in the flattened input.
    """
    if isinstance(features, str | int | np.integer):
        features = [features]
    if hasattr(features, "iloc") and features.ndim == 1 and features.dtype.kind == "b":
        features = aligned(features, names, what)
    items = features if isinstance(features, Tensor | np.ndarray) else list(features)
    if len(items) and not any(isinstance(item, str) for item in items):
        given = torch.as_tensor(np.array(items) if isinstance(items, list) else items).cpu()
        if given.dtype == torch.bool:
            try:
                return given.expand(*shape).clone()
            except RuntimeError as error:
                raise InputError(
                    f"{what} is a mask of shape {tuple(given.shape)}; one input has shape {tuple(shape)}."
                ) from error
        items = given.flatten().tolist()
    mask = torch.zeros(shape[-1] if names or columns else int(np.prod(shape)), dtype=torch.bool)
    for item in items:
        if isinstance(item, str):
            if not names:
                raise InputError(f"{what} names {item!r}, but the inputs have no names. Pass a DataFrame, or indices.")
            if item not in names:
                raise InputError(f"{what} names {item!r}, which is not a column. {suggest(item, names)}")
            item = names.index(item)
        if not isinstance(item, int | np.integer) or not -len(mask) <= item < len(mask):
            raise InputError(f"{what} lists the feature {item!r}; expected a name, or an index below {len(mask)}.")
        mask[item] = True
    return mask.expand(*shape).clone() if names or columns else mask.reshape(*shape)
