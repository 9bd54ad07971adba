"""Evaluating a model with some features replaced, for the explainers that need no gradient."""

import torch
from torch import Tensor

from nullsight.explainers.calculus import batches
from nullsight.models.network import Output, rows_per_pass
from nullsight.symmetries.cut import Cut


def masked_scores(model: Cut, x: Tensor, target: Tensor, output: Output, masks: Tensor, background: Tensor) -> Tensor:
    """The explained number with each mask's features from x and the others from the background, [masks, rows].

    `masks` is [masks, *input shape]. The result is averaged over the background's rows. The head is affine, so the
    parts from x and from the background go through it apart, and are added after it.
    """
    origin = model.head(torch.zeros_like(x[:1]))
    pairs = max(1, min(rows_per_pass(origin), rows_per_pass(x) * 4) // len(background))
    found = []
    for some in masks.split(pairs):
        some = some.to(x)[:, None]
        absent = (model.head(((1 - some) * background).flatten(0, 1)) - origin).unflatten(0, (len(some), 1, -1))
        columns = []
        for rows in batches(len(x), absent.flatten(0, 2)):
            present = model.head((some * x[rows]).flatten(0, 1)).unflatten(0, (len(some), -1, 1))
            logits = model.tail((present + absent).flatten(0, 2))
            classes = target[rows].repeat_interleave(len(background)).repeat(len(some))
            columns.append(model.network.pick(logits, classes, output).view(len(some), -1, len(background)).mean(2))
        found.append(torch.cat(columns, 1))
    return torch.cat(found)
