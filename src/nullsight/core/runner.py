"""The ensemble, and the one runner behind `attack`, `audit`, budgets and fixes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.doubts import NO_ROOM, is_random, obstacles
from nullsight.core.edits import EditSpace
from nullsight.core.inputs import differs
from nullsight.core.judge import Judgement
from nullsight.core.ledger import Effort, Ledger
from nullsight.core.steps import Prover, Search
from nullsight.families.networks.proofs.prover import DualBounds, Propagation
from nullsight.families.networks.search.later_layer import LaterLayer
from nullsight.families.networks.search.projector import restored
from nullsight.families.networks.search.random import RandomEdit, RandomQueries, RestoredEdit
from nullsight.families.networks.search.scatter import Scatter
from nullsight.families.networks.search.schedules import LargeLevelSet, LevelSet
from nullsight.families.networks.symmetry.provers import AffineBounds, Invariance
from nullsight.families.networks.symmetry.response import kernel_moves
from nullsight.families.networks.symmetry.searches import KernelClimb, KernelProgrammes
from nullsight.families.tables.search import QuerySearch
from nullsight.families.text.disguise_search import DisguiseSearch
from nullsight.families.text.prover import SameTokens, erased_edits
from nullsight.families.text.swap_search import SwapSearch
from nullsight.families.trees.applicability import same_leaves
from nullsight.families.trees.bin_search import BinSearch
from nullsight.families.trees.prover import BranchAndBound

Step = Search | Prover

# Each step that applies to a case runs in this order, on the rows that the earlier ones left undecided.
STEPS: tuple[Step, ...] = (
    Invariance(),
    SameTokens(),
    AffineBounds(),
    Propagation(),
    RandomEdit(),
    BinSearch(),
    BranchAndBound(),
    KernelProgrammes(),
    KernelClimb(),
    LevelSet(),
    LargeLevelSet(),
    LaterLayer(),
    Scatter(),
    QuerySearch(),
    DisguiseSearch(),
    SwapSearch(),
    RandomQueries(),
    RestoredEdit(),
    AffineBounds(dear=True),
    DualBounds(),
)

# Each gives the edits of a case that its model cannot see, or None. They get a few example rows to find them on.
SYMMETRIES: tuple[Callable[[Case, Tensor], EditSpace | None], ...] = (kernel_moves, same_leaves, erased_edits)

_LOCKED = "with the locked columns as they are, no edit is allowed"


def run(
    case: Case,
    effort: Effort,
    *,
    earlier: Sequence[Ledger] = (),
    skipped: Tensor | None = None,
    steps: Sequence[Step] = STEPS,
) -> Ledger:
    """Attack every row of the case but those in the mask `skipped`, beginning with what `earlier` attacks found."""
    ledger, blocked = Ledger(case, effort), obstacles(case)
    ledger.closed |= ledger.closed.new_tensor([bool(reason) for reason in blocked])
    if case.locked:
        ledger.exclude(ledger.closed.new_tensor([reason == NO_ROOM for reason in blocked]).nonzero()[:, 0], _LOCKED)
    if skipped is not None:
        ledger.closed |= skipped
    for each in earlier:
        _inherit(ledger, each)
    for step in steps:
        apply(step, ledger)
    return ledger


def apply(step: Step, ledger: Ledger) -> None:
    takes = step.accepts if isinstance(step, Prover) else step.applies
    if not ledger.closed.all() and not ledger.out_of_time() and takes(ledger.case):
        step.run(ledger)


def in_scope(case: Case, scope: str, examples: Tensor) -> Case | None:
    """The case with only the edits of this scope; None if it has none."""
    if scope == "any":
        return case
    space = None if is_random(case) else next(filter(None, (find(case, examples) for find in SYMMETRIES)), None)
    return None if space is None else replace(case, space=space)


def provers(case: Case) -> list[Prover]:
    return [step for step in STEPS if isinstance(step, Prover) and step.accepts(case)]


def without_dear_proofs() -> list[Step]:
    """The steps for a measure of how many rows are forged, to which it does not matter why the others are not."""
    return [step for step in STEPS if not (isinstance(step, Prover) and step.dear)]


def _carried(ledger: Ledger, earlier: Ledger, rows: Tensor) -> Tensor:
    """Take over, as they were judged, those of the rows' inputs that only the space could have made invalid."""
    case, found = ledger.case, earlier.inputs[rows]
    same = case.goal == earlier.case.goal and case.hold == earlier.case.hold
    fits = case.space.contains(case.x[rows], found) & same
    rows = rows[fits]
    verdict = Judgement(
        rows, earlier.logits[rows], earlier.attributions[rows], earlier.score[rows], earlier.forged[rows]
    )
    ledger.record(rows, found[fits], verdict, [earlier.sources[row] for row in rows.tolist()])
    return fits


def _inherit(ledger: Ledger, earlier: Ledger) -> None:
    """Carry over what another scope or budget found for the same rows, so that a wider one is never the weaker."""
    rows = ledger.open_rows()
    rows = rows[differs(earlier.inputs[rows], ledger.case.x[rows]).flatten(1).any(1)]
    rows = rows[~_carried(ledger, earlier, rows)]
    for source, some in earlier.by_source(rows):
        case, found = ledger.case[some], earlier.inputs[some]
        if (outside := ~case.space.contains(case.x, found)).any():
            case = case[outside]
            share = case.space.size(case.x, found[outside]).reciprocal().clamp_max(1)[:, None]
            found[outside] = restored(case, case.space.toward(case.x, found[outside], share))
        ledger.submit(some, found, source)
