"""Evaluating a model with some features replaced, for the explainers that need no gradient."""

import torch
from torch import Tensor

from nullsight.core.models.model import Model
from nullsight.core.models.task import Output
from nullsight.explainers.prefix import affine_prefix


def masked_scores(model: Model, x: Tensor, target: Tensor, output: Output, masks: Tensor, background: Tensor) -> Tensor:
    """The explained number with each mask's features from x and the others from the background, [masks, rows].

    `masks` is [masks, *input shape], and boolean. `background` is [points, 1, *input shape] or, to give each mask its
    own, [points, masks, *input shape]. The result is averaged over the points.
    """
    if (encoder := model.encoder) is not None:
        # Hiding a column is hiding all its slots, behind which the model is one of plain numbers.
        slots = encoder(background.flatten(0, 1)).unflatten(0, background.shape[:2])
        return masked_scores(model.body, encoder(x), target, output, masks[:, encoder.source], slots)
    prefix = affine_prefix(model, x)
    size, scores = prefix.mixtures_per_pass(x), []
    for start in range(0, len(masks), count := max(1, size // len(background))):
        part = slice(start, start + count)
        mix = prefix.mixer(masks[part], background if background.shape[1] == 1 else background[:, part])
        rows_at_once, means = max(1, size // (len(background) * len(masks[part]))), []
        for rows, classes in zip(x.split(rows_at_once), target.split(rows_at_once), strict=True):
            logits = prefix.tail(mix(rows).flatten(0, 2))
            values = model.task.probabilities(logits) if output == "probability" else logits
            mean = values.reshape(len(rows), len(background), -1).mean(1).view(-1, values.shape[1])
            means.append(model.task.pick(mean, classes.repeat_interleave(len(mean) // len(rows))).view(len(rows), -1))
        scores.append(torch.cat(means).T)
    return torch.cat(scores)
