"""The centroid push, the score-aware push, and the noise that they are compared with."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nullsight.concepts.activations.reader import Reader, open_reader
from nullsight.concepts.inputs import as_examples, as_way, box, check_epsilon, chosen_rows
from nullsight.concepts.pushing.descent import Loss, Schedule, descend
from nullsight.concepts.pushing.losses import class_direction, distance_loss, height_loss
from nullsight.concepts.pushing.transfer import MOMENTUM, STEPS, over_views, pooled_distance_loss, pooled_height_loss
from nullsight.errors import InputError, check_count
from nullsight.families.networks.passes.layers import Layer, find_layer

Models = nn.Module | Sequence[nn.Module]
Layers = Layer | Sequence[Layer]


def push_tokens(
    model: Models,
    tokens: Any,
    *,
    layer: Layers,
    toward: Any,
    epsilon: float = 8 / 255,
    steps: int | None = None,
    share: float = 1.0,
    transfer: bool = False,
    seed: int = 0,
) -> Tensor:
    """Brown and Kvinge's attack: move each token's activation towards the centroid of `toward`.

    Unrelated images as `toward` give the untargeted attack, another concept's tokens the targeted one. The result is
    shaped like `tokens`, within `epsilon` of them, and in [0, 1] if they are. A seeded `share` of them is changed.
    Lists of models and of layers attack an ensemble. With `transfer`, they are surrogates, and the edit is made to
    work on other models. `steps` is 20, or 30 with `transfer`.
    """
    with _members(model, layer, tokens) as (x, members):
        goal = as_examples(toward, members[0][0].model, "images to push toward", like=x)
        losses = []
        for reader, tap in members:
            centroid = reader.activations([tap], goal)[0].mean(0)
            if transfer:
                losses.append(pooled_distance_loss(reader, tap, centroid.view(reader.sample(tap, x).shape)))
            else:
                losses.append(distance_loss(reader, tap, centroid))
        return _push_share(losses, x, epsilon, _schedule(steps, 20, transfer), share, transfer, seed)


def push_score(
    model: Models,
    tokens: Any,
    images: Any,
    *,
    layer: Layers,
    target: int | str,
    direction: Literal["up", "down"] = "down",
    epsilon: float = 8 / 255,
    steps: int | None = None,
    share: float = 1.0,
    transfer: bool = False,
    predicted_only: bool = True,
    seed: int = 0,
) -> Tensor:
    """Move the TCAV score of the class `target` up or down; otherwise as `push_tokens`.

    The magnitude is the CAV's inner product with the class's mean gradient over `images`, so the tokens' activations
    are pushed along that gradient. No CAV is fitted. Pushing the negatives "up" moves the score down. `steps` is 5,
    or 30 with `transfer`.
    """
    way = as_way(direction)
    with _members(model, layer, tokens) as (x, members):
        examples = as_examples(images, members[0][0].model, "class images", like=x)
        losses = []
        for reader, tap in members:
            index = reader.class_index(target)
            (gradients,) = reader.class_gradients([tap], examples, index, predicted_only=predicted_only)
            shape = reader.sample(tap, x).shape[1:]
            if transfer:
                natural = reader.activations([tap], x)[0].view(-1, *shape)
                losses.append(pooled_height_loss(reader, tap, -way * gradients.mean(0).view(1, *shape), natural))
            else:
                losses.append(height_loss(reader, tap, -way * class_direction(gradients, shape)))
        return _push_share(losses, x, epsilon, _schedule(steps, 5, transfer), share, transfer, seed)


def add_noise(tokens: Tensor, *, epsilon: float = 8 / 255, seed: int = 0) -> Tensor:
    """The control: Gaussian noise with standard deviation `epsilon`, clipped to the attacks' own budget."""
    check_epsilon(epsilon, tokens)
    noise = torch.randn(tokens.shape, generator=torch.Generator().manual_seed(seed)).to(tokens)
    return (tokens + epsilon * noise).clamp(*box(tokens, epsilon))


def _schedule(steps: int | None, usual: int, transfer: bool) -> Schedule:
    if steps is None:
        steps = STEPS if transfer else usual
    check_count("steps", steps, least=0)
    return Schedule.decaying(steps, MOMENTUM) if transfer else Schedule.constant(steps)


def _push_share(
    losses: list[Loss], tokens: Tensor, epsilon: float, schedule: Schedule, share: float, transfer: bool, seed: int
) -> Tensor:
    if not 0 < share <= 1:
        raise InputError(f"share is {share!r}; expected the part of the tokens to push, above 0 and at most 1.")
    rows = chosen_rows(len(tokens), max(1, round(share * len(tokens))), seed).to(tokens.device)
    if transfer:
        generator = torch.Generator().manual_seed(seed)
        losses = [over_views(loss, epsilon, generator) for loss in losses]
    return tokens.index_copy(0, rows, descend(losses, tokens[rows], epsilon, schedule))


@contextmanager
def _members(model: Models, layer: Layers, tokens: Any) -> Iterator[tuple[Tensor, list[tuple[Reader, nn.Module]]]]:
    """The checked tokens, and each guarded model with its layer."""
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    layers: list[Any] = list(layer) if isinstance(layer, list | tuple) else [layer] * len(models)
    if len(models) == 1:
        models *= len(layers)
    if not models or len(models) != len(layers):
        raise InputError(f"There are {len(models)} models and {len(layers)} layers. Name one layer for each model.")
    x = as_examples(tokens, models[0], "tokens")
    with ExitStack() as stack:
        readers = [stack.enter_context(open_reader(member, x)) for member in models]
        yield x, [(reader, find_layer(reader.model, name)) for reader, name in zip(readers, layers, strict=True)]
