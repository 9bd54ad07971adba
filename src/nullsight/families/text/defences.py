"""Defences for text: explain the normalised string, and notice one that wears a disguise."""

import math
import re
import unicodedata
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from nullsight.core.explainer import Explainer, Response
from nullsight.core.models.guard import guarded
from nullsight.core.models.model import Model
from nullsight.core.models.opening import open_model
from nullsight.defences.conformal import calibrate, least_clean
from nullsight.defences.detection import Detector
from nullsight.defences.wrappers import Hardened
from nullsight.families.text.disguises import is_invisible
from nullsight.families.text.explainers.words import NORMAL_FORM_READERS, on_normal_form
from nullsight.families.text.readers import Reader, TextModel, reader_of
from nullsight.families.text.schema import text_schema, to_texts


@dataclass(frozen=True, eq=False)
class Normalised(Hardened):
    """`inner` on the text as the model reads it. Texts with the same tokens become one string, and so get one
    explanation. A word of which the model reads nothing gets no weight."""

    method = "normalised"
    takes_text = True

    @classmethod
    def fit(cls, explainer: Explainer, model: Model, reference: Tensor, frozen: Any) -> Self:
        reader_of(model)
        return super().fit(explainer, model, reference, frozen)

    @property
    def response(self) -> Response:
        return "invariant" if self.repeatable else "other"

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        attributions = x.new_zeros(len(x), model.schema.width)
        for row, text, column in zip(attributions, to_texts(x), target[:, None], strict=True):
            weights = on_normal_form(partial(self._weigh, model, column), text, reader_of(model).normalise(text))
            row[: len(weights)] = weights
        return attributions

    def _weigh(self, model: Model, target: Tensor, text: str) -> Tensor:
        # The normal form may have more words than the given text, and `inner` should see nothing of that text.
        schema = text_schema({"inputs": [text]}, model.schema.device)
        return self.seeded.explain(replace(model, schema=schema), schema.encode([text]), target)[0]


NORMAL_FORM_READERS.add(Normalised)


@dataclass(frozen=True, eq=False, repr=False)
class TextDetector(Detector):
    """The whole part of a score counts the invisible characters that the model erases. Its fraction grows with the
    erased capitals, accents and spaces, which honest writers use too."""

    reader: Reader

    def __call__(self, x: Any) -> Tensor:
        with guarded(self.reader.module):
            return _scores(self.reader, to_texts(text_schema({"inputs": x}, None).encode(x)))

    @classmethod
    def _fit(cls, model: Model, rows: Tensor, false_alarm: float) -> Self | None:
        if not isinstance(model, TextModel):
            return None
        if len(rows) < least_clean(false_alarm):
            return cls(math.nextafter(1, 0), false_alarm, model.reader)
        return cls(calibrate(_scores(model.reader, to_texts(rows)), false_alarm), false_alarm, model.reader)

    @classmethod
    def _restored(cls, settings: dict[str, Any], tensors: dict[str, Tensor], model: Any) -> Self | None:
        if "schema" in settings:
            return None
        with open_model(model, ["a sentence"]) as (opened, _):
            return cls(settings["threshold"], settings["false_alarm"], reader_of(opened))


def _scores(reader: Reader, texts: list[str]) -> Tensor:
    scores = []
    for text in texts:
        normal = reader.normalise(text).text
        hidden, odd = (max(before - after, 0) for before, after in zip(_counts(text), _counts(normal), strict=True))
        scores.append(hidden + odd / (1 + odd))
    return torch.tensor(scores, dtype=torch.float64)


def _counts(text: str) -> tuple[int, int]:
    """The count of a text's invisible characters, and that of its capitals, accents and unusual spaces."""
    marked = sum(char.isupper() or unicodedata.combining(char) > 0 for char in unicodedata.normalize("NFD", text))
    return sum(map(is_invisible, text)), marked + len(re.findall(r"[^\S ]|(?<=\s) ", text.strip()))
