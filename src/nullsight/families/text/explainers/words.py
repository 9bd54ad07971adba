"""Occlusion and integrated gradients for the words of a sentence."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch
from torch import Tensor
from torch.nn import functional

from nullsight.core.explainer import Explainer, Response
from nullsight.core.models.model import Model
from nullsight.core.models.task import Output, Task
from nullsight.errors import InputError
from nullsight.explainers.calculus import gauss_legendre
from nullsight.families.text.readers import NormalForm, reader_of
from nullsight.families.text.schema import to_texts
from nullsight.families.text.transformer import TextClassifier, Tokeniser, Tokens
from nullsight.families.text.words import without


@dataclass(frozen=True, eq=False)
class WordExplainer(Explainer):
    """Explains one text at a time, with a number for each of its words."""

    uses_gradients = False
    differentiable = False

    @abstractmethod
    def weigh(self, model: Model, text: str, target: int) -> Tensor:
        """[words], for a text that has some."""

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        reader_of(model)
        attributions = x.new_zeros(len(x), model.schema.width)
        for row, text, column in zip(attributions, to_texts(x), target.tolist(), strict=True):
            if length := len(text.split()):
                row[:length] = self.weigh(model, text, column)
        return attributions


@dataclass(frozen=True, eq=False)
class WordOcclusion(WordExplainer):
    """The fall in output when a word is left out."""

    name = "occlusion"

    @property
    def response(self) -> Response:
        return "invariant"

    def weigh(self, model: Model, text: str, target: int) -> Tensor:
        def occlude(text: str) -> Tensor:
            return falls(model, [(text, place) for place in range(len(text.split()))], target, self.output)

        reader = reader_of(model)
        return on_normal_form(occlude, text, reader.normalise(text)) if reader.exact else occlude(text)


def on_normal_form(weigh: Callable[[str], Tensor], text: str, normal: NormalForm) -> Tensor:
    """A weight for each word of `text`, from those of its normal form. A word that holds several has the strongest."""
    weights = torch.zeros(len(text.split()), dtype=torch.float64)
    if normal.places:
        pairs = zip(normal.places, weigh(normal.text).tolist(), strict=False)
        for place, weight in sorted(pairs, key=lambda pair: (math.isnan(pair[1]), abs(pair[1]))):
            weights[place] = weight
    return weights


def falls(model: Model, pairs: Sequence[tuple[str, int]], target: int, output: Output) -> Tensor:
    """For each text and place, how far the output falls without the word that stands there."""
    rows = {text: row for row, text in enumerate(dict.fromkeys(text for text, _ in pairs))}
    logits = reader_of(model).logits([*rows, *(without(text, place) for text, place in pairs)]).double()
    outputs = model.task.pick(logits, logits.new_full((len(logits),), target).long(), output)
    return outputs[[rows[text] for text, _ in pairs]] - outputs[len(rows) :]


@dataclass(frozen=True, eq=False)
class WordIG(WordExplainer):
    """Integrated gradients of the embedding layer's output, summed over each word's tokens.

    The baseline has the padding token in place of all but those that the tokeniser adds. A token that both halves of
    an encoder-decoder read gets the sum of its two shares.
    """

    steps: int = 50

    name = "ig"

    @property
    def response(self) -> Response:
        return "invariant"

    def weigh(self, model: Model, text: str, target: int) -> Tensor:
        if not isinstance(reader := reader_of(model), Tokeniser):
            raise InputError(
                "ig needs a model whose embeddings can be seen, such as a transformer. Use occlusion or lime."
            )
        classifier = reader.module

        def integrate(text: str) -> Tensor:
            tokens, spans = encoding = classifier.encode([text])[0]
            ids = tuple(classifier.filler if at in spans else token for at, token in enumerate(tokens.ids))
            baseline = tokens._replace(ids=ids)
            arguments = classifier, model.task, baseline, tokens, target, self.steps, self.output
            shares = reader.cache(arguments, lambda: _integrate(*arguments))
            words = torch.tensor(encoding.words(text), dtype=torch.long)
            return torch.zeros(len(text.split())).index_add(0, words, shares[list(spans)].float().cpu())

        return on_normal_form(integrate, text, reader.normalise(text))


def _embedded(classifier: TextClassifier, rows: list[Tokens], edit: Callable[[Tensor], Tensor]) -> Tensor:
    """The logits, with `edit` applied to the output of each call of an embedding layer."""
    with ExitStack() as hooks:
        for layer in classifier.embeddings:
            hooks.enter_context(layer.register_forward_hook(lambda _, inputs, output: edit(output)))
        return classifier.run(rows)


@torch.no_grad()
def _embeddings(classifier: TextClassifier, tokens: Tokens) -> list[Tensor]:
    outputs: list[Tensor] = []

    def record(output: Tensor) -> Tensor:
        outputs.append(output)
        return output.clone()

    _embedded(classifier, [tokens], record)
    calls = 1 + classifier.body.config.is_encoder_decoder
    if len(outputs) != calls or any(
        output.dim() != 3 or output[..., 0].numel() < len(tokens.ids) for output in outputs
    ):
        raise InputError(
            f"ig finds no embedding for each subword in the {type(classifier.body).__name__}. Use occlusion or lime."
        )
    return outputs


@torch.enable_grad()
def _integrate(
    classifier: TextClassifier, task: Task, baseline: Tokens, tokens: Tokens, target: int, steps: int, output: Output
) -> Tensor:
    """The integrated gradient of each token, [tokens]."""
    starts, ends = _embeddings(classifier, baseline), _embeddings(classifier, tokens)
    (nodes, weights), length = gauss_legendre(steps), len(tokens.ids)
    total = ends[0].new_zeros(length)
    for part in classifier.passes(torch.arange(steps), length):
        # Each token has its own position on the path, so the derivative by that position is the token's integrand.
        alphas = nodes[part, None].to(total).repeat(1, length).requires_grad_()
        points = map(partial(_interpolate, alphas), starts, ends, count())
        logits = _embedded(classifier, [tokens] * len(part), lambda _, points=points: next(points))  # type: ignore[misc]
        scores = task.pick(logits, logits.new_full((len(part),), target).long(), output)
        total += weights[part].to(total) @ torch.autograd.grad(scores.sum(), alphas)[0]
    return total


def _interpolate(alphas: Tensor, start: Tensor, end: Tensor, shift: int) -> Tensor:
    """One text's embeddings at each row of `alphas`, [steps, tokens]. A decoder reads the tokens shifted by one."""
    # XLNet puts the batch on the second axis, and Longformer pads the text.
    positions = start[..., 0].numel()
    alphas = functional.pad(alphas, (shift, positions - alphas.shape[1] - shift), value=1.0)
    return start + (alphas if len(start) == 1 else alphas.T)[..., None] * (end - start)


# The explainers that read only a text's normal form. A subclass may read more, so types are compared exactly.
NORMAL_FORM_READERS: set[type[Explainer]] = {WordOcclusion, WordIG}


def reads_only_normal_form(explainer: Explainer) -> bool:
    return type(explainer) in NORMAL_FORM_READERS and explainer.repeatable
