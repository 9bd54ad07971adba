"""Tree ensembles, alone or at the end of a pipeline. What cannot be read exactly is left to queries."""

import hashlib
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nullsight.data.inputs import thinned
from nullsight.data.schema import Schema
from nullsight.errors import Caution, InputError
from nullsight.models.adapted import Adapted
from nullsight.models.adapters.base import Adapter, Data
from nullsight.models.adapters.queries import original_of, queried
from nullsight.models.links import Link
from nullsight.models.model import Model
from nullsight.models.original import Original
from nullsight.models.players import Players
from nullsight.models.task import Task
from nullsight.pipelines import flatten
from nullsight.trees.ensemble import Ensemble
from nullsight.trees.readers import reader_for

# How many rows of each table the reading is checked on.
_EXAMPLES = 256
# The latest reading of each model that is still alive, by its id, with a hash of all that the reading depends on.
_READINGS: dict[int, tuple[bytes, Ensemble]] = {}


class Trees(Adapter):
    def describe(self, subject: Any) -> Adapted | None:
        *steps, final = flatten(subject) or [subject]
        if (reader := reader_for(final)) is None:
            return None
        from nullsight.models.scikit.description import describe_estimator
        from nullsight.trees.preprocessing import plain_columns

        if hasattr(final, "is_fitted") and not final.is_fitted():
            raise InputError(f"The {type(final).__name__} is not a fitted estimator. Call its fit method first.")
        described = describe_estimator(subject) if hasattr(subject, "get_params") else Adapted(None, original=subject)
        own = reader.describe(final)
        classes = None if own.task != "classification" else described.class_names
        described = described.changed(task=own.task, link=None, class_names=classes)
        if not steps:
            columns = own.names or range(own.width)
            described = described.changed(feature_names=own.names, columns=columns, input_shape=[own.width])
        if not own.levels or described.columns is None:
            return described.eval()
        names = [each if isinstance(each, str) else f"x{each}" for each in described.columns]
        plain = plain_columns(steps, len(names))
        levels = {names[plain[at]]: each for at, each in own.levels.items() if at in plain}
        return described.changed(
            feature_names=described.feature_names or names, categories=levels | described.categories
        ).eval()

    def open(self, described: nn.Module, data: Data) -> Model | None:
        if not isinstance(described, Adapted) or described.original is None:
            return None
        *steps, final = flatten(described.original) or [None]
        if (reader := reader_for(final)) is None:
            return None
        from nullsight.trees.readers.base import UnreadableError
        from nullsight.trees.reading import confirm

        described = _spelled_as(described, [str(each) for each in getattr(data.inputs, "columns", ())])
        schema = data.schema(described.expected(every_column=data.every_column))
        if not schema.tabular:
            raise InputError(f"A tree ensemble takes a table, but one input has shape {tuple(schema.shape)}.")
        if not steps and schema.levels and (own := reader.describe(final)).typed:
            schema = _typed(schema, [column for column in own.levels if column in schema.levels])
        booster = not hasattr(final, "predict_proba") and not hasattr(final, "score")
        original = (
            Original(described.original, schema, partial(reader.predict, final))
            if booster
            else original_of(described, schema)
        )
        examples = torch.cat([thinned(schema.encode(each, what), _EXAMPLES) for what, each in data.tables.items()])
        rows = examples.cpu().numpy()
        try:
            decode = partial(_decode_in_dtypes if steps else _decode, schema)
            trees = _read_once(original, decode)
            confirm(trees, original.subject, rows, decode, original.respond)
            task = _task(described, trees)
        except UnreadableError as error:
            return _unread(queried(described, original, data), steps, final, rows, str(error))
        players = Players(schema, steps, trees.column_of)
        return Model(_Sum(trees, task), schema, task, original=original, gradients=False, trees=trees, players=players)


