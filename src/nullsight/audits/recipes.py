"""Describing explainers, goals, models and data for a report, so that an audit can be checked and repeated."""

import hashlib
import itertools
import json
import zlib
from collections.abc import Iterable, KeysView, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import nullsight
from nullsight.core.explainer import as_points
from nullsight.core.inputs import aligned, as_tensor, is_frame
from nullsight.core.models.adapted import named_layers
from nullsight.core.models.model import Model
from nullsight.core.schema import Schema
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.explainers.adopted.libraries import Adopted
from nullsight.explainers.paths import straight
from nullsight.registry import families, first
from nullsight.reports.recipes import stored_class
from nullsight.reports.wording.commands import RECORDS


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


def data_digest(schema: Schema, contents: Iterable[Any]) -> str:
    """Of the audited data. A table's is the same after a round trip through a CSV file, which keeps its numbers only to
    single precision, and its categories only as text."""

    def portable(x: Tensor) -> Tensor:
        values = x.float().double().cpu()
        for column, levels in schema.levels.items():
            tokens = [zlib.crc32(str(level).removesuffix(".0").encode()) for level in levels]
            values[:, column] = values.new_tensor([*tokens, torch.nan])[values[:, column].nan_to_num(-1).long()]
        # Blanks and zeros have several spellings in bytes.
        return values.nan_to_num(-torch.pi) + 0.0

    parts = (portable(content) if schema.tabular and isinstance(content, Tensor) else content for content in contents)
    return digest(itertools.chain(parts, schema.identity()))


def model_digest(described: nn.Module, model: Model | None = None) -> str:
    """Of what the model's family identifies it by, or else of its weights and its layers' kinds and settings."""
    if (parts := first(family.fingerprint(described, model) for family in families())) is not None:
        return digest(parts)
    weights = [values for values in described.state_dict().values() if isinstance(values, Tensor)]
    return digest([[(type(module).__name__, module.extra_repr()) for module in described.modules()], *weights])


def versions() -> dict[str, str]:
    return {"nullsight": nullsight.__version__, "torch": str(torch.__version__), "numpy": np.__version__}
