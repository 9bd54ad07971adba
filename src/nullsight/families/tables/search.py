"""The query search: for a model without gradients, and for switches and edit limits on any model.

Asking the model for one output is far cheaper than explaining a row. So each round explains only single edits, with an
approximation of the explainer, and takes their effects to add up. It then plans many combinations, moves each back to
the clean output by plain queries, and has only the most promising one explained in full.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.inputs import differs
from nullsight.core.judge import usable_tolerance
from nullsight.core.ledger import Ledger
from nullsight.core.models.model import evaluate
from nullsight.core.steps import Search, Stage, submit_best
from nullsight.families.tables.conditions import Conditions, held_values, on_every_output, project
from nullsight.families.tables.edits import TableEdits

# Combinations planned for a row in each round, and the queries that each may spend on its output. Together they cost
# less than the round's approximate explanations do.
_PLANS, _CORRECTIONS = 48, 10
# The goal's ways to win that the plans are shared among, and the plans that are explained approximately before one is
# chosen. Each finalist is the best of its own share of the plans, since summed effects favour the longest move.
_OBJECTIVES, _FINALISTS = 4, 12
# A round probes at most this many numbers and as many switches, so that its cost is bounded on wide tables.
_MOST_PROBED = 48
# Later rounds see the effects around the best input so far. A row whose effects, all taken at their best, come to less
# than `_HOPELESS` of the way is given up.
_ROUNDS, _HOPELESS = 4, 0.7
# Each row is copied for every probe and every plan, so a round takes few rows at once.
_ROWS_AT_ONCE = 64


class QuerySearch(Search):
    stage = Stage.QUERY_SEARCH

    def applies(self, case: Case) -> bool:
        numeric = case.space.box is not None and not case.space.invisible and not case.large
        return numeric and (not case.model.gradients or isinstance(case.space, TableEdits))

    def run(self, ledger: Ledger) -> None:
        hopeful = torch.ones_like(ledger.forged)
        for turn in range(2 if ledger.effort.brief else _ROUNDS):
            rows = ledger.open_rows()
            for part in rows[hopeful[rows]].split(_ROWS_AT_ONCE):
                if len(part) and not ledger.out_of_time():
                    hopeful[part] = _round(ledger, part, turn)


@dataclass(frozen=True)
class _Effects:
    """What single edits of `centre` do: each of the `columns` sent `down` and `up`, and then each of some switches.

    `reach` is how far the numbers went, [rows, 2, columns]. `attributions` and `outputs` are the changes in the
    explanation and in the output conditions, [rows, edits, ...]. `usable` marks the switches that suit a row.
    """

    centre: Tensor
    columns: Tensor
    switches: Tensor
    usable: Tensor
    reach: Tensor
    attributions: Tensor
    outputs: Tensor

    def weights(self, move: Tensor, chosen: Tensor) -> Tensor:
        """The share of each single edit in a `move` of the columns with the `chosen` switches: [rows, plans, edits]."""
        sides = (move[:, :, None] / self.reach[:, None]).nan_to_num(0, 0, 0).clamp_min(0)
        return torch.cat([sides.flatten(2), chosen.to(sides)], 2)


def _round(ledger: Ledger, rows: Tensor, turn: int) -> Tensor:
    """One round of the search. Returns which of the rows are worth another."""
    case = ledger.case[rows]
    # Which columns to change is chosen twice from the clean row, before the best choice is refined.
    afresh = turn == 0 or (turn == 1 and isinstance(case.space, TableEdits))
    centre = (case.x if afresh else ledger.inputs[rows]).flatten(1)
    exact = (case.state.clean if afresh else ledger.attributions[rows]).double()
    conditions = on_every_output(case)
    effects = _probe(case, centre, conditions, turn)
    if not effects.attributions.shape[1]:
        return torch.zeros_like(rows, dtype=torch.bool)
    lower, upper = (
        exact + part.sum(1) for part in (effects.attributions.clamp_max(0), effects.attributions.clamp_min(0))
    )
    lower, upper = lower.to(case.state.clean), upper.to(case.state.clean)

    objectives = list(itertools.islice(case.goal.starts(case.state, lower, upper), _OBJECTIVES + 1))
    objectives += [case.goal.follow(case.state, exact.to(lower))] * (not afresh)
    changed = (exact[:, None] + effects.attributions).transpose(0, 1)
    gains = torch.stack(
        [(objective.terms(changed).sum(2) - objective.terms(exact).sum(1)).T for objective in objectives], 1
    )
    gains = gains[:, torch.arange(_PLANS) % len(objectives)]
    draws = case.draws(200 + turn, _PLANS * gains.shape[2]).view_as(gains).double()
    chosen, free = _choose(case, effects, conditions, gains, draws)
    candidates, valid, move = _restore(case, effects, conditions, _wish(effects, gains, draws), chosen, free, turn)

    guess = exact[:, None] + effects.weights(move, chosen) @ effects.attributions
    copies = torch.arange(len(rows), device=rows.device).repeat_interleave(_PLANS)
    promise = case.goal.merit(case.state[copies], guess.flatten(0, 1).to(lower)).view(len(rows), -1)
    promise, best = promise.where(valid, -torch.inf).view(len(rows), -1, _FINALISTS).max(1)
    owners, places = promise.isfinite().nonzero().T
    submit_best(ledger, rows[owners], candidates[owners, best[owners, places] * _FINALISTS + places], "query search")
    resting = case.clean_score()
    ceiling = case.goal.score(case.state, case.goal.best_case(case.state, lower, upper))
    return (ceiling - resting >= _HOPELESS * (1 - resting)) | ~ledger.moved[rows] | (ledger.thorough and turn == 0)


def _probe(case: Case, centre: Tensor, conditions: Conditions, turn: int) -> _Effects:
    generator, space = torch.Generator().manual_seed(turn), case.space

    def subsample(indices: Tensor) -> Tensor:
        return indices[torch.randperm(len(indices), generator=generator)[:_MOST_PROBED].sort().values]

    columns = subsample(case.box.movable.nonzero()[:, 0])
    # Later rounds stop short of the ends, which tells more of a model that bends or jumps.
    share = 1 if turn == 0 else (0.7 + 0.3 * case.draws(300 + turn).double()[:, columns])[:, None]
    ends = torch.stack(case.box.ends(case.x), 1)[..., columns].double()
    start = centre[:, None, columns].double()
    reach = case.box.snap(start + share * (ends - start), columns).clamp(ends[:, :1], ends[:, 1:]) - start
    reach = reach.nan_to_num(0)
    steps = torch.zeros(*reach.shape, centre.shape[1], dtype=reach.dtype, device=reach.device)
    steps[:, :, torch.arange(len(columns)), columns] = reach
    probes = (centre[:, None] + steps.flatten(1, 2)).to(centre)
    switches, usable = columns[:0], centre.new_zeros(len(centre), 0, dtype=torch.bool)
    if isinstance(space, TableEdits) and space.switches:
        usable = space.suited(centre) & ~differs(centre, case.x).any(1, keepdim=True)
        switches = subsample(usable.any(0).nonzero()[:, 0])
        usable = usable[:, switches]
        probes = torch.cat([probes, space.offered.apply(centre[:, None], switches)], 1)

    wanted = torch.cat([reach.flatten(1) != 0, usable], 1)
    logits = evaluate(case.model, torch.cat([centre, probes[wanted]]).view(-1, *case.x.shape[1:]))
    # The model may refuse an edited row, and then there is nothing to explain.
    wanted[wanted.clone()] = answered = logits[len(case) :].isfinite().all(1)
    logits = torch.cat([logits[: len(case)], logits[len(case) :][answered]])
    reach, usable = reach * wanted[:, : 2 * len(columns)].view_as(reach), wanted[:, 2 * len(columns) :]
    owners = torch.cat([torch.arange(len(case), device=centre.device), wanted.nonzero()[:, 0]])
    asked, points = case[owners], torch.cat([centre, probes[wanted]]).view(-1, *case.x.shape[1:])
    explained = asked.explain(points, asked.explainer.approximation()).double().nan_to_num(0, 0, 0)
    outputs = _conditions_at(asked, conditions[owners], logits)

    def changes(values: Tensor) -> Tensor:
        deltas = values.new_zeros(*wanted.shape, values.shape[1])
        deltas[wanted] = (values - values[owners])[len(case) :]
        return deltas

    return _Effects(centre, columns, switches, usable, reach, changes(explained), changes(outputs))


def _conditions_at(case: Case, conditions: Conditions, logits: Tensor) -> Tensor:
    change = held_values(case, logits.double()) - held_values(case, case.logits.double())
    return (conditions.weights @ change[..., None])[..., 0].nan_to_num(0, 0, 0)


def _temperatures(like: Tensor) -> Tensor:
    """How much chance each plan mixes into its choices, [plans, 1]: none in the first few, and much in the last."""
    return torch.linspace(0, 1, _PLANS).to(like)[:, None] ** 2


def _choose(
    case: Case, effects: _Effects, conditions: Conditions, gains: Tensor, draws: Tensor
) -> tuple[Tensor, Tensor]:
    """For each plan, the switches that it makes and the columns that it may move, within the threat's counts."""
    count, space = len(effects.columns), case.space
    free = (effects.reach != 0).any(1)[:, None].expand(-1, _PLANS, -1)
    chosen = torch.zeros_like(gains[..., 2 * count :], dtype=torch.bool)
    if not isinstance(space, TableEdits):
        return chosen, free
    noisy = gains + 2 * _temperatures(gains) * gains.abs().amax(2, keepdim=True) * draws
    edited = differs(effects.centre, case.x)
    left = (len(space.units) if space.edits is None else space.edits) - space.count(edited)[:, None].expand(-1, _PLANS)
    unit = space.offered.unit[effects.switches]
    # The best switch may move the output beyond recall. So a quarter of the plans make none, and a quarter only those
    # that keep it.
    moved, group = effects.outputs[:, 2 * count :], (torch.arange(_PLANS, device=gains.device) // 6 % 4)[:, None]
    keeps = ((moved >= conditions.low[:, None]) & (moved <= conditions.high[:, None])).all(2)[:, None]
    worth = noisy[..., 2 * count :].where(effects.usable[:, None] & (group != 1) & (keeps | (group != 2)), -torch.inf)
    for _ in range(min(space.switches, len(unit))):
        top, best = worth.max(2, keepdim=True)
        taken = (top > 0) & (left > 0)[..., None]
        chosen |= torch.zeros_like(chosen).scatter(2, best, taken)
        worth, left = worth.masked_fill(unit == unit[best], -torch.inf), left - taken[..., 0].long()
        free = free & ~(taken & (effects.columns == unit[best]))
    if not count:
        return chosen, free
    already = edited[:, None, effects.columns]
    worth = noisy[..., : 2 * count].unflatten(2, (2, count)).amax(2).where(free & ~already, -torch.inf)
    return chosen, free & (already | (worth.argsort(dim=2, descending=True).argsort(2) < left[..., None]))


def _wish(effects: _Effects, gains: Tensor, draws: Tensor) -> Tensor:
    """Where each plan would send each column, in budgets; further than it can go, the more that it gains."""
    count = len(effects.columns)
    if not count:
        return gains[..., :0]
    best, side = gains[..., : 2 * count].unflatten(2, (2, count)).max(2)
    direction = best.clamp_min(0) * (2 * side - 1)
    direction = direction / direction.abs().mean(2, keepdim=True).clamp_min(1e-30)
    return 3 * direction * (1 - 0.8 * _temperatures(direction)) + _temperatures(direction) * draws[..., :count]


def _restore(
    case: Case, effects: _Effects, conditions: Conditions, wish: Tensor, chosen: Tensor, free: Tensor, turn: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Broyden's method on the output. Returns each plan's input, whether it is valid, and its move of the columns."""
    count, columns, space = len(case), effects.columns, case.space
    copies = torch.arange(count, device=wish.device).repeat_interleave(_PLANS)
    case, conditions, base = case[copies], conditions[copies], effects.centre[copies]
    if isinstance(space, TableEdits):
        for place in chosen.flatten(0, 1).any(0).nonzero()[:, 0].tolist():
            base = space.offered.apply(base, effects.switches[place]).where(chosen.flatten(0, 1)[:, place, None], base)
    unit, start = case.box.epsilon[columns], base[:, columns].double()
    lo, hi = (((end[:, columns] - start) / unit).nan_to_num(0) * free.flatten(0, 1) for end in case.box.ends(case.x))
    # Effects add up best over a short way, so plans that refine an edit reach 2, 1, ½ or ¼ budgets, or else one step.
    halvings = torch.arange(len(lo), device=lo.device) // 6 % 4 * differs(effects.centre[copies], case.x).any(1)
    radius = (2 * 0.5 ** halvings[:, None].to(lo)).maximum(case.box.step[columns] / unit)
    lo, hi = lo.maximum(-radius), hi.minimum(radius)
    sides = effects.outputs[:, : 2 * len(columns)].unflatten(1, (2, len(columns)))
    slopes = (sides.diff(dim=1)[:, 0] / (effects.reach.diff(dim=1)[:, 0] / unit)[..., None]).nan_to_num(0, 0, 0)
    jacobian, continuous = slopes.mT[copies], case.box.step[columns] == 0

    candidates, valid = base.clone(), torch.zeros_like(copies, dtype=torch.bool)
    now = _conditions_at(case, conditions, evaluate(case.model, base.view_as(case.x)))
    place, wish, live = torch.zeros_like(lo), wish.flatten(0, 1), torch.arange(len(copies), device=copies.device)
    last, generator = torch.full_like(now[:, 0], torch.inf), torch.Generator().manual_seed(turn)
    for attempt in range(_CORRECTIONS if len(columns) else 1):
        subset, held, at = case[live], conditions[live], place[live]
        uniform = torch.rand(3, _PLANS, len(columns), generator=generator).to(at)[:, live % _PLANS]
        move = wish[live]
        if len(columns):
            # Once the steps are taken, columns without a grid finish the job, on two attempts of three.
            still = ~continuous & (continuous & (hi > lo)[live]).any(1, keepdim=True) & bool(attempt % 3)
            down, up = ((end[live] - at) * ~still for end in (lo, hi))
            move = project(move, down, up, jacobian[live], held.low - now[live], held.high - now[live], 1e-6, 6)
        dither = (uniform[0] - 0.5) * case.box.step[columns] * (move != 0)
        values = case.box.snap(start[live] + (at + move) * unit + dither, columns)
        values = values.clamp(start[live] + lo[live] * unit, start[live] + hi[live] * unit).where(
            (hi > lo)[live], start[live]
        )
        candidates[live] = subset.space.project(subset.x, base[live].index_copy(1, columns, values.to(base))).flatten(1)
        logits = evaluate(case.model, candidates[live].view_as(subset.x))
        valid[live] = subset.drift(logits) <= usable_tolerance(case)
        reached, step = _conditions_at(subset, held, logits), ((values - start[live]) / unit).nan_to_num(0) - at
        miss = reached - now[live] - (jacobian[live] @ step[..., None])[..., 0]
        # A short step may have crossed a jump, so it says little of the slope.
        jacobian[live] += miss[..., None] * step[:, None] / (step.square().sum(1) + 1e-3)[:, None, None]
        off = (reached - reached.clamp(held.low, held.high)).abs().amax(1)
        # Where the output does not come nearer, as between a model's jumps, a column or two are kicked.
        kicked = (off > 0.5 * last[live])[:, None] & (uniform[1] * len(columns) < 1.5)
        place[live], now[live], last[live], wish[live] = at + step, reached, off, kicked * (uniform[2] - 0.5)
        if not len(live := live[~valid[live]]):
            break
    valid &= differs(candidates, case.x.flatten(1)).any(1)
    return candidates.view(count, _PLANS, -1), valid.view(count, -1), (place * unit).view(count, _PLANS, -1)
