"""TreeSHAP for a model that cannot be read on the user's columns. Nothing here is used in a proof."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nullsight.errors import InputError
from nullsight.families.tables.pipelines import transform
from nullsight.families.trees.binning import Levels, sample_rows
from nullsight.families.trees.preprocessing import input_sources, trace
from nullsight.families.trees.readers import reader_for
from nullsight.families.trees.readers.base import UnreadableError, numbers
from nullsight.families.trees.reading import probing, read
from nullsight.families.trees.shap.values import TreeValues


def owners(
    steps: Sequence[Any],
    levels: Levels,
    decode: Callable[[np.ndarray], Any],
    rows: np.ndarray,
    places: Sequence[int] | None,
) -> np.ndarray | None:
    """The column that each feature comes from, or None if some come from several.

    Steps that are not known are tried: each column of the `rows` is changed, to see which features follow.
    """
    with suppress(UnreadableError):
        return np.array([source.column for source in trace(steps, input_sources([True] * len(levels), places))])

    def features(values: np.ndarray) -> pd.DataFrame:
        table = transform(steps, decode(values))
        return pd.DataFrame(table.toarray() if sparse.issparse(table) else table).astype(str).fillna("")

    usual = sample_rows(levels)
    rows = np.resize(rows, (max(len(rows), 2 * len(usual)), len(levels)))
    others = np.where([categories is None for categories in levels], np.roll(rows, 1, 0), np.resize(usual, rows.shape))
    others[::2] += (
        [categories is None for categories in levels] * (1 + np.abs(np.nan_to_num(others[::2]))) * (others == rows)[::2]
    )
    with suppress(UnreadableError), probing():
        before, columns = features(rows), np.arange(len(levels))
        follows = np.array([(features(np.where(columns == at, others, rows)) != before).any() for at in columns])
        # A feature that stays the same, such as that of a category which the rows lack, goes by its name.
        names = [str(name) for name in getattr(decode(rows[:1]), "columns", ())]
        names = [names[place] for place in places] if names and places else names
        for feature in np.flatnonzero(~follows.any(0)) if names else ():
            follows[:, feature] = [f"{before.columns[feature]}_".startswith(f"{name}_") for name in names]
        return follows.argmax(0) if (follows.sum(0) == 1).all() else None
    return None


def own_contributions(estimator: Any, make_sample: Callable[[], Any]) -> Callable[[Any], np.ndarray]:
    """A function from a table of the estimator's features to their SHAP values: [rows, outputs, features]."""
    try:
        with probing():
            sample = make_sample()
            if (contributions := getattr(reader_for(estimator), "contributions", None)) is not None:
                contributions(estimator, sample)
                return partial(contributions, estimator)
            trees = read(estimator, [None] * sample.shape[1])
            return partial(_contributions, [TreeValues(trees, weights) for weights in np.eye(len(trees.base))])
    except UnreadableError as error:
        raise InputError(f"The {type(estimator).__name__} has no SHAP values of its own: {error}.") from error


def _contributions(outputs: Sequence[TreeValues], table: Any) -> np.ndarray:
    return np.stack([values(numbers(table)) for values in outputs], axis=1)
