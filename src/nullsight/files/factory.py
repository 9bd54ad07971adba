"""Models that the user's own code builds, and their weights."""

import importlib
import sys
from functools import reduce
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from nullsight import limits
from nullsight.errors import InputError, check_installed, suggest


def import_object(spec: str) -> Any:
    """What `package.module:name` or `path/to/file.py:name` refers to. The current directory is searched too."""
    where, _, name = spec.rpartition(":")
    folder = Path.cwd()
    if where.endswith(".py"):
        limits.check_file(Path(where), limits.MODEL_BYTES)
        folder, where = Path(where).resolve().parent, Path(where).stem
    # The folder stays on the path, because worker processes inherit the path and must import the module again.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(where)
    except Exception as error:
        check_installed(spec, error)
        raise InputError(
            f"Importing {where!r} for {spec!r} failed with {type(error).__name__}: {error}. Run from the folder that "
            "holds it, or install it."
        ) from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        public = [member for member in vars(module) if not member.startswith("_")]
        raise InputError(f"{module.__file__ or where} has no {name!r}. {suggest(name, public)}") from error


def build(spec: str) -> Any:
    """Call the named factory, unless it is a model already."""
    factory = import_object(spec)
    if isinstance(factory, nn.Module) or not callable(factory):
        return factory
    try:
        return factory()
    except Exception as error:
        check_installed(spec, error)
        raise InputError(
            f"Calling {spec}() failed with {type(error).__name__}: {error}. Name a function that takes no arguments "
            "and returns the model."
        ) from error


def require_trust(path: Path, kind: str, trust: bool) -> None:
    """Refuse a file that can run code as it loads, unless the user has said that they trust it."""
    if not trust:
        raise InputError(
            f"{path} is {kind}, which can run code as it loads. If you trust the file, pass --trust (trust=True). "
            "ONNX, skops and safetensors files need no trust."
        )


def load_weights(model: nn.Module, path: Path, *, trust: bool) -> None:
    """Fill in every weight of `model`, from safetensors or a trusted checkpoint."""
    limits.check_file(path, limits.MODEL_BYTES)
    with path.open("rb") as file:
        # A safetensors file starts with its header's length, in eight bytes, and then the header, in JSON.
        safe = file.read(9)[8:] == b"{"
    if not safe:
        require_trust(path, "not a safetensors file. It may be a pickle", trust)
    try:
        if safe:
            # This, unlike `load_state_dict`, knows that tied weights are stored once.
            safetensors.torch.load_model(model, path)
        else:
            saved = torch.load(path, map_location="cpu", weights_only=False)
            keys = [key for key in ("state_dict", "model_state_dict", "model") if key in saved]
            model.load_state_dict(saved[keys[0]] if keys else saved)
    except Exception as error:
        raise InputError(
            f"The weights in {path} do not fit the {type(model).__name__}: {' '.join(str(error).split())[:600]} "
            "Save them from the model that the factory builds."
        ) from error
