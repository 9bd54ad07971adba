"""Token pushing: small changes to a concept's examples that change what the concept seems to mean."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nullsight.concepts.activations.reader import Reader, by_channel, open_reader
from nullsight.concepts.inputs import as_examples, box, check_epsilon, in_unit_range
from nullsight.concepts.pushing.descent import Loss, descend
from nullsight.errors import InputError
from nullsight.models.passes.layers import Layer, find_layer

Models = nn.Module | Sequence[nn.Module]
Layers = Layer | Sequence[Layer]


def push_tokens(
    model: Models,
    tokens: Any,
    *,
    layer: Layers,
    toward: Any,
    epsilon: float = 8 / 255,
    steps: int = 20,
    share: float = 1.0,
    seed: int = 0,
) -> Tensor:
    """Brown and Kvinge's attack: move each token's activation towards the centroid of `toward`.

    Unrelated images as `toward` give the untargeted attack, another concept's tokens the targeted one. The result is
    shaped like `tokens`, within `epsilon` of them, and in [0, 1] if they are. A seeded `share` of them is changed.
    Lists of models and of layers attack an ensemble of surrogates.
    """
    with _members(model, layer, tokens) as (x, members):
        goal = as_examples(toward, members[0][0].model, "images to push toward", like=x)
        losses = [distance_loss(reader, tap, reader.activations([tap], goal)[0].mean(0)) for reader, tap in members]
        return _push_share(losses, x, epsilon, steps, share, seed)


def push_score(
    model: Models,
    tokens: Any,
    images: Any,
    *,
    layer: Layers,
    target: int | str,
    direction: Literal["up", "down"] = "down",
    epsilon: float = 8 / 255,
    steps: int = 5,
    share: float = 1.0,
    predicted_only: bool = True,
    seed: int = 0,
) -> Tensor:
    """Move the TCAV score of the class `target` up or down; otherwise as `push_tokens`.

    The magnitude is the CAV's inner product with the class's mean gradient over `images`, so the tokens' activations
    are pushed along that gradient. No CAV is fitted. Pushing the negatives "up" moves the score down.
    """
    if direction not in ("up", "down"):
        raise InputError(f"direction is {direction!r}; expected 'up' or 'down'.")
    with _members(model, layer, tokens) as (x, members):
        examples = as_examples(images, members[0][0].model, "class images", like=x)
        losses = []
        for reader, tap in members:
            index = reader.class_index(target, x)
            (gradients,) = reader.class_gradients([tap], examples, index, predicted_only=predicted_only)
            slope = class_direction(gradients, reader.sample(tap, x).shape[1:])
            losses.append(height_loss(reader, tap, slope if direction == "down" else -slope))
        return _push_share(losses, x, epsilon, steps, share, seed)


def add_noise(tokens: Tensor, *, epsilon: float = 8 / 255, seed: int = 0) -> Tensor:
    """The control: Gaussian noise with standard deviation `epsilon`, clipped to the attacks' own budget."""
    check_epsilon(epsilon, tokens)
    noise = torch.randn(tokens.shape, generator=torch.Generator().manual_seed(seed)).to(tokens)
    return (tokens + epsilon * noise).clamp(*box(tokens, epsilon, bounded=in_unit_range(tokens)))


def class_direction(gradients: Tensor, shape: torch.Size) -> Tensor:
    """The class's mean gradient [width], estimated so that it holds for images other than these [images, width].

    Most of a sample's mean gradient records where its objects happened to stand. So the part that varies with position
    is shrunk by its reliability (James and Stein), though never below a quarter.
    """
    mean = gradients.mean(0).reshape(1, *shape)
    local = by_channel(gradients.reshape(-1, *shape))
    local = local - local.mean(2, keepdim=True)
    if len(local) > 1 and (signal := local.mean(0).square().sum()) > 0:
        noise = local.var(0).sum() / len(local)
        by_channel(mean).sub_((noise / signal).clamp_max(0.75) * local.mean(0))
    return mean.flatten()


def distance_loss(reader: Reader, layer: nn.Module, centroid: Tensor) -> Loss:
    """The squared distance of each activation from `centroid` [width]."""
    return lambda x: (reader.search(layer, x).reshape(len(x), -1) - centroid).square().sum(1)


def height_loss(reader: Reader, layer: nn.Module, direction: Tensor) -> Loss:
    """The height of each activation along `direction` [width]."""
    unit = torch.nn.functional.normalize(direction, dim=0, eps=1e-30)
    return lambda x: reader.search(layer, x).reshape(len(x), -1) @ unit


def chosen_rows(rows: int, count: int, seed: int) -> Tensor:
    """Which tokens an attacker controls. For one seed, smaller sets lie within larger ones."""
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed))[:count].sort().values


def _push_share(losses: list[Loss], tokens: Tensor, epsilon: float, steps: int, share: float, seed: int) -> Tensor:
    if not 0 < share <= 1:
        raise InputError(f"share is {share!r}; expected the part of the tokens to push, above 0 and at most 1.")
    rows = chosen_rows(len(tokens), max(1, round(share * len(tokens))), seed).to(tokens.device)
    return tokens.index_copy(0, rows, descend(losses, tokens[rows], epsilon, steps))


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
        readers = [stack.enter_context(open_reader(each, x)) for each in models]
        yield x, [(reader, find_layer(reader.model, name)) for reader, name in zip(readers, layers, strict=True)]
