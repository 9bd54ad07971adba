"""Small conversions of what users pass: blocks of numbers, labelled values and lists of features."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.errors import InputError, check_unambiguous, suggest


def is_frame(value: Any) -> bool:
    """Whether it is a table with named columns, of pandas, polars, Arrow or the like."""
    return any(hasattr(type(value), member) for member in ("columns", "column_names"))


def is_sparse(value: Any) -> bool:
    return hasattr(value, "toarray")


def is_finite(values: Tensor) -> bool:
    # One sum is much quicker than a mask, and is finite whenever nothing is wrong and nothing overflows.
    return math.isfinite(values.sum().item()) or bool(values.isfinite().all())


def differs(one: Tensor, other: Tensor) -> Tensor:
    """Where two batches hold different values. Two blanks are the same."""
    return (one != other) & ~(one.isnan() & other.isnan())


def as_json(value: Any) -> Any:
    """A label or a category as JSON holds it: as itself if it is a number or text, and otherwise spelled out."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)) else str(value)


def as_tensor(inputs: Any, what: str) -> Tensor:
    """A tensor of any shape, from a tensor, an array or nested lists."""
    if isinstance(inputs, Tensor):
        return inputs.detach() if inputs.layout == torch.strided else inputs.detach().to_dense()
    try:
        array = inputs.toarray() if is_sparse(inputs) else np.array(inputs)
        return torch.from_numpy(array.astype(float) if array.dtype == object else array)
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(
            f"The {what} are a {type(inputs).__name__} that does not hold a block of numbers ({error}). "
            "Pass a tensor, an array or a DataFrame."
        ) from error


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
        check_unambiguous(what, item, names, "column")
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


def thinned(rows: Any, most: int) -> Any:
    """At most this many of the rows, evenly spaced from the first on."""
    return rows[:: -(-len(rows) // most)]


def placeholder_names(count: int) -> tuple[str, ...]:
    """What the columns of a model with categories are called if it was fitted without names."""
    return tuple(f"x{column}" for column in range(count))
