"""Between a row's values and its bins."""

import numpy as np

from nullsight.trees.ensemble import Ensemble


def rows_in(ensemble: Ensemble, bins: np.ndarray) -> np.ndarray:
    """[rows, columns] bins -> values that lie in them, though hardly plain ones."""
    ends = (np.append(edges, [np.inf, np.nan]) for edges in ensemble.edges)
    return np.stack([each[own] for each, own in zip(ends, bins.T, strict=True)], axis=1)
