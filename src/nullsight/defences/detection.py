"""`ns.detector`: noticing an input that was moved inside the kernel."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.data.inputs import as_batch
from nullsight.defences.canonical import Filter, canonical_filter
from nullsight.defences.population import Population
from nullsight.errors import InputError
from nullsight.models.adapted import adapt
from nullsight.models.network import open_network, predict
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
    _model: nn.Module = field(repr=False)
    _names: tuple[str, ...] | None = field(repr=False)
    _kernel: Kernel = field(repr=False)
    _filter: Filter | None = field(repr=False)
    _population: Population = field(repr=False)

    def __call__(self, x: Any) -> Tensor:
        values = as_batch(x, self._model, names=self._names).values
        if values.numel() % self._kernel.columns or (values.dim() > 2 and values[0].numel() != self._kernel.columns):
            raise InputError(f"The inputs have shape {tuple(values.shape)}, unlike the detector's reference data.")
        return self._score(values.reshape(-1, self._kernel.columns).double())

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


def detector(model: Any, reference: Any, *, false_alarm: float = 0.05) -> Detector:
    """Fit on two thirds of the clean `reference` rows, and set the threshold on the rest (split conformal)."""
    if not 0 < false_alarm < 1:
        raise InputError(f"false_alarm is {false_alarm}; expected a share between 0 and 1, such as 0.05.")
    model = adapt(model)
    batch = as_batch(reference, model, what="reference data")
    with open_network(model, batch.values) as (network, rows):
        predict(network, rows[:2])
        kernel, _ = discover(network, rows)
    flat = rows.flatten(1).double()[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held, fitted = flat[: len(flat) // 3], flat[len(flat) // 3 :]
    made, population = None, None
    if kernel.dim and isinstance(kernel, Blocks):
        made, population = canonical_filter(
            kernel, fitted.view(-1, *rows.shape[1:]), torch.zeros_like(flat[0], dtype=torch.bool)
        )
    population = population or Population.fit(kernel.project(fitted) if kernel.dim else fitted)
    found = Detector(math.inf, false_alarm, model, batch.names, kernel, made, population)
    rank = math.ceil((len(held) + 1) * (1 - false_alarm))
    return found if rank > len(held) else replace(found, threshold=float(found._score(held).kthvalue(rank).values))
