"""Screening concept tokens for tampering."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.concepts.activations.reader import Reader, open_reader
from nullsight.concepts.inputs import are_pictures, as_examples
from nullsight.concepts.pixels import reencode
from nullsight.defences.conformal import calibrate
from nullsight.errors import InputError
from nullsight.families.networks.passes.layers import Layer, find_layer

# Three activations are held for each picture that is screened at once.
_ROWS = 64


def screen_tokens(model: nn.Module, tokens: Any, *, layer: Layer) -> Tensor:
    """A tampering score for each picture in `tokens`, [rows]; clean ones mostly score below 1.

    JPEG strips fine detail from a token. The score is how far that detail moves the layer's activation, divided by
    how far it does when put back upside down. Natural detail and plain noise matter about as much either way; a push
    works only where it was aimed. `token_screen` adds a threshold.
    """
    x = as_examples(tokens, model, "tokens")
    with open_reader(model, x) as reader:
        return torch.cat([tampering(reader, find_layer(model, layer), part) for part in x.split(_ROWS)])


@dataclass(frozen=True, eq=False)
class TokenScreen:
    """Flags tokens whose score is above `threshold`: at most `false_alarm` of pictures like those it was set on."""

    model: nn.Module
    layer: Layer
    threshold: float
    false_alarm: float

    def __call__(self, tokens: Any) -> Tensor:
        return screen_tokens(self.model, tokens, layer=self.layer)

    def flags(self, tokens: Any) -> Tensor:
        """[rows]: True for the tokens to distrust."""
        return self(tokens) > self.threshold


def token_screen(model: nn.Module, clean: Any, *, layer: Layer, false_alarm: float = 0.05) -> TokenScreen:
    """A screen calibrated on pictures that are known to be clean, and as like the tokens as can be had."""
    threshold = calibrate(screen_tokens(model, clean, layer=layer), false_alarm)
    return TokenScreen(model, layer, threshold, false_alarm)


def tampering(reader: Reader, layer: nn.Module, tokens: Tensor, activations: Tensor | None = None) -> Tensor:
    """`screen_tokens` on a model that is already open. The tokens' `activations`, if known, spare a pass."""
    if not are_pictures(tokens):
        raise InputError(
            f"The tokens have shape {tuple(tokens.shape)} and values from {float(tokens.min()):.3g} to "
            f"{float(tokens.max()):.3g}; the screen takes pictures, [rows, 1 or 3, height, width] in [0, 1]."
        )
    aimed = reader.activations([layer], tokens)[0] if activations is None else activations
    coarse = compress(tokens)
    base, astray = (reader.activations([layer], x)[0] for x in (coarse, coarse + (tokens - coarse).flip(2, 3)))
    # The floor gives 1 to a flat picture, which has no detail to lose.
    floor = 1e-5 * base.norm(dim=1) + torch.finfo(base.dtype).tiny
    return ((aimed - base).norm(dim=1) + floor) / ((astray - base).norm(dim=1) + floor)


def compress(pictures: Tensor) -> Tensor:
    """JPEG at quality 75, off the usual block grid, so that an earlier JPEG of the same picture gives no advantage."""
    padded = nn.functional.pad(pictures, (3, 0, 5, 0), mode="replicate")
    return reencode(padded, format="JPEG", quality=75)[..., 5:, 3:]
