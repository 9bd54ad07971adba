"""Witnesses that a person believes: every edit that a forgery does not need is undone, and the rest are shrunk."""

from functools import partial

import torch
from torch import Tensor

from nullsight.core.inputs import differs
from nullsight.core.ledger import Ledger
from nullsight.core.steps import restored
from nullsight.registry import families, first

# Shares of a witness's move to try in turn, while it still forges.
_SHARES = (0.5, 0.7, 0.85, 0.93)
# Edits are dropped in bulk down to about this many, and from there one at a time.
_ONE_BY_ONE = 10


def simplify(ledger: Ledger, rows: Tensor) -> None:
    """Replace the witnesses of these forged rows by plainer ones. The judge confirms each.

    Once the ledger has `kind_rules`, a witness is never replaced by one of a milder kind.
    """
    if len(rows) and ledger.case.model.original is not None:
        # A call of a pipeline costs more than all the rest of a trial, so it sees only the result, unless that fails.
        _simplify(draft := ledger.draft(), rows)
        rows = rows[differs(draft.inputs[rows], ledger.inputs[rows]).flatten(1).any(1)]
        rows = rows[~_try(ledger, rows, draft.inputs[rows])]
    if len(rows):
        _simplify(ledger, rows)


def _simplify(ledger: Ledger, rows: Tensor) -> None:
    if ledger.case.model.schema.tabular and ledger.case.space.units is not None:
        _undo(ledger, rows)
    shrink(ledger, rows)
    case, witnesses = ledger.case[rows], ledger.inputs[rows]
    if (plainer := first(family.plainest(case, witnesses) for family in families())) is not None:
        _try(ledger, rows, plainer)


def shrink(ledger: Ledger, rows: Tensor, shares: tuple[float, ...] = _SHARES) -> None:
    for share in shares:
        if ledger.out_of_time() or not len(rows):
            return
        case, witnesses = ledger.case[rows], ledger.inputs[rows]
        shorter = restored(case, case.space.toward(case.x, witnesses, share), differs(case.x, witnesses).flatten(1))
        smaller = case.space.size(case.x, shorter) < case.space.size(case.x, witnesses)
        _try(ledger, rows[smaller], shorter[smaller])


def _undo(ledger: Ledger, rows: Tensor) -> None:
    case = ledger.case[rows]
    units = case.space.units
    assert units is not None
    place = importance(ledger, rows, units).argsort(dim=1, descending=True, stable=True).argsort(1)[:, units]

    def edited() -> Tensor:
        return differs(case.x, ledger.inputs[rows])

    def keep_only(kept: Tensor) -> Tensor:
        """Try each row with only these of its edits."""
        trying = (kept != edited()).any(1) & kept.any(1)
        done = torch.zeros_like(trying)
        if trying.any() and not ledger.out_of_time():
            subset, only = case[trying], kept[trying]
            candidates = restored(subset, subset.space.project(subset.x, ledger.inputs[rows[trying]], only), only)
            done[trying] = _try(ledger, rows[trying], candidates)
        return done

    settled = torch.zeros_like(rows, dtype=torch.bool)
    for count in (2, 3, 5, 8, 12, 20, 32, 64):
        settled |= keep_only(edited() & ((place < count) | settled[:, None]))
    # An edit that was needed beside another may not be needed once that one is gone, so there are two passes.
    again = torch.ones_like(settled)
    for _ in range(2):
        untried, dropped = edited() & again[:, None], torch.zeros_like(again)
        for _ in range(_ONE_BY_ONE):
            least = untried & (place == place.where(untried, -1).amax(1, keepdim=True))
            dropped |= keep_only(edited() & ~least)
            untried &= ~least & edited()
        again = dropped


def importance(ledger: Ledger, rows: Tensor, units: Tensor) -> Tensor:
    """How much of the score goes with each edit alone, [rows, units]; −∞ where there is no edit."""
    case, witnesses = ledger.case[rows], ledger.inputs[rows]
    edits = torch.zeros_like(witnesses, dtype=torch.long).index_add(1, units, differs(case.x, witnesses).long()) > 0
    owners, unit = edits.nonzero().T
    copies, approximation = case[owners], case.explainer.approximation()
    without = witnesses[owners].where(units != unit[:, None], copies.x)
    change = (
        copies.explain(without, approximation.take(owners, case.x.shape))
        - case.explain(witnesses, approximation)[owners]
    )
    loss = ledger.score[rows][owners] - case.goal.score(copies.state, ledger.attributions[rows][owners] + change)
    return torch.full_like(witnesses, -torch.inf).index_put((owners, unit), loss.nan_to_num(0).to(witnesses))


def _try(ledger: Ledger, rows: Tensor, candidates: Tensor) -> Tensor:
    """Keep the candidates that forge, and say which did."""
    forges = torch.zeros_like(rows, dtype=torch.bool)
    if len(rows):
        candidates, verdict = ledger.examine(rows, candidates)
        rows, candidates, kept = rows[verdict.valid], candidates[verdict.valid], verdict.forged
        if ledger.kind_rules is not None and len(rows):
            classify = partial(ledger.kind_rules.classify, ledger.case[rows])
            now = classify(ledger.inputs[rows], ledger.attributions[rows], ledger.logits[rows])
            kept = kept & (classify(candidates, verdict.attributions, verdict.logits) <= now)
        ledger.keep(rows, candidates, verdict, kept)
        forges[verdict.valid] = kept
    return forges
