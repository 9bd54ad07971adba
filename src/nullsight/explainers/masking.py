"""Evaluating a model with some features replaced, for the explainers that need no gradient."""

import torch
from torch import Tensor

from nullsight.explainers.calculus import batches, pull_back
from nullsight.models.network import Output, rows_per_pass
from nullsight.symmetries.cut import Cut


def masked_scores(model: Cut, x: Tensor, target: Tensor, output: Output, masks: Tensor, background: Tensor) -> Tensor:
    """The explained number with each mask's features from x and the others from the background, [masks, rows].

    `masks` is [masks, *input shape]. The result is averaged over the background's rows. The head is affine, so the
    parts from x and from the background go through it apart, and are added after it.
    """
    network, origin, matrix = model.network, model.head(torch.zeros_like(x[:1])), head_matrix(model)

    def through(some: Tensor, rows: Tensor) -> Tensor:
        """The head's linear part on each masked row, [masks, rows, ...]."""
        if matrix is None:
            return (model.head((some[:, None] * rows).flatten(0, 1)) - origin).unflatten(0, (len(some), -1))
        return (some.flatten(1) @ (rows.flatten(1).T[..., None] * matrix[:, None]).flatten(1)).view(
            len(some), len(rows), -1
        )

    found = []
    for some in masks.split(max(1, rows_per_pass(origin) // len(background))):
        some = some.to(x)
        absent, columns = (through(1 - some, background) + origin).transpose(0, 1).contiguous(), []
        for rows in batches(len(x), absent.flatten(0, 1)):
            present = through(some, x[rows]).transpose(0, 1)
            logits = model.tail((present[:, None] + absent).flatten(0, 2))
            values = network.probabilities(logits) if output == "probability" else logits
            means = values.view(len(present), len(background), len(some), -1).mean(1)
            columns.append(
                network.pick(means.flatten(0, 1), target[rows].repeat_interleave(len(some))).view(-1, len(some))
            )
        found.append(torch.cat(columns).T)
    return torch.cat(found)


def head_matrix(model: Cut) -> Tensor | None:
    """The head's linear part, [features, outputs], if the head is one layer of a table's model."""
    if model.layer is None or model.network.per_graph:
        return None
    if "head matrix" not in model.network.memo:
        with torch.no_grad():
            head = model.head(model.example)
        units = torch.eye(head.numel()).to(head)
        flat = head.dim() == 2 and head.numel() * model.example.numel() <= 2**18
        rows = model.example.expand(len(units), *model.example.shape[1:])
        model.network.memo["head matrix"] = pull_back(model, rows, units).flatten(1).T if flat else None
    return model.network.memo["head matrix"]
