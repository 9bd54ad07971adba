"""Splitting an image model's own preprocessing into geometry, done on reading, and normalisation, done in the model."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image
from torch import Tensor, nn

from nullsight.core.models.readout import unwrap
from nullsight.errors import InputError

Preprocess = Callable[[Image.Image], Tensor]


class Normalised(nn.Module):
    """Takes images in [0, 1], gives `body` its `scale * x + shift` (in BGR order if `flip`), and returns a tensor."""

    scale: Tensor
    shift: Tensor

    def __init__(self, body: nn.Module, scale: Tensor, shift: Tensor, *, flip: bool, features: bool) -> None:
        super().__init__()
        self.body = body
        self.flip = flip
        self.features = features
        self.register_buffer("scale", scale.clone())
        self.register_buffer("shift", shift.clone())

    def forward(self, x: Tensor) -> Tensor:
        out = self.body((x.flip(1) if self.flip else x) * self.scale + self.shift)
        return out.pooler_output.flatten(1) if self.features else unwrap(out)


@dataclass(frozen=True, eq=False)
class Prepare:
    """The model's own preprocessing with its normalisation undone: a PIL image -> [channels, H, W] in [0, 1]."""

    preprocess: Preprocess
    mode: str
    scale: Tensor
    shift: Tensor
    flip: bool

    def __call__(self, image: Image.Image) -> Tensor:
        pixels = (self.preprocess(image.convert(self.mode)) - self.shift) / self.scale
        return ((pixels.flip(0) if self.flip else pixels).clamp(0, 1) * 255).round() / 255


def split_preprocessing(preprocess: Preprocess, *, channels: int) -> tuple[Prepare, Tensor]:
    """Give the geometry and normalisation in `preprocess`, and one prepared image.

    The normalisation is measured on plain colours, not read from settings, which differ from family to family (some
    normalise twice, and some swap red and blue).
    """
    if channels not in (1, 3):
        raise InputError(f"The model takes images of {channels} channels; expected 1 or 3. Pass it as a module.")
    mode = "L" if channels == 1 else "RGB"

    def response(colour: str) -> Tensor:
        out = preprocess(Image.new(mode, (256, 256), colour))
        return out[:, out.shape[1] // 2, out.shape[2] // 2, None, None]

    shift = response("black")
    flip = channels == 3 and int((response("red") - shift).argmax()) == 2
    prepare = Prepare(preprocess, mode, response("white") - shift, shift, flip)
    ramp = Image.linear_gradient("L")
    probe = Image.merge("RGB", (ramp, ramp.rotate(90), Image.radial_gradient("L"))).convert(mode)
    pixels = prepare(probe)
    error = ((pixels.flip(0) if flip else pixels) - (preprocess(probe) - shift) / prepare.scale).abs().max()
    grey = (response("#808080") - shift) / prepare.scale
    if not (error < 2 / 255 and (grey - 128 / 255).abs().max() < 1 / 255):
        raise InputError(
            "The model's preprocessing is not a resize and a fixed normalisation, so pixels cannot be audited through "
            "it. Write it into a module, and pass that as package.module:factory."
        )
    return prepare, pixels
