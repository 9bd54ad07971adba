"""Whether an inferred threat lets the attack reach the columns that the explanations rest on."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from nullsight.core.resolve import resolve
from nullsight.request import ResolvedAudit

# A pass says too little if less of the weight than this was open to the attack, or this much had the wrong budget.
_A_FIFTH = 0.2
_ASK = "state which fields can be edited and how far, with --epsilon and --switches, or with ns.Threat"


@dataclass(frozen=True)
class ColumnCoverage:
    """Masks over a table's columns: those that could change but for the user's locks, those that the reference data
    gives too small a budget, and those that the user locked although they could not change anyway."""

    covered: Tensor
    misfit: Tensor
    ignored: Tensor

    @classmethod
    def of(cls, setup: ResolvedAudit) -> Self | None:
        """None where the user stated the threat, or the inputs are no table."""
        request, space, misfit = setup.threat_request, setup.resolved.space, setup.resolved.misfit
        if misfit is None:
            return None
        if request.amendments.get("frozen") is not None:
            space = resolve(replace(request, amendments={**request.amendments, "frozen": None})).space
        assert space.box is not None
        changes, locked = space.box.movable.cpu(), torch.zeros(len(space.box.epsilon), dtype=torch.bool)
        locked[list(setup.resolved.locked)] = True
        if space.switchable is not None:
            changes = changes | space.switchable.cpu()
        return cls(changes, misfit & ~locked, locked & ~changes)

    def shares(self, attributions: Tensor) -> dict[str, list[float]]:
        """Each row's share of weight in each mask."""
        weights = torch.nn.functional.normalize(attributions.abs().double().cpu() * ~self.ignored, p=1, eps=1e-300)
        weights = weights[weights.any(1)]
        return {"covered": weights[:, self.covered].sum(1).tolist(), "misfit": weights[:, self.misfit].sum(1).tolist()}


def lack_of_coverage(covered: list[float], misfit: list[float]) -> str:
    """Why rows with these `shares` cannot count as safe; empty if they can."""
    if misfit and (share := sum(misfit) / len(misfit)) >= _A_FIFTH:
        return (
            f"the reference data varies far less than the audited rows in fields that hold {share:.0%} of the "
            f"explanations' weight, so the inferred edit limit does not fit them; pass a typical reference, or {_ASK}"
        )
    if covered and (share := sum(covered) / len(covered)) < _A_FIFTH:
        return f"the inferred threat can edit only fields that hold {share:.1%} of the explanations' weight; {_ASK}"
    return ""
