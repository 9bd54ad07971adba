"""What must stay the same in a model's output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.errors import InputError
from nullsight.models.links import SCORES_ONLY
from nullsight.models.task import Task
from nullsight.threats.threat import Keep

MANY_CLASSES = 20
# Smooth models can be held nearly to their rounding. A grid, a model that jumps, or many classes leave less freedom.
_TIGHT, _LOOSE = 1e-4, 1e-3
UNSTATED = (
    "Nothing says what the model's outputs are, so each had to stay as it is. If they are scores for classes, more "
    "forgeries may be possible: pass --task classification, or use ns.adapt; for amounts, --task regression."
)


@dataclass(frozen=True)
class Hold:
    """The decision always stays. So do the logits or the probabilities, within `tolerance`, if `keep` names them."""

    keep: Keep
    tolerance: float

    def drift(self, task: Task, clean: Tensor, logits: Tensor) -> Tensor:
        """How far each row's output moved, in the terms of `keep`; infinite if its decision changed."""
        clean, logits = clean.double(), logits.double()
        if self.keep == "label":
            moved = (logits * 0).sum(1)
        elif self.keep == "probabilities":
            moved = (task.probabilities(logits) - task.probabilities(clean)).abs().amax(1)
        else:
            moved = (logits - clean).abs().amax(1)
        same = (task.decisions(logits) == task.decisions(clean)).all(1)
        return moved.nan_to_num(torch.inf, torch.inf).where(same, torch.inf)


def choose_hold(
    keep: Keep | None, tolerance: float | None, task: Task, logits: Tensor, *, coarse: bool, usual: float | None = None
) -> tuple[Hold, list[str]]:
    """Fill in what the threat leaves unset, and say why. `logits` are typical, and move in jumps if `coarse`."""
    if task.regressor and keep not in (None, "logits"):
        raise InputError(f"keep is {keep!r}, but the model is a regressor. Use keep='logits', which holds its outputs.")
    loose = (coarse or task.outputs > MANY_CLASSES) and keep is None
    probable = task.kind in ("classification", "multi-label") and task.link not in SCORES_ONLY
    keep = keep or ("probabilities" if loose and probable else "logits")
    if tolerance is not None:
        return Hold(keep, float(tolerance)), []
    tolerance, choices = usual or (_TIGHT if keep == "logits" and not loose else _LOOSE), []
    values = logits.double()
    spreads = values.std(0) if len(values) > 1 else values[:0, 0]
    spread = float(spreads[spreads > 0].min() if (spreads > 0).any() else values.abs().max())
    rounding = 4 * torch.finfo(logits.dtype).eps * (float(values.abs().max()) if keep == "logits" else 1.0)
    if task.regressor:
        share = usual or (_LOOSE if loose and coarse else _TIGHT)
        tolerance = max(share * spread, 2 * rounding)
        choices.append(f"The model is a regressor, so its prediction is held to {share:.2%} of its spread.")
    elif task.kind is None:
        # The hold must suit a regressor too, whatever its units, and cannot be tighter than the model's rounding.
        relative = tolerance * spread * (1 if task.outputs == 1 else 100)
        tolerance = max(min(tolerance, max(relative, 4 * rounding)), rounding)
    if torch.finfo(logits.dtype).bits < 32 and rounding >= tolerance:
        tolerance = rounding
        choices.append("The model computes in half precision, so the tolerance is four units of its rounding.")
    return Hold(keep, tolerance), choices
