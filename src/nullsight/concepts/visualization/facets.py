"""Faceted feature visualisation (Goh et al. 2021): what excites a channel, in the manner of a concept."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from nullsight.concepts.activations.layers import run_order, stages
from nullsight.concepts.activations.reader import Reader, by_channel, chunks, open_reader
from nullsight.concepts.inputs import as_examples, sample_rows
from nullsight.concepts.scoring.probes import fit, ridge
from nullsight.concepts.visualization.parameterization import blank_spectrum, jitter, render
from nullsight.core.models.adapted import named_layers
from nullsight.core.models.guard import placement
from nullsight.errors import InputError, check_count
from nullsight.families.networks.passes.layers import Layer, activation, find_layer, tapped

STRENGTH = 4.0
STEPS = 96
_MOST_EXAMPLES = 200
# A lightly penalised probe leans on faint channels that happen to separate the tokens, and paints those instead.
_FACET_PROBE = partial(ridge, penalty=20.0)


def visualize(
    model: nn.Module,
    *,
    layer: Layer,
    channel: int | Sequence[int],
    facet: Any = None,
    negatives: Any = None,
    facet_layer: Layer | None = None,
    strength: float = STRENGTH,
    steps: int = STEPS,
    size: int | Sequence[int] | None = None,
    seed: int = 0,
) -> Tensor:
    """One picture in [0, 1] for each channel given, [pictures, colours, height, width].

    With g a lower layer (`facet_layer`; by default the stage in the middle of those below `layer`), a the channel's
    mean and w a probe in g for the tokens `facet` against `negatives`, the picture maximises
    a + strength · wᵀ(g ⊙ ReLU(∇a)). Without `facet` it maximises a. `size` is a side, (height, width) or
    (colours, height, width), and defaults to that of the tokens.
    """
    check_count("steps", steps)
    if (facet is None) != (negatives is None):
        raise InputError("A facet is learnt from its tokens against negatives. Pass both facet= and negatives=.")
    tokens = None if facet is None else as_examples(facet, model, "facet's tokens", least=2)
    blank = _blank(model, tokens, size)
    with open_reader(model, blank) as reader:
        top = find_layer(model, layer)
        channels = _channels(reader, top, channel, blank)
        lower, weights = None, None
        if tokens is not None:
            pool = as_examples(negatives, model, "negatives", like=tokens, least=2)
            lower = lower_layer(reader, top, blank) if facet_layer is None else find_layer(model, facet_layer)
            examples = (sample_rows(x, _MOST_EXAMPLES, seed) for x in (tokens, pool))
            weights = strength * facet_weights(*(channel_means(reader, lower, x) for x in examples))[None]
        return optimise(reader, top, channels, lower, weights, blank, steps=steps, seed=seed)[0]


def optimise(
    reader: Reader,
    top: nn.Module,
    channels: Tensor,
    lower: nn.Module | None,
    weights: Tensor | None,
    like: Tensor,
    *,
    steps: int,
    seed: int,
    rate: float = 0.05,
) -> Tensor:
    """[facets, channels, ...]: pictures shaped as the rows of `like`, for `weights` [facets, channels of `lower`].

    The facets share their passes and their random draws, so their pictures differ by the weights alone.
    """
    generator = torch.Generator().manual_seed(seed)
    shape, facets = like.shape[1:], 1 if weights is None else len(weights)
    pictures = []
    for rows in chunks(like[:1].expand(len(channels), *shape)):
        count = len(channels[rows])
        spectrum = blank_spectrum(count, shape, generator).repeat_interleave(facets, 0).to(like.device)
        units = channels[rows].repeat_interleave(facets)
        probes = None if weights is None else weights.repeat(count, 1)
        optimiser = torch.optim.Adam([spectrum.requires_grad_()], lr=rate, maximize=True)
        for _ in range(steps):
            # Laid side by side as colours of one picture, the facets get the same jitter.
            view = jitter(render(spectrum, shape).reshape(count, -1, *shape[1:]), generator)
            view = view.reshape(-1, *shape).to(like.dtype)
            (slope,) = torch.autograd.grad(view, spectrum, _ascent(reader, top, units, lower, probes, view))
            # Adam stalls on gradients as small as its own epsilon, which a mean over many positions can give.
            spectrum.grad = nn.functional.normalize(slope.flatten(1), eps=1e-30).view(slope.shape).contiguous()
            optimiser.step()
        pictures.append(render(spectrum.detach(), shape).unflatten(0, (count, facets)))
    return torch.cat(pictures).transpose(0, 1).contiguous()


def lower_layer(reader: Reader, top: nn.Module, x: Tensor) -> nn.Module | None:
    """The middle one of the stages that run before `top`; None, for the pixels, if there is none."""
    modules = named_layers(reader.model)
    order = [modules[name] for name in run_order(reader, x)]
    before = order[: order.index(top)] if top in order else []
    below = [modules[name] for name in stages(reader, x) if modules[name] in before]
    below = [stage for stage in below if stage not in top.modules()] or below
    return below[len(below) // 2] if below else None


@torch.no_grad()
def channel_means(reader: Reader, layer: nn.Module | None, x: Tensor) -> Tensor:
    """[rows, channels]: the layer's output, averaged over positions."""
    outputs = (x[rows] if layer is None else activation(reader.run, layer, x[rows]) for rows in chunks(x))
    return torch.cat([by_channel(output).float().mean(2) for output in outputs])