def _read_once(original: Original, decode: Callable[[np.ndarray], Any]) -> Ensemble:
    """Reading takes many times as long as explaining a row, so a service that explains one at a time is spared it."""
    import cloudpickle

    from nullsight.trees.reading import read

    model, schema, digest = original.subject, original.schema, hashlib.sha256()
    read_anew = partial(read, model, _levels(schema), decode, original.respond, places=_places(schema))
    try:
        cloudpickle.dump((model, schema.stored()), SimpleNamespace(write=digest.update))
    except Exception:
        # A model may hold anything, such as a callback with an open file. Then nothing shows that it is unchanged.
        return read_anew()
    if id(model) not in _READINGS or _READINGS[id(model)][0] != digest.digest():
        _READINGS[id(model)] = digest.digest(), read_anew()
        weakref.finalize(model, _READINGS.pop, id(model), None)
    return _READINGS[id(model)][1]


def _spelled_as(described: Adapted, given: list[str]) -> Adapted:
    """The model with its columns named as the user's are: LightGBM stores each space in a name as an underscore."""
    spelling = {name.replace(" ", "_"): name for name in given if name.replace(" ", "_") not in given}
    if described.columns is None or described.feature_names is None or len(flatten(described.original)) != 1:
        return described
    return described.changed(
        columns=[spelling.get(name, name) for name in described.columns],
        feature_names=[spelling.get(name, name) for name in described.feature_names],
        categories={spelling.get(name, name): each for name, each in described.categories.items()},
    )


class _Sum(nn.Module):
    """A classifier's logits, a forest's probabilities or a regressor's values, from the trees as they were read."""

    def __init__(self, trees: Ensemble, task: Task) -> None:
        super().__init__()
        self.trees, self.task = trees, task

    def forward(self, x: Tensor) -> Tensor:
        from nullsight.trees.walking import raw_outputs

        raw = raw_outputs(self.trees, x.detach().cpu().double().numpy())
        if self.task.regressor:
            raw = self.trees.predictions(raw)
        else:
            # A forest's votes often tie, and the order in which they are added must not break the tie.
            raw = raw.round(12) if self.task.link == "identity" else self.trees.slope * raw
        return torch.from_numpy(raw).to(x.device)


def _typed(schema: Any, columns: list[int]) -> Schema:
    """A text file has no dtype `category`, which XGBoost and LightGBM need where they were fitted on it."""
    import pandas as pd

    names = schema.template.columns
    plain = [at for at in columns if schema.template.dtypes.iloc[at] != "category"]
    dtypes = {names[at]: pd.CategoricalDtype(list(schema.levels[at])) for at in plain}
    return replace(schema, template=schema.template.astype(dtypes))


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
    from nullsight.trees.readers.base import UnreadableError

    outputs = len(trees.base)
    if described.task == "regression":
        return Task(outputs, "regression", cutoff=described.cutoff)
    if trees.link == "exp" or (trees.link == "identity" and outputs == 1):
        raise UnreadableError("its objective gives no probabilities")
    link: Link = "identity" if trees.link == "identity" else "softmax"
    if trees.link == "logistic" and (outputs > 1 or described.task == "multi-label"):
        link = "independent"
    return Task(
        outputs, described.task, link, described.class_names, described.cutoff, trees.slope * described.boundary
    )


def _unread(model: Model, steps: list[Any], final: Any, rows: np.ndarray, reason: str) -> Model:
    """The queried model, with the library's own SHAP values if it has some that can be summed by column."""
    from nullsight.trees.fallback import own_contributions, owners

    schema, players = model.schema, None
    note = "TreeSHAP is not available for it."
    if (column_of := owners(steps, _levels(schema), partial(_decode, schema), rows, _places(schema))) is not None:
        players = Players(schema, steps, column_of)
        with suppress(InputError):
            players = replace(
                players, contributions=own_contributions(final, players.table(torch.from_numpy(rows[:2])))
            )
            note = "tree-shap is computed on the features that the trees take, by the library itself where it can."
    note = f"The trees could not be read exactly, as {reason}. They are searched by queries, with no proofs. {note}"
    return replace(model, players=players, notes=(Caution(note),))
