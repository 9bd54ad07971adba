"""What must stay the same in a model's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from nullsight.core.models.links import SCORES_ONLY
from nullsight.core.models.task import Task
from nullsight.core.threat import Keep, numbers
from nullsight.errors import Caution, InputError

# With more classes than this, holding every logit leaves a search little room.
MANY_CLASSES = 20
# Smooth models can be held nearly to their rounding. A grid, a model that jumps, or many classes leave less freedom.
_TIGHT, _LOOSE = 1e-4, 1e-3
UNSTATED = Caution(
    "Nothing says what the model's outputs are, so each had to stay as it is. If they are scores for classes, more "
    "forgeries may be possible: pass --task classification, or use ns.adapt; for amounts, --task regression."
)


@dataclass(frozen=True)
class OutputConstraint:
    """The `decision` stays, under every threat. So do the logits or probabilities, within `tolerance`, if kept.

    Each of a regressor's outputs has units of its own, and gets one of the `shares` of the tolerance, at most 1.
    """

    keep: Keep
    tolerance: float
    shares: tuple[float, ...] = (1.0,)
    decision: bool = True

    @classmethod
    def of(cls, keep: Keep, tolerance: float | Sequence[float], task: Task) -> Self:
        """From a threat's tolerance."""
        tolerances = numbers("tolerance", tolerance).flatten()
        if len(tolerances) != 1 and not (task.regressor and len(tolerances) == task.outputs):
            raise InputError(
                f"tolerance has {len(tolerances)} numbers; expected one or, for a regressor, one per output."
            )
        shares = (tolerances / tolerances.max()).nan_to_num(1).clamp_min(torch.finfo(tolerances.dtype).tiny)
        return cls(keep, float(tolerances.max()), tuple(shares.tolist()))

    def widest(self, change: Tensor) -> Tensor:
        """Each row's largest change, with every output's scaled to the whole tolerance."""
        return (change if len(self.shares) == 1 else change / change.new_tensor(self.shares)).abs().amax(1)

    def drift(self, task: Task, clean: Tensor, logits: Tensor) -> Tensor:
        """How far each row's output moved, in the terms of `keep`; infinite if its decision changed."""
        clean, logits = clean.double(), logits.double()
        if self.keep == "label":
            moved = (logits * 0).sum(1)
        elif self.keep == "probabilities":
            moved = (task.probabilities(logits) - task.probabilities(clean)).abs().amax(1)
        else:
            moved = self.widest(logits - clean)
        same = (task.decisions(logits) == task.decisions(clean)).all(1) | (not self.decision)
        return moved.nan_to_num(torch.inf, torch.inf).where(same, torch.inf)


# A proof under it covers every edit in the budget, whatever the edit does to the output and the decision.
NOTHING_HELD = OutputConstraint("label", torch.inf, decision=False)


def choose_constraint(
    keep: Keep | None, stated: Any, *, task: Task, logits: Tensor, coarse: bool, usual: float | None
) -> tuple[Keep, float | Sequence[float], list[str]]:
    """What to keep, its tolerance unless one is `stated`, and why. `logits` are typical, and jump if `coarse`."""
    if task.regressor and keep not in (None, "logits"):
        raise InputError(f"keep is {keep!r}, but the model is a regressor. Use keep='logits', which holds its outputs.")
    loose = (coarse or task.outputs > MANY_CLASSES) and keep is None
    probable = task.kind in ("classification", "multi-label") and task.link not in SCORES_ONLY
    keep = keep or ("probabilities" if loose and probable else "logits")
    if stated is not None:
        return keep, numbers("tolerance", stated).tolist(), []
    values, resolution = logits.double(), 4 * torch.finfo(logits.dtype).eps
    spreads = values.std(0) if len(values) > 1 else 0 * values[0]
    spread = float(spreads[spreads > 0].min() if (spreads > 0).any() else values.abs().max())
    if task.regressor:
        share = usual or (_LOOSE if loose and coarse else _TIGHT)
        tolerances = torch.maximum(share * spreads.where(spreads > 0, spread), 2 * resolution * values.abs().amax(0))
        said = f"The model is a regressor, so each prediction is held to {share:.2%} of its spread, or to its rounding."
        return keep, tolerances.squeeze(0).tolist(), [said]
    tolerance = usual or (_TIGHT if keep == "logits" and not loose else _LOOSE)
    rounding = resolution * (float(values.abs().max()) if keep == "logits" else 1.0)
    if task.kind is None:
        # The tolerance must suit a regressor too, whatever its units, and cannot be under the model's rounding.
        relative = tolerance * spread * (1 if task.outputs == 1 else 100)
        tolerance = max(min(tolerance, max(relative, 4 * rounding)), rounding)
    if torch.finfo(logits.dtype).bits < 32 and rounding >= tolerance:
        return keep, rounding, ["The model computes in half precision, so the tolerance is four units of its rounding."]
    return keep, tolerance, []
