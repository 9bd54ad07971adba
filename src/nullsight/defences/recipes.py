"""Describing goals and explainers as JSON and tensors, and building them again without running any stored code."""

import hashlib
import json
from collections.abc import Iterable, KeysView, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nullsight.core.edits import Box
from nullsight.core.explainer import as_points
from nullsight.core.family import Family
from nullsight.core.goals.distance import Distance, Match
from nullsight.core.goals.features import Hide, Promote
from nullsight.core.goals.reasons import ReasonCodes
from nullsight.core.goals.region import Region
from nullsight.core.goals.topk import TopK
from nullsight.core.inputs import aligned, as_tensor, is_frame
from nullsight.core.models.adapted import named_layers
from nullsight.core.models.model import Model
from nullsight.core.models.task import Task
from nullsight.defences.wrappers import Smooth, Unchanged
from nullsight.errors import InputError
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.explainers.adopted.libraries import Adopted
from nullsight.explainers.gradient import Gradient, InputXGradient
from nullsight.explainers.gradient_shap import GradientSHAP
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.explainers.kernel_shap import KernelSHAP
from nullsight.explainers.lime import CLIME, LIME
from nullsight.explainers.occlusion import Occlusion
from nullsight.explainers.paths import PathMethod, straight
from nullsight.explainers.smoothgrad import SmoothGrad
from nullsight.registry import all_families, families

_GOALS = (Distance, Hide, Match, Promote, ReasonCodes, Region, TopK)
_EXPLAINERS = (
    CLIME,
    Gradient,
    GradientSHAP,
    InputXGradient,
    IntegratedGradients,
    KernelSHAP,
    LIME,
    Occlusion,
    PathMethod,
    SmoothGrad,
)


def stored_class(name: str | None) -> type | None:
    """The class that a report means by this name, wherever it lives."""

    def among(classes: Iterable[type]) -> type | None:
        return next((kind for kind in classes if kind.__name__ == name), None)

    def of(known: list[Family]) -> type | None:
        return among(kind for family in known for kind in family.stored_classes)

    return among((*_GOALS, *_EXPLAINERS, Smooth, Unchanged, Box, Task)) or of(families()) or of(all_families())


def rebuild(recipe: Any, arrays: Mapping[str, Tensor]) -> Any:
    """The object that `recipe` describes. Only nullsight's own classes are built; a report's text is never run."""
    if isinstance(recipe, list):
        return [rebuild(item, arrays) for item in recipe]
    if not isinstance(recipe, dict):
        return recipe
    if "mapping" in recipe:
        return {key: rebuild(item, arrays) for key, item in recipe["mapping"]}
    if "array" in recipe:
        if recipe["array"] not in arrays:
            raise InputError("it needs a baseline or a background that was not saved with the report")
        return arrays[recipe["array"]]
    if (kind := stored_class(recipe.get("class"))) is None:
        raise InputError(f"it is your own code ({recipe.get('code', recipe.get('class'))})")
    known = {option.name for option in fields(kind)}
    return kind(**{name: rebuild(value, arrays) for name, value in recipe["fields"].items() if name in known})


class Recorder:
    """Turns explainers and goals into JSON, and collects the tensors that they hold."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.arrays: dict[str, Tensor] = {}

    def record(self, value: Any, field: str = "") -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Mapping):
            return {"mapping": [[key, self.record(item)] for key, item in value.items()]}
        if field in RECORDS and self.model.schema.levels and field != "maps":
            value = as_points(
                value,
                torch.empty(len(value) if is_frame(value) else 1, *self.model.schema.shape).double(),
                self.model,
                "background",
            )
        if field in RECORDS and isinstance(value, list | tuple):
            value = as_tensor(value, field)
        if isinstance(value, set | frozenset):
            value = sorted(value, key=str)
        if getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U", "T") and field not in RECORDS:
            value = value.tolist()
        if isinstance(value, list | tuple | range | KeysView):
            return [self.record(item) for item in value]
        if is_frame(value):
            value = self.model.schema.encode(value)
        value = aligned(value, self.model.schema.names, "baseline")
        if isinstance(value, Tensor) or hasattr(value, "__array__"):
            array = (value if isinstance(value, Tensor) else as_tensor(value, field)).detach().cpu()
            self.arrays[key := digest([array])] = array
            return {"array": key, "shape": list(array.shape)}
        if isinstance(value, nn.Module):
            return next((name for name, layer in named_layers(self.model.module).items() if layer is value), None)
        if isinstance(value, BlackBox):
            options = value.options if isinstance(value, Adopted) else {}
            return {
                "code": value.name,
                "seed": value.seed,
                "options": {key: self.record(option, key) for key, option in options.items()},
            }
        if is_dataclass(value) and stored_class(type(value).__name__) is type(value):
            given = {option.name: getattr(value, option.name) for option in fields(value)}
            return {
                "class": type(value).__name__,
                "fields": {k: self.record(v, k) for k, v in given.items() if v is not straight},
            }
        return {"code": getattr(value, "__qualname__", type(value).__qualname__)}


def digest(parts: Iterable[Any]) -> str:
    """A SHA-256 of tensors, bytes and JSON data, shortened to 128 bits."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            dense = part.detach().cpu().to_dense().contiguous()
            state.update(f"{dense.dtype}{tuple(dense.shape)}".encode())
            state.update(dense.reshape(-1).view(torch.uint8).numpy().data)
        else:
            state.update(part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=str).encode())
    return state.hexdigest()[:32]


# Fields that may hold people's records, which belong with the witnesses even when they are given as lists.
RECORDS = ("baseline", "baselines", "background", "maps")
