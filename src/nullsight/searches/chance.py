"""Attacks that use no gradient of the explainer: the random controls, and a search by queries."""

import torch
from torch import Tensor

from nullsight.searches.gradients.walker import Walker
from nullsight.searches.kernel import moved
from nullsight.symmetries.programmes.polytope import nearest
from nullsight.verifier.ledger import Ledger


def plain_noise(ledger: Ledger, rows: Tensor) -> Tensor:
    """The control: one random move, in the kernel for that scope, with no search. True where that forges."""
    case = ledger.case[rows]
    if ledger.kernel is None:
        low, high = case.limits.box(case.x)
        candidates = torch.where(case.noise(3) > 0, high, low)
    else:
        wish = case.noise(3).sign() * case.limits.epsilon
        candidates = moved(case, nearest(ledger.kernel, wish, *case.limits.moves(case.x)))
    return ledger.meets(ledger.submit(rows, candidates, "noise"), ledger.noise[rows])


def restored_noise(ledger: Ledger, rows: Tensor) -> None:
    """A random corner of the box, moved back to the clean output."""
    walker = Walker.of(ledger.case[rows])
    corner = torch.where(walker.movable(walker.case.noise(100)) > 0, walker.high, walker.low)
    ledger.submit(rows, walker.inputs(walker.restore(corner)), "restored noise")


def query(ledger: Ledger, rows: Tensor, budget: int) -> None:
    """Random search: send some features of the best input so far to an end of their range, and keep what helps."""
    for count in range(budget):
        rows = rows[torch.isin(rows, ledger.open_rows())]
        if not len(rows) or ledger.out_of_time():
            break
        case = ledger.case[rows]
        noise = case.noise(1000 + count)
        share = max(0.6 * 0.05 ** (count / budget), 1.5 / noise.shape[1])
        low, high = case.limits.box(case.x)
        wish = torch.where(noise.abs() < share, torch.where(noise > 0, high, low), ledger.inputs[rows].flatten(1))
        if ledger.kernel is None:
            walker = Walker.of(case)
            candidates = walker.inputs(walker.restore(walker.movable(wish)))
        else:
            wish = wish.double() - case.x.flatten(1).double()
            candidates = moved(case, nearest(ledger.kernel, wish, *case.limits.moves(case.x)))
        ledger.submit(rows, candidates, "queries")
