"""Attacks inside the kernel, where the model cannot tell the forged input from the clean one."""

import itertools
from functools import partial

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.explainer import innermost
from nullsight.core.ledger import Ledger
from nullsight.core.steps import Search, SearchResult, far_off, in_runs, submit_best
from nullsight.families.networks.response import Linear
from nullsight.families.networks.search.ascent import Ascent
from nullsight.families.networks.symmetry.edits import KernelMoves
from nullsight.families.networks.symmetry.programmes.polytope import Programme, is_expensive, maximise


class KernelProgrammes(Search):
    """For an explainer that is affine in the move, or nearly so."""

    def applies(self, case: Case) -> bool:
        return isinstance(case.space, KernelMoves) and case.space.response != "invariant" and Linear.applies(case)

    def run(self, ledger: Ledger) -> SearchResult:
        space = ledger.case.space
        assert isinstance(space, KernelMoves)
        in_runs(ledger, ledger.open_rows(), partial(programme, ledger, space))
        # Where the search is exact, finding nothing is an answer and not a failure.
        return SearchResult(exhausted=space.response == "affine" and not ledger.case.large)


class KernelClimb(Search):
    """For any other explainer that moves."""

    def applies(self, case: Case) -> bool:
        return isinstance(case.space, KernelMoves) and case.space.response == "other"

    def run(self, ledger: Ledger) -> None:
        case, rows = ledger.case, ledger.open_rows()
        assert isinstance(case.space, KernelMoves)
        # A programme leaves a smooth explainer near its best, so a few steps cannot make up a quarter of the way.
        rows = rows if ledger.thorough or not Linear.applies(case) else rows[~far_off(ledger, 0.75)[rows]]
        steps = 3 if case.large or Linear.applies(case) else 7
        in_runs(ledger, rows, partial(climb_kernel, ledger, case.space, steps=steps))


def programme(ledger: Ledger, space: KernelMoves, rows: Tensor) -> None:
    """Solve the goal's programmes on the explainer's affine form. The model is needed only to verify.

    If that form is exact, the result is optimal for the convex goals, `Promote` and the top reason.
    """
    case, kernel, exact = ledger.case[rows], space.kernel, space.response == "affine"
    linear, goal = Linear.of(case), case.goal
    lower, upper = linear.ranges()
    best, merit = torch.zeros_like(linear.lo), goal.merit(linear.state, linear.state.clean)
    score = goal.score(linear.state, linear.state.clean)
    needed = 1.01 + case.noise + (0 if exact else 0.5)
    expensive = case.large or is_expensive(kernel)
    most = (4 if case.large else 64) if goal.exhaustive else 2 if expensive else 32 if ledger.thorough else 8
    for count, first in enumerate(itertools.islice(goal.starts(linear.state, lower, upper), most)):
        wanted = torch.ones_like(score, dtype=torch.bool) if ledger.thorough else score < needed
        if goal.exhaustive:
            # Branch and bound: an objective is solved only where it could beat both the best so far and the threshold.
            floor = score + 1e-3 if ledger.thorough else score.clamp_min(1 if exact else 0.7)
            wanted &= first.ceiling(lower, upper) > floor
        if ledger.out_of_time() or (count and not wanted.any()):
            break
        live, objective = wanted.nonzero()[:, 0], first[wanted]
        reached = torch.full_like(merit[live], -torch.inf)
        for _ in range(1 if goal.exhaustive or goal.convex else 2 if expensive else 6):
            if not len(live):
                break
            part = linear[live]
            move = maximise(
                kernel, part.programme(objective), part.lo, part.hi, accuracy=1e-4 if goal.convex else 1e-3
            ).move
            attributions = part.at(move)
            gained = goal.merit(part.state, attributions) + 1e7 * (goal.score(part.state, attributions) >= needed[live])
            better = gained > merit[live]
            best[live[better]], merit[live[better]] = move[better], gained[better]
            score[live[better]] = goal.score(part.state, attributions)[better]
            following = goal.follow(part.state, attributions)
            going = (gained > reached + 1e-3) & (following.gain != objective.gain).any(1)
            going &= ledger.thorough | (score[live] < needed[live])
            live, objective, reached = live[going], following[going], gained[going]
    tried = best.any(1)
    ledger.submit(rows[tried], space.moved(case.x, best)[tried], "kernel")


def climb_kernel(ledger: Ledger, space: KernelMoves, rows: Tensor, steps: int) -> None:
    """Frank–Wolfe steps from the best input so far, for an explainer that is not affine in the move."""
    case = ledger.case[rows]
    ascent = Ascent.of(case, exact=not case.large and not innermost(case.explainer).uses_gradients)
    if ascent is None:
        return
    lo, hi = case.box.moves(case.x)
    move = (ledger.inputs[rows].double() - case.x.double()).flatten(1).nan_to_num(0)
    # After a programme there is a good place to refine; otherwise the goal says how to begin.
    fresh = not Linear.applies(case)
    objectives = list(itertools.islice(ascent.starts(), 2 if case.goal.exhaustive else 1)) if fresh else []
    for step in range(steps):
        objective = objectives[-1] if fresh and step < 2 else None
        slope = ascent.slope(space.moved(case.x, move), objective, 0.1, step).double()
        corner = maximise(space.kernel, Programme(slope), lo, hi, accuracy=1e-2).move
        move = move.lerp(corner, 2 / (step + (2 if fresh else 3)))
        if step % 2 == 0 or step == steps - 1:
            submit_best(ledger, rows, space.moved(case.x, move), "kernel")
        if ledger.out_of_time():
            break
