"""Fingerprints of a model and its data, so that a saved result can be tied to them."""

import itertools
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import nullsight
from nullsight.core.models.model import Model
from nullsight.core.schema import Schema
from nullsight.defences.recipes import digest
from nullsight.registry import families, first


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
