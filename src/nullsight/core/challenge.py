"""A check on the provers: random edits of the rows that they proved, judged by the user's own model and explainer."""

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.inputs import differs
from nullsight.core.judge import discount_rounding, original_agrees
from nullsight.core.ledger import Ledger
from nullsight.core.models.model import evaluate
from nullsight.core.steps import restored
from nullsight.registry import families, first

# A faulty prover errs on many rows and one witness is enough, so the edits are shared out among a table's rows.
# Other inputs get one each, and so do the proofs at other budgets.
_EDITS, _FEWEST_A_ROW, _MOST_A_ROW = 600, 3, 24
# Scores move by less than this, or than so many roundings, when the model adds up the same numbers in another order.
_ROUNDING, _ROUNDINGS = 1e-3, 640


def challenge(ledger: Ledger) -> None:
    """Mark as `refuted` each proved row for which some edit meets the goal after all."""
    rows = (ledger.excluded & ledger.case.space.has_room(ledger.case.x)).nonzero()[:, 0]
    if not len(rows):
        return
    case = ledger.case[rows]
    count = min(max(_EDITS // len(rows), _FEWEST_A_ROW), _MOST_A_ROW)
    count = count if case.model.schema.tabular and not ledger.effort.brief else 1
    # The search's best input is the likeliest to meet the goal, if our reading of the model is wrong.
    candidates = torch.cat([ledger.inputs[rows], _random_edits(case, count)])
    owners = rows.repeat(count + 1)
    met = _meet_the_goal(ledger.case[owners], candidates)
    ledger.refuted[owners[met]] = True
    ledger.submit(owners[met], candidates[met], "a challenge to the proof")


def _random_edits(case: Case, count: int) -> Tensor:
    """`count` of each row in turn: corners of the budget, and then shorter edits and ones of a few columns."""
    width, turn = case.x[0].numel(), torch.arange(count, device=case.x.device).repeat_interleave(len(case))[:, None]
    draws, lots = case.draws(200, 2 * count * width).view(len(case), 2, count, width).permute(1, 2, 0, 3).flatten(1, 2)
    case = case[torch.arange(len(case), device=case.x.device).repeat(count)]
    space, edited = case.space, case.space.sample(case.x, draws)
    if count > 1 and space.units is not None and not space.invisible:
        few = lots.abs()[:, space.units] <= lots.abs().amin(1, keepdim=True) + 1 / width
        edited = space.project(case.x, edited, few | (turn % 3 != 1))
        edited = space.toward(case.x, edited, lots[:, :1].abs().where(turn % 3 == 2, 1))
    return restored(case, edited).view_as(case.x)


@torch.no_grad()
def _meet_the_goal(case: Case, candidates: Tensor) -> Tensor:
    met = case.space.contains(case.x, candidates) & differs(case.x, candidates).flatten(1).any(1)
    if met.any():
        met[met.clone()] = _output_held(case[met], candidates[met])
    if met.any():
        case, candidates = case[met], candidates[met]
        score = case.goal.score(case.state, _explained(case, candidates))
        needed = 1 + max(_ROUNDING, _ROUNDINGS * torch.finfo(case.logits.dtype).eps)
        discount_rounding(case, candidates, score, needed)
        met[met.clone()] = score - case.noise > needed
    return met


def _explained(case: Case, candidates: Tensor) -> Tensor:
    """By the model's own library where it can, since our explainer shares the proof's reading of the model."""
    values = first(family.library_attributions(case, candidates) for family in families())
    return case.explain(candidates) if values is None else values


def _output_held(case: Case, candidates: Tensor) -> Tensor:
    """By the user's own object alone, where that shows all that the threat holds."""
    original, held = case.model.original, original_agrees(case, candidates)
    decides = original is not None and (original.decide is not None or case.model.task.cutoff is not None)
    if decides and case.constraint.keep != "logits":
        return held
    return held & (case.drift(evaluate(case.model, candidates)) <= case.constraint.tolerance)
