"""Searches that follow no gradient of the explainer: the two random controls, and random queries."""

from functools import partial

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.ledger import Ledger
from nullsight.core.steps import Search, far_off, in_runs, submit_best
from nullsight.families.networks.search.projector import restored
from nullsight.families.networks.search.schedules import walks
from nullsight.families.networks.symmetry.edits import KernelMoves


class RandomEdit(Search):
    """The control `fragile`: one random edit, with no search."""

    def applies(self, case: Case) -> bool:
        return True

    def run(self, ledger: Ledger) -> None:
        rows = (~ledger.closed & ~ledger.excluded).nonzero()[:, 0]
        if len(rows) and not (ledger.effort.brief or ledger.thorough):
            case = ledger.case[rows]
            scores = ledger.submit(rows, case.space.sample(case.x, case.draws(3)), "noise")
            ledger.controls["fragile"] = rows[(scores - case.noise > 1) & ledger.forged[rows]]


class RestoredEdit(Search):
    """The control `weak`: a random corner of the box, moved back to the clean output, where the searches failed."""

    def applies(self, case: Case) -> bool:
        return walks(case)

    def run(self, ledger: Ledger) -> None:
        if ledger.effort.brief or (ledger.case.large and ledger.thorough):
            return
        searched = ledger.forged.clone()
        in_runs(ledger, ledger.survivors(), partial(self._try, ledger))
        ledger.controls["weak"] = (ledger.forged & ~searched).nonzero()[:, 0]

    def _try(self, ledger: Ledger, rows: Tensor) -> None:
        case = ledger.case[rows]
        submit_best(ledger, rows, restored(case, case.box.sample(case.x, case.draws(100))), "restored noise")


class RandomQueries(Search):
    """Send some features of the best input so far to an end of their range, and keep what helps."""

    def applies(self, case: Case) -> bool:
        moves = isinstance(case.space, KernelMoves) and case.space.response == "other"
        return case.explainer.queries > 0 and (moves or walks(case))

    def run(self, ledger: Ledger) -> None:
        case, rows = ledger.case, ledger.open_rows()
        # An explainer without a close guide has nothing but queries. The others get a few on rows that came near.
        if case.explainer.queries <= 16:
            rows = ledger.survivors()
            rows = rows[~far_off(ledger, 0.75)[rows] | ~ledger.moved[rows]]
        in_runs(ledger, rows, partial(self._ask, ledger, case.explainer.queries // (8 if case.large else 1)))

    def _ask(self, ledger: Ledger, budget: int, rows: Tensor) -> None:
        for count in range(budget):
            rows = rows[torch.isin(rows, ledger.open_rows())]
            if not len(rows) or ledger.out_of_time():
                break
            case = ledger.case[rows]
            draws = case.draws(1000 + count)
            # Early queries change most features, to find a basin, and late ones one or two.
            share = max(0.6 * 0.05 ** (count / budget), 1.5 / draws.shape[1])
            wish = torch.where(
                draws.abs() < share, case.box.sample(case.x, draws).flatten(1), ledger.inputs[rows].flatten(1)
            )
            submit_best(ledger, rows, restored(case, case.space.project(case.x, wish)), "queries")
