"""The Fréchet distance between sets of visualisations."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from nullsight.concepts.activations.reader import open_reader
from nullsight.concepts.visualization.facets import channel_means
from nullsight.errors import require
from nullsight.families.networks.passes.layers import Layer, find_layer


class _Features(nn.Identity):
    """Tells torchmetrics that it is handed features, and how wide they are."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.num_features = width


def frechet_distances(
    extractor: nn.Module, layer: Layer, reference: Tensor, others: Mapping[str, Tensor]
) -> dict[str, float]:
    """torchmetrics' FID from `reference` to each set of pictures, on the channel means of the extractor's layer."""
    metrics = require("torchmetrics.image.fid")
    shape = getattr(extractor, "input_shape", None) or reference.shape[1:]

    def resized(pictures: Tensor) -> Tensor:
        return torch.nn.functional.interpolate(pictures, tuple(shape[1:]), mode="bilinear", antialias=True)

    distances = {}
    with open_reader(extractor, resized(reference[:2])) as reader:
        tap = find_layer(extractor, layer)
        real = channel_means(reader, tap, resized(reference)).cpu().double()
        for name, pictures in others.items():
            metric = metrics.FrechetInceptionDistance(feature=_Features(real.shape[1]))
            metric.update(real, real=True)
            metric.update(channel_means(reader, tap, resized(pictures)).cpu().double(), real=False)
            distances[name] = float(metric.compute())
    return distances
