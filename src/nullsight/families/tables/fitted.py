"""What identifies a fitted estimator or a function, and what it remembers of its training data."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.model import Model
from nullsight.core.summary import TrainingStatistics
from nullsight.families.tables.estimators import scaler_statistics
from nullsight.families.tables.pipelines import flatten

# With fewer support vectors, their spread says little of the training data's.
_FEWEST_VECTORS = 20


def fingerprint(described: nn.Module, model: Model | None) -> list[Any] | None:
    """What identifies a model that is no torch module and has no twin."""
    if not isinstance(described, Adapted) or described.body is not None:
        return None
    if hasattr(subject := described.original, "get_params"):
        import joblib

        # A search's table of results holds masked arrays, which joblib cannot hash.
        with suppress(pickle.PicklingError, AttributeError):
            return [joblib.hash(list(map(_settled, flatten(subject))))]
    code = getattr(subject, "__code__", None)
    return [getattr(subject, "__qualname__", type(subject).__qualname__), getattr(code, "co_code", b"")]


def _settled(step: Any) -> Any:
    """A text vectoriser notes a memory address once it has been used, which is no part of the model."""
    if not hasattr(step, "build_analyzer"):
        return step
    vocabulary = {term: int(place) for term, place in getattr(step, "vocabulary_", {}).items()}
    return step.get_params(), vocabulary, np.asarray(getattr(step, "idf_", ())).tolist()


def estimator_statistics(model: Model, x: Tensor) -> Iterator[TrainingStatistics]:
    subject = None if model.original is None else model.original.subject
    if hasattr(subject, "get_params"):
        places = list(getattr(model.schema, "places", range(x.shape[1])))
        centre, spread = (torch.from_numpy(values[places]) for values in scaler_statistics(subject, max(places) + 1))
        yield TrainingStatistics("the data that the pipeline's scaler was fitted on", x, centre, spread)
    vectors = getattr(subject, "support_vectors_", None)
    if isinstance(vectors, np.ndarray) and vectors.shape[1:] == x.shape[1:] and len(vectors) >= _FEWEST_VECTORS:
        centre, spread = torch.from_numpy(vectors.mean(0)), torch.from_numpy(vectors.std(0))
        yield TrainingStatistics("the model's support vectors", x, centre, spread)
