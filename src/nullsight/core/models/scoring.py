"""A model's outputs against true labels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.models.task import Task
from nullsight.errors import InputError, listed


def read_labels(task: Task, labels: Any, rows: int) -> Tensor:
    """As class positions or, for a regressor or several labels, as numbers: [rows, targets]."""
    values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    numbers = task.regressor or task.kind == "multi-label"
    if values.shape[:1] != (rows,) or values.size != rows * (task.outputs if numbers else 1):
        raise InputError(f"The labels have shape {values.shape}; expected one for each of the {rows} rows.")
    values = values.reshape(rows, -1)
    if numbers:
        if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            raise InputError("The labels hold text or missing values; expected numbers for this model.")
        return torch.from_numpy(values.astype(float))
    names = task.class_names or tuple(map(str, range(task.classes)))
    places = {_key(name): place for place, name in enumerate(names)}
    if not any(name.removeprefix("-").isdecimal() for name in places):
        # Among classes that are named in words, a number can only be a position.
        places |= {_key(place): place for place in range(len(names))}
    if unknown := [label for label in dict.fromkeys(values[:, 0].tolist()) if _key(label) not in places]:
        raise InputError(
            f"The labels hold {listed(unknown)}, but the model's classes are {listed(names)}. State its classes, or "
            "that it is a regressor, with ns.adapt."
        )
    return torch.tensor([[places[_key(label)]] for label in values[:, 0].tolist()])


def score_predictions(task: Task, logits: Tensor, labels: Tensor) -> dict[str, float]:
    from sklearn.metrics import r2_score, roc_auc_score

    logits = logits.double().cpu()
    if task.regressor:
        return {"R²": float(r2_score(labels, logits))}
    metrics = {"accuracy": float((decided_classes(task, logits) == labels).double().mean())}
    if task.classes == 2 and task.kind != "multi-label" and len(labels.unique()) == 2:
        metrics["AUC"] = float(roc_auc_score(labels[:, 0], ranking_scores(logits)))
    return metrics


def ranking_scores(logits: Tensor) -> np.ndarray:
    return (logits.diff() if logits.shape[1] == 2 else logits)[:, 0].double().cpu().numpy()


def decided_classes(task: Task, logits: Tensor) -> Tensor:
    return task.decisions(logits).long() if task.kind == "multi-label" else task.labels(logits)[:, None]


def _key(label: Any) -> str:
    """1, 1.0, True and "1" name one class."""
    text = str(label).strip().removesuffix(".0")
    return {"True": "1", "False": "0"}.get(text, text)
