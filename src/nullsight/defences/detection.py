"""`ns.detector`: noticing an input that was moved inside the kernel."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from nullsight.data.schema import Schema
from nullsight.defences.canonical import Filter, canonical_filter
from nullsight.defences.conformal import calibrate, least_clean
from nullsight.defences.population import Population
from nullsight.defences.text import TextDetector, text_detector
from nullsight.models.model import predict, require_gradients
from nullsight.models.opening import open_model
from nullsight.models.text.readers import TextModel
from nullsight.symmetries.discovery import discover
from nullsight.symmetries.kernels import Blocks, Kernel


@dataclass(frozen=True, eq=False)
class Detector:
    """Call it on a batch for one tampering score an input. `flags` marks those above `threshold`.

    A clean input like the reference data is flagged with probability at most `false_alarm`. The threshold is infinite
    if there were too few reference rows to promise that.
    """

    threshold: float
    false_alarm: float
    _schema: Schema = field(repr=False)
    _kernel: Kernel = field(repr=False)
    _filter: Filter | None = field(repr=False)
    _population: Population = field(repr=False)

    def __call__(self, x: Any) -> Tensor:
        return self._score(self._schema.encode(x).flatten(1).double().nan_to_num(0))

    def flags(self, x: Any) -> Tensor:
        return self(x) > self.threshold

    def _score(self, flat: Tensor) -> Tensor:
        """The Mahalanobis size of what the model cannot see of the input; of all of it, for a model that sees all."""
        kernel, population = self._kernel, self._population
        if self._filter is None:
            hidden = kernel.project(flat) if kernel.dim else flat
            return population.mahalanobis(hidden - population.mean).sqrt()
        assert isinstance(kernel, Blocks)
        squares = population.mahalanobis(kernel.split(flat - self._filter(None, flat)))  # type: ignore[arg-type]
        # A photo's busy patches are unlikely by nature. Tampering shows in the smooth ones, where nothing should be.
        return squares.quantile(0.1, dim=1).sqrt()


def detector(model: Any, reference: Any, *, false_alarm: float = 0.05) -> Detector | TextDetector:
    """Fit on two thirds of the clean `reference` rows, and set the threshold on the rest (split conformal)."""
    needed = least_clean(false_alarm)
    with open_model(model, reference, what="reference data") as (network, rows):
        if isinstance(network, TextModel):
            return text_detector(network.reader, rows, false_alarm)
        require_gradients(network, "ns.detector")
        predict(network, rows[:2])
        kernel, _ = discover(network, rows)
    flat = rows.flatten(1).double().nan_to_num(0)[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held, fitted = flat[: len(flat) // 3], flat[len(flat) // 3 :]
    made, population = None, None
    if kernel.dim and isinstance(kernel, Blocks):
        made, population = canonical_filter(
            kernel, fitted.view(-1, *rows.shape[1:]), torch.zeros_like(flat[0], dtype=torch.bool)
        )
    population = population or Population.fit(kernel.project(fitted) if kernel.dim else fitted)
    found = Detector(math.inf, false_alarm, network.schema, kernel, made, population)
    return found if len(held) < needed else replace(found, threshold=calibrate(found._score(held), false_alarm))
