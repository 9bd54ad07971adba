"""The picture that feature visualisation optimises: a decorrelated Fourier image, seen through small jolts."""

import math

import torch
from torch import Tensor
from torch.nn import functional

# A square root of natural photos' colour covariance (Olah et al. 2017): steps in this basis give plausible colours.
_COLOURS = torch.tensor([[0.26, 0.09, 0.02], [0.27, 0.0, -0.05], [0.27, -0.09, 0.03]])


def blank_spectrum(count: int, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """The parameters of `count` nearly grey pictures of `shape` (channels, height, width)."""
    channels, height, width = shape
    return 0.01 * torch.randn(count, channels, height, width // 2 + 1, 2, generator=generator)


def render(spectrum: Tensor, shape: torch.Size) -> Tensor:
    """Pictures in [0, 1]. Frequencies are scaled by 1/f, as in photos, so that descent does not just add noise."""
    channels, height, width = shape
    frequency = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
    scale = (1 / frequency.clamp_min(1 / max(height, width))).repeat(channels, 1, 1).to(spectrum.device)
    # One coefficient carries a picture's whole tint, and the colour basis damps it: a red concept would come out grey.
    scale[1:, 0, 0] *= 8
    field = torch.fft.irfft2(torch.view_as_complex(spectrum) * scale, s=(height, width), norm="ortho") / 4
    if channels == 3:
        field = torch.einsum("ck,nkhw->nchw", (_COLOURS / _COLOURS.norm(dim=0).max()).to(field), field)
    return field.sigmoid()


def jitter(pictures: Tensor, generator: torch.Generator) -> Tensor:
    """Each picture shifted by up to 4%, scaled by up to 10% and turned by up to 10 degrees."""
    turn, zoom, across, down = 2 * torch.rand(4, len(pictures), generator=generator) - 1
    angle, scale = math.radians(10) * turn, 1 + 0.1 * zoom
    cos, sin = scale * angle.cos(), scale * angle.sin()
    maps = torch.stack([cos, -sin, 0.08 * across, sin, cos, 0.08 * down], 1).view(-1, 2, 3).to(pictures)
    grid = functional.affine_grid(maps, list(pictures.shape), align_corners=False)
    return functional.grid_sample(pictures, grid, padding_mode="reflection", align_corners=False)
