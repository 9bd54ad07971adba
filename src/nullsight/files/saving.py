"""Writing a changed model in the format that the original came in."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from nullsight.errors import InputError, require
from nullsight.files.models import archive_members, names_factory

Writer = Callable[[Any, Path], object]


def choose_writer(spec: str, model: Any) -> tuple[Writer, str]:
    """How to write a model like the one loaded from `spec`, and the suffix of such a file. A factory gets weights."""
    path, original = Path(spec).expanduser(), getattr(model, "original", None)
    if names_factory(spec):
        if original is None:
            return lambda new, out: safetensors.torch.save_model(new, str(out)), ".safetensors"
        return _write_pickle, ".pkl"
    members, start = set[str](), b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(16)
        members = archive_members(path)
    library = type(original).__module__.partition(".")[0]
    writer: Writer
    if "schema.json" in members:
        writer = require("skops.io").dump
    elif "constants.pkl" in members:
        writer = _write_script
    elif "data.pkl" in members and original is None and not members & {"archive_format"}:
        writer = torch.save
    elif library in ("xgboost", "lightgbm", "catboost") and start.lstrip().startswith((b"{", b"tree", b"CBM1")):
        writer = lambda new, out: _write_ensemble(new, out, library, start)  # noqa: E731
    elif original is not None and path.suffix.lower() != ".onnx":
        writer = _write_pickle
    else:
        raise InputError(
            f"A changed model cannot be written back in the format of {spec}. Pass the model that it was exported "
            "from, as a skops file or as package.module:factory, and export the result again."
        )
    return writer, path.suffix


def _write_pickle(model: Any, path: Path) -> None:
    # joblib reads a plain pickle too.
    path.write_bytes(pickle.dumps(model))


def _write_script(model: Any, path: Path) -> None:
    torch.jit.save(model.body, path)


def _write_ensemble(model: Any, path: Path, library: str, start: bytes) -> None:
    """`start` is how the original file began. XGBoost itself goes by the suffix."""
    if library == "catboost":
        model.save_model(str(path), "cbm" if start.startswith(b"CBM1") else "json")
    else:
        model.save_model(str(path))
