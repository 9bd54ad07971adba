"""The search over an ensemble's bins: exact for TreeSHAP, and a surrogate for any other explainer of trees."""

import numpy as np
import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.contract import built_in
from nullsight.core.ledger import Ledger
from nullsight.core.steps import Search, SearchResult
from nullsight.families.trees.adopted import tree_twin
from nullsight.families.trees.applicability import is_binned, is_terms, is_tree_shap

# Multiples of the usual effort: for a side measure, and for `ns.attack`.
_BRIEF, _THOROUGH = 0.3, 4.0
# Where TreeSHAP is only a surrogate, this many of its best rows are tried on the explainer itself.
_SURROGATE_TRIES = 2


class BinSearch(Search):
    def applies(self, case: Case) -> bool:
        return is_binned(case)

    def run(self, ledger: Ledger) -> SearchResult | None:
        from nullsight.families.trees.binned_case import Binned
        from nullsight.families.trees.search.forging import forge, forge_by_blocks, sparsest

        if not len(rows := ledger.open_rows()):
            return None
        case, brief, candidates = ledger.case[rows], ledger.effort.brief, []
        effort = _BRIEF if brief else _THOROUGH if ledger.thorough else 1.0
        # A wider lead is no better a forgery of the reasons, but a longer distance is.
        greedy = ledger.thorough and case.goal.at_any_margin() is None
        exact = is_terms(case) or (built_in(case.explainer) and tree_twin(case.explainer) is not None)
        binned, exhausted = Binned(case), torch.zeros_like(ledger.forged)
        for place, (bin_problem, _) in enumerate(binned.bin_problems(brief=brief)):
            if ledger.out_of_time():
                break
            random, attempts = np.random.default_rng((int(case.seeds[place]), 0)), []
            if bin_problem.expansion is not None:
                # Every bin is open to the search, so a row that cannot move has no fault to report.
                exhausted[rows[place]] = True
                for _ in range(1 if exact or brief else _SURROGATE_TRIES):
                    attempts.append(forge(bin_problem, effort=effort, random=random, greedy=greedy or not exact))
            elif ledger.thorough and not brief:
                # On an unpruned forest this finds a few more than the query search does, at seven times its cost.
                attempts.append(forge_by_blocks(bin_problem, random))
            for candidate in filter(None, attempts):
                plainer = exact and candidate.forges and not (brief or greedy or is_terms(case))
                candidates.append((place, sparsest(bin_problem, candidate, random) if plainer else candidate))
        binned.submit(ledger, rows, candidates, "search over bins")
        return SearchResult(exhausted=exhausted, complete=exhausted & is_tree_shap(case))


def plainest_in_bins(case: Case, witnesses: Tensor) -> Tensor | None:
    if not is_binned(case):
        return None
    from nullsight.families.trees.binned_case import Binned

    return Binned(case).plainest(witnesses)
