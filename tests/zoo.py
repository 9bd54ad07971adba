"""Small models of every shape that users bring, and dense references for them."""

import types

import torch
from torch import nn
from torch.nn import functional as F

from nullsight.core.models.guard import seeded
from nullsight.experiments.training import GraphNetwork, mlp


class Custom(nn.Module):
    """A model whose forward pass is `function(self, x)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def made(build, seed=0):
    with seeded(seed):
        return build().eval()


def inputs(*shape, seed=1):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def small(*sizes, seed=0):
    return made(lambda: mlp(*sizes), seed)


def wrapped(model, function):
    return Custom(lambda m, x: function(m.inner(x)), inner=model)


OUTPUT_FORMS = {
    "tuple": lambda out: (out, None),
    "dict": lambda out: {"logits": out, "hidden": out * 2},
    "object": lambda out: types.SimpleNamespace(logits=out),
    "softmax": lambda out: out.softmax(1),
}


def convnet(channels=2, activation=nn.ReLU):
    return made(
        lambda: nn.Sequential(
            nn.Conv2d(3, channels, 3, stride=2, padding=1),
            activation(),
            nn.Conv2d(channels, 6, 3, padding=1),
            activation(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(54, 4),
        )
    )


def attention():
    def forward(m, x):
        tokens = m.embed(x).flatten(2).transpose(1, 2)
        normed = m.norm(tokens)[:, None]
        tokens = tokens + F.scaled_dot_product_attention(normed, normed, normed)[:, 0]
        return m.head(F.gelu(tokens).mean(1))

    return made(lambda: Custom(forward, embed=nn.Conv2d(3, 8, 4, 4), norm=nn.LayerNorm(8), head=nn.Linear(8, 4)))


def graph(layer, nodes=12, features=40):
    ring = torch.arange(nodes)
    edges = torch.stack([torch.cat([ring, (ring + 1) % nodes]), torch.cat([(ring + 1) % nodes, ring])])
    return made(lambda: GraphNetwork(edges, features, 3, layer)), inputs(nodes, features)


def nullity(function, x):
    """Of the dense Jacobian of an affine function of one input."""
    jacobian = torch.autograd.functional.jacobian(function, x, vectorize=True).reshape(-1, x.numel())
    return x.numel() - int(torch.linalg.matrix_rank(jacobian.double(), rtol=1e-6))


def relative(found, expected):
    found, expected = torch.as_tensor(found).detach().double(), torch.as_tensor(expected).detach().double()
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())
