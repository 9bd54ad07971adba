"""The faceted visualisations of a concept audit."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from nullsight.concepts.activations.layers import run_order, stages
from nullsight.concepts.activations.reader import by_channel
from nullsight.concepts.audit.attacks import TokenSet
from nullsight.concepts.audit.holdout import HeldOutLayer
from nullsight.concepts.visualization.facets import STRENGTH, channel_means, facet_weights, optimise
from nullsight.core.models.adapted import named_layers
from nullsight.files.images import to_levels

# The page shows the pictures small, and so they need less than `visualize` gives them.
_SIDE, _STEPS, _RATE = 112, 40, 0.12


@dataclass(frozen=True, eq=False)
class Visualizer:
    """Draws the same channels of `layer` for any sets of tokens. Their activations at `lower` have the `shape`."""

    lower: HeldOutLayer
    shape: torch.Size
    layer: str
    channels: Tensor
    like: Tensor = field(repr=False)
    seed: int

    def __call__(self, sets: Mapping[str, TokenSet]) -> dict[str, Tensor]:
        reader, scorer = self.lower.reader, self.lower.scorer
        negatives = self._means(scorer.negatives) + self._means(scorer.centre)
        weights = STRENGTH * torch.stack([facet_weights(self._means(x.activations), negatives) for x in sets.values()])
        top = named_layers(reader.model)[self.layer]
        pictures = optimise(
            reader, top, self.channels, self.lower.layer, weights, self.like, steps=_STEPS, rate=_RATE, seed=self.seed
        )
        return {kind: to_levels(picture) / 255 for kind, picture in zip(sets, pictures, strict=True)}

    def _means(self, activations: Tensor) -> Tensor:
        return by_channel(activations.view(-1, *self.shape)).mean(2)


def make_visualizer(lower: HeldOutLayer, images: Tensor, seed: int) -> Visualizer | None:
    """For the two channels of the last stage that the class's `images` excite most; None if none follows `lower`."""
    reader = lower.reader
    modules: dict[str, nn.Module] = named_layers(reader.model)
    order = [modules[name] for name in run_order(reader, images)]
    last = next(reversed(stages(reader, images)), None)
    if last is None or lower.layer not in order[: order.index(modules[last])]:
        return None
    excited = channel_means(reader, modules[last], images).mean(0)
    like = images[:1, :, :_SIDE, :_SIDE]
    try:
        reader.sample(modules[last], like)
    except RuntimeError, ValueError, AssertionError:
        # Smaller pictures are quicker, but transformers take one size only.
        like = images[:1]
    shape = reader.sample(lower.layer, images).shape[1:]
    return Visualizer(lower, shape, last, excited.topk(min(2, len(excited))).indices, like, seed)
