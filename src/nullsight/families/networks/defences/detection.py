"""`ns.detector`: noticing an input that was moved inside the kernel."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nullsight.core.models.model import predict
from nullsight.core.models.opening import open_model
from nullsight.core.schema import ImageSchema, Schema
from nullsight.defences.conformal import calibrate, least_clean
from nullsight.defences.storage import read_defence, write_defence
from nullsight.errors import InputError
from nullsight.families.graphs.schema import GraphSchema
from nullsight.families.networks.defences.canonical import Filter, canonical_filter
from nullsight.families.networks.defences.population import Population
from nullsight.families.networks.symmetry.discovery import discover
from nullsight.families.networks.symmetry.kernels import Blocks, Kernel
from nullsight.families.text.defences import TextDetector, text_detector
from nullsight.families.text.readers import TextModel, reader_of

_STATISTICS = ("mean", "scale", "axes", "variances")


@dataclass(frozen=True, eq=False)
class Detector:
    """Call it on a batch for one tampering score an input. `flags` marks those above `threshold`.

    A clean input like the reference data is flagged with probability at most `false_alarm`. The threshold is infinite
    if there were too few reference rows to promise that.
    """

    threshold: float
    false_alarm: float
    _schema: Schema = field(repr=False)
    # The reference's mean, which stands in for blanks.
    _fill: Tensor = field(repr=False)
    _population: Population = field(repr=False)
    # What the model cannot see is found by a filter or, where the kernel has no blocks, by the kernel itself.
    _filter: Filter | None = field(default=None, repr=False)
    _kernel: Kernel | None = field(default=None, repr=False)

    def __call__(self, x: Any) -> Tensor:
        return self._score(_filled(self._schema.encode(x), self._fill))

    def flags(self, x: Any) -> Tensor:
        return self(x) > self.threshold

    def save(self, path: str | Path) -> None:
        """Write the detector, for `ns.load_detector`. It holds statistics of the reference data, and its categories."""
        settings = {
            "threshold": self.threshold,
            "false_alarm": self.false_alarm,
            "schema": self._schema.stored(),
            "layout": {name: True for name in ("grey", "lone") if getattr(self._schema, name, False)},
            "dtype": str(self._schema.dtype).removeprefix("torch."),
            "floor": self._population.floor,
            "kernel": None if self._kernel is None else self._kernel.dim,
        }
        tensors = {name: getattr(self._population, name) for name in _STATISTICS} | {"fill": self._fill}
        tensors |= {f"filter.{name}": part for name, part in (vars(self._filter) if self._filter else {}).items()}
        write_defence(path, "detector", tensors, settings=json.dumps(settings))

    def _score(self, flat: Tensor) -> Tensor:
        """The Mahalanobis size of what the model cannot see of the input; of all of it, for a model that sees all."""
        if self._filter is None:
            hidden = flat if self._kernel is None else self._kernel.project(flat)
            return self._population.mahalanobis(hidden - self._population.mean).sqrt()
        hidden, order = flat - self._filter(None, flat), self._filter.order  # type: ignore[arg-type]
        blocks = (hidden if order is None else hidden[:, order]).view(len(flat), -1, len(self._filter.mean))
        # A photo's busy patches are unlikely by nature. Tampering shows in the smooth ones, where nothing should be.
        return self._population.mahalanobis(blocks).quantile(0.1, dim=1).sqrt()


def _filled(rows: Tensor, fill: Tensor) -> Tensor:
    flat = rows.flatten(1).double()
    return flat if flat.isfinite().all() else flat.where(flat.isfinite(), fill)


def detector(model: Any, reference: Any, *, false_alarm: float = 0.05) -> Detector | TextDetector:
    """Fit on two thirds of the clean `reference` rows, and set the threshold on the rest (split conformal)."""
    needed = least_clean(false_alarm)
    with open_model(model, reference, what="reference data") as (network, rows):
        if isinstance(network, TextModel):
            return text_detector(network.reader, rows, false_alarm)
        predict(network, rows[:2])
        kernel = discover(network, rows)[0] if network.gradients else None
    kernel = kernel if kernel is not None and kernel.dim else None
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].double()
    held, fitted = rows[: len(rows) // 3], rows[len(rows) // 3 :]
    fill = fitted.where(fitted.isfinite(), torch.nan).nanmean(0).nan_to_num(0).flatten()
    flat = _filled(fitted, fill)
    made, population = None, None
    if isinstance(kernel, Blocks):
        made, population = canonical_filter(kernel, flat.view(fitted.shape), torch.zeros_like(fill, dtype=torch.bool))
        kernel = None
    population = population or Population.fit(flat if kernel is None else kernel.project(flat))
    unset = Detector(math.inf, false_alarm, network.schema, fill, population, made, kernel)
    if len(held) < needed:
        return unset
    return replace(unset, threshold=calibrate(unset._score(_filled(held, fill)), false_alarm))


def load_detector(path: str | Path, model: Any) -> Detector | TextDetector:
    """The detector that `save` wrote, for the `model` that it was fitted to. It needs no reference data."""
    metadata, tensors = read_defence(path, "detector")
    try:
        settings = json.loads(metadata["settings"])
        rates = settings["threshold"], settings["false_alarm"]
        if "schema" not in settings:
            with open_model(model, ["a sentence"]) as (network, _):
                return TextDetector(*rates, reader_of(network))
        schema, kernel = _restored_schema(settings), None
        if settings["kernel"] is not None:
            with open_model(model, tensors["fill"].view(1, *schema.shape)) as (network, specimen):
                schema, kernel = replace(schema, device=specimen.device), discover(network, specimen)[0]
            if kernel.dim != settings["kernel"]:
                raise InputError(f"The detector in {path} was fitted to another model: their kernels differ.")
        tensors = {name: tensor.to(schema.device) for name, tensor in tensors.items()}
        mean, *parts = (tensors.get(f"filter.{name}") for name in ("mean", "read", "write", "order", "kept"))
        population = Population(**{name: tensors[name] for name in _STATISTICS}, floor=settings["floor"])
        return Detector(
            *rates, schema, tensors["fill"], population, None if mean is None else Filter(mean, *parts), kernel
        )
    except (KeyError, json.JSONDecodeError) as error:
        raise InputError(f"The detector in {path} is damaged ({error!r}). Fit and save it again.") from error


def _restored_schema(settings: dict[str, Any]) -> Schema:
    stored, dtype = settings["schema"], vars(torch)[settings["dtype"]]
    if "table" in stored:
        from nullsight.families.tables.schema import TableSchema

        return replace(TableSchema.restored(stored), dtype=dtype)
    kind = {"images": ImageSchema, "graphs": GraphSchema}.get(stored["things"], Schema)
    names = stored["feature_names"] and tuple(stored["feature_names"])
    return kind(
        shape=torch.Size(stored["shape"]), dtype=dtype, device=torch.device("cpu"), names=names, **settings["layout"]
    )
