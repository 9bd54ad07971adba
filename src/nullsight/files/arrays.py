"""NumPy's npy and npz files. Pickles inside them are never opened."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from nullsight import limits
from nullsight.errors import InputError, suggest

_INPUT_KEYS = ("x", "inputs", "data", "features", "images")
_NAME_KEYS = ("feature_names", "columns")


def read_array(path: Path, key: str | None) -> tuple[np.ndarray, list[str] | None, list[str]]:
    """The inputs in the file, their columns' names if it has them, and notes. A npy file is mapped, not read."""
    limits.check_file(path, limits.DATA_BYTES)
    try:
        if not zipfile.is_zipfile(path):
            # Copy-on-write, so that torch may share the memory and the file cannot change.
            return np.lib.format.open_memmap(path, mode="c"), None, []
        limits.check_archive(path, limits.DATA_BYTES)
        with np.load(path, allow_pickle=False) as archive:
            key = _choose(archive, key, path)
            names = next((list(map(str, archive[name])) for name in _NAME_KEYS if name in archive), None)
            others = [name for name in archive if name != key and name not in _NAME_KEYS]
            notes = [f"The array {key!r} was read, and not {', '.join(map(repr, others))}."] if others else []
            return archive[key], names, notes
    except InputError:
        raise
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged, or holds pickled objects, which are never opened ({error}). Save plain numbers: "
            "numpy.save(path, x.astype(float))."
        ) from error


def _choose(archive: np.lib.npyio.NpzFile, key: str | None, path: Path) -> str:
    if key is not None and key not in archive:
        raise InputError(f"{path} has no array {key!r}. {suggest(key, archive)}")
    keys = [key] if key else [name for name in archive if name.lower() in _INPUT_KEYS]
    keys = keys or [name for name in archive if archive[name].ndim > 1]
    if len(keys) != 1:
        raise InputError(f"{path} holds the arrays {list(archive)}. Say which holds the inputs, as {path}:NAME.")
    return keys[0]


def check_finite(array: np.ndarray, path: Path) -> None:
    """Name the first missing or infinite value, without a mask as large as the file."""
    step = 2**22 // array[0].size + 1
    for start in range(0, len(array), step):
        if not (finite := np.isfinite(array[start : start + step])).all():
            row, *rest = np.argwhere(~finite)[0].tolist()
            raise InputError(
                f"{path} has a missing (NaN) or infinite value at index {[start + row, *rest]}. Fill it in as you do "
                "for the model, or remove that row."
            )


def as_pixels(array: np.ndarray, takes: Callable[..., bool]) -> tuple[np.ndarray, list[str]]:
    """Images as other tools save them, as [rows, channels, height, width]. `takes(*shape)` asks the model."""
    notes: list[str] = []
    if array.ndim == 3 and not takes(*array.shape[1:]) and (takes(1, *array.shape[1:]) or takes(array[0].size)):
        array = array[:, None]
    if array.ndim != 4:
        return array, notes
    if array.shape[3] in (1, 3) and array.shape[1] > 4 and not takes(*array.shape[1:]):
        array = array.transpose(0, 3, 1, 2)
        notes.append("The images' channels were moved from the last axis to the first.")
    if array.dtype == np.uint8:
        array = array / np.float32(255)
        notes.append("The 8-bit pixels were divided by 255.")
    return array, notes
