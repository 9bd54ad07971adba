"""One run of the level-set search: climb the goal along the inputs that have the same output."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.goals.base import Objective, Rows
from nullsight.core.ledger import Ledger
from nullsight.core.steps import falls_short, submit_best
from nullsight.families.networks.search.ascent import Ascent
from nullsight.families.networks.search.projector import LevelSetProjector

# A check costs as much as a dozen steps, so after one that fails, a row's estimate must grow this much for another.
_CHECK_BACKOFF = 1.35
# Random places reach past the box, which puts a third of their features on its faces, where optima often lie.
_SCATTER = 1.5


@dataclass(frozen=True)
class AscentSchedule:
    """One run of the search, from several of the goal's starts at once.

    `widths` are those of the kinks' bumps at the first and last step. `radius` is the first step's length, in budgets;
    a high `gain` makes features with a small slope move as far as the others, and `momentum` evens out the noise of an
    approximate explainer. The first start is from the clean input, or with `resume` from the best so far; the others
    are from random places. `checks` is how often the output is restored and the result submitted; after each, the
    better half of a row's starts go on. A row whose estimated score is `enough` is checked at once, and leaves the run
    if that forges it.

    An `exact` run follows the explainer's approximation, where that is closer than its surrogate.
    """

    starts: range
    steps: int
    checks: int
    widths: tuple[float, float]
    radius: float = 0.5
    gain: float = 1.2
    momentum: float = 0.6
    resume: bool = False
    exact: bool = False
    enough: float | None = None


@dataclass(eq=False)
class _Restarts(Rows):
    """One entry for each start of each ledger row. `anchor` is the last place that had the clean output."""

    rows: Tensor
    ascent: Ascent
    projector: LevelSetProjector
    objective: Objective | None
    place: Tensor
    anchor: Tensor
    momentum: Tensor

    def step(self, run: AscentSchedule, step: int) -> tuple[Tensor, Tensor]:
        """Returns which restarts had a nonzero gradient, and the attributions that were estimated before the step."""
        progress, projector = step / max(run.steps - 1, 1), self.projector
        width = run.widths[0] * (run.widths[1] / run.widths[0]) ** progress
        # Once a start has set its direction, the goal's next objective serves better, unless the starts are all it has.
        own = progress < (0.1 if len(run.starts) > 1 else 0.3) or self.ascent.case.goal.exhaustive
        slope, estimate = self.ascent.slope_and_estimate(
            projector.inputs(self.place), self.objective if own else None, width, step
        )
        slope = projector.movable(slope) * projector.unit
        self.momentum = run.momentum * self.momentum + _normalised(slope)
        radius = run.radius * (0.1 + 0.45 * (1 + math.cos(math.pi * progress)))
        wish = run.gain * radius * _normalised(self.momentum)
        self.place = projector.step(self.place, wish, radius)
        return slope.any(1), estimate

    def check(self, ledger: Ledger, source: str) -> Tensor:
        """Restore the output and submit the result. Off a grid, the climb goes on from there."""
        self.anchor = self.projector.restore(self.place, self.anchor)
        self.place = self.place if self.projector.case.box.gridded.any() else self.anchor
        return submit_best(ledger, self.rows, self.projector.inputs(self.anchor), source)


def climb(
    ledger: Ledger,
    rows: Tensor,
    run: AscentSchedule,
    projector_for: Callable[[Case], LevelSetProjector] = LevelSetProjector.of,
    source: str = "level-set",
) -> Tensor:
    """Returns, for each of `rows`, whether the explanation had a zero gradient."""
    zero_gradient = torch.zeros_like(rows, dtype=torch.bool)
    case = ledger.case[rows]
    ascent = Ascent.of(case, exact=run.exact and case.explainer.approximation() is not case.explainer)
    if ascent is None:
        return zero_gradient
    restarts, kept_starts = _initial_restarts(ledger, rows, ascent, projector_for(case), run), len(run.starts)
    had_gradient, thresholds = torch.zeros_like(ledger.forged), torch.full_like(ledger.score, run.enough or torch.inf)
    for step in range(run.steps):
        sloped, estimate = restarts.step(run, step)
        owners, theirs, late = restarts.rows, restarts.ascent.case, ledger.out_of_time()
        had_gradient[owners[sloped]] = True
        if late or (step + 1) * run.checks // run.steps > step * run.checks // run.steps:
            scores, kept_starts = restarts.check(ledger, source), (kept_starts + 1) // 2
            going = torch.isin(owners, ledger.open_rows()) & (_ranks(owners, scores) < kept_starts)
            if not ledger.thorough:
                going &= ~falls_short(theirs, scores, 0.35 + 0.5 * step / max(run.steps - 1, 1)) | scores.isinf()
        elif run.enough is not None and not ledger.thorough:
            estimated_score = theirs.goal.score(theirs.state, estimate)
            if (due := estimated_score >= thresholds[owners]).any():
                ready = restarts[due]
                submit_best(
                    ledger,
                    ready.rows,
                    ready.projector.inputs(ready.projector.restore(ready.place, shares=(1.0,))),
                    source,
                )
                thresholds[ready.rows] = _CHECK_BACKOFF * estimated_score[due].to(thresholds)
            going = torch.isin(owners, ledger.open_rows())
        else:
            continue
        if late or not going.any():
            break
        restarts = restarts if going.all() else restarts[going]
    if (stalled := ~had_gradient[rows]).any():
        zero_gradient[stalled] = _has_zero_gradient(case[stalled])
    return zero_gradient


def _initial_restarts(
    ledger: Ledger, rows: Tensor, ascent: Ascent, projector: LevelSetProjector, run: AscentSchedule
) -> _Restarts:
    if run.resume:
        place = projector.place_of(ledger.inputs[rows])
        return _Restarts(rows, ascent, projector, None, place, place, torch.zeros_like(place))
    objectives, case = list(itertools.islice(ascent.starts(), run.starts.stop)), ascent.case
    # A goal with few starts of its own repeats them, from other random places.
    objective = _stack([objectives[index % len(objectives)] for index in run.starts])
    places = projector.home[None]
    if others := len(run.starts) - 1:
        draws = case.draws(10, others * case.x[0].numel()).view(len(rows), others, -1)
        scattered = projector.home + _SCATTER * projector.unit * projector.movable(draws.transpose(0, 1))
        places = torch.cat([places, scattered.clamp(projector.low, projector.high)])
    copies, place = torch.arange(len(rows), device=rows.device).repeat(len(places)), places.flatten(0, 1)
    return _Restarts(
        rows[copies], ascent[copies], projector[copies], objective, place, projector.home[copies], 0 * place
    )


def _ranks(rows: Tensor, scores: Tensor) -> Tensor:
    """The rank of each score among those of the same row; 0 is the highest."""
    order = scores.argsort(descending=True, stable=True)
    owners, within = rows[order].sort(stable=True)
    ranks = torch.arange(len(rows), device=rows.device) - torch.searchsorted(owners, owners)
    return ranks.scatter(0, order[within], ranks)


def _has_zero_gradient(case: Case) -> Tensor:
    """Whether every attribution has a zero gradient, and not only those that the goal asks about."""
    ascent = Ascent.of(case)
    assert ascent is not None
    anything = Objective(case.draws(9, case.state.clean.shape[1]).to(case.state.clean))
    return ~(ascent.slope(case.x, anything, 0.2, 0) * case.box.movable).any(1)


def _normalised(slope: Tensor) -> Tensor:
    """Scaled so that a typical feature has size 1, even when a few are far larger."""
    slope = slope / slope.abs().amax(1, keepdim=True).clamp_min(1e-30)
    return slope / slope.abs().sqrt().mean(1, keepdim=True).square().clamp_min(1e-6)


def _stack(objectives: Sequence[Objective]) -> Objective:
    def joined(name: str) -> Tensor | None:
        parts = [getattr(objective, name) for objective in objectives]
        given = next((part for part in parts if part is not None), None)
        return (
            None if given is None else torch.cat([torch.zeros_like(given) if part is None else part for part in parts])
        )

    return Objective(
        torch.cat([objective.gain for objective in objectives]), joined("slope"), joined("curvature"), joined("offset")
    )
