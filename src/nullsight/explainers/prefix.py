"""Cutting a model after its first affine layer, so that explainers can work in that layer's few coordinates."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.derivatives import gradient
from nullsight.core.models.model import Model, rows_per_pass
from nullsight.core.models.task import Output
from nullsight.registry import families, first


@dataclass(frozen=True)
class AffinePrefix:
    """A model as tail ∘ head, with an affine head. This class's head is the identity, for where no layer qualifies."""

    model: Model

    def head(self, x: Tensor) -> Tensor:
        return x

    def tail(self, z: Tensor) -> Tensor:
        """The logits, from the head's output, which may be overwritten."""
        return self.model.logits(z)

    def scores(self, points: Tensor, target: Tensor, output: Output) -> Tensor:
        """The explained number at head outputs `points`, [samples, rows, ...] -> [samples, rows]."""
        logits = self.tail(points.flatten(0, 1))
        return self.model.task.pick(logits, target.repeat(len(points)), output).view(points.shape[:2])

    def slopes(self, points: Tensor, target: Tensor, output: Output) -> Tensor:
        """The gradients of `scores`, shaped like `points`."""
        return gradient(lambda at: self.scores(at, target, output), points)

    def pull_back(self, x: Tensor, slope: Tensor) -> Tensor:
        """A gradient with respect to the head's output, as one with respect to inputs like `x`."""
        return slope

    def mixer(self, masks: Tensor, background: Tensor) -> Callable[[Tensor], Tensor]:
        """A function from rows to the head's output on their mixtures with the background, [rows, points, masks, ...].

        A mixture has the row's values where its mask is true. `background` is [points, 1 or masks, *input shape].
        """
        return lambda rows: torch.where(masks, rows[:, None, None], background)

    def mixtures_per_pass(self, x: Tensor) -> int:
        # A model that is called on the user's own tables pays for every call, so it gets many rows at once.
        return rows_per_pass(x) * (1 if self.model.gradients else 8)


def affine_prefix(model: Model, x: Tensor) -> AffinePrefix:
    """The model, cut after a first layer if its family finds one that suits inputs like `x`."""

    def find() -> AffinePrefix:
        return first(family.affine_prefix(model, x[:1].detach().clone()) for family in families()) or AffinePrefix(
            model
        )

    return model.cache(("prefix", x.shape[1:]), find)
