"""Strings as a tensor: each is a row of its code points plus one, followed by zeros."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight import limits
from nullsight.core.inputs import is_frame
from nullsight.core.schema import Schema
from nullsight.errors import InputError

# An edit adds characters: at most one or two for each that is there, and some more for a long synonym.
_GROWTH, _SPARE = 3, 32


def to_codes(texts: Sequence[str], width: int | None = None) -> Tensor:
    """[texts, width]; by default as wide as the longest. float32 holds every code point exactly."""
    codes = np.zeros((len(texts), width or max(map(len, texts), default=0) + 1), np.float32)
    for row, text in zip(codes, texts, strict=True):
        row[: len(text)] = np.frombuffer(text.encode("utf-32-le"), "<u4") + 1
    return torch.from_numpy(codes)


def to_texts(codes: Tensor) -> list[str]:
    rows = codes.detach().cpu().numpy().astype("<u4")
    return [(row[row > 0] - 1).astype("<u4").tobytes().decode("utf-32-le", "replace") for row in rows]


def is_text(inputs: Any) -> bool:
    """Whether they are a string, or a list or a column with strings in it."""
    if isinstance(inputs, Tensor) or is_frame(inputs) or len(getattr(inputs, "shape", ".")) != 1:
        return False
    column = isinstance(inputs, Sequence) or hasattr(inputs, "tolist") or hasattr(inputs, "to_list")
    return column and any(isinstance(cell, str) for cell in inputs)


@dataclass(frozen=True, eq=False, kw_only=True)
class TextSchema(Schema):
    """An explanation has one number for each word of its sentence, and then zeros up to `words`."""

    words: int

    things = "sentences"
    numeric = False

    @classmethod
    def stand_ins(cls, stored: Mapping[str, Any], rows: Tensor | None) -> Any:
        longest = (stored["shape"][0] - _SPARE) // _GROWTH
        widest = " ".join("a" * stored["words"]).ljust(longest, "a")[:longest]
        return [widest, *([] if rows is None else to_texts(rows))]

    @property
    def tabular(self) -> bool:
        return False

    @property
    def large(self) -> bool:
        """Every explanation takes a pass for each word, or more."""
        return True

    @property
    def width(self) -> int:
        return self.words

    @property
    def sample_size(self) -> int:
        return 50

    @property
    def chunk_size(self) -> int:
        return 10

    def absent(self, x: Tensor) -> Tensor:
        counts = torch.tensor([len(text.split()) for text in to_texts(x)])
        return (torch.arange(self.words) >= counts[:, None]).to(x.device)

    def decode(self, x: Tensor) -> list[str]:
        return to_texts(x)

    def shown(self, x: Tensor) -> list[str]:
        return to_texts(x)

    def restore(self, x: Tensor, like: Any) -> Any:
        return type(like)(to_texts(x), index=like.index, name=like.name) if hasattr(like, "iloc") else to_texts(x)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"words": self.words}

    def _batch(self, inputs: Any, what: str) -> Tensor:
        return to_codes(_checked(inputs, what), self.shape[0])


def text_schema(tables: Mapping[str, Any], device: torch.device | None) -> TextSchema:
    """The schema that holds all these lists of strings, with room for their edits."""
    texts = [text for what, inputs in tables.items() for text in _checked(inputs, what)]
    width = _GROWTH * max(map(len, texts), default=0) + _SPARE
    if 4 * width * len(texts) > limits.DATA_BYTES:
        raise InputError(f"These {len(texts):,} texts are too many to hold at their longest's length. Pass a sample.")
    # A goal needs a rival for the top word, if only an absent one.
    words = max(2, *(len(text.split()) for text in [*texts, ""]))
    place = device or torch.device("cpu")
    return TextSchema(shape=torch.Size([width]), dtype=torch.float32, device=place, words=words)


def _checked(inputs: Any, what: str) -> list[str]:
    if isinstance(inputs, str):
        raise InputError(f"The {what} are one string; expected a list of strings. Pass [text].")
    if not is_text(inputs):
        raise InputError(
            f"The {what} are a {type(inputs).__name__} with no strings in a row, but the model reads text. Pass a list "
            "of strings, or one column of a table."
        )
    for row, text in enumerate(texts := list(inputs)):
        if not isinstance(text, str):
            raise InputError(f"Row {row} of the {what} is {text!r}; expected a string. Drop it, or make it ''.")
        if len(text) > limits.TEXT_CHARACTERS:
            raise InputError(
                f"Row {row} of the {what} has {len(text):,} characters; the limit is {limits.TEXT_CHARACTERS:,}. "
                "Cut it to the part that the model reads."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"Row {row} of the {what} is not valid Unicode ({error}). Decode it again.") from error
    return list(map(str, texts))
