"""Tree ensembles, alone or at the end of a pipeline. What cannot be read exactly is left to queries."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from nullsight.core.inputs import is_frame, thinned
from nullsight.core.models.adapted import Adapted
from nullsight.core.models.adapter import Adapter, Data
from nullsight.core.models.links import Link
from nullsight.core.models.model import Model
from nullsight.core.models.original import Original, state_digest
from nullsight.core.models.task import Task
from nullsight.core.schema import Schema
from nullsight.errors import Caution, InputError, listed
from nullsight.families.tables.adapter import original_of, queried, spelled_as_in
from nullsight.families.tables.opening import schema_of
from nullsight.families.tables.pipelines import flatten, transform
from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.model import TreeModel, TreeSum
from nullsight.families.trees.players import Players
from nullsight.families.trees.readers import reader_for

if TYPE_CHECKING:
    from nullsight.families.trees.readers.base import Description

# How many rows are tried on the preprocessing, to see what it makes of each column.
_EXAMPLES = 256
# A service seldom takes turns between more models than this.
_READINGS_KEPT = 4


class Trees(Adapter):
    def __init__(self) -> None:
        # The latest readings, by a hash of all that they depend on.
        self._readings: dict[bytes | None, Ensemble] = {}

    def describe(self, subject: Any) -> Adapted | None:
        *steps, final = flatten(subject) or [subject]
        if (reader := reader_for(final)) is None:
            return None
        described = _as_estimator(subject)
        own = reader.describe(final)
        classes = None if own.task != "classification" else described.class_names
        described = described.changed(task=own.task, link=None, class_names=classes)
        if own.boundary is not None:
            described = described.changed(link="unknown", boundary=own.boundary)
        if not steps:
            columns = own.names or range(own.width)
            described = described.changed(feature_names=own.names, columns=columns, input_shape=[own.width])
        return _with_levels(described, steps, own).eval()

    def open(self, described: nn.Module, data: Data) -> Model | None:
        if not isinstance(described, Adapted) or described.original is None:
            return None
        *steps, final = flatten(described.original) or [None]
        if (reader := reader_for(final)) is None:
            return None
        from nullsight.families.tables.agreement import find_mismatch
        from nullsight.families.trees.agreement import TreeComparison
        from nullsight.families.trees.readers.base import UnreadableError

        # The trees' categories were described without data, so they are described again with it.
        encoded = _as_estimator(described.original).categories if steps else {}
        described = spelled_as_in(described.changed(categories=encoded), data.inputs)
        schema = schema_of(data, described.expected(every_column=data.every_column))
        if not schema.tabular:
            raise InputError(f"A tree ensemble takes a table, but one input has shape {tuple(schema.shape)}.")
        if (own := reader.describe(final, _sample_frame(schema, steps, data))).levels:
            described = _with_levels(described, steps, own)
            schema = schema_of(data, described.expected(every_column=data.every_column))
        schema = schema if steps else _typed(schema, own)
        original = _original(described, schema, reader)
        try:
            trees = self._read_once(original, partial(_decode_in_dtypes if steps else _decode, schema))
            task = _task(described, trees)
            contributions = partial(reader.contributions, final) if hasattr(reader, "contributions") else None
            players = Players(schema, steps, trees.column_of, contributions)
            model = TreeModel(
                TreeSum(trees, task), schema, task, original=original, gradients=False, trees=trees, players=players
            )
            model = replace(model, batch_dependent=own.batch_dependent)
            if (mismatch := find_mismatch(model, data.tables, TreeComparison)) is not None:
                raise UnreadableError(f"its own {mismatch.aspect} differ from those of its trees as they were read")
        except UnreadableError as error:
            model = _unread(described, original, data, own, str(error))
        return replace(model, notes=(*model.notes, *_cautions(model)))

    def _read_once(self, original: Original, decode: Callable[[np.ndarray], Any]) -> Ensemble:
        """Reading takes far longer than explaining a row, so an unchanged model is not read again."""
        from nullsight.families.trees.reading import read

        model, schema = original.subject, original.schema
        if (trees := self._readings.get(digest := state_digest(model, schema.stored()))) is None:
            trees = read(
                model, _levels(schema), decode, original.respond, places=_places(schema), infinite=schema.infinite
            )
            if digest is not None:
                self._readings = dict([*self._readings.items(), (digest, trees)][-_READINGS_KEPT:])
        return trees


def _as_estimator(subject: Any) -> Adapted:
    from nullsight.families.tables.estimators import describe_estimator

    return describe_estimator(subject) if hasattr(subject, "get_params") else Adapted(None, original=subject)


def _with_levels(described: Adapted, steps: list[Any], own: Description) -> Adapted:
    """The model with its encoders' categories, and the trees' own for columns that reach them unchanged."""
    from nullsight.families.trees.preprocessing import plain_columns

    if not own.levels or described.columns is None:
        return described
    names = [column if isinstance(column, str) else f"x{column}" for column in described.columns]
    plain = plain_columns(steps, len(names))
    levels = {names[plain[at]]: categories for at, categories in own.levels.items() if at in plain}
    return described.changed(feature_names=described.feature_names or names, categories=levels | described.categories)


def _sample_frame(schema: Any, steps: list[Any], data: Data) -> Any:
    """A pandas frame as the trees get it, with the dtypes of the inputs and the categories of all tables; or None."""
    from nullsight.families.trees.readers.base import UnreadableError
    from nullsight.families.trees.reading import probing

    if not is_frame(data.inputs):
        return None
    x = torch.cat([schema.encode(table, what) for what, table in data.tables.items()]).cpu()
    firsts = [np.unique(x[:, column], return_index=True)[1] for column in schema.levels]
    frame = schema.frame(x[np.unique(np.concatenate([thinned(np.arange(len(x)), _EXAMPLES), *firsts]))])
    with suppress(UnreadableError), probing():
        return made if hasattr(made := transform(steps, frame), "iloc") else None
    return None


def _original(described: Adapted, schema: Schema, reader: ModuleType) -> Original:
    """An estimator answers for itself. The reader asks a booster, or an estimator whose methods do not fit its task."""
    subject, margins = described.original, described.link == "unknown"
    *steps, final = flatten(subject)
    classifier = hasattr(final, "predict_proba")
    fits = not classifier and hasattr(final, "score") if described.task == "regression" else classifier and not margins
    if fits or not hasattr(reader, "predict"):
        return original_of(described, schema)
    # An estimator that decides at a margin of 0 returns its margins from `predict`, and no classes.
    decide = subject.predict if classifier and margins and described.boundary else None
    return Original(subject, schema, partial(_predict, reader.predict, steps, final), decide)


def _predict(predict: Callable[[Any, Any], np.ndarray], steps: list[Any], final: Any, table: Any) -> np.ndarray:
    return predict(final, transform(steps, table))


def _cautions(model: TreeModel) -> Iterator[Caution]:
    if model.batch_dependent:
        yield Caution(
            "CatBoost's SHAP values for this model depend on which rows are explained together, as they do under "
            "monotone constraints. Without a background, tree-shap is CatBoost's for each row alone, with no proofs."
        )
    if model.trees is not None and (columns := sorted(model.trees.unnamed_levels)):
        yield Caution(
            f"The model was fitted on categories of {listed(list(map(model.schema.label, columns)))} that the rows "
            "lack, and did not keep their names. A switch to those cannot be tried, so no row is certified where such "
            "a column may be switched. Pass reference data that holds every category."
        )


def _typed(schema: Any, own: Description) -> Schema:
    """The schema with the dtype `category` wherever the model was fitted on it. A text file has no such dtype."""
    import pandas as pd

    names, columns = schema.template.columns, [column for column in own.typed if column in schema.levels]
    if not columns:
        return schema
    dtypes = {names[column]: pd.CategoricalDtype(list(schema.levels[column])) for column in columns}
    template = schema.template.astype(dict.fromkeys(dtypes, object)).astype(dtypes)
    library = "pandas" if own.pandas_only and schema.library not in ("numpy", "sparse") else schema.library
    return replace(schema, template=template, library=library)


def _decode(schema: Schema, rows: np.ndarray) -> Any:
    return schema.decode(torch.from_numpy(rows))


def _decode_in_dtypes(schema: Schema, rows: np.ndarray) -> Any:
    """A pipeline rounds to float32 on a frame of float32 and small integers, unless a probe puts a fraction there."""
    dtypes = [schema.template.dtypes.iloc[at] for at in _places(schema) or ()]  # type: ignore[attr-defined]
    rows = rows.copy()
    for column, dtype in enumerate(dtypes if np.float32 in dtypes else ()):
        if dtype.kind in "iub" and dtype.itemsize <= 2 and column not in schema.blanks | set(schema.levels):
            ends = (0, 1) if dtype.kind == "b" else (np.iinfo(str(dtype).lower()).min, np.iinfo(str(dtype).lower()).max)
            rows[:, column] = np.nan_to_num(rows[:, column]).round().clip(*ends)
    return _decode(schema, rows)


def _levels(schema: Schema) -> list[Any]:
    return [schema.levels.get(column) for column in range(schema.width)]


def _places(schema: Schema) -> tuple[int, ...] | None:
    return getattr(schema, "places", None)


def _task(described: Adapted, trees: Ensemble) -> Task:
    from nullsight.families.trees.readers.base import UnreadableError

    outputs = len(trees.base)
    if described.task == "regression":
        return Task(outputs, "regression", cutoff=described.cutoff)
    if trees.link == "exp" or (trees.link == "identity" and outputs == 1 and described.link != "unknown"):
        raise UnreadableError("its objective gives no probabilities")
    link: Link = "softmax" if trees.link != "identity" else "unknown" if described.link == "unknown" else "identity"
    if trees.link == "logistic" and (outputs > 1 or described.task == "multi-label"):
        link = "independent"
    return Task(
        outputs, described.task, link, described.class_names, described.cutoff, trees.slope * described.boundary
    )


def _unread(described: Adapted, original: Original, data: Data, own: Description, reason: str) -> TreeModel:
    """The queried model, with the library's own SHAP values if it has some that can be summed by column."""
    from nullsight.families.tables.agreement import find_mismatch
    from nullsight.families.trees.agreement import TreeComparison
    from nullsight.families.trees.fallback import own_contributions, owners

    schema, players, (*steps, final) = original.schema, None, flatten(original.subject)
    rows = torch.cat([thinned(schema.encode(table, what), _EXAMPLES) for what, table in data.tables.items()]).cpu()
    note = "TreeSHAP is not available for it."
    column_of = owners(steps, _levels(schema), partial(_decode, schema), rows.numpy(), _places(schema))
    if column_of is not None:
        players = Players(schema, steps, column_of)
        with suppress(InputError):
            contributions = own_contributions(final, partial(players.table, rows[:2]))
            players = replace(players, contributions=contributions)
            note = "tree-shap is computed on the features that the trees take, by the library itself where it can."
    note = f"The trees could not be read exactly, as {reason}. They are searched by queries, with no proofs. {note}"
    asked = queried(described, original, data)
    model = asked.extended(TreeModel, players=players, batch_dependent=own.batch_dependent and players is not None)
    if (mismatch := find_mismatch(model, data.tables, TreeComparison)) is not None and mismatch.aspect != "decisions":
        raise InputError(mismatch.advice)
    return replace(model, notes=(Caution(note), *model.notes))
