"""A Hugging Face sequence classifier with its tokeniser."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nullsight.data.text.schema import to_texts
from nullsight.data.text.words import owners
from nullsight.errors import InputError
from nullsight.models.adapted import Adapted
from nullsight.models.task import Kind
from nullsight.models.text.readers import Reader, recall

# Enough to fill a matrix product, and few enough for a backward pass's memory.
_TOKENS_PER_PASS = 2048
PROBLEMS: dict[str | None, Kind] = {"regression": "regression", "multi_label_classification": "multi-label"}


class Tokens(NamedTuple):
    """A text's token ids, and for each the word that it came from; −1 for those that the tokeniser adds."""

    ids: tuple[int, ...]
    words: tuple[int, ...]


class TextClassifier(nn.Module):
    """Call it on a list of strings for their logits. Each is cut to its first `length` tokens."""

    def __init__(self, body: Any, tokenizer: Any, length: int | None = None) -> None:
        super().__init__()
        if not getattr(tokenizer, "is_fast", False):
            raise InputError(
                "The model has no fast tokeniser, which tells the word that each token came from. Load one with "
                "AutoTokenizer, or pass a function of a list of strings."
            )
        self.body, self.tokenizer = body, tokenizer
        # RoBERTa and its kin count positions from just after their padding's.
        padding = getattr(getattr(self.embeddings, "position_embeddings", None), "padding_idx", None)
        positions = getattr(body.config, "max_position_embeddings", 0) - (0 if padding is None else padding + 1)
        self.length = min(each for each in (length or 0, tokenizer.model_max_length, positions, 2**20) if each > 0)

    @property
    def embeddings(self) -> nn.Module:
        """The layer whose output the first block reads; where there is no such one, the table of tokens."""
        found = getattr(self.body.base_model, "embeddings", None)
        return found if isinstance(found, nn.Module) else self.body.get_input_embeddings()

    def extra_repr(self) -> str:
        return f"{type(self.tokenizer).__name__} of {len(self.tokenizer)} tokens, {self.length} at most"

    def forward(self, texts: Sequence[str]) -> Tensor:
        return self.of_ids([each.ids for each in self.tokens(texts)])

    def tokens(self, texts: Sequence[str]) -> list[Tokens]:
        options = {"return_offsets_mapping": True, "return_special_tokens_mask": True}
        cut, found = self.tokenizer(list(texts), truncation=True, max_length=self.length, **options), []
        columns = (cut[name] for name in ("input_ids", "offset_mapping", "special_tokens_mask"))
        for text, ids, offsets, added in zip(texts, *columns, strict=True):
            words = owners(text, (start for start, _ in offsets))
            found.append(Tokens(tuple(ids), tuple(-1 if own else at for at, own in zip(words, added, strict=True))))
        return found

    def of_ids(self, rows: Sequence[tuple[int, ...]]) -> Tensor:
        """Rows of one length go together, so that nothing is padded. No tokens at all are read as a `filler`."""
        rows, found = [ids or (self.filler,) for ids in rows], dict[int, Tensor]()
        for length, alike in groupby(sorted(range(len(rows)), key=lambda at: len(rows[at])), lambda at: len(rows[at])):
            for part in self.passes(torch.tensor(list(alike)), length):
                ids = torch.tensor([rows[at] for at in part.tolist()], device=self.body.device)
                found |= dict(zip(part.tolist(), self.run(ids), strict=True))
        return torch.stack([found[at] for at in range(len(rows))])

    def run(self, ids: Tensor) -> Tensor:
        logits = self.body(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True).logits
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def passes(self, rows: Tensor, length: int) -> Iterator[Tensor]:
        # A decoder finds each row's end by its padding token, and without one takes a single row.
        alone = getattr(self.body.config, "pad_token_id", None) is None
        return iter(rows.split(1 if alone else max(1, _TOKENS_PER_PASS // length)))

    @property
    def filler(self) -> int:
        """The token that stands for nothing."""
        known = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, self.tokenizer.unk_token_id, 0)
        return next(each for each in known if each is not None)


def describe_classifier(body: Any, tokenizer: Any, length: int | None = None) -> Adapted:
    config = body.config
    # A lone output is a score in some models and a logit in others.
    task = PROBLEMS.get(config.problem_type, "classification" if config.num_labels > 1 else None)
    names = [config.id2label[index] for index in range(config.num_labels)] if config.num_labels > 1 else None
    return Adapted(TextClassifier(body, tokenizer, length), task=task, class_names=names)


class Decoding(nn.Module):
    """A classifier of strings, as a module of their codes."""

    def __init__(self, classifier: TextClassifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(to_texts(x))


@dataclass(frozen=True, eq=False)
class Tokeniser(Reader):
    """Everything here is a function of a text's `Tokens`, and of nothing else in it."""

    module: TextClassifier

    exact = True

    @torch.no_grad()
    def logits(self, texts: Sequence[str]) -> Tensor:
        return recall(self.module, [each.ids for each in self.module.tokens(texts)], self.module.of_ids)

    @torch.no_grad()
    def occluded(self, pairs: Sequence[tuple[str, int]]) -> Tensor:
        texts = list(dict.fromkeys(text for text, _ in pairs))
        tokens = dict(zip(texts, self.module.tokens(texts), strict=True))
        rest = [tuple(each for each, word in zip(*tokens[text], strict=True) if word != at) for text, at in pairs]
        return recall(self.module, rest, self.module.of_ids)

    def same(self, one: str, other: str) -> bool:
        first, second = self.module.tokens([one, other])
        return first == second

    def normal_words(self, text: str) -> list[str]:
        pieces: list[list[int]] = [[] for _ in text.split()]
        for token, word in zip(*self.module.tokens([text])[0], strict=True):
            if word >= 0:
                pieces[word].append(token)
        return ["".join(self.module.tokenizer.decode(ids).split()) for ids in pieces]