def facet_weights(tokens: Tensor, negatives: Tensor) -> Tensor:
    """A ridge probe on channel means, scaled so that its typical weight is 1."""
    examples = torch.cat([tokens, negatives]).cpu().double()
    weights = fit(_FACET_PROBE, examples @ examples.T, torch.arange(len(examples))[None], len(tokens))[0] @ examples
    return (weights * len(weights) ** 0.5).to(tokens)


def _ascent(
    reader: Reader, top: nn.Module, channels: Tensor, lower: nn.Module | None, weights: Tensor | None, view: Tensor
) -> Tensor:
    """The objective's gradient in the picture. With ∇a held fixed, it takes one backward pass, reweighted at g."""
    x = view.detach().requires_grad_()
    seen: list[Tensor] = []
    with (
        nullcontext() if lower is None else tapped(lower, seen.append),
        reader.quick.precision(x),
    ):
        out = activation(reader.run, top, x)
    if lower is not None and (not seen or lower is top):
        raise InputError("facet_layer does not run before the layer that is visualised. Choose a lower one.")
    if out.grad_fn is None:
        raise InputError("No gradient leads from the layer back to the input. Remove detach or no_grad from the model.")
    pick = torch.zeros(out.shape, dtype=out.dtype, device=out.device)
    by_channel(pick)[torch.arange(len(x)), channels] = 1
    # A channel that is off on a grey picture passes no gradient, so it is read in front of its own ReLU.
    rectified = out.grad_fn.name() == "ReluBackward0"
    start: Any = GradientEdge(*out.grad_fn.next_functions[0]) if rectified else out  # type: ignore[arg-type]
    g = seen[0] if seen else x
    (slope,) = torch.autograd.grad([start], [g], [pick], materialize_grads=True)
    if weights is not None:
        slope = slope.clone(memory_format=torch.contiguous_format)
        by_channel(slope).add_(weights[..., None] * by_channel(slope).relu())
    return torch.autograd.grad(g, x, slope)[0] if seen else slope


def _channels(reader: Reader, top: nn.Module, channel: Any, x: Tensor) -> Tensor:
    width = by_channel(reader.sample(top, x)).shape[1]
    asked = channel.tolist() if hasattr(channel, "tolist") else channel
    asked = list(asked) if isinstance(asked, list | tuple | range) else [asked]
    if not asked or not all(isinstance(index, Integral) and 0 <= int(index) < width for index in asked):
        raise InputError(f"channel is {channel!r}; expected one or more of the layer's channels, 0 to {width - 1}.")
    return torch.tensor(asked, device=x.device)


def _blank(model: nn.Module, tokens: Tensor | None, size: int | Sequence[int] | None) -> Tensor:
    """Two grey pictures of the shape to draw."""
    known = tuple(getattr(model, "input_shape", None) or ()) if tokens is None else tuple(tokens.shape[1:])
    if known and len(known) != 3:
        raise InputError(f"The inputs have shape {known}; only images, [channels, height, width], can be visualised.")
    if size is None and not known:
        raise InputError("The model does not state its image size. Pass size=, or a facet.")
    sides = known if size is None else tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) not in (2, 3):
        raise InputError(f"size is {size!r}; expected a side, (height, width) or (colours, height, width).")
    for side in sides:
        check_count("size", side)
    first = (module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d))
    colours = sides[:-2] or known[:1] or dict.fromkeys((3, 1, next(first, 1)))
    dtype, device = placement(model)
    errors = []
    for count in colours:
        blank = torch.full((2, count, *sides[-2:]), 0.5, dtype=dtype, device=device)
        try:
            with open_reader(model, blank):
                return blank
        except InputError as error:
            errors.append(error)
    raise InputError(
        f"The model takes no picture of size {sides}: {errors[0].__cause__ or errors[0]}. "
        "Pass size=(colours, height, width), as the model takes them."
    ) from errors[0]
