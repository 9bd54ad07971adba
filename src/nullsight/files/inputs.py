"""Opening a data file or a folder of images as the inputs of a model."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from nullsight import limits
from nullsight.core.inputs import placeholder_names
from nullsight.core.models.guard import guarded, placement
from nullsight.core.models.opening import adapters
from nullsight.errors import Caution, InputError, listed
from nullsight.files import arrays, columns, images
from nullsight.files.names import Names
from nullsight.files.tables import read_table

_THE_LABEL = "the label"
# Rows enough for any budget or bound that is inferred from them, and few enough to take tens of megabytes.
MOST_ROWS = 100_000


@dataclass(frozen=True)
class Loaded:
    """Inputs for a model, and sentences that say what was left out of them, and why.

    A DataFrame's index holds the file's row numbers. `ImageFiles` reads only the images that are asked for.
    """

    inputs: pd.DataFrame | pd.Series | np.ndarray | images.ImageFiles
    notes: tuple[str, ...] = ()
    labels: pd.Series | None = None
    # The names of the file's columns that were left out.
    unread: tuple[str, ...] = ()


def read_inputs(
    path: str | Path,
    model: nn.Module,
    *,
    label: str | None = None,
    drop: Sequence[str] = (),
    names: Sequence[str] | None = None,
    most: int | None = None,
    text: str | None = None,
) -> Loaded:
    """Read a table, a npy or npz file (`file.npz:NAME` picks an array), an image or a folder of images.

    Columns are matched by name to the model's, or else to `names`. A file read with `names` is a companion of another,
    such as reference data, and need not have the `label` and `drop` columns. Of a CSV file with over `most` rows, a
    random sample of that many is kept. With `text`, the inputs are that column's strings.
    """
    picked = re.fullmatch(r"(.+\.npz):(.+)", str(path))
    path = Path(picked[1] if picked else path).expanduser()
    extra = dict.fromkeys([drop] if isinstance(drop, str) else drop, "as asked")
    extra |= {} if label is None else {label: _THE_LABEL}
    if text is not None or any(adapter.things(model) == "sentences" for adapter in adapters(model)):
        return _from_column(path, text, most)
    if path.is_dir() or path.suffix.lower() in images.SUFFIXES:
        return _from_images(path, model)
    if path.suffix.lower() in (".npy", ".npz"):
        return _from_array(path, picked[2] if picked else None, model, extra, names)
    texts = [name for name, levels in _categories(model).items() if any(isinstance(level, str) for level in levels)]
    frame = read_table(path, names=_model_names(model) or names, texts=texts, most=most)
    return _from_table(frame, frame.attrs.pop("notes"), path, model, extra, names)


def _model_names(model: nn.Module) -> Sequence[str] | None:
    names = getattr(model, "feature_names", None)
    return None if names is None or tuple(names) == placeholder_names(len(names)) else names


def _categories(model: nn.Module) -> Mapping[str, Sequence[Any]]:
    return getattr(model, "categories", None) or {}


def _stated_shape(model: nn.Module) -> tuple[int, ...]:
    names = getattr(model, "feature_names", None)
    return (len(names),) if names else tuple(getattr(model, "input_shape", None) or ())


def _is_function(model: nn.Module) -> bool:
    """Whether the model is a function of a table, which picks its own columns and cannot be tried on a width."""
    return getattr(model, "body", model) is None and not _stated_shape(model)


def _takes(model: nn.Module, *shape: int) -> bool:
    """Whether the model takes inputs of this shape. One that does not say is tried."""
    if stated := _stated_shape(model):
        return shape == stated
    dtype, device = placement(model)
    try:
        with guarded(model), torch.no_grad():
            model(torch.zeros(2, *shape, dtype=dtype, device=device))
    except RuntimeError, IndexError, ValueError, AssertionError:
        return False
    return True


def _from_column(path: Path, name: str | None, most: int | None) -> Loaded:
    if name is None:
        raise InputError(f"The model reads text. Name the column of {path} that holds it, with --text COLUMN.")
    frame = read_table(path, names=[name], texts=[name], most=most)
    column = frame.iloc[:, columns.locate(frame, [name], path, "of text")[0]]
    if column.isna().all():
        raise InputError(f"The column {name!r} of {path} is empty. Name the one that holds the text.")
    blanks = [f"Rows without text were left out: {listed(column.index[column.isna()].tolist())}."] * column.hasnans
    return Loaded(column.dropna().astype(str), (*frame.attrs["notes"], *blanks))


def _from_images(path: Path, model: nn.Module) -> Loaded:
    paths, others = images.list_files(path) if path.is_dir() else ([path], [])
    notes = [f"Files that are not images were left out: {listed([file.name for file in others])}."] * bool(others)
    prepare, shape = getattr(model, "prepare", None), _stated_shape(model)
    if prepare is None:
        if len(shape) < 2:
            size = images.common_size(paths)
            shapes = [(3, *size), (1, *size)]
            # A model with a flat input is audited on the images, which are flattened for it.
            fitting = (option for option in shapes if _takes(model, *option) or _takes(model, math.prod(option)))
            shape = next(fitting, shape or shapes[0])
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise InputError(
                f"{path} holds images, but the model takes inputs of shape {tuple(shape)}, not [1 or 3, height, "
                "width] or as many values as one image has. Pass a table, or a .npy file of that shape."
            )
        notes.append(
            f"The model has no preprocessing of its own, so images were scaled and cropped to {shape[1]} × {shape[2]}, "
            "with pixels in [0, 1]."
        )
    return Loaded(images.ImageFiles(tuple(paths), prepare, shape or None), tuple(notes))


def _from_array(
    path: Path, key: str | None, model: nn.Module, extra: dict[str, str], names: Sequence[str] | None
) -> Loaded:
    array, header, notes = arrays.read_array(path, key)
    table = array.ndim == 2 and (header or extra or _model_names(model) or _categories(model))
    if array.dtype.names or table:
        limits.check_columns(path, len(array.dtype.names or array.T))
        header = header if header and len(header) == array.shape[-1] else None
        return _from_table(pd.DataFrame(array, columns=header, copy=False), notes, path, model, extra, names)
    if array.dtype.kind not in "fiub" or array.ndim < 2 or not array.size:
        raise InputError(f"{path} holds {array.dtype} of shape {array.shape}; expected numbers, with rows first.")
    if array.ndim > 2:
        arrays.check_finite(array, path)
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    array, more = arrays.as_pixels(array, partial(_takes, model))
    shape = _stated_shape(model)
    # A model with its own resizing is often convolutional, and then takes other sizes too.
    if shape not in ((), array.shape[1:], (array[0].size,)) and getattr(model, "prepare", None) is None:
        raise InputError(f"{path} holds inputs of shape {array.shape[1:]}, but the model takes {tuple(shape)}.")
    return Loaded(array, (*notes, *more))


def _from_table(
    frame: pd.DataFrame,
    notes: Sequence[str],
    path: Path,
    model: nn.Module,
    extra: dict[str, str],
    names: Sequence[str] | None,
) -> Loaded:
    known = _model_names(model) or names
    headed = columns.has_header(frame)
    if names is not None:
        header, spare = Names(frame.columns), frame.shape[1] > len(names)
        extra = {name: why for name, why in extra.items() if (header.find(name) if headed else spare)}
    reasons = dict(zip(columns.locate(frame, extra, path, "to leave out"), extra.values(), strict=True))
    if known and headed:
        kept = columns.locate(frame, known, path, "for the model")
        if needed := [frame.columns[position] for position in kept if position in reasons]:
            raise InputError(
                f"The model takes {listed(needed)}, so that cannot be the label or be dropped. To keep a "
                "column from moving, freeze it."
            )
        if len(set(kept)) < len(kept):
            raise InputError(f"{path} has one column for two of the model's: {listed(known)}. Add the other.")
        reasons = dict.fromkeys(set(range(frame.shape[1])) - set(kept), "not used by the model") | reasons
        notes = list(notes)
    else:
        if len(shape := getattr(model, "input_shape", None) or ()) > 1:
            raise InputError(f"{path} is a table, but the model takes inputs of shape {shape}. Pass images or .npy.")
        if not known and not _is_function(model):
            labelled = _THE_LABEL in extra.values()
            reasons = columns.by_position(frame, reasons, partial(_takes, model), path, labelled=labelled)
        elif known and frame.shape[1] - len(reasons) != len(known):
            raise InputError(
                f"{path} has no header and {frame.shape[1] - len(reasons)} columns, but the model takes {len(known)}: "
                f"{listed(known)}. Add a header, or leave columns out by their numbers with --label and --drop."
            )
        kept = [position for position in range(frame.shape[1]) if position not in reasons]
        ordered = f"The {'model' if headed else 'file'} has no column names, so columns were taken in file order."
        notes = [*notes, *[ordered] * (not (headed and _is_function(model)))]
    for why in dict.fromkeys(reasons.values()):
        left = [frame.columns[position] for position in sorted(reasons) if reasons[position] == why]
        notes.append(f"{'Columns' if len(left) > 1 else 'Column'} {listed(left)} left out: {why}.")
    final = getattr(model, "feature_names", None) or known or (frame.columns[kept] if headed else None)
    wanted = list(frame.columns[kept] if final is None else map(str, final))
    if repeated := [name for name, count in Counter(wanted).items() if count > 1]:
        raise InputError(f"{path} has several columns called {repeated[0]!r}.")
    # An estimator takes or refuses an infinity itself, and a network never takes one.
    values, finite = {}, getattr(model, "original", None) is None
    for name, position in zip(wanted, kept, strict=True):
        levels = _categories(model).get(name, ())
        values[name] = columns.as_values(frame.iloc[:, position], str(name), levels, path, finite=finite)
        if len(levels) and (unseen := [cell for cell in values[name].dropna().unique().tolist() if cell not in levels]):
            notes.append(
                Caution(f"The column {name!r} has categories that the model was not fitted on: {listed(unseen)}.")
            )
    labels = next((frame.iloc[:, position] for position, why in reasons.items() if why == _THE_LABEL), None)
    unread, frame = tuple(str(frame.columns[position]) for position in reasons), pd.DataFrame(values, copy=False)
    return Loaded(frame.set_axis(range(len(kept)), axis=1) if final is None else frame, tuple(notes), labels, unread)
