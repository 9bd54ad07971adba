"""The level-set search's climbs: cheap ones first, and more expensive ones only on the rows that survive."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.ledger import Ledger
from nullsight.core.steps import Search, SearchResult, far_off, in_runs
from nullsight.families.networks.search.level_set import AscentSchedule, climb
from nullsight.families.networks.search.projector import LevelSetProjector
from nullsight.families.tables.conditions import holds_all
from nullsight.families.tables.edits import TableEdits

# A few long steps settle the easy rows, and show which of the others are worth more.
_WARMUP = AscentSchedule(range(1, 2), 6, 1, (0.2, 0.1), radius=0.7)
# The goal's best starts race for the best basin, and then the best input so far is polished.
MULTI_START = AscentSchedule(range(9), 27, 3, (0.14, 0.012), radius=0.8, gain=2.5, momentum=0.45)
_POLISH = AscentSchedule(range(1), 10, 2, (0.02, 0.005), radius=0.2, gain=2.0, momentum=0.35, resume=True, exact=True)
# Shorter steps stray less from the level set.
_MORE_TRIES = (AscentSchedule(range(9), 27, 3, (0.2, 0.03)), replace(_POLISH, steps=24, checks=6))
# An estimate that leaves room for its own error, and for what restoring the output takes off.
_ENOUGH = 1.2
# Most photos fall in a few steps at half the budget, and a witness from there settles both budgets of an audit.
_AT_HALF_BUDGET = AscentSchedule(range(1), 14, 0, (0.3, 0.15), radius=0.5, enough=_ENOUGH)
# Restoring a photo's output can undo much of a long climb. Gentle ones win that back, and leave little to restore.
_LARGE = (
    AscentSchedule(range(1), 20, 1, (0.3, 0.1), radius=0.4, enough=_ENOUGH),
    AscentSchedule(range(1), 14, 1, (0.15, 0.08), radius=0.08, resume=True),
    AscentSchedule(range(1), 20, 1, (0.15, 0.05), radius=0.05, resume=True),
)
# With a smooth explainer, a row is dropped if the warm-up, or a full climb, took it less than this share of the way.
_AFTER_WARMUP, _AFTER_CLIMB = 0.3, 0.6


def can_climb(case: Case) -> bool:
    """Whether gradients can move all of a row's numbers at once, and the output must be held as they do."""
    space = case.space
    dense = not isinstance(space, TableEdits) or space.edits is None or space.edits >= int(space.box.movable.sum())
    return (
        case.model.gradients
        and not space.invisible
        and space.box is not None
        and dense
        and bool(space.box.movable.any())
    )


class _Climber:
    """Runs climbs on a ledger, and remembers the rows whose latest climb had a zero gradient."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.zero_gradient = ledger, torch.zeros_like(ledger.forged)

    def run(
        self,
        rows: Tensor,
        run: AscentSchedule,
        projector_for: Callable[[Case], LevelSetProjector] = LevelSetProjector.of,
    ) -> None:
        def stage(batch: Tensor) -> None:
            self.zero_gradient[batch] = climb(self.ledger, batch, run, projector_for)

        in_runs(self.ledger, rows, stage)


class LevelSet(Search):
    def applies(self, case: Case) -> bool:
        return can_climb(case) and not case.large

    def run(self, ledger: Ledger) -> SearchResult:
        climber = _Climber(ledger)
        hopeful = torch.ones_like(ledger.closed)
        if not ledger.thorough:
            climber.run(ledger.open_rows(), _WARMUP)
            hopeful &= ~far_off(ledger, _AFTER_WARMUP)
        for run in _climbs(ledger):
            rows = ledger.open_rows()
            climber.run(rows[hopeful[rows]], run)
            if not ledger.thorough:
                hopeful &= ~far_off(ledger, _AFTER_CLIMB)
        return SearchResult(zero_gradient=climber.zero_gradient)


def _climbs(ledger: Ledger) -> tuple[AscentSchedule, ...]:
    if ledger.effort.brief and ledger.case.is_smooth:
        return (replace(MULTI_START, starts=range(3)),)
    # Where few continuous features are left for each output, to absorb it and the grid, restoring it is partly luck.
    case = ledger.case
    held = case.logits.shape[1] if case.constraint.keep != "label" and case.logits.shape[1] > 3 else 0
    lucky = int((case.box.movable & ~case.box.gridded).sum()) <= 5 * held
    return (MULTI_START, *_MORE_TRIES) if lucky else (MULTI_START, _POLISH)


class LargeLevelSet(Search):
    """For photos and large graphs, where every pass counts."""

    def applies(self, case: Case) -> bool:
        return can_climb(case) and case.large

    def run(self, ledger: Ledger) -> SearchResult:
        climber = _Climber(ledger)
        case, headline = ledger.case, not (ledger.thorough or ledger.effort.brief)
        if headline and case.model.schema.things == "images" and can_climb(_with_half_budget(case)):
            climber.run(
                ledger.open_rows(), _AT_HALF_BUDGET, lambda subset: LevelSetProjector.of(_with_half_budget(subset))
            )
        climber.run(ledger.open_rows(), _LARGE[0])
        for run in _LARGE[1 : 2 if ledger.effort.brief else None]:
            rows = ledger.survivors()
            if holds_all(case) and not ledger.thorough and not case.box.gridded.any():
                # So few outputs are restored at no loss, and gentle climbs only polish.
                rows = rows[~far_off(ledger, _AFTER_CLIMB)[rows]]
            climber.run(rows, run)
        return SearchResult(zero_gradient=climber.zero_gradient)


def _with_half_budget(case: Case) -> Case:
    return replace(case, space=case.space.scaled(0.5))
