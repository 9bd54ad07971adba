"""Occlusion and integrated gradients for the words of a sentence."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.data.text.schema import to_texts
from nullsight.errors import InputError
from nullsight.explainers.base import Explainer, Response
from nullsight.explainers.calculus import gauss_legendre
from nullsight.models.memo import remembered
from nullsight.models.model import Model
from nullsight.models.task import Output, Task
from nullsight.models.text.readers import reader_of
from nullsight.models.text.transformer import TextClassifier, Tokeniser, Tokens


@dataclass(frozen=True, eq=False)
class WordExplainer(Explainer):
    """Explains one text at a time, with a number for each of its words."""

    uses_gradients = False
    differentiable = False

    @abstractmethod
    def weigh(self, model: Model, text: str, target: int) -> Tensor:
        """[words], for a text that has some."""

    def attribute(self, network: Model, x: Tensor, target: Tensor) -> Tensor:
        reader_of(network)
        found = x.new_zeros(len(x), network.schema.width)
        for row, text, column in zip(found, to_texts(x), target.tolist(), strict=True):
            if count := len(text.split()):
                row[:count] = self.weigh(network, text, column)
        return found


@dataclass(frozen=True, eq=False)
class WordOcclusion(WordExplainer):
    """The fall in output when a word is left out."""

    name = "occlusion"

    @property
    def response(self) -> Response:
        return "invariant"

    def weigh(self, model: Model, text: str, target: int) -> Tensor:
        return falls(model, [(text, place) for place in range(len(text.split()))], target, self.output)


def falls(model: Model, pairs: Sequence[tuple[str, int]], target: int, output: Output) -> Tensor:
    """For each text and place, how far the output falls without the word that stands there."""
    reader = reader_of(model)
    logits = torch.cat([reader.logits([text for text, _ in pairs]), reader.occluded(pairs)]).double()
    whole, rest = model.task.pick(logits, logits.new_full((len(logits),), target).long(), output).chunk(2)
    return whole - rest


@dataclass(frozen=True, eq=False)
class WordIG(WordExplainer):
    """Integrated gradients of the embedding layer's output, summed over each word's tokens.

    The baseline has the padding token in place of all but those that the tokeniser adds.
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
        tokens, found = reader.module.tokens([text])[0], torch.zeros(len(text.split()) + 1)
        if tokens.ids:
            each = _integrate(reader.module, model.task, tokens, target, self.steps, self.output)
            found.index_add_(0, torch.tensor(tokens.words) + 1, each.float().cpu())
        return found[1:]


@remembered(lambda *arguments: arguments)
@torch.enable_grad()
def _integrate(
    classifier: TextClassifier, task: Task, tokens: Tokens, target: int, steps: int, output: Output
) -> Tensor:
    """[tokens]."""
    ids, layer = torch.tensor([tokens.ids], device=classifier.body.device), classifier.embeddings
    blank = ids.masked_fill(ids.new_tensor([tokens.words]) >= 0, classifier.filler)
    seen: list[Tensor] = []
    with torch.no_grad(), layer.register_forward_hook(lambda _, inputs, out: seen.append(out.clone())):
        classifier.run(blank)
        classifier.run(ids)
    (start, end), (nodes, weights) = (seen[0], seen[len(seen) // 2]), gauss_legendre(steps)
    mean = torch.zeros_like(start[0])
    for part in classifier.passes(torch.arange(steps), ids.shape[1]):
        points = (start + nodes[part, None, None].to(start) * (end - start)).requires_grad_()
        with layer.register_forward_hook(lambda *_, points=points: points.clone()):
            logits = classifier.run(ids.expand(len(part), -1))
        (slopes,) = torch.autograd.grad(task.pick(logits, ids.new_full((len(part),), target), output).sum(), points)
        mean += torch.tensordot(weights[part].to(slopes), slopes, 1)
    return ((end - start)[0] * mean).sum(1)
