"""Occlusion (Zeiler and Fergus, 2014)."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.explainer import Explainer, as_points
from nullsight.core.models.model import Model, rows_per_pass
from nullsight.errors import InputError
from nullsight.explainers.base import Affine
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.explainers.masking import masked_scores

# Each window costs a pass through the model for every input.
MOST_WINDOWS = 20_000


@dataclass(frozen=True, eq=False)
class Occlusion(Explainer):
    """The fall in output when a window is replaced by the baseline, averaged over the windows that cover a feature.

    `window` and `stride` give a length for each axis of one input. Unset, a window is one feature, or for images all
    channels of an eighth of each side; the stride is the window. There may be up to 20,000 windows.
    """

    window: Sequence[int] | None = None
    baseline: Any = 0.0
    _: KW_ONLY
    stride: Sequence[int] | int | None = None

    name = "occlusion"
    uses_gradients = False

    def attribute(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        baseline = as_points(self.baseline, x, model)
        if len(baseline) > 1:
            rows = torch.arange(len(x))[:, None]
            return torch.cat([self.take(row, x.shape).attribute(model, x[row], target[row]) for row in rows])
        windows, whole = self._windows(x.shape[1:]), model.score(x, target, self.output)
        total, cover = torch.zeros_like(x).flatten(1), x.new_zeros(x[0].numel())
        for start in range(0, len(windows), size := rows_per_pass(x)):
            hidden = np.zeros((len(batch := windows[start : start + size]), *x.shape[1:]), bool)
            for mask, window in zip(hidden, batch, strict=True):
                mask[window] = True
            kept = torch.from_numpy(~hidden).to(x.device)
            fall = whole - masked_scores(model, x, target, self.output, kept, baseline[:, None])
            covered = (~kept).flatten(1).to(x)
            total, cover = total + fall.T @ covered, cover + covered.sum(0)
        return (total / cover).view_as(x)

    def _windows(self, shape: torch.Size) -> list[tuple[slice, ...]]:
        window = self.window
        if window is None:
            window = (shape[0], *(math.ceil(side / 8) for side in shape[1:])) if len(shape) == 3 else (1,) * len(shape)
        stride = (self.stride,) * len(shape) if isinstance(self.stride, int) else self.stride or window
        axes = list(zip(shape, window, stride, strict=False))
        fits = all(1 <= length <= side and (length == side or 1 <= step <= length) for side, length, step in axes)
        if not (fits and len(shape) == len(window) == len(stride)):
            raise InputError(
                f"The window is {tuple(window)} and the stride {tuple(stride)}, for inputs of shape {tuple(shape)}. "
                "Give one length an axis, with stride ≤ window ≤ input."
            )
        spans = [
            [slice(start, start + length) for start in range(0, side - length + step, step)]
            for side, length, step in axes
        ]
        if (count := math.prod(map(len, spans))) > MOST_WINDOWS:
            raise InputError(f"Occlusion takes at most {MOST_WINDOWS} windows; these are {count}. Use larger ones.")
        return list(itertools.product(*spans))

    def surrogate(self, x: Tensor) -> Explainer:
        cheap = len(self._windows(x.shape[1:])) * x[0].numel() <= 2**20
        return self if cheap else self.linearised().surrogate(x)

    def linearised(self) -> Affine:
        return IntegratedGradients(self.baseline, output=self.output)
