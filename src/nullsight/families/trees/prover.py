"""Proofs for TreeSHAP, by branch and bound over an ensemble's bins."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.ledger import Effort, Ledger
from nullsight.core.steps import Prover, Stage
from nullsight.families.trees.applicability import TABLE_SPACES, is_tree_shap

# Multiples of the usual effort: for a side measure, and for `ns.attack`.
_BRIEF, _THOROUGH = 0.02, 4.0
# Stands in for infinity in the ranges of a row that has no sound bound.
_UNBOUNDED = 1e30


class BranchAndBound(Prover):
    """Where the goal cannot be excluded, the branching often ends at a witness, which is submitted.

    It runs for side measures too, with a fiftieth of the effort, since nothing cheaper bounds TreeSHAP.
    """

    method = "the attributions were bounded over every combination of the model's thresholds that such edits can cross"
    spaces = TABLE_SPACES
    stage = Stage.SEARCH

    def applies(self, case: Case) -> bool:
        return is_tree_shap(case)

    def excludes(self, case: Case, effort: Effort) -> Tensor:
        return self._branch(Ledger(case, effort), case)[0]

    def prove(self, ledger: Ledger, rows: Tensor) -> Tensor:
        proved, binned, candidates = self._branch(ledger, ledger.case[rows])
        binned.submit(ledger, rows, candidates, "branch and bound")
        return rows[proved]

    def _branch(self, ledger: Ledger, case: Case) -> tuple[Tensor, Any, list[Any]]:
        """The mask of the rows that are proved, the case in bins, and the witnesses that turned up."""
        from nullsight.families.trees.binned_case import Binned
        from nullsight.families.trees.search.proving import prove

        binned, candidates, proved = Binned(case), [], torch.zeros_like(case.noise_dominated)
        effort = _BRIEF if ledger.effort.brief else _THOROUGH if ledger.thorough else 1.0
        for place, (bin_problem, faithful) in enumerate(binned.bin_problems(brief=ledger.effort.brief)):
            if ledger.out_of_time():
                break
            if faithful:
                random = np.random.default_rng((int(case.seeds[place]), 1))
                proved[place], candidate = prove(bin_problem, effort=effort, random=random)
                candidates += [(place, candidate)] if candidate is not None else []
        return proved, binned, candidates

    def ranges(self, case: Case, tight: Tensor | bool) -> tuple[Tensor, Tensor]:
        from nullsight.families.trees.binned_case import Binned

        ends, sides = np.empty((2, *case.state.clean.shape)), np.array([[-1.0], [1.0]])
        for row, (bin_problem, faithful) in enumerate(Binned(case).bin_problems()):
            sound = faithful and bin_problem.game.leaves.exact
            ends[:, row] = bin_problem.ranges if sound else sides * _UNBOUNDED
        lower, upper = torch.from_numpy(ends).to(case.x.device)
        return lower, upper
