"""Categories and blanks as plain numbers, for a model with gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# What a slot holds, where that is not a category's level.
_NUMBER, _BLANK = -1, -2


@dataclass(frozen=True)
class Slots:
    """What one column becomes: a slot for each of its `levels` or else one for its number, and one for a `blank`."""

    levels: int = 0
    blank: bool = False
    ignored: bool = False

    def listed(self) -> list[int]:
        return [] if self.ignored else [*(range(self.levels) or [_NUMBER]), *[_BLANK] * self.blank]


class Encoder(nn.Module):
    """Expands each column in place. A blank puts 1 in its own slot and 0 in the others, so imputing is linear."""

    source: Tensor
    level: Tensor

    def __init__(self, columns: Sequence[Slots]) -> None:
        super().__init__()
        pairs = [(column, level) for column, slots in enumerate(columns) for level in slots.listed()]
        self.columns = len(columns)
        self.register_buffer("source", torch.tensor([column for column, _ in pairs]))
        self.register_buffer("level", torch.tensor([level for _, level in pairs]))

    def forward(self, x: Tensor) -> Tensor:
        spread, coded = x.index_select(1, self.source), (self.level >= 0).nonzero()[:, 0]
        blank = spread.isnan()
        # Only columns of categories meet the comparison, so that the others stay affine for the tracer.
        hot = x.index_select(1, self.source[coded]).round() == self.level[coded]
        flags = (blank & (self.level == _BLANK)).index_copy(1, coded, hot)
        return torch.where((self.level == _NUMBER) & ~blank, spread, flags.to(x.dtype))

    def of_numbers(self, values: Tensor | float) -> Tensor:
        """One value a column, [..., columns], put in the slots that hold numbers; 0 in the others."""
        return (values[..., self.source] if isinstance(values, Tensor) else values) * (self.level == _NUMBER)

    def gather(self, attributions: Tensor) -> Tensor:
        """Sum attributions over each column's slots, [rows, slots] -> [rows, columns]."""
        return attributions.new_zeros(len(attributions), self.columns).index_add(1, self.source, attributions)
