"""Checking a converted model against its original."""

from collections.abc import Sequence

import numpy as np

from nullsight.errors import InputError


def probe_rows(shape: Sequence[int], *, rows: int = 32) -> np.ndarray:
    """Rows of many sizes, since the data's scale is unknown and a saturated softmax would hide a fault."""
    size = np.geomspace(1e-4, 1e2, rows).reshape(-1, *[1] * len(shape))
    return np.random.default_rng(0).random((rows, *shape)) * size


def check_agreement(converted: np.ndarray, original: np.ndarray, *, what: str, tolerance: float) -> None:
    """Raise unless the outputs agree row by row, relative to each row's largest (or to 1)."""
    converted, original = (np.asarray(each, dtype=float).reshape(len(each), -1) for each in (converted, original))
    finite = np.isfinite(original).all(1)
    if converted.shape != original.shape:
        fault = f"has outputs of shape {converted.shape} where the original has {original.shape}"
    elif not finite.any():
        fault = "cannot be checked, because the original's outputs are NaN or infinite"
    else:
        scale = np.abs(original[finite]).max(1, keepdims=True).clip(min=1)
        error = (np.abs(converted[finite] - original[finite]) / scale).max()
        if error <= tolerance:
            return
        fault = f"differs from the original by {error:.2g} (the limit is {tolerance:g})"
    raise InputError(
        f"The PyTorch copy of {what} {fault}, so an audit would be of another model. Write the model as a "
        "torch.nn.Module, and pass that."
    )
