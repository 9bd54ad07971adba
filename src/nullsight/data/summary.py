"""What each feature's values look like, gathered in passes of bounded memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

_MOST_LEVELS = 16


@dataclass(frozen=True)
class Summary:
    """Statistics per feature, on the CPU. `levels` counts distinct values, up to 16; `whole` is true of integers."""

    rows: int
    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor
    whole: Tensor
    levels: Tensor
    eight_bit: bool


def summarise(values: Tensor) -> Summary:
    """`values` is [rows, ...]."""
    flat = values.flatten(1)
    parts = [_columns(part.cpu()) for part in flat.split(max(1, 2**20 // len(flat)), dim=1)]
    mean, std, low, high, whole, levels, eight_bit = (
        torch.cat(each).reshape(values.shape[1:]) for each in zip(*parts, strict=True)
    )
    return Summary(len(values), mean, std.where(high > low, 0), low, high, whole, levels, bool(eight_bit.all()))


def _columns(stored: Tensor) -> tuple[Tensor, ...]:
    values = stored.double()
    low, high = values.amin(0), values.amax(0)
    std = values.std(0) if len(values) > 1 else torch.zeros_like(low)
    # Peeling off the least value again and again is far quicker than sorting, and most columns stop at once.
    levels, least = torch.ones(len(low), dtype=torch.long), low
    for _ in range(_MOST_LEVELS - 1):
        if not (more := least < high).any():
            break
        levels += more
        least = values.where(values > least, high).amin(0)
    scaled = values * 255
    eight_bit = ((scaled - scaled.round()).abs() <= max(1e-3, 255 * torch.finfo(stored.dtype).eps)).all(0)
    return values.mean(0), std, low, high, (values == values.round()).all(0), levels, eight_bit
