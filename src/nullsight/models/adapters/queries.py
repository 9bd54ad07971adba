"""Any fitted estimator, or a function of a table, which can only be asked for its outputs."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.data.inputs import is_frame
from nullsight.data.schema import Schema
from nullsight.errors import InputError
from nullsight.models.adapted import Adapted
from nullsight.models.adapters.base import Adapter, Data
from nullsight.models.links import Link, sum_to_one
from nullsight.models.model import Model
from nullsight.models.original import Original

# Probabilities of exactly 0 or 1 get the logits of this much, which is beyond any tolerance.
_TINY = 1e-12
_ROWS_TRIED = 64
# Finding which rows of a batch a model refuses takes at most this many calls, a few seconds.
_MOST_CALLS = 2048


class Queries(Adapter):
    def describe(self, subject: Any) -> Adapted | None:
        if hasattr(subject, "get_params"):
            from nullsight.models.scikit.description import describe_estimator

            return describe_estimator(subject)
        return Adapted(None, original=subject) if callable(subject) and not isinstance(subject, type) else None

    def open(self, described: nn.Module, data: Data) -> Model | None:
        if not isinstance(described, Adapted):
            return None
        schema = data.schema(described.expected(every_column=data.every_column))
        return queried(described, original_of(described, schema), data)


def original_of(described: Adapted, schema: Schema) -> Original:
    """The estimator's probabilities, or else its scores or values, and its own decisions unless a cut-off is stated."""
    subject = described.original
    if not hasattr(subject, "get_params"):
        return Original(subject, schema, subject)
    if described.task == "regression":
        return Original(subject, schema, subject.predict)
    ways = ["predict_proba"] * (described.link not in ("margins", "unknown")) + ["decision_function"]
    if (respond := next((getattr(subject, way) for way in ways if hasattr(subject, way)), None)) is None:
        raise InputError(
            f"The {type(subject).__name__} gives only labels, so there is no output to explain. Fit one that has "
            "predict_proba or decision_function, such as a VotingClassifier with voting='soft'."
        )
    shapes = [each for key, each in subject.get_params().items() if key.endswith("decision_function_shape")]
    if "ovo" in shapes and respond.__name__ == "decision_function" and len(getattr(subject, "classes_", ())) > 2:
        raise InputError(
            "The model scores pairs of classes, so no output belongs to one class. Set decision_function_shape='ovr', "
            "which changes no prediction."
        )
    return Original(subject, schema, respond, subject.predict if described.cutoff is None else None)


def queried(described: Adapted, original: Original, data: Data) -> Model:
    """The model whose every output is the original's own."""
    if described.boundary and described.cutoff is None:
        # Its probabilities may be any function of the scores that decide.
        described = described.changed(link="margins")
        original = original_of(described, original.schema)
    inputs = original.schema.encode(data.inputs)
    answers = original.answers(inputs[:_ROWS_TRIED])
    for table in filter(is_frame, data.tables.values()):
        x = inputs if table is data.inputs else original.schema.encode(table)
        if x.isnan().any():
            original.answers(x[x.isnan().any(1)][:_ROWS_TRIED])
    if original.subject is original.respond and hasattr(data.inputs, "iloc"):
        _check_index(original, data.inputs.iloc[:_ROWS_TRIED])
    link = described.link or _link(described, answers, data.classifies)
    probable = link is not None and link not in ("margins", "unknown")
    if probable and not (answers.min() >= 0 and answers.max() <= 1):
        raise InputError(
            f"The function is said to classify, but returns values from {answers.min():.3g} to {answers.max():.3g}. "
            "Let it return probabilities: one for each class, or that of the second class."
        )
    module = _Asking(original, link if probable else None, answers.shape[1])
    task = described.task_of(module.logits(answers).shape[1], link)
    return Model(module, original.schema, task, original=original, gradients=False)


def _check_index(original: Original, rows: Any) -> None:
    first, again, renumbered = map(original.read, (rows.copy(), rows.copy(), rows.reset_index(drop=True)))
    if first.equal(again) and not first.allclose(renumbered):
        raise InputError(
            "The function's result depends on the table's index, and edited rows have none. Put what it looks up into "
            "columns."
        )


def _link(described: Adapted, answers: Tensor, classifies: bool) -> Link | None:
    if described.task == "regression":
        return None
    stated = classifies or described.task is not None or described.cutoff is not None
    return "softmax" if stated or (answers.min() >= 0 and sum_to_one(answers, 1e-5)) else None


class _Asking(nn.Module):
    """The original's answers, with probabilities turned into the logits that give them under `link`."""

    def __init__(self, original: Original, link: Link | None, width: int) -> None:
        super().__init__()
        self.original, self.link, self.width = original, link, width

    def forward(self, x: Tensor) -> Tensor:
        """NaN for a row that the model refuses, as a logarithm may refuse an edited value. Halving finds those."""
        found, parts = x.new_full((len(x), self.width), torch.nan, dtype=torch.float64), [torch.arange(len(x))]
        for rows in itertools.islice(parts, _MOST_CALLS):
            try:
                found[rows] = self.original.answers(x[rows] if len(rows) < len(x) else x)
            except InputError:
                parts += rows.chunk(2) if len(rows) > 1 else ()
        return self.logits(found)

    def logits(self, answers: Tensor) -> Tensor:
        if self.link is None:
            return answers
        if self.link == "independent" or answers.shape[1] == 1:
            return torch.logit(answers, _TINY)
        logarithms = answers.clamp_min(_TINY).log()
        return logarithms.diff(dim=1) if answers.shape[1] == 2 else logarithms
