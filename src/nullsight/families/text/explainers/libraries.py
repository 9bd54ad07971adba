"""Explainers that cut the string up themselves: lime's, shap's and the user's own, read as one number a word."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from nullsight.core.explainer import Explainer
from nullsight.core.inputs import as_tensor
from nullsight.core.models.links import SCORES_ONLY
from nullsight.core.models.model import MODEL_ERRORS, Model
from nullsight.core.models.task import Output
from nullsight.errors import InputError, require
from nullsight.explainers.adopted.blackbox import Behaviour, BlackBox
from nullsight.explainers.adopted.libraries import Adopted, class_probabilities, seeded_lime
from nullsight.families.text.explainers.words import WordExplainer
from nullsight.families.text.readers import Reader, reader_of
from nullsight.families.text.schema import to_texts
from nullsight.families.text.words import owners


@dataclass(frozen=True, eq=False)
class WordLIME(WordExplainer):
    """lime's `LimeTextExplainer` with its usual settings, but for the number of `samples`."""

    samples: int = 500
    features: int | None = 10
    output: Output = field(default="probability", kw_only=True)

    name = "lime"

    @property
    def random(self) -> bool:
        return True

    def weigh(self, model: Model, text: str, target: int) -> Tensor:
        theirs = require("lime.lime_text").LimeTextExplainer(random_state=self.seed % 2**32)
        return _lime(theirs, model, text, target, num_samples=self.samples, num_features=self.features or len(text))


@dataclass(frozen=True, eq=False)
class TextFunction(BlackBox):
    """`function(model, texts, target)` gives a sequence for each text, with a number for each of its words."""

    def candidates(self, model: Model, x: Tensor, reference: Tensor) -> Iterator[Explainer]:
        return iter(())

    def run(self, model: Model, x: Tensor, target: Any) -> Tensor:
        texts, attributions = to_texts(x), torch.zeros(len(x), model.schema.width)
        if len(rows := self.weigh(model, texts, target)) != len(texts):
            raise InputError(f"The explainer {self.name} returned {len(rows)} rows for {len(texts)} texts.")
        for row, text, given in zip(attributions, texts, rows, strict=True):
            values, count = as_tensor(given, f"attributions from {self.name}"), len(text.split())
            if values.dim() != 1 or len(values) < count or values[count:].any():
                raise InputError(
                    f"The explainer {self.name} returned shape {tuple(values.shape)} for a text of {count} words; "
                    "expected one number for each word of text.split()."
                )
            row[:count] = values[:count]
        return attributions

    def weigh(self, model: Model, texts: list[str], target: Tensor) -> Sequence[Any] | Tensor:
        subject = reader_of(model).module if model.original is None else model.original.subject
        return self.seeded(subject, texts, target)


@dataclass(frozen=True, eq=False, kw_only=True)
class TextLime(TextFunction, Adopted):
    def prepare(self, model: Model, x: Tensor, target: Tensor, reference: Tensor) -> Explainer:
        """lime's behaviour is known, and probing it would take thousands of passes."""
        return replace(self, behaviour=Behaviour(random=True, repeatable=True))

    def weigh(self, model: Model, texts: list[str], target: Tensor) -> Sequence[Any]:
        if not hasattr(self.theirs, "split_expression"):
            raise InputError(f"{self.name} does not explain text. Pass a LimeTextExplainer.")
        with seeded_lime(self.theirs, self.seed):
            pairs = zip(texts, target.tolist(), strict=True)
            return [_lime(self.theirs, model, *pair, **self.options) for pair in pairs]


@dataclass(frozen=True, eq=False, kw_only=True)
class TextShap(TextFunction, Adopted):
    """Shapley values add up, so a word has the sum of its pieces'."""

    def weigh(self, model: Model, texts: list[str], target: Tensor) -> Sequence[Any]:
        if not hasattr(getattr(self.theirs, "masker", None), "tokenizer"):
            raise InputError(f"{self.name} does not explain text. Give it a shap.maskers.Text.")
        return [self._words(model, *pair) for pair in zip(texts, target.tolist(), strict=True)]

    def _words(self, model: Model, text: str, target: int) -> np.ndarray:
        if not text.split():
            return np.zeros(0)
        try:
            theirs = model.cache((self.theirs, "shap"), lambda: _without_repeats(self.theirs, model, text))
            explanation = theirs([text], **{"silent": True} | self.options)
        except MODEL_ERRORS as error:
            raise InputError(
                f"{self.name} failed on the text {text[:60]!r} ({error}). shap takes no text of a single piece, "
                "nor one past its model's length: leave such texts out."
            ) from error
        values, starts, end = np.asarray(explanation.values[0], float), [], 0
        for piece in map(str.strip, explanation.data[0]):
            starts.append(start := max(text.find(piece, end), end))
            end = start + len(piece) * text.startswith(piece, start)
        if values.ndim > 1:
            values = values[:, -1 if model.task.outputs == 1 else target]
        return np.bincount(owners(text, starts), values, len(text.split()))


def _without_repeats(theirs: Any, model: Model, text: str) -> Any:
    """A copy of shap's explainer that never asks its model about the same text twice.

    If it explains the audited pipeline, that is asked in batches, and never about the same tokens twice.
    """
    asked, reader, twin = theirs.model, reader_of(model), copy.copy(theirs)
    if type(theirs) is not require("shap").PartitionExplainer:
        return theirs

    def by_reader(texts: Sequence[str]) -> np.ndarray:
        chances = class_probabilities(model, reader.logits(list(map(str, texts))))
        return special.logit(chances) if getattr(asked, "rescale_to_logits", False) else chances

    def by_text(texts: Sequence[str]) -> np.ndarray:
        return remembered.recall(list(texts), lambda new: torch.as_tensor(asked(np.array(new)))).numpy()

    remembered, probes = Reader(reader.module), np.array([text, text[: len(text) // 2]])
    same = getattr(asked.inner_model, "model", None) is getattr(reader.module, "body", reader)
    if same := same and model.task.link not in SCORES_ONLY and not model.task.regressor:
        ours, own = by_reader(probes.tolist()), asked(probes)
        same = ours.shape == own.shape and np.allclose(ours, own, rtol=1e-3, atol=1e-5)
    twin.model = require("shap").models.Model(by_reader if same else by_text)
    return twin


def _lime(theirs: Any, model: Model, text: str, target: int, **options: Any) -> Tensor:
    """lime lists the pieces of a word apart, so a word has its strongest piece's weight: the top word holds lime's top
    piece. A piece that stands in several words counts for each."""
    library, weights = require("lime.lime_text"), torch.zeros(len(text.split()), dtype=torch.float64)
    if not len(weights) or not (theirs.char_level or library.IndexedString(text, theirs.split_expression).num_words()):
        return weights

    def predict(texts: Sequence[str]) -> np.ndarray:
        return class_probabilities(model, reader_of(model).logits(list(texts)))

    # lime keeps the class names that it makes up.
    label, names = 1 if model.task.outputs == 1 else target, theirs.class_names
    explanation = theirs.explain_instance(text, predict, labels=(label,), **options)
    theirs.class_names, pieces = names, explanation.domain_mapper.indexed_string
    for feature, weight in sorted(explanation.local_exp[label], key=lambda pair: abs(pair[1])):
        weights[owners(text, np.ravel(pieces.string_position(feature)).tolist())] = float(weight)
    return weights
