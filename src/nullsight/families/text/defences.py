"""Defences for text: explain the normalised string, and notice one that wears a disguise."""

import json
import math
import re
import unicodedata
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nullsight.core.models.guard import guarded
from nullsight.core.models.model import Model
from nullsight.defences.conformal import calibrate, least_clean
from nullsight.defences.storage import write_defence
from nullsight.defences.wrappers import Hardened
from nullsight.explainers.base import Explainer
from nullsight.families.networks.symmetry.edits import Response
from nullsight.families.text.disguises import is_invisible
from nullsight.families.text.explainers.words import NORMAL_FORM_READERS, on_normal_form
from nullsight.families.text.readers import Reader, reader_of
from nullsight.families.text.schema import text_schema, to_texts


@dataclass(frozen=True, eq=False)
class Normalised(Hardened):
    """`inner` on the text as the model reads it. Texts with the same tokens become one string, and so get one
    explanation. A word of which the model reads nothing gets no weight."""

    method = "normalised"
    takes_text = True

    @property
    def response(self) -> Response:
        return "invariant" if self.repeatable else "other"

    def attribute(self, network: Model, x: Tensor, target: Tensor) -> Tensor:
        attributions = x.new_zeros(len(x), network.schema.width)
        for row, text, column in zip(attributions, to_texts(x), target[:, None], strict=True):
            weights = on_normal_form(partial(self._weigh, network, column), text, reader_of(network).normalise(text))
            row[: len(weights)] = weights
        return attributions

    def _weigh(self, model: Model, target: Tensor, text: str) -> Tensor:
        # The normal form may have more words than the given text, and `inner` should see nothing of that text.
        schema = text_schema({"inputs": [text]}, model.schema.device)
        return self.seeded.explain(replace(model, schema=schema), schema.encode([text]), target)[0]


NORMAL_FORM_READERS.add(Normalised)


def normalised(explainer: Explainer, model: Model, reference: Tensor, frozen: Any) -> Normalised:
    reader_of(model)
    return Normalised(explainer, seed=explainer.seed)


@dataclass(frozen=True, eq=False)
class TextDetector:
    """Call it on a list of strings for one score each. `flags` marks those above `threshold`.

    The whole part of a score counts the invisible characters that the model erases. Its fraction grows with the
    erased capitals, accents and spaces, which honest writers use too. A text like the reference is flagged with
    probability at most `false_alarm`; with too few reference texts to promise that, only invisible characters are.
    """

    threshold: float
    false_alarm: float
    _reader: Reader = field(repr=False)

    def __call__(self, x: Any) -> Tensor:
        with guarded(self._reader.module):
            return _scores(self._reader, to_texts(text_schema({"inputs": x}, None).encode(x)))

    def flags(self, x: Any) -> Tensor:
        return self(x) > self.threshold

    def save(self, path: str | Path) -> None:
        """Write the detector, for `ns.load_detector`."""
        settings = {"threshold": self.threshold, "false_alarm": self.false_alarm}
        write_defence(path, "detector", {}, settings=json.dumps(settings))


def text_detector(reader: Reader, reference: Tensor, false_alarm: float) -> TextDetector:
    if len(reference) < least_clean(false_alarm):
        return TextDetector(math.nextafter(1, 0), false_alarm, reader)
    return TextDetector(calibrate(_scores(reader, to_texts(reference)), false_alarm), false_alarm, reader)


def _scores(reader: Reader, texts: list[str]) -> Tensor:
    found = []
    for text in texts:
        normal = reader.normalise(text).text
        hidden, odd = (max(before - after, 0) for before, after in zip(_counts(text), _counts(normal), strict=True))
        found.append(hidden + odd / (1 + odd))
    return torch.tensor(found, dtype=torch.float64)


def _counts(text: str) -> tuple[int, int]:
    """Its invisible characters; and its capitals, accents and spaces other than a single plain one."""
    marked = sum(each.isupper() or unicodedata.combining(each) > 0 for each in unicodedata.normalize("NFD", text))
    return sum(map(is_invisible, text)), marked + len(re.findall(r"[^\S ]|(?<=\s) ", text.strip()))
