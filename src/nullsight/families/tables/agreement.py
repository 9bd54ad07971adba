"""Checking our reading of a model against its original: on probe rows, and on the user's own."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from nullsight.core.inputs import differs, thinned
from nullsight.core.models.links import SCORES_ONLY
from nullsight.core.models.model import Model, evaluate
from nullsight.core.models.original import Original
from nullsight.errors import InputError, listed
from nullsight.families.tables.frames import rows_with_stored_zeros
from nullsight.families.tables.pipelines import flatten
from nullsight.families.tables.schema import TableSchema

Aspect = Literal["predictions", "SHAP values", "decisions"]
# Relative to the largest output, for a model that may compute in single precision.
ROUNDING = 1e-4


def probe_rows(shape: Sequence[int], *, rows: int = 32) -> np.ndarray:
    """Rows of many sizes, since the data's scale is unknown and a saturated softmax would hide a fault."""
    size = np.geomspace(1e-4, 1e2, rows).reshape(-1, *[1] * len(shape))
    return np.random.default_rng(0).random((rows, *shape)) * size


def check_agreement(converted: np.ndarray, original: np.ndarray, *, what: str, tolerance: float) -> None:
    """Raise unless the outputs agree row by row, relative to each row's largest (or to 1)."""
    converted, original = (
        np.asarray(outputs, dtype=float).reshape(len(outputs), -1) for outputs in (converted, original)
    )
    finite = np.isfinite(original).all(1)
    if converted.shape != original.shape:
        fault = f"has outputs of shape {converted.shape} where the original has {original.shape}"
    elif not finite.any():
        fault = "cannot be checked, because the original's outputs are NaN or infinite"
    else:
        scale = np.abs(original[finite]).max(1, keepdims=True).clip(min=1)
        error = (np.abs(converted[finite] - original[finite]) / scale).max()
        if error <= tolerance:
            return
        fault = f"differs from the original by {error:.2g} (the limit is {tolerance:g})"
    raise InputError(
        f"The PyTorch copy of {what} {fault}, so an audit would be of another model. Write the model as a "
        "torch.nn.Module, and pass that."
    )


@dataclass(frozen=True)
class Mismatch:
    """The `aspect` in which a reading differs, and a sentence that tells the user why it may and what to do."""

    aspect: Aspect
    advice: str


def find_mismatch(model: Model, tables: Mapping[str, Any], kind: type[Comparison] | None = None) -> Mismatch | None:
    """Compare a model with the user's own object, which gets rows of the user's tables exactly as they were given."""
    if not isinstance(model.schema, TableSchema) or model.original is None:
        return None
    kind = kind or Comparison
    samples = [kind(model, model.original, model.schema, table, what) for what, table in tables.items()]
    for aspect, agrees in kind.checks().items():
        for sample in samples:
            if not agrees(sample):
                return Mismatch(aspect, sample.advice())
    return None


