"""Models that the command line loads too. No peer is imported here, so that its import is not timed."""

from torch import nn

from nullsight.experiments.training import mlp


class Gelu(nn.Module):
    """A class of its own, so that it has to be traced where a plain sequence would not."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(784, 64), nn.Linear(64, 64), nn.Linear(64, 10)
        self.bend, self.bend_again = nn.GELU(), nn.GELU()

    def forward(self, x):
        return self.last(self.bend_again(self.second(self.bend(self.first(x)))))


def digit_cnn():
    """The usual kind, without a kernel."""
    stages = [nn.Sequential(nn.Conv2d(a, b, 3), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 16), (16, 32))]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(800, 10))


def breast_cancer():
    return mlp(30, 16, 16, 2)


def twenty_features():
    return mlp(20, 32, 16, 2)


def flows():
    return mlp(23, 8, 8, 7)


def flows_wide():
    return mlp(23, 128, 64, 7)


def mnist():
    return mlp(784, 16, 16, 10)


fashion_mnist_gelu = Gelu
