"""From a fitted model to an `Ensemble`."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nullsight.trees.binning import Source, bind, sample_rows
from nullsight.trees.ensemble import Ensemble


def read(
    model: Any, levels: Sequence[Sequence[object] | None], decode: Callable[[np.ndarray], Any] = np.asarray
) -> Ensemble:
    """`levels` has each column's categories, or None for a number; `decode` turns rows into the model's own table."""
    reader = importlib.import_module(f"nullsight.trees.readers.{type(model).__module__.partition('.')[0]}")
    reading = reader.read(model, decode(sample_rows(levels)))
    sources = [Source(column) for column in range(len(levels))]
    return bind(reading, sources, levels, lambda rows: reading.encode(decode(rows)))
