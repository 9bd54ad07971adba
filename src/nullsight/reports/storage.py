"""A report's files: versioned JSON and its tensors, written so that a reader never sees half of one."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from nullsight.errors import InputError

FORMAT_VERSION = 4


def write_whole(path: Path, content: bytes) -> None:
    """Replace one file in a single step."""
    write_together({path: content})


def write_together(files: Mapping[Path, bytes]) -> None:
    """Write every file in full beside its place, and only then move them into place, in order."""
    staged = {path: path.with_name(f".{path.name}.partial") for path in files}
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with staged[path].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path in files:
            staged[path].replace(path)
    except OSError as error:
        for partial in staged.values():
            if partial.is_file():
                partial.unlink()
        raise InputError(
            f"Could not write {path}: {error.strerror}. Free some space, or choose another folder."
        ) from error


def pack(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save(
        {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}, metadata
    )


def checksum(document: Mapping[str, Any]) -> str:
    """Of a report's JSON, whatever its layout. It shows a slip or a careless edit, and is no signature."""
    content = json.loads(json.dumps({key: value for key, value in document.items() if key != "checksum"}))
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def witnesses_name(content: bytes) -> str:
    return f"witnesses-{hashlib.sha256(content).hexdigest()[:12]}.safetensors"


def write_report(folder: Path, kind: str, data: dict[str, Any], tensors: Mapping[str, Tensor], html: str) -> None:
    """The tensors' file is named after its content, so `report.json` always names the one that belongs to it."""
    files, name = {}, None
    if tensors:
        content = pack(tensors)
        name = witnesses_name(content)
        files[folder / name] = content
    document = {"format": "nullsight", "version": FORMAT_VERSION, "kind": kind, "witnesses": name, **data}
    document["checksum"] = checksum(document)
    files[folder / "report.json"] = json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False).encode()
    write_together(files | {folder / "report.html": html.encode()})
    for earlier in folder.glob(f"witnesses-{'[0-9a-f]' * 12}.safetensors"):
        if earlier.name != name:
            earlier.unlink()


def read_report(place: Path) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    """The kind, data and tensors of the report in a folder, or of this `report.json`."""
    path = place / "report.json" if place.is_dir() else place
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"There is no report at {path}: {error.strerror}. Pass the folder that a report was saved to."
        ) from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it, or run the audit again.") from error
    if not isinstance(document, dict) or document.pop("format", None) != "nullsight":
        raise InputError(f"{path} is not a nullsight report.")
    if (version := document.pop("version", None)) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}; this release reads 1 to {FORMAT_VERSION}. Upgrade nullsight."
        )
    kind, name, _ = (document.pop(key, None) for key in ("kind", "witnesses", "checksum"))
    if version == 1 and kind == "attributions" and isinstance(subject := document.get("subject"), dict):
        subject["link"] = "independent" if subject.pop("independent", False) else "softmax"
    if name is None:
        return str(kind), document, {}
    beside = path.with_name(Path(str(name)).name)
    try:
        return str(kind), document, safetensors.torch.load(beside.read_bytes())
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"The report's witnesses, {beside}, are missing or damaged ({error}). Copy the whole folder."
        ) from error


def named_under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose names begin with the prefix, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
