"""A table's index labels as JSON holds them, and back."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from nullsight.core.inputs import as_json


def stored_labels(index: pd.Index) -> tuple[list[Any], list[str]]:
    """Each label, as a list if it has several levels, and for each level the kind of time that its text stands for."""
    levels = [pd.Index(index.get_level_values(level).tolist(), tupleize_cols=False) for level in range(index.nlevels)]
    labels = [list(map(as_json, label)) if index.nlevels > 1 else as_json(label) for label in index]
    return labels, [_kind(level) for level in levels]


def restored_labels(labels: Sequence[Any], kinds: Sequence[str]) -> list[Any]:
    """Labels that `.loc` takes, from what was stored."""
    if len(kinds) > 1:
        return list(zip(*map(_parsed, zip(*labels, strict=True), kinds, strict=True), strict=True))
    return _parsed(labels, "".join(kinds))


def _kind(level: pd.Index) -> str:
    """Empty for numbers and text, and for whatever cannot be read back from its text."""
    if level.inferred_type in ("date", "datetime64", "timedelta64", "period"):
        kind = "date" if level.inferred_type == "date" else str(level.dtype)
        with suppress(TypeError, ValueError):
            _parsed(list(map(str, level)), kind)
            return kind
    return ""


def _parsed(texts: Sequence[Any], kind: str) -> list[Any]:
    if kind == "date":
        return list(pd.DatetimeIndex(texts).date)
    return pd.Index(texts, dtype=kind).tolist() if kind else list(texts)
