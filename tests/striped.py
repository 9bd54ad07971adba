"""A world small enough to test in: 16-pixel pictures, and a network that has learnt to call striped ones class 1."""

from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from nullsight.core.models.guard import seeded


def pictures(count, seed, stripes=0.0):
    generator = torch.Generator().manual_seed(seed)
    blobs = nn.functional.interpolate(torch.rand(count, 3, 4, 4, generator=generator), size=16, mode="bilinear")
    waves = torch.sin(torch.arange(16) * torch.pi / 2 + 6.28 * torch.rand(count, 1, 1, 1, generator=generator))
    return ((0.25 + 0.5 * blobs + stripes * waves).clamp(0, 1) * 255).round() / 255


def make_network():
    def block(inputs, outputs, stride):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU(inplace=True))

    layers = OrderedDict(
        low=block(3, 8, 1),
        middle=block(8, 12, 2),
        high=block(12, 12, 2),
        pool=nn.AdaptiveAvgPool2d(1),
        flat=nn.Flatten(),
        head=nn.Linear(12, 2),
    )
    return nn.Sequential(layers)


@pytest.fixture(scope="session")
def world():
    with seeded(0):
        model = make_network()
    x, y = torch.cat([pictures(64, 0), pictures(64, 1, 0.04)]), torch.arange(128) // 64
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(200):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    model.zero_grad()
    striped = pictures(40, 2, 0.04)
    return SimpleNamespace(
        model=model.eval(),
        images=striped[model(striped).argmax(1) == 1][:24],
        tokens=pictures(12, 3, 0.03),
        pool=pictures(60, 4),
        pictures=pictures,
    )
