"""Evaluating a model with some features replaced, for the explainers that need no gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from nullsight.core.models.model import Model, rows_per_pass
from nullsight.core.models.task import Output
from nullsight.explainers.calculus import batches
from nullsight.families.networks.prefix import Cut, Rectified, cut

# What turns logits into the explained outputs, unless the logits themselves are explained.
Squash = Callable[[Tensor], Tensor] | None

# Larger passes leave the processor's cache, and have their memory handed back to the system each time.
_CACHED_BYTES = 2**21
# With a smaller background, little is shared between the points of one mask.
_FEWEST_SHARED = 4
# Whole multiples of the widest vector keep every row of a pass aligned.
_ALIGNED = 32
# The written-out passes hold each unit for each background row and each feature, or each aligned mask, at once.
_MOST_SHARED = 2**24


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
    link = None if output == "logit" else network.task.probabilities
    if isinstance(model, Rectified) and _can_share(model, background) and not x.requires_grad:
        means = _of_perceptron(model, x, masks, background, link)
    else:
        means = _after_head(model, x, masks, background, link)
    return network.task.pick(means.flatten(0, 1), target.repeat_interleave(len(masks))).view(len(x), -1).T


def paired_scores(network: Model, x: Tensor, target: Tensor, output: Output, masks: Tensor, starts: Tensor) -> Tensor:
    """As `masked_scores`, but each mask has its own one of the `starts` for a background: [rows, masks]."""
    if (encoder := network.encoder) is not None:
        return paired_scores(network.body, encoder(x), target, output, masks[:, encoder.source], encoder(starts))
    model, found = cut(network, x), []
    if (matrix := model.matrix) is None:
        size = 2**22 // masks.numel()
    else:
        kept, absent = masks.flatten(1).to(x), model.head(starts * ~masks)
        size = _CACHED_BYTES // max(absent.nbytes, kept.nbytes) if x.is_cpu else rows_per_pass(absent) // len(absent)
    for rows, classes in zip(x.split(max(1, size)), target.split(max(1, size)), strict=True):
        if matrix is None:
            logits = network.logits(torch.where(masks, rows[:, None], starts).flatten(0, 1))
        else:
            logits = model.tail((rows.flatten(1)[:, None] * kept @ matrix).add_(absent).flatten(0, 1))
        found.append(network.task.pick(logits, classes.repeat_interleave(len(masks)), output))
    return torch.cat(found).view(len(x), -1)


def _can_share(model: Rectified, background: Tensor) -> bool:
    held = max(model.matrix.numel(), _ALIGNED * model.back.width)
    return _FEWEST_SHARED <= len(background) <= _MOST_SHARED // held


def _of_perceptron(model: Rectified, x: Tensor, masks: Tensor, background: Tensor, link: Squash) -> Tensor:
    """The mean outputs, [rows, masks, outputs]."""
    weight, origin = model.matrix.T[:, None], model.head(torch.zeros_like(x[:1])).T
    size = _CACHED_BYTES // (model.back.width * x.itemsize) if x.is_cpu else rows_per_pass(origin.T)
    spread, found = weight * background.flatten(1), []
    for some in masks.flatten(1).split(max(1, size // len(background) // _ALIGNED) * _ALIGNED):
        some = some.T.to(x, memory_format=torch.contiguous_format)
        absent, means = (spread @ (1 - some)).add_(origin[..., None]), []
        for rows in x.flatten(1).split(max(1, size // max(some.shape))):
            at_once = min(len(rows), max(1, size // absent[0].numel()))
            means.append(model.back.mean_of_sums((weight * rows) @ some, absent, link, at_once))
        found.append(torch.cat(means))
    return torch.cat(found, 1)


def _after_head(model: Cut, x: Tensor, masks: Tensor, background: Tensor, link: Squash) -> Tensor:
    """The same for any tail."""
    matrix, origin = model.matrix, model.head(torch.zeros_like(x[:1]))

    def through(some: Tensor, rows: Tensor) -> Tensor:
        """The head's linear part on each masked row, [rows, masks, ...]."""
        masked = (rows[:, None] * some).flatten(0, 1)
        moved = model.head(masked) - origin if matrix is None else masked.flatten(1) @ matrix
        return moved.unflatten(0, (len(rows), -1))

    size, found = rows_per_pass(origin), []
    if matrix is not None and x.is_cpu:
        size = min(size, 2 * _CACHED_BYTES // origin.nbytes)
    for some in masks.split(max(1, size // len(background))):
        some = some.to(x)
        absent, means = through(1 - some, background) + origin, []
        for rows in batches(len(x), absent.flatten(0, 1), size):
            points = through(some, x[rows])[:, None] + absent
            outputs = model.tail(points.flatten(0, 2))
            means.append((outputs if link is None else link(outputs)).unflatten(0, points.shape[:3]).mean(1))
        found.append(torch.cat(means))
    return torch.cat(found, 1)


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
