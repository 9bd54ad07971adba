"""Evaluating a model with some features replaced, for the explainers that need no gradient."""

import torch
from torch import Tensor

from nullsight.explainers.calculus import batches
from nullsight.models.model import Model, rows_per_pass
from nullsight.models.task import Output
from nullsight.symmetries.cut import Cut, cut

# Larger passes leave the processor's cache, and have their memory handed back to the system each time.
_CACHED_BYTES = 2**22


def masked_scores(
    network: Model, x: Tensor, target: Tensor, output: Output, masks: Tensor, background: Tensor
) -> Tensor:
    """The explained number with each mask's features from x and the others from the background, [masks, rows].

    `masks` is [masks, *input shape]. The result is averaged over the background's rows. The head is affine, so the
    parts from x and from the background go through it apart, and are added after it.
    """
    if (encoder := network.encoder) is not None:
        # Hiding a column is hiding all its slots, behind which the model is one of plain numbers.
        return masked_scores(network.body, encoder(x), target, output, masks[:, encoder.source], encoder(background))
    model = cut(network, x)
    if type(model) is Cut:
        return _by_substitution(network, x, target, output, masks, background)
    matrix = model.matrix
    origin = model.head(torch.zeros_like(x[:1]))
    shared = matrix is not None and len(background) * matrix.numel() <= _CACHED_BYTES
    if matrix is not None and shared:
        # One product with a mask gives the head's change for every row of the background.
        spread, whole = (
            (background.flatten(1)[:, None] * -matrix.T).flatten(0, 1),
            model.head(background).detach().flatten(),
        )

    def through(some: Tensor, rows: Tensor) -> Tensor:
        """The head's linear part on each masked row, [rows, masks, ...]."""
        masked = (rows[:, None] * some).flatten(0, 1)
        moved = model.head(masked) - origin if matrix is None else masked.flatten(1) @ matrix
        return moved.unflatten(0, (len(rows), -1))

    size, found = rows_per_pass(origin), []
    if shared and x.is_cpu:
        size = min(size, _CACHED_BYTES // origin.nbytes)
    for some in masks.split(max(1, size // len(background))):
        some = some.to(x)
        if shared:
            absent = torch.addmm(whole, some.flatten(1), spread.T).view(len(some), len(background), -1)
        else:
            absent = (through(1 - some, background) + origin).transpose(0, 1).contiguous()
        columns = []
        for rows in batches(len(x), absent.flatten(0, 1), size):
            present = through(some, x[rows])
            points = (present[:, :, None] + absent).flatten(0, 1)
            if output == "logit":
                means = model.mean_tail(points)
            else:
                means = (
                    network.task.probabilities(model.tail(points.flatten(0, 1))).unflatten(0, points.shape[:2]).mean(1)
                )
            columns.append(network.task.pick(means, target[rows].repeat_interleave(len(some))).view(-1, len(some)))
        found.append(torch.cat(columns).T)
    return torch.cat(found)


def _by_substitution(
    network: Model, x: Tensor, target: Tensor, output: Output, masks: Tensor, background: Tensor
) -> Tensor:
    # A model that is called on the user's own tables pays for every call, so it gets many rows at once.
    size, found = rows_per_pass(x) * (1 if network.gradients else 8), []
    for some in masks.bool().split(max(1, size // len(background))):
        columns = []
        for rows in batches(len(x), background.expand(len(some), *background.shape).flatten(0, 1), size):
            points = torch.where(some[:, None], x[rows][:, None, None], background)
            classes = target[rows].repeat_interleave(len(some) * len(background))
            columns.append(network.score(points.flatten(0, 2), classes, output).view(points.shape[:3]).mean(2))
        found.append(torch.cat(columns).T)
    return torch.cat(found)
