"""Noticing an input that was moved inside a network's kernel, by how unlikely its invisible part is."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from nullsight.core.models.model import Model, predict
from nullsight.core.models.opening import open_model
from nullsight.core.schema import Schema, schema_class
from nullsight.defences.conformal import calibrate, least_clean
from nullsight.defences.detection import Detector
from nullsight.errors import InputError
from nullsight.families.networks.defences.canonical import Filter, canonical_filter
from nullsight.families.networks.defences.population import Population
from nullsight.families.networks.symmetry.discovery import discover
from nullsight.families.networks.symmetry.kernels import Blocks, Kernel

_STATISTICS = ("mean", "scale", "axes", "variances")


@dataclass(frozen=True, eq=False, repr=False)
class KernelDetector(Detector):
    """`fill` is the reference's mean, which stands in for blanks. What the model cannot see of an input is found by a
    `filter` or, where the kernel has no blocks, by the `kernel` itself."""

    schema: Schema
    fill: Tensor
    population: Population
    filter: Filter | None = None
    kernel: Kernel | None = None

    def __call__(self, x: Any) -> Tensor:
        return self._score(_filled(self.schema.encode(x), self.fill))

    def _score(self, flat: Tensor) -> Tensor:
        """The Mahalanobis size of what the model cannot see of the input; of all of it, for a model that sees all."""
        if self.filter is None:
            hidden = flat if self.kernel is None else self.kernel.project(flat)
            return self.population.mahalanobis(hidden - self.population.mean).sqrt()
        hidden, order = flat - self.filter(None, flat), self.filter.order  # type: ignore[arg-type]
        blocks = (hidden if order is None else hidden[:, order]).view(len(flat), -1, len(self.filter.mean))
        # A photo's busy patches are unlikely by nature. Tampering shows in the smooth ones, where nothing should be.
        return self.population.mahalanobis(blocks).quantile(0.1, dim=1).sqrt()

    @classmethod
    def _fit(cls, model: Model, rows: Tensor, false_alarm: float) -> Self:
        predict(model, rows[:2])
        kernel = discover(model, rows)[0] if model.gradients else None
        kernel = kernel if kernel is not None and kernel.dim else None
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].double()
        held, fitted = rows[: len(rows) // 3], rows[len(rows) // 3 :]
        fill = fitted.where(fitted.isfinite(), torch.nan).nanmean(0).nan_to_num(0).flatten()
        flat, made, population = _filled(fitted, fill), None, None
        if isinstance(kernel, Blocks):
            made, population = canonical_filter(kernel, flat.view(fitted.shape), torch.zeros_like(fill).bool())
            kernel = None
        population = population or Population.fit(flat if kernel is None else kernel.project(flat))
        unset = cls(math.inf, false_alarm, model.schema, fill, population, made, kernel)
        if len(held) < least_clean(false_alarm):
            return unset
        return replace(unset, threshold=calibrate(unset._score(_filled(held, fill)), false_alarm))

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor | None]]:
        settings = {
            "schema": self.schema.stored(),
            "layout": {name: True for name in ("grey", "lone") if getattr(self.schema, name, False)},
            "dtype": str(self.schema.dtype).removeprefix("torch."),
            "floor": self.population.floor,
            "kernel": None if self.kernel is None else self.kernel.dim,
        }
        tensors = {name: getattr(self.population, name) for name in _STATISTICS} | {"fill": self.fill}
        tensors |= {f"filter.{name}": part for name, part in (vars(self.filter) if self.filter else {}).items()}
        return settings, tensors

    @classmethod
    def _restored(cls, settings: dict[str, Any], tensors: dict[str, Tensor], model: Any) -> Self:
        schema, kernel = schema_class(settings["schema"]).restored(settings["schema"], **settings["layout"]), None
        schema = replace(schema, dtype=vars(torch)[settings["dtype"]])
        if settings["kernel"] is not None:
            with open_model(model, tensors["fill"].view(1, *schema.shape)) as (opened, specimen):
                schema, kernel = replace(schema, device=specimen.device), discover(opened, specimen)[0]
            if kernel.dim != settings["kernel"]:
                raise InputError("The saved detector was fitted to another model: their kernels differ.")
        tensors = {name: tensor.to(schema.device) for name, tensor in tensors.items()}
        mean, *parts = (tensors.get(f"filter.{name}") for name in ("mean", "read", "write", "order", "kept"))
        population = Population(**{name: tensors[name] for name in _STATISTICS}, floor=settings["floor"])
        made = None if mean is None else Filter(mean, *parts)
        return cls(settings["threshold"], settings["false_alarm"], schema, tensors["fill"], population, made, kernel)


def _filled(rows: Tensor, fill: Tensor) -> Tensor:
    flat = rows.flatten(1).double()
    return flat if flat.isfinite().all() else flat.where(flat.isfinite(), fill)
