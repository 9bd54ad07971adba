"""The verifier. Attacks submit inputs; it checks them, scores them with the user's explainer, and keeps the best."""

import time
from dataclasses import replace

import torch
from torch import Tensor

from nullsight.models.model import rows_per_pass
from nullsight.symmetries.kernels import Kernel
from nullsight.verifier.case import Case
from nullsight.verifier.checks import drift, in_kernel, within_budget

RESEEDS = 4
# Another batch shape or machine rounds differently, so a witness must pass with something to spare.
_SPARE_TOLERANCE = 0.8
_SPARE_SCORE = 1e-4


def reseeding(case: Case) -> Tensor:
    """For each row, the most that its score moves when nothing changes but the explainer's seed."""
    noise = torch.zeros_like(case.state.clean[:, 0])
    for draw in range(1, RESEEDS + 1 if case.explainer.random else 0):
        noise = torch.maximum(noise, _shift(case, _reseeded(case, case.x, draw)))
    return noise


def _reseeded(case: Case, x: Tensor, draw: int) -> Tensor:
    return case.explain(x, replace(case.explainer, seed=case.explainer.seed + draw))


def _shift(case: Case, attributions: Tensor) -> Tensor:
    return (case.goal.score(case.state, attributions) - case.clean_score()).abs()


class Ledger:
    """The best valid input found so far for each row of a case. With a `kernel`, only moves inside it are valid.

    A `thorough` search goes on improving a row that is already forged. `noise` is the result of `reseeding`. A
    `replay` judges an earlier witness, and asks for nothing to spare.
    """

    def __init__(
        self, case: Case, kernel: Kernel | None, noise: Tensor, *, thorough: bool, deadline: float | None = None
    ) -> None:
        self.case = case if kernel is None else replace(case, limits=case.limits.continuous())
        self.kernel, self.noise, self.thorough, self.deadline = kernel, noise, thorough, deadline
        self.inputs, self.logits, self.attributions = case.x.clone(), case.logits.clone(), case.state.clean.clone()
        self.score = case.clean_score()
        self.merit = case.goal.merit(case.state, case.state.clean).double()
        self.sources = [""] * len(case)
        # Rows for which some change was valid, that some valid change affected, or that need no further search.
        self.moved, self.affected, self.closed = (torch.zeros_like(self.score, dtype=torch.bool) for _ in range(3))
        # Rows for which the search found no slope to follow.
        self.blind = torch.zeros_like(self.moved)
        self.interrupted = self.replay = False

    @property
    def forged(self) -> Tensor:
        return self.meets(self.score, self.noise) & self.case.state.clean.any(1)

    def meets(self, score: Tensor, noise: Tensor) -> Tensor:
        """The threshold, by more than reseeding moves the score."""
        met = score - noise > 1 + (0 if self.replay else _SPARE_SCORE)
        # Draws that cannot be shared could pass by luck wherever their noise is as large as the threshold.
        return met if self.case.explainer.repeatable else met & (noise < 1)

    def survivors(self) -> Tensor:
        """The rows that are still worth a dearer attack."""
        return (~(self.forged | self.closed)).nonzero()[:, 0]

    def open_rows(self) -> Tensor:
        return (~self.closed).nonzero()[:, 0] if self.thorough else self.survivors()

    def out_of_time(self) -> bool:
        self.interrupted |= self.deadline is not None and time.time() > self.deadline
        return self.interrupted

    @torch.no_grad()
    def submit(self, rows: Tensor, candidates: Tensor, source: str) -> Tensor:
        """Judge one candidate for each of `rows`, which may repeat. Returns their scores; −∞ where not valid."""
        scores = self.score.new_full((len(rows),), -torch.inf)
        if not len(rows):
            return scores
        case = self.case[rows]
        candidates = candidates.detach().to(case.x.dtype).reshape(case.x.shape)
        logits = torch.cat([case.network.logits(part) for part in candidates.split(rows_per_pass(candidates))])
        valid = within_budget(case.limits, case.x, candidates) & (candidates != case.x).flatten(1).any(1)
        valid &= (
            drift(case.network, case.limits, case.logits, logits)
            <= (1 if self.replay else _SPARE_TOLERANCE) * case.limits.tolerance
        )
        if self.kernel is not None:
            valid &= in_kernel(self.kernel, case.x, candidates)
        if not valid.any():
            return scores
        case, rows, candidates, logits = case[valid], rows[valid], candidates[valid], logits[valid]
        attributions, score = self._explain(case, candidates, self.noise[rows])
        scores[valid] = score
        self.moved[rows] = True
        self.affected[rows[(attributions - case.state.clean).norm(dim=1) > 1e-3 * case.state.clean.norm(dim=1)]] = True

        merit = case.goal.merit(case.state, attributions).double() + 1e7 * self.meets(score, self.noise[rows])
        merit = merit.where(score.isfinite(), -torch.inf)
        best = self.merit.scatter_reduce(0, rows, merit, "amax")
        winners = ((merit == best[rows]) & (merit > self.merit[rows] + 1e-6)).nonzero()[:, 0]
        chosen = dict(zip(rows[winners].tolist(), winners.tolist(), strict=True))
        at, pick = list(chosen), list(chosen.values())
        for kept, new in (
            (self.inputs, candidates),
            (self.logits, logits),
            (self.attributions, attributions),
            (self.score, score),
            (self.merit, merit),
        ):
            kept[at] = new[pick]
        for row in at:
            self.sources[row] = source
        return scores

    def _explain(self, case: Case, candidates: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        attributions = case.explain(candidates)
        score = case.goal.score(case.state, attributions).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        if not (self.replay or case.steady or case.explainer.random):
            self._discount_rounding(case, candidates, score, noise)
        if case.explainer.random:
            self._discount_wobble(case, candidates, attributions, score, noise)
        if not case.explainer.repeatable:
            self._discount_luck(case, candidates, score, noise)
        return attributions, score

    def _discount_rounding(self, case: Case, candidates: Tensor, score: Tensor, noise: Tensor) -> None:
        """Lowers `score` where restoring the output left a ReLU on its kink, so that rounding decides the gradient."""
        for way in (-1, 1):
            if (passing := self.meets(score, noise)).any():
                some = case[passing]
                nudged = some.goal.score(some.state, some.explain(some.nudged(candidates[passing], 16 * way)))
                score[passing] = score[passing].where(self.meets(nudged, noise[passing]), nudged)

    def _discount_wobble(
        self, case: Case, candidates: Tensor, attributions: Tensor, score: Tensor, noise: Tensor
    ) -> None:
        """Lowers `score` where the explainer is quiet on the clean input and noisy on the changed one."""
        doubted = self.meets(score, noise)
        for draw in range(1, RESEEDS + 1):
            if not doubted.any():
                break
            some, before = case[doubted], score[doubted]
            wobble = _shift(some, some.state.clean + _reseeded(some, candidates[doubted], draw) - attributions[doubted])
            stands = self.meets(before, wobble)
            score[doubted] = before.where(stands, 1)
            doubted[doubted.clone()] = stands & (wobble > (before - 1) / 4)

    def _discount_luck(self, case: Case, candidates: Tensor, score: Tensor, noise: Tensor) -> None:
        """Lowers `score` to the worst of several calls, since among many candidates one passes by luck."""
        for _ in range(2 * RESEEDS):
            if not (passing := self.meets(score, noise)).any():
                break
            again = case.goal.score(case.state[passing], case[passing].explain(candidates[passing]))
            score[passing] = torch.minimum(score[passing], again)
