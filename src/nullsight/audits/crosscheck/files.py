"""Crosschecking a vendor's outputs and attributions, without the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import narwhals
import numpy as np
from torch import Tensor

from nullsight.audits.crosscheck.measure import Claim, check_real_rows
from nullsight.audits.crosscheck.models import UnmeasurableError, check_size, check_varies, letter_of
from nullsight.audits.sampling import shuffled
from nullsight.core.goals.base import Goal
from nullsight.core.inputs import as_tensor, is_frame
from nullsight.core.kinds import rank_correlations
from nullsight.core.models.opening import open_model
from nullsight.core.schema import Schema
from nullsight.errors import InputError, listed, suggest
from nullsight.reports.understatement import Crosschecked

# Columns that SHAP libraries put beside the attributions.
_CONSTANTS = (
    "bias",
    "base",
    "base_value",
    "base value",
    "base_values",
    "expected_value",
    "expected value",
    "intercept",
)
# Attributions of other rows correlate less than this with their own columns, and with the outputs.
_OWN_COLUMN, _RELATED = 0.3, 0.3
_NO_MODEL = "the importance over the population, the letters and the background, which need the model"


@contextmanager
def read_population(population: Any) -> Iterator[tuple[Schema, Tensor]]:
    """A table as any function of it would be given it."""
    with open_model(lambda rows: np.zeros(np.shape(rows)[0]), population, what="population") as (model, x):
        yield model.schema, x


def match_files(population: Any, schema: Schema, outputs: Any, attributions: Any) -> tuple[Tensor, Tensor]:
    """The outputs, [rows], and the attributions, [rows, columns], in the population's order."""
    count, names = np.shape(population)[0], schema.names
    if type(attributions).__name__ == "Explanation":
        attributions = _as_table(attributions, names)
    outputs, attributions = _in_order(outputs, population), _in_order(attributions, population)
    if names and is_frame(attributions) and all(isinstance(name, str) for name in attributions.columns):
        given = {name for name in attributions.columns if name in names or name.lower() not in _CONSTANTS}
        if unknown := sorted(given - set(names)):
            raise InputError(
                f"The attributions name {listed(unknown)}, which the rows lack. {suggest(unknown[0], names)}"
            )
        if missing := [name for name in names if name not in given]:
            raise InputError(
                f"The attributions lack {listed(missing)}. Drop those columns from the rows if the model cannot read "
                "them, or give them zeros if it is said not to."
            )
        attributions = narwhals.from_native(attributions).select(list(names)).to_numpy()
    outputs, attributions = (
        as_tensor(np.asarray(part), what).double()
        for part, what in ((outputs, "outputs"), (attributions, "attributions"))
    )
    # Of two classes' probabilities or attributions, the second's say it all.
    outputs = outputs[:, -1] if outputs.dim() == 2 and outputs.shape[1] <= 2 else outputs
    attributions = attributions[..., -1] if attributions.dim() == 3 and attributions.shape[2] <= 2 else attributions
    if outputs.shape != (count,) or attributions.shape != (count, schema.width):
        raise InputError(
            f"There are {count} rows of {schema.width} columns, but the outputs have shape {tuple(outputs.shape)} and "
            f"the attributions {tuple(attributions.shape)}. Pass one output a row, and one attribution a cell."
        )
    if not (outputs.isfinite().all() and attributions.isfinite().all()):
        raise InputError("The outputs or the attributions hold blanks or infinities. Drop those rows from all three.")
    return outputs, attributions


def _as_table(explanation: Any, names: Sequence[str] | None) -> Any:
    """shap's values, under the names that it gives them, unless it has only numbered them."""
    import pandas as pd

    values, own = np.asarray(explanation.values), list(explanation.feature_names or ())
    values = values[..., -1] if values.ndim == 3 and values.shape[2] <= 2 else values
    named = names and own and own[0] != "Feature 0" and values.ndim == 2
    return pd.DataFrame(values, columns=own) if named else values


def _in_order(part: Any, population: Any) -> Any:
    """A pandas table with the population's own labels in another order is put in order. Others go by position."""
    if not (hasattr(part, "iloc") and hasattr(population, "iloc")) or not population.index.is_unique:
        return part
    # Plain row numbers are no labels.
    labelled = part.index.tolist() != list(range(len(part))) and part.index.sort_values().equals(
        population.index.sort_values()
    )
    return part.loc[population.index] if labelled else part


def check_vendor_files(
    schema: Schema, x: Tensor, outputs: Tensor, attributions: Tensor, goal: Goal | None, *, rows: int, seed: int
) -> Crosschecked:
    order = shuffled(len(x), seed)[:rows]
    check_size(len(order))
    check_varies(outputs.numpy())
    scores = outputs[order]
    # Probabilities may be explained as they are, or by their log-odds.
    probable = scores.min() > 0 and scores.max() < 1
    forms = [form.numpy() for form in ([scores.logit(), scores] if probable else [scores])]
    claim = Claim(schema, x[order], forms, attributions[order].numpy(), letter_of(goal))
    own = rank_correlations(claim.x.double(), attributions[order]).abs()
    if claim.fit[1] < _RELATED and own.max() < _OWN_COLUMN:
        raise UnmeasurableError(
            "the attributions follow neither the outputs nor their own columns, so they do not match the rows. Check "
            "that all three are in the same order"
        )
    checks = claim.describe()
    if obstacle := check_real_rows(claim, checks, suspects_only=False):
        raise UnmeasurableError(
            f"nothing is known of {obstacle}. Check that the outputs are of these rows, in this order"
        )
    return Crosschecked(checks, len(order), float(forms[0].std()), [_NO_MODEL], claim.rough)
