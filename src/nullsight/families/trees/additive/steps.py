"""The search and the proof for an additive model's own terms, on all rows at once."""

from dataclasses import replace

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.contract import built_in
from nullsight.core.edits import Box, Narrowed
from nullsight.core.ledger import Effort, Ledger
from nullsight.core.steps import Prover, Search, SearchResult
from nullsight.families.tables.edits import TableEdits
from nullsight.families.trees.additive.explainer import Terms, terms_of


class TermSearch(Search):
    def applies(self, case: Case) -> bool:
        return _suits(case)

    def run(self, ledger: Ledger) -> SearchResult | None:
        _search(ledger, ledger.open_rows())
        # A wider lead is no better a forgery of the reasons.
        return SearchResult(complete=(ledger.forged | ledger.excluded) & (ledger.case.goal.at_any_margin() is not None))


class TermBounds(Prover):
    method = "each of the model's terms was bounded over all that such edits can reach"
    spaces = (Box, TableEdits)

    def accepts(self, case: Case) -> bool:
        # A bound over a space holds for any part of it.
        inner = case.space.inner if isinstance(case.space, Narrowed) and built_in(case.space) else case.space
        return super().accepts(replace(case, space=inner))

    def applies(self, case: Case) -> bool:
        return _suits(case) and terms_of(case.model, case.x).bounded

    def excludes(self, case: Case, effort: Effort) -> Tensor:
        from nullsight.families.trees.additive.problem import TermProblem

        return TermProblem.of(case).excluded()

    def prove(self, ledger: Ledger, rows: Tensor) -> Tensor:
        """What it cannot prove nearly always has a witness, which spares the slower provers that row."""
        proved = super().prove(ledger, rows)
        _search(ledger, rows[~torch.isin(rows, proved)])
        return proved

    def ranges(self, case: Case, tight: Tensor | bool) -> tuple[Tensor, Tensor]:
        from nullsight.families.trees.additive.problem import TermProblem

        lower, upper = TermProblem.of(case).ranges
        return lower.to(case.x.device), upper.to(case.x.device)


def _search(ledger: Ledger, rows: Tensor) -> None:
    from nullsight.families.trees.additive.problem import TermProblem

    if len(rows):
        ledger.submit(rows, TermProblem.of(ledger.case[rows]).best_inputs(), "search over terms")


def _suits(case: Case) -> bool:
    return type(case.explainer) is Terms and case.space.box is not None
