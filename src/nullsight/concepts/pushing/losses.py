"""What the two pushes lower, for an attacker who has the model that is explained."""

import torch
from torch import Tensor, nn

from nullsight.concepts.activations.reader import Reader, by_channel
from nullsight.concepts.pushing.descent import Loss


def class_direction(gradients: Tensor, shape: torch.Size) -> Tensor:
    """The class's mean gradient [width], estimated so that it holds for images other than these [images, width].

    Most of a sample's mean gradient records where its objects happened to stand. So the part that varies with position
    is shrunk by its reliability (James and Stein), though never below a quarter.
    """
    mean = gradients.mean(0).reshape(1, *shape)
    local = by_channel(gradients.reshape(-1, *shape))
    local = local - local.mean(2, keepdim=True)
    if len(local) > 1 and (signal := local.mean(0).square().sum()) > 0:
        noise = local.var(0).sum() / len(local)
        by_channel(mean).sub_((noise / signal).clamp_max(0.75) * local.mean(0))
    return mean.flatten()


def distance_loss(reader: Reader, layer: nn.Module, centroid: Tensor) -> Loss:
    """The squared distance of each activation from `centroid` [width]."""
    return lambda x: (reader.search(layer, x).reshape(len(x), -1) - centroid).square().sum(1)


def height_loss(reader: Reader, layer: nn.Module, direction: Tensor) -> Loss:
    """The height of each activation along `direction` [width]."""
    unit = torch.nn.functional.normalize(direction, dim=0, eps=1e-30)
    return lambda x: reader.search(layer, x).reshape(len(x), -1) @ unit
