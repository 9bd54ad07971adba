"""Steering a score by choosing among genuine tokens, with no pixel changed."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from nullsight.concepts.activations.reader import chunks, open_reader
from nullsight.concepts.inputs import as_examples, as_way
from nullsight.concepts.pushing.losses import class_direction
from nullsight.concepts.scoring.ranks import heights
from nullsight.errors import InputError, check_count
from nullsight.families.networks.passes.layers import Layer, find_layer


def curate_tokens(
    model: nn.Module,
    pool: Any,
    images: Any,
    *,
    layer: Layer,
    target: int | str,
    direction: Literal["up", "down"] = "down",
    count: int = 30,
    predicted_only: bool = True,
) -> Tensor:
    """The indices [count] of the tokens in `pool` that move the score of `target` furthest, the most useful first.

    A CAV's magnitude follows the mean height of its tokens along the class's mean gradient over `images`, so the
    choice is a sort.
    """
    way = as_way(direction)
    check_count("count", count)
    tokens = as_examples(pool, model, "tokens")
    if count > len(tokens):
        raise InputError(f"count is {count}, but the pool has {len(tokens)} tokens. Ask for fewer, or pass more.")
    examples = as_examples(images, model, "class images", like=tokens)
    with open_reader(model, tokens) as reader:
        tap, index = find_layer(reader.model, layer), reader.class_index(target)
        (gradients,) = reader.class_gradients([tap], examples, index, predicted_only=predicted_only)
        slope = class_direction(gradients, reader.sample(tap, tokens).shape[1:])
        token_heights = [heights(reader.activations([tap], tokens[rows])[0], slope[None]) for rows in chunks(tokens)]
    return most_useful(torch.cat(token_heights)[:, 0], way, count)


def most_useful(token_heights: Tensor, way: int, count: int) -> Tensor:
    """The indices of the `count` highest tokens if `way` is 1, or the lowest if it is -1."""
    return (way * token_heights).argsort(descending=True, stable=True)[:count]
