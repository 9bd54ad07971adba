"""`ns.detector`: noticing an input that was changed in a way that the model cannot see."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from nullsight.core.models.model import Model
from nullsight.core.models.opening import open_model
from nullsight.defences.conformal import least_clean
from nullsight.defences.storage import read_defence, write_defence
from nullsight.errors import InputError
from nullsight.registry import all_families, families, first


@dataclass(frozen=True, eq=False)
class Detector(ABC):
    """Call it on a batch for one tampering score an input. `flags` marks those above `threshold`.

    A clean input like the reference data is flagged with probability at most `false_alarm`. If there were too few
    reference rows to promise that, no number is flagged, and a text only for invisible characters.
    """

    threshold: float
    false_alarm: float

    @abstractmethod
    def __call__(self, x: Any) -> Tensor: ...

    def flags(self, x: Any) -> Tensor:
        return self(x) > self.threshold

    def save(self, path: str | Path) -> None:
        """Write the detector, for `ns.load_detector`. It holds statistics of the reference data, and its categories."""
        settings, tensors = self._stored()
        rates = {"threshold": self.threshold, "false_alarm": self.false_alarm}
        write_defence(path, "detector", tensors, settings=json.dumps(rates | settings))

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor | None]]:
        return {}, {}

    @classmethod
    @abstractmethod
    def _fit(cls, model: Model, rows: Tensor, false_alarm: float) -> Self | None:
        """None for a model of another family."""

    @classmethod
    @abstractmethod
    def _restored(cls, settings: dict[str, Any], tensors: dict[str, Tensor], model: Any) -> Self | None:
        """None for another family's file."""


def detector(model: Any, reference: Any, *, false_alarm: float = 0.05) -> Detector:
    """Fit on two thirds of the clean `reference` rows, and set the threshold on the rest (split conformal)."""
    least_clean(false_alarm)
    with open_model(model, reference, what="reference data") as (opened, rows):
        fitted = first(family.detector._fit(opened, rows, false_alarm) for family in families() if family.detector)
    assert fitted is not None
    return fitted


def load_detector(path: str | Path, model: Any) -> Detector:
    """The detector that `save` wrote, for the `model` that it was fitted to. It needs no reference data."""
    metadata, tensors = read_defence(path, "detector")
    kinds = [family.detector for family in all_families() if family.detector]
    try:
        settings = json.loads(metadata["settings"])
        loaded = first(kind._restored(settings, tensors, model) for kind in kinds)
    except (KeyError, json.JSONDecodeError) as error:
        raise InputError(f"The detector in {path} is damaged ({error!r}). Fit and save it again.") from error
    assert loaded is not None
    return loaded
