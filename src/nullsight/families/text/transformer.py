"""A Hugging Face sequence classifier with its tokeniser."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.links import Link
from nullsight.errors import InputError
from nullsight.families.networks.outputs import PROBLEMS
from nullsight.families.text.readers import NormalForm, TokenReader
from nullsight.families.text.schema import to_texts
from nullsight.families.text.words import owners

# Enough to fill a matrix product, and few enough for a backward pass's memory.
_TOKENS_PER_PASS = 2048


class Tokens(NamedTuple):
    """What the model is given of a text. `types` is empty if its tokeniser gives no token type ids."""

    ids: tuple[int, ...]
    types: tuple[int, ...] = ()


class Encoding(NamedTuple):
    """A text's tokens, and by position the span of characters of each one that the tokeniser did not add."""

    tokens: Tokens
    spans: dict[int, tuple[int, int]]

    def words(self, text: str) -> list[int]:
        """The word of `text` in which each of those tokens begins."""
        return owners(text, (start for start, _ in self.spans.values()))


class TextClassifier(nn.Module):
    """Call it on a list of strings for their logits. Each is cut to `length` tokens. `options` go to the tokeniser."""

    def __init__(self, body: Any, tokenizer: Any, options: Mapping[str, Any]) -> None:
        super().__init__()
        if not getattr(tokenizer, "is_fast", False):
            raise InputError(
                "The model has no fast tokeniser, which tells the word that each token came from. Load one with "
                "AutoTokenizer, or pass a function of a list of strings."
            )
        self.body, self.tokenizer = body, tokenizer
        # RoBERTa and its kin count positions from just after their padding's.
        padding = getattr(getattr(self.embeddings[0], "position_embeddings", None), "padding_idx", None)
        positions = getattr(body.config, "max_position_embeddings", 0) - (0 if padding is None else padding + 1)
        limits = (options.get("max_length") or 0, tokenizer.model_max_length, positions, 2**20)
        self.length = min(limit for limit in limits if limit > 0)
        self.options = {**options, "padding": False, "truncation": True, "max_length": self.length}

    @property
    def embeddings(self) -> list[nn.Module]:
        """The layer whose output the first block reads; where there is no such one, the table of tokens.

        Each half of an encoder-decoder may have a table of its own.
        """
        if isinstance(layer := getattr(self.body.base_model, "embeddings", None), nn.Module):
            return [layer]
        halves = (self.body.get_encoder(), self.body.get_decoder()) if self.body.config.is_encoder_decoder else ()
        return list(dict.fromkeys(part.get_input_embeddings() for part in halves or [self.body]))

    def extra_repr(self) -> str:
        return f"{type(self.tokenizer).__name__} of {len(self.tokenizer)} tokens, {self.length} at most"

    def forward(self, texts: Sequence[str]) -> Tensor:
        return self.of_ids([encoding.tokens for encoding in self.encode(texts)])

    def encode(self, texts: Sequence[str]) -> list[Encoding]:
        batch = self.tokenizer(
            list(texts), return_offsets_mapping=True, return_special_tokens_mask=True, **self.options
        )
        types = batch.get("token_type_ids", [()] * len(texts))
        columns = (batch[name] for name in ("input_ids", "offset_mapping", "special_tokens_mask"))
        return [
            Encoding(Tokens(tuple(ids), tuple(kinds)), {at: span for at, span in enumerate(offsets) if not added[at]})
            for kinds, ids, offsets, added in zip(types, *columns, strict=True)
        ]

    def of_ids(self, rows: Sequence[Tokens]) -> Tensor:
        """Rows of one length go together, so that nothing is padded. No tokens at all are read as a `filler`."""
        rows, logits = [row if row.ids else Tokens((self.filler,)) for row in rows], dict[int, Tensor]()

        def sizes(at: int) -> tuple[int, int]:
            return len(rows[at].ids), len(rows[at].types)

        for (length, _), alike in groupby(sorted(range(len(rows)), key=sizes), sizes):
            for part in self.passes(torch.tensor(list(alike)), length):
                logits |= dict(zip(part.tolist(), self.run([rows[at] for at in part.tolist()]), strict=True))
        return torch.stack([logits[at] for at in range(len(rows))])

    def run(self, rows: Sequence[Tokens]) -> Tensor:
        """One pass, on rows of one length."""
        ids, types = (torch.tensor(column, device=self.body.device) for column in zip(*rows, strict=True))
        segments = {"token_type_ids": types} if types.numel() else {}
        logits = self.body(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True, **segments).logits
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def passes(self, rows: Tensor, length: int) -> Iterator[Tensor]:
        # A decoder finds each row's end by its padding token, and without one takes a single row.
        alone = getattr(self.body.config, "pad_token_id", None) is None
        return iter(rows.split(1 if alone else max(1, _TOKENS_PER_PASS // length)))

    @property
    def filler(self) -> int:
        """The token that stands for nothing."""
        known = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, self.tokenizer.unk_token_id, 0)
        return next(token for token in known if token is not None)


def describe_classifier(
    body: Any, tokenizer: Any, options: Mapping[str, Any] | None = None, function: str | None = None
) -> Adapted:
    """`function` is a pipeline's `function_to_apply`, which overrides what the model's configuration implies."""
    config = body.config
    # A lone output is a score in some models and a logit in others.
    task = PROBLEMS.get(config.problem_type, "classification" if config.num_labels > 1 else None)
    link: Link | None = None
    if function == "sigmoid":
        task = "multi-label" if config.num_labels > 1 else "classification"
    elif function == "softmax" and config.num_labels > 1:
        task = "classification"
    elif function == "none" and task in ("classification", "multi-label"):
        link = "margins"
    names = [config.id2label[index] for index in range(config.num_labels)] if config.num_labels > 1 else None
    return Adapted(TextClassifier(body, tokenizer, options or {}), task=task, link=link, class_names=names)


class Decoding(nn.Module):
    """A classifier of strings, as a module of their codes."""

    def __init__(self, classifier: TextClassifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(to_texts(x))


@dataclass(frozen=True, eq=False)
class Tokeniser(TokenReader):
    module: TextClassifier

    def terms(self, text: str) -> tuple[int, ...]:
        return self.module.encode([text])[0].tokens.ids

    @torch.no_grad()
    def logits(self, texts: Sequence[str]) -> Tensor:
        return self.recall([encoding.tokens for encoding in self.module.encode(texts)], self.module.of_ids)

    def same(self, one: str, other: str) -> bool:
        first, second = (
            (encoding.tokens, encoding.words(text), self._words(text, encoding))
            for text, encoding in zip((one, other), self.module.encode([one, other]), strict=True)
        )
        return first == second

    def normalise(self, text: str) -> NormalForm:
        """The decoded tokens, with single spaces between the words unless the tokeniser reads the spacing too."""
        (encoding,) = self.module.encode([text])
        words = self._words(text, encoding)
        decode = partial(self.module.tokenizer.decode, clean_up_tokenization_spaces=False)
        for normal in (" ".join("".join(decode(ids).split()) for ids in words), decode(list(chain(*words)))):
            (again,) = self.module.encode([normal])
            # A word's first token says where it stands.
            places = dict(reversed(list(zip(again.words(normal), encoding.words(text), strict=False))))
            if again.tokens == encoding.tokens and sorted(places) == list(range(len(normal.split()))):
                return NormalForm(normal, [places[word] for word in sorted(places)], canonical=True)
        # Decoding can lose something, as where the length limit cuts a character's bytes in two.
        start, end = min(encoding.spans.values())[0], max(end for _, end in encoding.spans.values())
        if len(encoding.tokens.ids) < self.module.length or self.terms(text[start:end]) != encoding.tokens.ids:
            start, end = 0, len(text)
        form, (first,) = super().normalise(text[start:end]), owners(text, [start])
        return NormalForm(form.text, [first + place for place in form.places])

    def _words(self, text: str, encoding: Encoding) -> list[list[int]]:
        """The token ids of each word that has any, where words end as the model ends them."""
        pairs = zip(encoding.words(self.segmented(text)), encoding.spans, strict=True)
        return [[encoding.tokens.ids[at] for _, at in word] for _, word in groupby(pairs, lambda pair: pair[0])]
