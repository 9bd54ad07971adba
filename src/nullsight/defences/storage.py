"""The file of a fitted defence: safetensors, so that loading it runs no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import safetensors.torch
from torch import Tensor

from nullsight.errors import InputError

Kind = Literal["hardened explainer", "detector"]
_FORMATS = {"hardened explainer": "nullsight-hardened-1", "detector": "nullsight-detector-1"}


def write_defence(path: str | Path, kind: Kind, tensors: Mapping[str, Tensor | None], **metadata: str) -> None:
    copies = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    try:
        safetensors.torch.save_file(copies, path, {"format": _FORMATS[kind], **metadata})
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Could not write the {kind} to {path}: {error}") from error


def read_defence(path: str | Path, kind: Kind) -> tuple[dict[str, str], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in list(file.keys())}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Could not read a {kind} from {path}: {error}") from error
    if metadata.get("format") != _FORMATS[kind]:
        raise InputError(f"{path} was not written by a {kind}'s save().")
    return metadata, tensors
