"""The ensemble, and the one runner behind `attack`, `audit`, budgets and fixes."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.doubts import NO_ROOM, is_random, obstacles
from nullsight.core.inputs import differs
from nullsight.core.judge import Judgement
from nullsight.core.ledger import Effort, Ledger
from nullsight.core.steps import Prover, Search, SearchResult, Stage, restored
from nullsight.registry import families, first

Step = Search | Prover


_LOCKED = "with the locked columns as they are, no edit is allowed"


class RandomEdit(Search):
    """The control `fragile`: one random edit, with no search."""

    stage = Stage.CONTROL

    def applies(self, case: Case) -> bool:
        return True

    def run(self, ledger: Ledger) -> SearchResult | None:
        rows = (~ledger.closed & ~ledger.excluded).nonzero()[:, 0]
        if not len(rows) or ledger.effort.brief or ledger.thorough:
            return None
        case = ledger.case[rows]
        scores = ledger.submit(rows, case.space.sample(case.x, case.draws(3)), "noise")
        return SearchResult(controls={"fragile": rows[(scores - case.noise > 1) & ledger.forged[rows]]})


def run(
    case: Case,
    effort: Effort,
    *,
    earlier: Sequence[Ledger] = (),
    skipped: Tensor | None = None,
    steps: Sequence[Step] | None = None,
) -> Ledger:
    """Attack every row of the case but those in the mask `skipped`, beginning with what `earlier` attacks found."""
    ledger, blocked = Ledger(case, effort), obstacles(case)
    ledger.closed |= ledger.closed.new_tensor([bool(reason) for reason in blocked])
    if case.locked:
        ledger.exclude(ledger.closed.new_tensor([reason == NO_ROOM for reason in blocked]).nonzero()[:, 0], _LOCKED)
    if skipped is not None:
        ledger.closed |= skipped
    for other in earlier:
        _inherit(ledger, other)
    for step in ensemble() if steps is None else steps:
        apply(step, ledger)
    return ledger


def ensemble() -> list[Step]:
    """Every step, in the order in which they run."""
    steps = [RandomEdit(), *(step for family in families() for step in family.steps)]
    return sorted(steps, key=lambda step: step.stage)


def apply(step: Step, ledger: Ledger) -> None:
    """Run the step if it suits the case, and note in the ledger what it returns."""
    if ledger.closed.all() or ledger.out_of_time():
        return
    if isinstance(step, Prover):
        if step.accepts(ledger.case) and len(rows := ledger.survivors()):
            ledger.exclude(step.prove(ledger, rows), step.method)
            ledger.closed |= ledger.excluded & step.any_budget
    elif step.applies(ledger.case) and (result := step.run(ledger)) is not None:
        ledger.exhausted |= result.exhausted
        ledger.complete |= result.complete
        ledger.zero_gradient |= result.zero_gradient
        ledger.controls |= result.controls


def in_scope(case: Case, scope: str, examples: Tensor) -> Case | None:
    """The case with only the edits of this scope; None if it has none."""
    if scope == "any":
        return case
    space = None if is_random(case) else first(family.symmetry(case, examples) for family in families())
    return None if space is None else replace(case, space=space)


def provers(case: Case) -> list[Prover]:
    return [step for step in ensemble() if isinstance(step, Prover) and step.accepts(case)]


def without_expensive_proofs() -> list[Step]:
    """The steps for a measure of how many rows are forged, to which it does not matter why the others are not."""
    return [step for step in ensemble() if not (isinstance(step, Prover) and step.expensive)]


def _carried(ledger: Ledger, earlier: Ledger, rows: Tensor) -> Tensor:
    """Take over, as they were judged, those of the rows' inputs that only the space could have made invalid."""
    case, inputs = ledger.case, earlier.inputs[rows]
    same = case.goal == earlier.case.goal and case.constraint == earlier.case.constraint
    fits = case.space.take(rows).contains(case.x[rows], inputs) & same
    rows = rows[fits]
    verdict = Judgement(
        rows, earlier.logits[rows], earlier.attributions[rows], earlier.score[rows], earlier.forged[rows]
    )
    ledger.record(rows, inputs[fits], verdict, [earlier.sources[row] for row in rows.tolist()])
    return fits


def _inherit(ledger: Ledger, earlier: Ledger) -> None:
    """Carry over what another scope or budget found for the same rows, so that a wider one is never the weaker."""
    rows = ledger.open_rows()
    rows = rows[differs(earlier.inputs[rows], ledger.case.x[rows]).flatten(1).any(1)]
    if not len(rows):
        return
    rows = rows[~_carried(ledger, earlier, rows)]
    for source, subset in earlier.by_source(rows):
        case, inputs = ledger.case[subset], earlier.inputs[subset]
        if (outside := ~case.space.contains(case.x, inputs)).any():
            case = case[outside]
            share = case.space.size(case.x, inputs[outside]).reciprocal().clamp_max(1)[:, None]
            inputs[outside] = restored(case, case.space.toward(case.x, inputs[outside], share))
        ledger.submit(subset, inputs, source)
