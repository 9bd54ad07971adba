"""The small models that the experiments and benchmarks audit."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nullsight.core.models.guard import seeded
from nullsight.errors import require


def mlp(*sizes: int) -> nn.Module:
    """ReLU layers of these sizes. The paper's is (inputs, 16, 16, classes)."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(sizes):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    """For 28×28 digits. Its first layer overlaps, yet has few enough channels for its stride to leave a kernel."""
    return nn.Sequential(
        nn.Conv2d(1, 2, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(2, 16, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(400, 10),
    )


class GraphNetwork(nn.Module):
    """Two graph layers (`GCNConv`, `GATConv` or `SAGEConv`), closed over the edges."""

    edges: Tensor

    def __init__(self, edges: Tensor, features: int, classes: int, layer: str = "GCNConv") -> None:
        super().__init__()
        kind = getattr(require("torch_geometric.nn"), layer)
        self.first, self.second = kind(features, 16), kind(16, classes)
        self.register_buffer("edges", edges)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(functional.dropout(self.first(x, self.edges).relu(), 0.5, self.training), self.edges)


def train(
    build: Callable[[], nn.Module], x: Tensor, y: Tensor, *, steps: int, nodes: Any = None, seed: int = 0
) -> nn.Module:
    """Adam on batches of 128 rows or, with `nodes`, on those nodes of the whole graph."""
    with seeded(seed), torch.enable_grad():
        model = build().train()
        optimiser = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=0 if nodes is None else 5e-4, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.02 if nodes is None else 1.0, steps)
        for _ in range(steps):
            rows = torch.randint(len(x), (128,)) if nodes is None else nodes
            optimiser.zero_grad()
            functional.cross_entropy(model(x[rows]) if nodes is None else model(x)[rows], y[rows]).backward()
            optimiser.step()
            schedule.step()
        optimiser.zero_grad()
    return model.eval()
