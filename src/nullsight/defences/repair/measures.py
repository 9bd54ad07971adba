"""What a repair costs and what it gains, measured on the user's own kind of object."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.doubts import UNCONCERNED, doubts
from nullsight.core.goals.reasons import ReasonCodes
from nullsight.core.ledger import Effort
from nullsight.core.models.links import SCORES_ONLY
from nullsight.core.models.task import Task
from nullsight.core.runner import ensemble, in_scope, run, without_expensive_proofs
from nullsight.core.standing import settle
from nullsight.core.steps import Search, Stage
from nullsight.errors import InputError, listed

# A prediction that is a number counts as kept while it moves by less than this many of their standard deviations.
NEAR = 0.2


@dataclass(frozen=True)
class Outcome:
    """One model on the unseen rows.

    Attributes:
        forged: How many of the attacked rows were forged.
        inconclusive: On how many the attack could not work, which is no sign of safety.
        commonest: The share of the attacked rows that have the commonest top reason.
        scores: Against the labels, if there are any: `accuracy` and, for two classes, `AUC`; or a regressor's `R²`.
        restated: For how many more the stated reasons changed, by less than the margin. None if the goal has none.
    """

    forged: int
    inconclusive: int
    commonest: float
    scores: dict[str, float]
    restated: int | None = None


def rarer_share(task: Task, logits: Tensor) -> float:
    """The share of rows that do not get the commonest decision."""
    return 1 - int(_decisions(task, logits).unique(dim=0, return_counts=True)[1].max()) / len(logits)


def changed(task: Task, before: Tensor, after: Tensor) -> float:
    """The share of decisions that differ or, where all rows get one decision, of outputs that moved far."""
    differs = (_decisions(task, before) != _decisions(task, after)).any(1)
    if not rarer_share(task, before):
        differs |= ((after - before).abs() > NEAR * before.std(0)).any(1)
    return float(differs.double().mean())


def ranking_cost(task: Task, before: Tensor, after: Tensor) -> float:
    """The AUC that a two-class model would lose if the labels were drawn from its own first probabilities; else 0."""
    from sklearn.metrics import roc_auc_score

    if task.classes != 2 or task.kind not in (None, "classification") or task.link in SCORES_ONLY:
        return 0.0
    chance = task.probabilities(before.double())[:, -1].cpu().numpy().clip(1e-9, 1 - 1e-9)
    labels, weights = np.repeat([1, 0], len(chance)), np.concatenate([chance, 1 - chance])
    old, new = (
        roc_auc_score(labels, np.tile(_ranking(logits), 2), sample_weight=weights) for logits in (before, after)
    )
    return float(old - new)


def top_reasons(case: Case) -> Tensor:
    goal, state = case.goal, case.state
    return (goal.contributions(state, state.clean) if isinstance(goal, ReasonCodes) else state.clean.abs()).argmax(1)


def commonest(case: Case) -> float:
    return int(top_reasons(case).bincount().max()) / len(case)


def attacked(case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """Which rows a fresh attack forges, which it restates, and on which it cannot work.

    The query search runs too, since training can hide gradients.
    """
    narrow = in_scope(case, "symmetry", case.x)
    earlier = [] if narrow is None else [run(narrow, Effort(brief=True))]
    ledger = run(case, Effort(), earlier=earlier)
    for step in ensemble():
        if isinstance(step, Search) and step.stage == Stage.QUERY_SEARCH and not step.applies(case):
            step.run(ledger)
    restated = settle(ledger, steps=without_expensive_proofs()).restated
    return ledger.forged, restated, restated.new_tensor([doubt not in ("", UNCONCERNED) for doubt in doubts(ledger)])


def read_labels(task: Task, labels: Any, rows: int) -> Tensor:
    """As class positions or, for a regressor or several labels, as numbers: [rows, targets]."""
    values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    numbers = task.regressor or task.kind == "multi-label"
    if values.shape[:1] != (rows,) or values.size != rows * (task.outputs if numbers else 1):
        raise InputError(f"The labels have shape {values.shape}; expected one for each of the {rows} reference rows.")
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


def scores(task: Task, logits: Tensor, labels: Tensor) -> dict[str, float]:
    from sklearn.metrics import r2_score, roc_auc_score

    logits = logits.double().cpu()
    if task.regressor:
        return {"R²": float(r2_score(labels, logits))}
    metrics = {"accuracy": float((_decisions(task, logits) == labels).double().mean())}
    if task.classes == 2 and task.kind != "multi-label" and len(labels.unique()) == 2:
        metrics["AUC"] = float(roc_auc_score(labels[:, 0], _ranking(logits)))
    return metrics


def _ranking(logits: Tensor) -> np.ndarray:
    return (logits.diff() if logits.shape[1] == 2 else logits)[:, 0].double().cpu().numpy()


def _decisions(task: Task, logits: Tensor) -> Tensor:
    return task.decisions(logits).long() if task.kind == "multi-label" else task.labels(logits)[:, None]


def _key(label: Any) -> str:
    """1, 1.0, True and "1" name one class."""
    text = str(label).strip().removesuffix(".0")
    return {"True": "1", "False": "0"}.get(text, text)
