"""One run of the level-set search: climb the goal along the inputs that have the same output."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.goals.base import Objective
from nullsight.searches.gradients.ascent import Ascent
from nullsight.searches.gradients.walker import Walker
from nullsight.verifier.case import Case
from nullsight.verifier.ledger import Ledger
from nullsight.verifier.steps import falls_short, submit_best

# A check costs as much as a dozen steps, so after one that fails, a row's estimate must grow this much for another.
_RAISED = 1.35
# Random places reach past the box, which puts a third of their features on its faces, where optima often lie.
_SCATTER = 1.5


@dataclass(frozen=True)
class Climb:
    """One run of the search, from several of the goal's starts at once.

    `widths` are those of the kinks' bumps at the first and last step. `radius` is the first step's length, in budgets;
    a high `gain` makes features with a small slope move as far as the others, and `momentum` evens out the noise of a
    sketched explainer. The first start is from the clean input, or with `resume` from the best so far; the others are
    from random places. `checks` is how often the output is restored and the result submitted; after each, the better
    half of a row's starts go on. A row whose estimated score is `enough` is checked at once, and leaves the run if that
    forges it. An `exact` run follows the explainer's own sketch, where that is closer than its guide.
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


def climb(
    ledger: Ledger,
    rows: Tensor,
    run: Climb,
    walker_for: Callable[[Case], Walker] = Walker.of,
    source: str = "level-set",
) -> None:
    case = ledger.case[rows]
    ascent = Ascent.of(case, exact=run.exact and case.explainer.sketch() is not case.explainer)
    if ascent is None:
        return
    objectives = [] if run.resume else list(itertools.islice(ascent.starts(), run.starts.stop))
    # A goal with few starts of its own repeats them, from other random places.
    objectives = [objectives[index % len(objectives)] for index in run.starts] if objectives else []
    copies = torch.arange(len(rows), device=rows.device).repeat(max(len(objectives), 1))
    ascent, objective, rows = ascent[copies], _stack(objectives), rows[copies]
    walker = walker_for(ascent.case)
    place = (
        walker.movable(ledger.inputs[rows].flatten(1)).nan_to_num(0).clamp(walker.low, walker.high)
        if run.resume
        else walker.home
    )
    anchor, prices, runners = place, None, len(run.starts)
    if runners > 1:
        draws = (
            case.draws(10 + run.starts.start, (runners - 1) * case.x[0].numel())
            .view(len(case), runners - 1, -1)
            .transpose(0, 1)
        )
        noise = torch.nn.functional.pad(walker.movable(draws.flatten(0, 1)), (0, 0, len(case), 0))
        place = (place + _SCATTER * walker.unit * noise).clamp(walker.low, walker.high)
    momentum, sighted = torch.zeros_like(place), torch.zeros_like(ledger.blind)
    tried = ascent.case, rows
    bars = torch.full_like(ledger.score, run.enough or torch.inf)
    for step in range(run.steps):
        progress = step / max(run.steps - 1, 1)
        width = run.widths[0] * (run.widths[1] / run.widths[0]) ** progress
        own_objective = (
            objective if progress < (0.1 if len(run.starts) > 1 else 0.3) or ascent.case.goal.exhaustive else None
        )
        slope, estimate = ascent.survey(walker.inputs(place), own_objective, width, step)
        slope = walker.movable(slope) * walker.unit
        sighted[rows[slope.any(1)]] = True
        momentum = run.momentum * momentum + _normalised(slope)
        radius = run.radius * (0.1 + 0.45 * (1 + math.cos(math.pi * progress)))
        place, prices = walker.step(place, run.gain * radius * _normalised(momentum), radius, prices)
        late = ledger.out_of_time()
        if late or (step + 1) * run.checks // run.steps > step * run.checks // run.steps:
            anchor = walker.restore(place, anchor)
            scores = submit_best(ledger, rows, walker.inputs(anchor), source)
            place = place if walker.case.box.gridded.any() else anchor
            runners = (runners + 1) // 2
            going = torch.isin(rows, ledger.open_rows()) & (_places(rows, scores) < runners)
            if not ledger.thorough:
                going &= ~falls_short(ascent.case, scores, 0.35 + 0.5 * progress) | scores.isinf()
        elif run.enough is not None and not ledger.thorough:
            promised = ascent.case.goal.score(ascent.case.state, estimate)
            if (ripe := promised >= bars[rows]).any():
                some = walker[ripe]
                submit_best(ledger, rows[ripe], some.inputs(some.restore(place[ripe], shares=(1.0,))), source)
                bars[rows[ripe]] = _RAISED * promised[ripe].to(bars)
            going = torch.isin(rows, ledger.open_rows())
        else:
            continue
        if late or not going.any():
            break
        if not going.all():
            ascent, walker, rows = ascent[going], walker[going], rows[going]
            place, momentum, anchor = place[going], momentum[going], anchor[going]
            objective = None if objective is None else objective[going]
            prices = None if prices is None else prices[going]
    if (unsighted := ~sighted[tried[1]]).any():
        ledger.blind[tried[1][unsighted]] = _has_no_slope(tried[0][unsighted])
    ledger.blind &= ~sighted


def _places(rows: Tensor, scores: Tensor) -> Tensor:
    """How many of the same row's scores come before each."""
    order = scores.argsort(descending=True, stable=True)
    owners, within = rows[order].sort(stable=True)
    places = torch.arange(len(rows), device=rows.device) - torch.searchsorted(owners, owners)
    return places.scatter(0, order[within], places)


def _has_no_slope(case: Case) -> Tensor:
    """Whether no attribution at all responds to the gradient, and not only those that the goal asks about."""
    ascent = Ascent.of(case)
    assert ascent is not None
    anything = Objective(case.draws(9, case.state.clean.shape[1]).to(case.state.clean))
    return ~(ascent.slope(case.x, anything, 0.2, 0) * case.box.movable).any(1)


def _normalised(slope: Tensor) -> Tensor:
    """Scaled so that a typical feature has size 1, even when a few are far larger."""
    slope = slope / slope.abs().amax(1, keepdim=True).clamp_min(1e-30)
    return slope / slope.abs().sqrt().mean(1, keepdim=True).square().clamp_min(1e-6)


def _stack(objectives: Sequence[Objective]) -> Objective | None:
    if not objectives:
        return None

    def joined(name: str) -> Tensor | None:
        parts = [getattr(objective, name) for objective in objectives]
        given = next((part for part in parts if part is not None), None)
        return (
            None if given is None else torch.cat([torch.zeros_like(given) if part is None else part for part in parts])
        )

    return Objective(
        torch.cat([objective.gain for objective in objectives]), joined("slope"), joined("curvature"), joined("offset")
    )
