"""The faceted visualisations of a concept audit."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from nullsight.concepts.activations.layers import run_order, stages
from nullsight.concepts.activations.reader import Reader
from nullsight.concepts.audit.holdout import Split
from nullsight.concepts.inputs import sample_rows
from nullsight.concepts.visualization.facets import STEPS, STRENGTH, channel_means, facet_weights, optimise
from nullsight.files.images import to_levels
from nullsight.models.passes.layers import named_layers

_SIDE = 128


@dataclass(frozen=True, eq=False)
class Visualizer:
    """Paints the same channels of `layer`, from the same draws, for any tokens."""

    reader: Reader
    layer: str
    channels: Tensor
    lower: nn.Module
    negatives: Tensor = field(repr=False)
    like: Tensor = field(repr=False)
    seed: int

    def __call__(self, tokens: Tensor) -> Tensor:
        weights = STRENGTH * facet_weights(channel_means(self.reader, self.lower, tokens), self.negatives)
        top = named_layers(self.reader.model)[self.layer]
        pictures = optimise(
            self.reader, top, self.channels, self.lower, weights, self.like, steps=STEPS, seed=self.seed
        )
        return to_levels(pictures) / 255


def make_visualizer(reader: Reader, lower: nn.Module, parts: Split, seed: int) -> Visualizer | None:
    """For the two channels of the last stage that the class excites most; None if no stage follows `lower`."""
    modules = named_layers(reader.model)
    order = [modules[name] for name in run_order(reader, parts.images)]
    last = next(reversed(stages(reader, parts.images)), None)
    if last is None or lower not in order[: order.index(modules[last])]:
        return None
    excited = channel_means(reader, modules[last], parts.images).mean(0)
    like = parts.images[:1, :, :_SIDE, :_SIDE]
    try:
        reader.sample(modules[last], like)
    except (RuntimeError, ValueError, AssertionError):
        # Smaller pictures are quicker, but transformers take one size only.
        like = parts.images[:1]
    negatives = channel_means(reader, lower, sample_rows(parts.negatives, 100, seed))
    return Visualizer(reader, last, excited.topk(min(2, len(excited))).indices, lower, negatives, like, seed)
