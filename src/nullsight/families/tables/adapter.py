"""Any fitted estimator, or a function of a table, which can only be asked for its outputs."""

import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.core.inputs import is_frame
from nullsight.core.models.adapted import Adapted
from nullsight.core.models.adapter import Adapter, Data
from nullsight.core.models.links import Link, sum_to_one
from nullsight.core.models.model import Model
from nullsight.core.models.original import Original
from nullsight.core.schema import Schema
from nullsight.errors import Caution, InputError
from nullsight.families.tables.opening import schema_of
from nullsight.families.tables.pipelines import is_estimator

# Probabilities of exactly 0 or 1 get the logits of this much, which is beyond any tolerance.
_TINY = 1e-12
# The model is tried on this many rows when it is opened, to see what it returns.
_ROWS_TRIED = 64
# Finding which rows of a batch a model refuses takes at most this many calls, a few seconds.
_MOST_CALLS = 2048
_OWN_RULE = (
    "The model's predict does not always give the class that its probabilities or scores do. A forgery must keep both. "
    "If it decides at a threshold, state that with ns.adapt(model, cutoff=...)."
)


class Queries(Adapter):
    def describe(self, subject: Any) -> Adapted | None:
        if is_estimator(subject):
            from nullsight.families.tables.estimators import describe_estimator

            return describe_estimator(subject)
        return Adapted(None, original=subject) if callable(subject) and not isinstance(subject, type) else None

    def open(self, described: nn.Module, data: Data) -> Model | None:
        if not isinstance(described, Adapted):
            return None
        described = spelled_as_in(described, data.inputs)
        schema = schema_of(data, described.expected(every_column=data.every_column))
        return queried(described, original_of(described, schema), data)


def original_of(described: Adapted, schema: Schema) -> Original:
    """The estimator's probabilities, or else its scores or values, and its own decisions unless a cut-off is stated."""
    subject = described.original
    if not is_estimator(subject):
        return Original(subject, schema, subject)
    from nullsight.families.tables.estimators import own_threshold

    if described.task == "regression":
        return Original(subject, schema, subject.predict)
    ways = ["predict_proba"] * (described.link not in ("margins", "unknown")) + ["decision_function"]
    if (respond := next((getattr(subject, way) for way in ways if hasattr(subject, way)), None)) is None:
        raise InputError(
            f"The {type(subject).__name__} gives only labels, so there is no output to explain. Fit one that has "
            "predict_proba or decision_function, such as a VotingClassifier with voting='soft'."
        )
    shapes = [
        shape
        for key, shape in getattr(subject, "get_params", dict)().items()
        if key.endswith("decision_function_shape")
    ]
    if "ovo" in shapes and respond.__name__ == "decision_function" and len(getattr(subject, "classes_", ())) > 2:
        raise InputError(
            "The model scores pairs of classes, so no output belongs to one class. Set decision_function_shape='ovr', "
            "which changes no prediction."
        )
    decides = described.cutoff in (None, own_threshold(subject).get("cutoff"))
    return Original(subject, schema, respond, getattr(subject, "predict", None) if decides else None)


def queried(described: Adapted, original: Original, data: Data) -> Model:
    """The model whose every output is the original's own."""
    from nullsight.families.tables.agreement import find_mismatch

    if described.boundary and described.cutoff is None and described.link is None:
        # Its probabilities may be any function of the scores that decide.
        described = described.changed(link="margins")
        original = original_of(described, original.schema)
    inputs = original.schema.encode(data.inputs)
    answers = original.answers(inputs[:_ROWS_TRIED])
    for table in filter(is_frame, data.tables.values()):
        x = inputs if table is data.inputs else original.schema.encode(table)
        if x.isnan().any():
            original.answers(x[x.isnan().any(1)][:_ROWS_TRIED])
    link = described.link or _link(described, answers, data.classifies)
    probable = link is not None and link not in ("margins", "unknown")
    if probable and not (answers.min() >= 0 and answers.max() <= 1):
        raise InputError(
            f"The function is said to classify, but returns values from {answers.min():.3g} to {answers.max():.3g}. "
            "Let it return probabilities: one for each class, or that of the second class."
        )
    module = _Asking(original, link if probable else None, answers.shape[1])
    task = described.task_of(module.logits(answers).shape[1], link)
    model = Model(module, original.schema, task, original=original, gradients=False, white_box=False)
    if (mismatch := find_mismatch(model, data.tables)) is not None and mismatch.aspect != "decisions":
        raise InputError(mismatch.advice)
    return model if mismatch is None else replace(model, notes=(Caution(_OWN_RULE),))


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
        answers, parts = x.new_full((len(x), self.width), torch.nan, dtype=torch.float64), [torch.arange(len(x))]
        for rows in itertools.islice(parts, _MOST_CALLS):
            try:
                answers[rows] = self.original.answers(x[rows] if len(rows) < len(x) else x)
            except InputError:
                parts += rows.chunk(2) if len(rows) > 1 else ()
        return self.logits(answers)

    def logits(self, answers: Tensor) -> Tensor:
        if self.link is None:
            return answers
        if self.link == "independent" or answers.shape[1] == 1:
            return torch.logit(answers, _TINY)
        logarithms = answers.clamp_min(_TINY).log()
        return logarithms.diff(dim=1) if answers.shape[1] == 2 else logarithms


def spelled_as_in(described: Adapted, inputs: Any) -> Adapted:
    """The model with its columns named as the user's are: LightGBM stores each space in a name as an underscore."""
    given = [str(name) for name in getattr(inputs, "columns", ())]
    spelling = {name.replace(" ", "_"): name for name in given if name.replace(" ", "_") not in given}
    if described.columns is None or described.feature_names is None or not spelling:
        return described
    return described.changed(
        columns=[spelling.get(name, name) for name in described.columns],
        feature_names=[spelling.get(name, name) for name in described.feature_names],
        categories={spelling.get(name, name): levels for name, levels in described.categories.items()},
    )
