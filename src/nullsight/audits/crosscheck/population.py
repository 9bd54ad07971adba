"""Interventional SHAP over a population, which depends on the model's function alone."""

import torch
from torch import Tensor

from nullsight.core.explainer import Explainer
from nullsight.core.models.model import Model, evaluate
from nullsight.core.schema import Schema
from nullsight.registry import families, first

# The rows that it is taken over.
_BACKGROUND = 2000


def population_values(model: Model, x: Tensor, population: Tensor, target: int, *, orders: int, seed: int) -> Tensor:
    """[rows, columns], in float64 on the CPU. If they cannot be had exactly, from so many `orders` of the columns."""
    background, targets = population[:_BACKGROUND], torch.full((len(x),), target, device=x.device)
    if (exact := exact_explainer(model, background)) is not None:
        return by_column(exact.explain(model, x, targets), model.schema)
    generator, width = torch.Generator().manual_seed(seed), x.shape[1]
    values, counts = torch.zeros(x.shape).double(), torch.zeros(len(x), 1)
    for turn in range(orders):
        # Each order is walked both ways, from one background row for each row, which halves the noise.
        if turn % 2 == 0:
            others = population[torch.randint(len(population), (len(x),), generator=generator)]
            places = torch.rand(x.shape, generator=generator).argsort(1)
        places = width - 1 - places
        taken = (places[:, None] < torch.arange(width + 1)[:, None]).to(x.device)
        logits = evaluate(model, x[:, None].where(taken, others[:, None]).flatten(0, 1))
        steps = model.task.pick(logits, targets.repeat_interleave(width + 1)).view(len(x), -1).double().cpu().diff()
        answered = steps.isfinite().all(1, keepdim=True)
        values, counts = values + steps.gather(1, places).where(answered, 0), counts + answered
    return values / counts.clamp_min(1)


def exact_explainer(model: Model, background: Tensor) -> Explainer | None:
    return first(family.interventional(model, background) for family in families())


def by_column(attributions: Tensor, schema: Schema) -> Tensor:
    """With each interaction shared equally among its columns, in float64 on the CPU."""
    attributions = attributions.detach().double().cpu()
    values = attributions[:, : schema.width].clone()
    for columns, joint in zip(schema.interactions, attributions[:, schema.width :].T, strict=False):
        values[:, list(columns)] += joint[:, None] / len(columns)
    return values
