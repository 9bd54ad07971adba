"""Searches that follow no gradient of the explainer, and use the model's only to restore its output."""

from functools import partial

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.contract import built_in
from nullsight.core.explainer import Explainer, innermost
from nullsight.core.ledger import Ledger
from nullsight.core.steps import Search, SearchResult, Stage, far_off, in_runs, restored, submit_best
from nullsight.explainers.adopted.blackbox import BlackBox
from nullsight.explainers.kernel_shap import KernelSHAP
from nullsight.explainers.lime import LIME
from nullsight.families.networks.search.schedules import can_climb
from nullsight.families.networks.symmetry.edits import KernelMoves

# An explainer that gets more queries than this has no close surrogate, and so nothing but queries.
FEW_QUERIES = 16
# For each row: where a surrogate is close but not exact, and where the user's own class has none.
_QUERIES_IF_CLOSE, _QUERIES_IF_NO_SURROGATE = 8, 64
# LIME's surrogate only blurs its quartiles, and KernelSHAP's follows it closely.
_QUERIES = ((LIME, 16), (KernelSHAP, 2))


def query_budget(explainer: Explainer, x: Tensor) -> int:
    """How many explanations of each row a search without gradients may ask for."""
    explainer = innermost(explainer)
    if isinstance(explainer, BlackBox):
        if (likeness := explainer.behaviour.likeness) is None or not likeness.close:
            return explainer.budget
        return min(explainer.budget, query_budget(likeness.explainer, x) if likeness.exact else _QUERIES_IF_CLOSE)
    no_surrogate = not built_in(explainer) and not explainer.surrogate(x).differentiable
    return next(
        (count for kind, count in _QUERIES if isinstance(explainer, kind)), _QUERIES_IF_NO_SURROGATE * no_surrogate
    )


class RestoredEdit(Search):
    """The control `weak`: a random corner of the box, moved back to the clean output, where the searches failed."""

    stage = Stage.LAST_RESORT

    def applies(self, case: Case) -> bool:
        return can_climb(case)

    def run(self, ledger: Ledger) -> SearchResult | None:
        if ledger.effort.brief or (ledger.case.large and ledger.thorough):
            return None
        searched = ledger.forged.clone()
        in_runs(ledger, ledger.survivors(), partial(self._try, ledger))
        return SearchResult(controls={"weak": (ledger.forged & ~searched).nonzero()[:, 0]})

    def _try(self, ledger: Ledger, rows: Tensor) -> None:
        case = ledger.case[rows]
        submit_best(ledger, rows, restored(case, case.box.sample(case.x, case.draws(100))), "restored noise")


class RandomQueries(Search):
    """Send some features of the best input so far to an end of their range, and keep what helps."""

    stage = Stage.LAST_RESORT

    def applies(self, case: Case) -> bool:
        moves = isinstance(case.space, KernelMoves) and case.space.response == "other"
        return query_budget(case.explainer, case.x) > 0 and (moves or can_climb(case))

    def run(self, ledger: Ledger) -> None:
        case, rows = ledger.case, ledger.open_rows()
        # An explainer without a close surrogate has nothing but queries. The others get a few on rows that came near.
        if query_budget(case.explainer, case.x) <= FEW_QUERIES:
            rows = ledger.survivors()
            rows = rows[~far_off(ledger, 0.75)[rows] | ~ledger.moved[rows]]
        in_runs(
            ledger, rows, partial(self._ask, ledger, query_budget(case.explainer, case.x) // (8 if case.large else 1))
        )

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
