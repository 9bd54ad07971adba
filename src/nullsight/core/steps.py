"""The two kinds of step that an attack is made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from nullsight.core.box import Box
from nullsight.core.case import Case
from nullsight.core.contract import built_in, is_exactly
from nullsight.core.inputs import differs
from nullsight.core.judge import usable_tolerance
from nullsight.core.ledger import Effort, Ledger
from nullsight.core.models.model import evaluate
from nullsight.families.tables.edits import TableEdits


class Search(ABC):
    """Proposes inputs to a ledger, which has them judged. It never grades itself."""

    @abstractmethod
    def applies(self, case: Case) -> bool:
        """Whether the model, the explainer and the edit space offer what it needs."""

    @abstractmethod
    def run(self, ledger: Ledger) -> None:
        """Search the ledger's open rows, and `submit` what is found."""


class Prover(ABC):
    """Shows that no edit in a case's space meets its goal. `method` says how, in words for a report."""

    method: str
    # The classes of edit space that it was written for.
    spaces: tuple[type, ...] = (Box, TableEdits)
    # Whether it relies on the goal's own account of what can meet it.
    bounds_the_goal = True
    # A dear prover runs after the searches, on the rows that they leave, and not for side measures.
    dear = False

    def accepts(self, case: Case) -> bool:
        """Whether its bounds are sound for the case. It takes no class that it was not written for."""
        known = built_in(case.explainer) and (built_in(case.goal) or not self.bounds_the_goal)
        return known and is_exactly(case.space, self.spaces) and self.applies(case)

    @abstractmethod
    def applies(self, case: Case) -> bool:
        """Whether its bounds are sound for this model, and this built-in explainer and edit space."""

    @abstractmethod
    def excludes(self, case: Case, effort: Effort) -> Tensor:
        """For each row, whether the goal is proved out of reach."""

    def ranges(self, case: Case, tight: Tensor | bool) -> tuple[Tensor, Tensor] | None:
        """Sound bounds on each attribution, flat and in float64, if it has any. `tight` says which deserve effort."""
        return None

    def run(self, ledger: Ledger) -> None:
        if len(rows := ledger.survivors()) and not (self.dear and ledger.effort.brief):
            ledger.exclude(rows[self.excludes(ledger.case[rows], ledger.effort)], self.method)


def in_runs(ledger: Ledger, rows: Tensor, stage: Callable[[Tensor], object]) -> None:
    """Call `stage` on runs of rows that are short enough for a second derivative's memory, while there is time."""
    x = ledger.case.x
    at_once = (2**20 if ledger.case.large else 2**18) // max(x[0].numel(), 256) // (1 if x.dim() == 2 else 2)
    for part in rows.split(max(at_once, 1)):
        if len(part) and not ledger.out_of_time():
            stage(part)


def submit_best(ledger: Ledger, rows: Tensor, candidates: Tensor, source: str) -> Tensor:
    """`ledger.submit`, except that where the explainer has a cheap sketch, only each row's most promising candidate is
    judged, if it promises a gain. The scores that are returned for the others are estimates."""
    case = ledger.case[rows]
    if case.explainer.sketch() is case.explainer or not len(rows):
        return ledger.submit(rows, candidates, source)
    candidates, (owners, places) = candidates.view_as(case.x), rows.unique(return_inverse=True)
    held = case.drift(evaluate(case.model, candidates)) <= usable_tolerance(case)
    held &= case.space.contains(case.x, candidates)
    guess = ledger.attributions[rows]
    if held.any():
        best, valid = ledger.case[owners], case[held]
        before = best.explain(ledger.inputs[owners], best.explainer.sketch())[places[held]]
        guess[held] += valid.explain(candidates[held], valid.explainer.sketch()) - before
    scores, promise = case.goal.score(case.state, guess), case.goal.merit(case.state, guess)
    promise = promise.where(held & differs(candidates, ledger.inputs[rows]).flatten(1).any(1), -torch.inf)
    top = promise.new_full((len(owners),), -torch.inf).scatter_reduce(0, places, promise, "amax")[places]
    # A sketch errs by a few hundredths of the threshold, so near it every leader is judged.
    gains = ledger.thorough | ~ledger.moved[rows] | (scores > (ledger.score[rows] + 0.1).clamp_max(0.85))
    chosen = (promise == top) & promise.isfinite() & gains
    scores[chosen] = ledger.submit(rows[chosen], candidates[chosen], source)
    return scores.where(held, -torch.inf)


def falls_short(case: Case, scores: Tensor, share: float) -> Tensor:
    """Which scores, of a steady explainer, have covered less than `share` of the way to the threshold."""
    resting = case.clean_score()
    return torch.as_tensor(case.steady, device=scores.device) & (scores - resting < share * (1 - resting))


def far_off(ledger: Ledger, share: float) -> Tensor:
    """The rows that a search has moved, but less than `share` of the way."""
    return (ledger.moved | ledger.case.space.invisible) & falls_short(ledger.case, ledger.score, share)
