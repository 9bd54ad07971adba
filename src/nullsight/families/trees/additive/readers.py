"""The terms of an additive model, as its own library computes them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from nullsight.core.schema import Schema
from nullsight.families.tables.pipelines import flatten, sklearn_name, transform
from nullsight.families.trees.fallback import owners
from nullsight.families.trees.preprocessing import Source, input_sources, trace
from nullsight.families.trees.readers.base import UnreadableError, numbers

_LINEAR_SVMS = ("LinearSVC", "LinearSVR")


@dataclass(frozen=True)
class Reading:
    """`respond` takes the model's table, and gives [rows, outputs, terms]: one for each column, then `interactions`.

    A term with `cuts` has some for each of its columns, and is constant from one up to the next. One with `breaks` is
    monotone between those. Of a term with neither, nothing can be proved. If it `adds_up`, the model's logit or
    prediction is the sum of the terms and a constant, as it is not under a logarithmic link.
    """

    respond: Callable[[Any], np.ndarray]
    adds_up: bool
    cuts: Mapping[int, Sequence[np.ndarray]]
    breaks: Mapping[int, np.ndarray] = field(default_factory=dict)
    interactions: tuple[tuple[int, ...], ...] = ()


def is_ebm(estimator: Any) -> bool:
    return type(estimator).__module__.startswith("interpret.") and hasattr(estimator, "term_scores_")


def is_scorecard(estimator: Any) -> bool:
    return type(estimator).__module__.startswith("optbinning.") and hasattr(estimator, "estimator_")


def is_linear(estimator: Any) -> bool:
    known = type(estimator).__module__.startswith("sklearn.linear_model") or sklearn_name(estimator) in _LINEAR_SVMS
    return known and hasattr(estimator, "coef_")


def read_terms(subject: Any, schema: Schema, rows: Tensor) -> Reading | None:
    """None unless the model is additive in the user's columns. Steps that are not known are tried on the `rows`."""
    *steps, final = flatten(subject) or [None]
    if is_ebm(final):
        return None if steps else _read_ebm(final, schema.width)
    features, traced = partial(transform, steps), steps
    if is_scorecard(final):
        features, traced = partial(_scorecard_features, steps, final), [*steps, final.binning_process_]
        final = final.estimator_
    if not is_linear(final):
        return None
    levels, places = [schema.levels.get(column) for column in range(schema.width)], getattr(schema, "places", None)
    try:
        sources = trace(traced, input_sources([own is not None for own in levels], places))
        column_of: Any = [source.column for source in sources]
    except UnreadableError:
        sources, column_of = [], owners(traced, levels, partial(_decode, schema), rows.cpu().double().numpy(), places)
    if column_of is None:
        return None
    coefficients = np.atleast_2d(final.coef_.toarray() if sparse.issparse(final.coef_) else final.coef_)
    weights = coefficients.T[:, :, None] * np.eye(schema.width)[column_of, None]
    return Reading(partial(_linear_terms, features, weights), _adds_up(final), *_shapes(sources, schema))


def _adds_up(linear: Any) -> bool:
    return "._glm" not in type(linear).__module__ and getattr(linear, "loss", "") != "modified_huber"


def _shapes(sources: Sequence[Source], schema: Schema) -> tuple[dict[int, Any], dict[int, np.ndarray]]:
    """A `Reading`'s cuts and breaks. A sum of two monotone features need not be monotone."""
    cuts, breaks = {}, {}
    for column in range(schema.width) if sources else ():
        own = [source for source in sources if source.column == column and not source.levels]
        points = np.unique(np.hstack([[], *(source.cuts or source.breaks for source in own)]))
        smooth = sum(source.cuts is None for source in own)
        if not smooth:
            cuts[column] = [points]
        elif smooth == 1 and not any(source.cuts or (source.stepped and source.cuts is None) for source in own):
            breaks[column] = points
    return cuts, breaks


def _decode(schema: Schema, rows: np.ndarray) -> Any:
    return schema.decode(torch.from_numpy(rows))


def _scorecard_features(steps: Sequence[Any], scorecard: Any, table: Any) -> Any:
    """The scorecard keeps to itself how it treats special codes and blanks."""
    metrics = {"metric_special": scorecard._metric_special, "metric_missing": scorecard._metric_missing}
    return scorecard.binning_process_.transform(transform(steps, table), **metrics)


def _linear_terms(features: Callable[[Any], Any], weights: np.ndarray, table: Any) -> np.ndarray:
    """`weights` is [features, outputs, columns]."""
    made = features(table)
    terms = (made if sparse.issparse(made) else numbers(made)) @ weights.reshape(len(weights), -1)
    return np.reshape(terms, (-1, *weights.shape[1:]))


def _read_ebm(ebm: Any, width: int) -> Reading:
    interactions = tuple(tuple(map(int, columns)) for columns in ebm.term_features_ if len(columns) > 1)
    cuts: dict[int, Any] = {column: [np.zeros(0)] for column in range(width)}
    places = []
    for columns in ebm.term_features_:
        places.append(columns[0] if len(columns) == 1 else width + interactions.index(tuple(columns)))
        # A column is binned more coarsely in a term of several.
        bins = (ebm.bins_[column][: len(columns)][-1] for column in columns)
        cuts[places[-1]] = [np.zeros(0) if isinstance(own, dict) else own for own in bins]
    return Reading(
        partial(_ebm_terms, ebm, np.eye(len(cuts))[places]),
        ebm.link_ in ("logit", "identity"),
        cuts,
        interactions=interactions,
    )


def _ebm_terms(ebm: Any, placement: np.ndarray, table: Any) -> np.ndarray:
    return np.atleast_3d(ebm.eval_terms(table)).transpose(0, 2, 1) @ placement
