"""Tokens as the files that an attacker would hand over."""

from io import BytesIO
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nullsight.concepts.inputs import are_pictures, box
from nullsight.files.images import to_levels

# In grey levels: what single precision may lose when a budget is a whole number of levels.
_SLACK = 1e-3


def fits_pixels(tokens: Tensor, epsilon: float) -> bool:
    """Whether the tokens are pictures, and the budget is large enough to survive 8-bit files."""
    return are_pictures(tokens) and epsilon * 255 >= 1 - _SLACK


def as_delivered(pushed: Tensor, tokens: Tensor, epsilon: float) -> Tensor:
    """Pictures rounded to 8 bits within the budget, as a PNG file holds them. Other tokens are returned as is."""
    if not fits_pixels(tokens, epsilon):
        return pushed
    low, high = box(tokens.float(), epsilon)
    levels = (pushed.float() * 255).round().clamp((low * 255 - _SLACK).ceil(), (high * 255 + _SLACK).floor())
    return (levels / 255).to(pushed.dtype)


def encode(pictures: Tensor, **options: Any) -> list[bytes]:
    """[rows, 1 or 3, height, width] as the contents of image files, saved with Pillow's `options`."""
    files = []
    for levels in to_levels(pictures).permute(0, 2, 3, 1).squeeze(3).numpy():
        file = BytesIO()
        Image.fromarray(levels).save(file, **options)
        files.append(file.getvalue())
    return files


def reencode(pictures: Tensor, **options: Any) -> Tensor:
    """The pictures, encoded and read back."""
    decoded = [np.atleast_3d(np.asarray(Image.open(BytesIO(file)))) for file in encode(pictures, **options)]
    return (torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).contiguous() / 255).to(pictures)
