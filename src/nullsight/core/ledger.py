"""The record of an attack on one case: what the judge has accepted, and what has been proved."""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.judge import Judgement, judge
from nullsight.core.kinds import KindRules
from nullsight.errors import InputError

# Most rows are proved or given up long before this, so the mean is a tenth of it.
FULL_PROOF = 4.0


@dataclass(frozen=True)
class Effort:
    """A `thorough` attack goes on improving rows that are already forged. A `brief` one, for a side measure, leaves out
    the most expensive steps. Searches stop at their next step after the `deadline`. A budgeted proof may do a count of
    work for each row that would take about `proof` seconds on one core."""

    thorough: bool = False
    brief: bool = False
    deadline: float | None = None
    proof: float = 0.0

    def expired(self) -> bool:
        return self.deadline is not None and time.time() > self.deadline


def deadline_after(time_budget: float | None) -> float | None:
    if time_budget is not None and not time_budget >= 0:
        raise InputError(f"time_budget is {time_budget}; expected a number of seconds that is not negative.")
    return None if time_budget is None else time.time() + time_budget


class Ledger:
    """The best valid input so far for each row, with its logits, attributions, score and the search behind it."""

    def __init__(self, case: Case, effort: Effort) -> None:
        self.case, self.effort = case, effort
        self.inputs, self.logits, self.attributions = case.x.clone(), case.logits.clone(), case.state.clean.clone()
        self.score = case.clean_score()
        self.merit = case.goal.merit(case.state, case.state.clean).double()
        self.sources = [""] * len(case)
        # The size of the smallest forgery seen, in budgets.
        self.smallest = torch.full_like(self.merit, torch.inf)
        flags = torch.zeros(9, len(case), dtype=torch.bool, device=self.score.device)
        # Rows that are not to be searched; that have a witness; for which a proof excludes the goal; and for which a
        # challenge to that proof succeeded.
        self.closed, self.forged, self.excluded, self.refuted = flags[:4]
        # Rows for which some change was valid, and for which one affected the explanation.
        self.moved, self.affected = flags[4:6]
        # What the runner has gathered from each `SearchResult`.
        self.zero_gradient, self.exhausted, self.complete = flags[6:]
        # The rows that each control forged, and the mask of those that each method proved.
        self.controls: dict[str, Tensor] = {}
        self.proofs: dict[str, Tensor] = {}
        self.interrupted = self.is_draft = False
        # Set once the witnesses are of the worst kinds that were found.
        self.kind_rules: KindRules | None = None

    @property
    def thorough(self) -> bool:
        return self.effort.thorough

    def draft(self) -> Ledger:
        """A copy for many small trials, which spares the user's own object. What it keeps must be judged again."""
        twin = copy.copy(self)
        vars(twin).update({name: tensor.clone() for name, tensor in vars(self).items() if isinstance(tensor, Tensor)})
        twin.sources, twin.is_draft = list(self.sources), True
        return twin

    def survivors(self) -> Tensor:
        """The rows that are still undecided."""
        return (~(self.forged | self.closed | self.excluded)).nonzero()[:, 0]

    def open_rows(self) -> Tensor:
        """The rows that are worth a search."""
        decided = (self.forged | self.excluded) & (not self.thorough)
        return (~(self.closed | self.complete | decided)).nonzero()[:, 0]

    def by_source(self, rows: Tensor) -> Iterator[tuple[str, Tensor]]:
        """These rows, grouped by the search that found their best input."""
        sources = [self.sources[row] for row in rows.tolist()]
        return ((source, rows[[own == source for own in sources]]) for source in sorted(set(sources)))

    def out_of_time(self) -> bool:
        self.interrupted |= self.effort.expired()
        return self.interrupted

    def exclude(self, rows: Tensor, method: str) -> None:
        """Note that this method has proved the goal out of reach for these rows."""
        if len(rows):
            self.excluded[rows] = True
            self.proofs.setdefault(method, torch.zeros_like(self.excluded))[rows] = True

    def refuted_proofs(self, forged: Tensor | bool = False) -> list[str]:
        """The methods that proved a row which has a witness, here or among the rows that are `forged` elsewhere."""
        return [method for method, rows in self.proofs.items() if (rows & (self.forged | self.refuted | forged)).any()]

    def submit(self, rows: Tensor, candidates: Tensor, source: str) -> Tensor:
        """Have one candidate judged for each of `rows`, which may repeat. Returns their scores; −∞ where not valid."""
        scores = self.score.new_full((len(rows),), -torch.inf)
        if len(rows):
            candidates, verdict = self.examine(rows, candidates)
            scores[verdict.valid] = verdict.score
            self.record(rows[verdict.valid], candidates[verdict.valid], verdict, [source] * len(verdict.valid))
        return scores

    def examine(self, rows: Tensor, candidates: Tensor) -> tuple[Tensor, Judgement]:
        """The candidates as a batch, and the judge's word on them."""
        case = self.case[rows]
        candidates = candidates.detach().to(case.x.dtype).reshape(case.x.shape)
        return candidates, judge(case, candidates, draft=self.is_draft)

    def keep(self, rows: Tensor, candidates: Tensor, verdict: Judgement, chosen: Tensor | list[int]) -> None:
        """Make the `chosen` ones of the valid candidates their rows' best, and note what they all show."""
        clean, forging = self.case.state.clean[rows], rows[verdict.forged]
        self.moved[rows] = True
        self.affected[rows[(verdict.attributions - clean).norm(dim=1) > 1e-3 * clean.norm(dim=1)]] = True
        if len(forging):
            sizes = self.case.space.take(forging).size(self.case.x[forging], candidates[verdict.forged])
            self.smallest.scatter_reduce_(0, forging, sizes, "amin")
        at = rows[chosen]
        self.inputs[at], self.logits[at] = candidates[chosen], verdict.logits[chosen]
        self.attributions[at], self.score[at] = verdict.attributions[chosen], verdict.score[chosen]
        self.forged[at] = verdict.forged[chosen]

    def record(self, rows: Tensor, candidates: Tensor, verdict: Judgement, sources: list[str]) -> None:
        """Keep each row's best of these valid candidates, if it is better than the row's so far."""
        if not len(rows):
            return
        merit = self.case.goal.merit(self.case.state[rows], verdict.attributions).double() + 1e7 * verdict.forged
        merit = merit.where(verdict.score.isfinite(), -torch.inf)
        best = self.merit.scatter_reduce(0, rows, merit, "amax")
        winners = ((merit == best[rows]) & (merit > self.merit[rows] + 1e-6)).nonzero()[:, 0]
        chosen = dict(zip(rows[winners].tolist(), winners.tolist(), strict=True))
        self.keep(rows, candidates, verdict, list(chosen.values()))
        self.merit[list(chosen)] = merit[list(chosen.values())]
        for row, place in chosen.items():
            self.sources[row] = sources[place]
