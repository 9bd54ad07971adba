"""From a fitted model or pipeline to an `Ensemble` that is confirmed to predict as it does."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import sklearn

from nullsight import limits
from nullsight.errors import InputError
from nullsight.families.tables.pipelines import flatten, transform
from nullsight.families.trees.binning import Levels, bind, sample_rows
from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.preprocessing import input_sources, trace
from nullsight.families.trees.readers import reader_for
from nullsight.families.trees.readers.base import UnreadableError
from nullsight.families.trees.walking import raw_outputs

# Every probe row lies on or beside an edge in each column, so this many try every edge of most boosted models.
_PROBES = 512
# XGBoost takes the logarithm of its first guess in single precision, however small the leaves are.
_LINK_ERROR = 1e-6


def read(
    model: Any,
    levels: Levels,
    decode: Callable[[np.ndarray], Any] = np.asarray,
    predict: Callable[[Any], np.ndarray] | None = None,
    *,
    places: Sequence[int] | None = None,
    infinite: Collection[int] = (),
) -> Ensemble:
    """The trees of a model, or of a pipeline that ends in one, on the user's columns.

    `levels` has each column's categories, or None for a number, and `decode` turns [rows, columns] values into the
    table that the model takes, in which they have these `places`. The `infinite` columns are read up to infinity. The
    result is confirmed on probe rows. What cannot be read exactly raises `UnreadableError`.
    """
    *steps, estimator = flatten(model)
    if (reader := reader_for(estimator)) is None:
        raise UnreadableError(f"a {type(estimator).__name__} is not a tree ensemble that is known here")
    sources = trace(steps, input_sources([categories is not None for categories in levels], places))
    sources = [
        replace(source, floor=-np.inf, ceiling=np.inf) if source.column in infinite else source for source in sources
    ]

    def prepare(rows: np.ndarray) -> Any:
        return transform(steps, decode(rows))

    def features(rows: np.ndarray) -> np.ndarray:
        with sklearn.config_context(assume_finite=True):
            return parsed.encode(prepare(rows))

    with probing():
        rows = sample_rows(levels)
        blank = np.where(takes_blanks(prepare, rows[0]), np.nan, rows[0])
        parsed = reader.read(estimator, prepare(np.vstack([rows, blank])))
        limits.check_trees(sum(tree.value.size for tree in parsed.trees))
        if not parsed.trees:
            raise UnreadableError("it has no trees")
        if not all(sources[feature].levels for feature in parsed.looked_up):
            raise UnreadableError("it takes a column of numbers as categories")
        ensemble = bind(parsed, sources, levels, features, blank)

        rows = _probe_rows(ensemble, levels)
        made = features(rows)
        # The model refuses what overflows, and may refuse the blank that a logarithm makes of a negative number.
        ceiling = [source.ceiling for source in sources]
        refused = (np.abs(made) > ceiling) | (np.isnan(made) & (not parsed.blanked))
        row, player = np.nonzero(refused & [not source.levels for source in sources])
        rows[row, ensemble.column_of[player]] = sample_rows(levels)[0, ensemble.column_of[player]]
        blanks = takes_blanks(lambda probes: reader.raw_outputs(estimator, prepare(probes)), sample_rows(levels)[0])
        rows[_PROBES // 2 :][blanks & (np.random.default_rng(0).random(rows[_PROBES // 2 :].shape) < 0.2)] = np.nan
        raw, slack = raw_outputs(ensemble, rows), output_slack(ensemble)
        with sklearn.config_context(assume_finite=True):
            _compare(raw, reader.raw_outputs(estimator, prepare(rows)), slack)
            if predict is not None:
                ours = ensemble.predictions(raw)
                steepness = abs(ensemble.slope) * (2 * ours if ensemble.link == "exp" else 1.0)
                _compare(ours, predict(decode(rows)), slack * steepness)
    return ensemble


def output_slack(ensemble: Ensemble) -> float:
    """How far the library's raw outputs may be from the exact ones."""
    # Trees with dropout are each weighted, which rounds them once more.
    return 2 * ensemble.rounding[0] + _LINK_ERROR * (ensemble.link != "identity")


@contextmanager
def probing() -> Iterator[None]:
    """Probes reach the ends of the floats, where a pipeline may warn or give up."""
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    except UnreadableError, InputError:
        raise
    except Exception as error:
        # Each library has its own exceptions, and the query search needs none of this to have worked.
        raise UnreadableError(f"it failed on probe rows ({type(error).__name__}: {str(error)[:200]})") from error


def takes_blanks(function: Callable[[np.ndarray], Any], usual: np.ndarray) -> np.ndarray:
    """[columns]: where `function` accepts a blank."""

    def accepted(columns: np.ndarray) -> list[int]:
        row = usual.copy()
        row[columns] = np.nan
        try:
            function(row[None])
        except Exception:
            return [] if len(columns) == 1 else [at for half in np.array_split(columns, 2) for at in accepted(half)]
        return list(columns)

    return np.isin(np.arange(len(usual)), accepted(np.arange(len(usual))))


def _probe_rows(ensemble: Ensemble, levels: Levels) -> np.ndarray:
    """Rows that hold every level, and numbers on edges and just above them."""
    random, columns = np.random.default_rng(0), []
    count = _PROBES + len(sample_rows(levels))
    for edges, own in zip(ensemble.edges, levels, strict=True):
        values = np.concatenate([edges, np.nextafter(edges, np.inf), [1.0]]) if own is None else np.arange(len(own))
        columns.append(random.permutation(np.resize(random.permutation(values), count)))
    return np.stack(columns, axis=1).astype(float)


def _compare(ours: np.ndarray, theirs: Any, slack: np.ndarray | float) -> None:
    """A binary model's one output is compared with the second of its two probabilities."""
    theirs = np.asarray(theirs, float).reshape(len(ours), -1)[:, -ours.shape[1] :]
    if theirs.shape != ours.shape or not np.isclose(ours, theirs, rtol=1e-6, atol=slack + 1e-12).all():
        raise UnreadableError("its own predictions differ from those of its trees as they were read")