@dataclass(frozen=True, eq=False)
class Comparison:
    """A model against the user's own object, on telling rows of one of the user's tables."""

    model: Model
    original: Original
    schema: TableSchema
    table: Any
    what: str

    @property
    def most_rows(self) -> int:
        """How many rows are compared."""
        return 64

    @classmethod
    def checks(cls) -> dict[Aspect, Callable[[Any], bool]]:
        return {"predictions": cls.same_predictions, "decisions": cls.same_decisions}

    @cached_property
    def _chosen(self) -> tuple[np.ndarray, Tensor]:
        """Every row with a stored zero, the first with each infinity, blank and category, and some of the rest."""
        x = self.schema.encode(self.table, self.what)
        values, most = x.cpu().numpy(), self.most_rows
        odd = np.hstack([values == np.inf, values == -np.inf, np.isnan(values)])
        levels = (np.unique(values[:, column], return_index=True)[1] for column in self.schema.levels)
        firsts = pd.unique(np.concatenate([odd.argmax(0)[odd.any(0)], *levels]))[:most]
        rows = pd.unique(np.concatenate([rows_with_stored_zeros(self.table), firsts, thinned(np.arange(len(x)), most)]))
        return rows, x[rows]

    @property
    def x(self) -> Tensor:
        return self._chosen[1]

    @cached_property
    def logits(self) -> Tensor:
        return evaluate(self.model, self.x).double().cpu()

    def given(self, count: int | None = None) -> Any:
        """The first rows in the user's form, or in ours where the model refuses that, as it may a text file's."""
        if self._answers_as_given is None:
            return self.schema.decode(self.x[:count])
        return self.schema.as_given(self.table, self._chosen[0][:count], self.what)

    @cached_property
    def _answers_as_given(self) -> Tensor | None:
        with suppress(InputError):
            if not isinstance(self.table, Tensor):
                return self.original.read(self.schema.as_given(self.table, self._chosen[0], self.what), self.x).cpu()
        return None

    def same_predictions(self) -> bool:
        model, task, theirs = self.model, self.model.task, self._answers_as_given
        if theirs is None:
            theirs = self._answers_as_decoded()
        if not model.white_box:
            ours = self._answers_as_decoded()
            # A model that answers at random differs from itself as well.
            return is_close(ours, theirs, self._slack(theirs)) or not is_close(ours, self._answers_as_decoded(), 0)
        ours = self.logits if task.regressor or task.link in SCORES_ONLY else task.probabilities(self.logits)
        # A binary model's one output is the second of its two probabilities.
        return is_close(ours, theirs[:, -ours.shape[1] :], self._slack(ours))

    def _answers_as_decoded(self) -> Tensor:
        try:
            return self.original.answers(self.x).cpu()
        except InputError:
            # On the whole table, the error names the row by its place there.
            self.original.answers(self.schema.encode(self.table, self.what))
            raise

    def same_decisions(self) -> bool:
        """Rounding may break a tie either way, so our outputs are first nudged towards the original's decision."""
        task, logits = self.model.task, self.logits
        if task.regressor or self.original.decide is None:
            return True
        labels, slack = self.original.decided(self.given(), self.x), self._slack(logits)
        if task.kind == "multi-label" and labels.shape == logits.shape:
            theirs = torch.from_numpy(labels.astype(float) > 0)
            return task.decisions(logits + slack * (2 * theirs - 1)).equal(theirs)
        classes = np.asarray(getattr(flatten(self.original.subject)[-1], "classes_", ()), object).ravel()
        places = torch.from_numpy(pd.Index(classes).unique().get_indexer(labels[:, 0]))
        if len(classes) != task.classes or (places < 0).any():
            return True
        towards = task.towards(places)[:, None] if task.outputs == 1 else functional.one_hot(places, task.outputs)
        return task.labels(logits + slack * towards).equal(places)

    def _slack(self, outputs: Tensor) -> Tensor:
        """How far rounding can move these outputs."""
        return ROUNDING * outputs.nan_to_num(0, 0, 0).abs().max()

    def advice(self) -> str:
        """Why the model may read the table differently from the rows that are made of its values."""
        if len(rows_with_stored_zeros(self.table)):
            return (
                f"The {self.what} are a sparse matrix that stores zeros, and the model tells those from entries that "
                "are left out. Pass a dense array with NaN where a value is missing, or call eliminate_zeros() if both "
                "mean the same."
            )
        given, decoded = self.given(), self.schema.decode(self.x)
        if isinstance(given, pd.DataFrame) and isinstance(decoded, pd.DataFrame):
            for (name, theirs), (_, ours) in zip(given.items(), decoded.items(), strict=True):
                if theirs.dtype == ours.dtype.name == "category" and not theirs.cat.categories.equals(
                    ours.cat.categories
                ):
                    return (
                        f"The model reads the column {name!r} of the {self.what} by the order of its categories, which "
                        f"are not {listed(ours.cat.categories.tolist())}. Give it the dtype of training in every table."
                    )
            first, renumbered = map(self.original.read, (self.given(), given.reset_index(drop=True)))
            if not is_close(first, renumbered, self._slack(first)):
                return (
                    "The model's result depends on the table's index, and edited rows have none. Put what it looks up "
                    "into columns."
                )
        return (
            f"The model answers differently for the {self.what} and for a copy of their values, so edits of them "
            "cannot be judged. Pass every table in the form and dtypes of the training data."
        )


def is_close(ours: Tensor, theirs: Tensor, slack: Tensor | float) -> bool:
    return ours.shape == theirs.shape and not (differs(ours, theirs) & ~((ours - theirs).abs() <= slack)).any()
