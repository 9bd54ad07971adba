"""The two kinds of step that an attack is made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.contract import built_in, is_exactly
from nullsight.core.inputs import differs
from nullsight.core.judge import usable_tolerance
from nullsight.core.ledger import Effort, Ledger
from nullsight.core.models.model import evaluate
from nullsight.registry import families, first


class Stage(IntEnum):
    """Steps run stage by stage, each on the rows that the earlier ones left undecided."""

    QUICK_PROOF = auto()
    CONTROL = auto()
    SEARCH = auto()
    # Searches that only ask the model for its outputs.
    QUERY_SEARCH = auto()
    LAST_RESORT = auto()
    EXPENSIVE_PROOF = auto()
    # Proofs that take as much work as `Effort.proof` allows.
    BUDGETED_PROOF = auto()


@dataclass(frozen=True)
class SearchResult:
    """What a search learned besides its candidates. Each field is a mask over the ledger's rows, or holds for all.

    A row is `exhausted` if every edit was open to the search, so that finding none that is valid is no failure. It is
    `complete` if no later search could find more, and has a `zero_gradient` if the search had no slope to follow.
    `controls` has the positions of the rows that a control forged, by the control's name.
    """

    exhausted: Tensor | bool = False
    complete: Tensor | bool = False
    zero_gradient: Tensor | bool = False
    controls: Mapping[str, Tensor] = field(default_factory=dict)


class Search(ABC):
    """Proposes inputs to a ledger, which has them judged. It never grades itself."""

    stage = Stage.SEARCH

    @abstractmethod
    def applies(self, case: Case) -> bool:
        """Whether the model, the explainer and the edit space offer what it needs."""

    @abstractmethod
    def run(self, ledger: Ledger) -> SearchResult | None:
        """Search the ledger's open rows, and `submit` what is found."""


class Prover(ABC):
    """Shows that no edit in a case's space meets its goal. `method` says how, in words for a report."""

    method: str
    # The classes of edit space that it was written for.
    spaces: tuple[type, ...]
    # Whether it relies on the goal's own account of what can meet it.
    bounds_the_goal = True
    # Whether what it proves holds at every budget.
    any_budget = False
    stage = Stage.QUICK_PROOF

    @property
    def expensive(self) -> bool:
        return self.stage != Stage.QUICK_PROOF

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

    def prove(self, ledger: Ledger, rows: Tensor) -> Tensor:
        """Those of these rows for which the goal is excluded. A brief attack skips expensive proofs."""
        if self.expensive and ledger.effort.brief:
            return rows[:0]
        return rows[self.excludes(ledger.case[rows], ledger.effort)]


def in_runs(ledger: Ledger, rows: Tensor, stage: Callable[[Tensor], object]) -> None:
    """Call `stage` on runs of rows that are short enough for a second derivative's memory, while there is time."""
    x = ledger.case.x
    at_once = (2**20 if ledger.case.large else 2**18) // max(x[0].numel(), 256) // (1 if x.dim() == 2 else 2)
    for part in rows.split(max(at_once, 1)):
        if len(part) and not ledger.out_of_time():
            stage(part)


def submit_best(ledger: Ledger, rows: Tensor, candidates: Tensor, source: str) -> Tensor:
    """`ledger.submit`, except that where the explainer has a cheap approximation, only each row's most promising
    candidate is judged, if it promises a gain. The others' scores are estimates."""
    case = ledger.case[rows]
    if case.explainer.approximation() is case.explainer or not len(rows):
        return ledger.submit(rows, candidates, source)
    candidates, (owners, places) = candidates.view_as(case.x), rows.unique(return_inverse=True)
    held = case.drift(evaluate(case.model, candidates)) <= usable_tolerance(case)
    held &= case.space.contains(case.x, candidates)
    guess = ledger.attributions[rows]
    if held.any():
        best, valid = ledger.case[owners], case[held]
        before = best.explain(ledger.inputs[owners], best.explainer.approximation())[places[held]]
        guess[held] += valid.explain(candidates[held], valid.explainer.approximation()) - before
    scores, promise = case.goal.score(case.state, guess), case.goal.merit(case.state, guess)
    promise = promise.where(held & differs(candidates, ledger.inputs[rows]).flatten(1).any(1), -torch.inf)
    top = promise.new_full((len(owners),), -torch.inf).scatter_reduce(0, places, promise, "amax")[places]
    # An approximation errs by a few hundredths of the threshold, so near it every leader is judged.
    gains = ledger.thorough | ~ledger.moved[rows] | (scores > (ledger.score[rows] + 0.1).clamp_max(0.85))
    chosen = (promise == top) & promise.isfinite() & gains
    scores[chosen] = ledger.submit(rows[chosen], candidates[chosen], source)
    return scores.where(held, -torch.inf)


def falls_short(case: Case, scores: Tensor, share: float) -> Tensor:
    """Which scores, of a smooth explainer, have covered less than `share` of the way to the threshold."""
    resting = case.clean_score()
    return torch.as_tensor(case.is_smooth, device=scores.device) & (scores - resting < share * (1 - resting))


def far_off(ledger: Ledger, share: float) -> Tensor:
    """The rows that a search has moved, but less than `share` of the way."""
    return (ledger.moved | ledger.case.space.invisible) & falls_short(ledger.case, ledger.score, share)


def restored(case: Case, candidates: Tensor, free: Tensor | None = None) -> Tensor:
    """Allowed inputs near the candidates that have the clean output, if the model's family can find any."""
    nearby = first(family.restore(case, candidates, free) for family in families())
    return candidates if nearby is None else nearby
