"""Searching forged rows for a worse kind of forgery, since the cheapest witness is nearly always direct.

For a spill-over, one or two reasons are frozen, and the usual searches try to meet the goal by those reasons' change
alone. For a wrong-way forgery they may also move, but only against their trend. Random edits show which to try.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.goals.partial import Partial, Removal
from nullsight.core.goals.reasons import ReasonCodes
from nullsight.core.kinds import KINDS, OFFSET, SPILL_OVER, WRONG_WAY, KindRules, by_reason
from nullsight.core.ledger import Effort, Ledger
from nullsight.core.runner import ensemble, run
from nullsight.core.schema import attribution_names
from nullsight.core.standing import Standing
from nullsight.core.steps import Search, Stage
from nullsight.explainers.adopted.blackbox import is_slow

# Random edits of each row, which show how far each attribution moves for no reason of its own. A third leave it alone.
_SAMPLES, _SLOW_SAMPLES, _FROZEN_SHARE = 48, 9, 1 / 3
# A search reaches about this many times as far as the furthest of those edits.
_STRETCH = 3.0
# Sets of reasons to try for each kind. A search of bins is quick, and a query of the user's code is slow.
_TRIES_ON_TREES, _TRIES, _SLOW_TRIES = 8, 3, 1
# The sets are made of this many reasons, which matter most to the goal.
_CANDIDATES = 8
_SOURCE = "a search for a worse kind"


@dataclass(frozen=True, eq=False)
class _Best:
    """The `kinds` of a ledger's witnesses. A row that is not forged counts as less than direct."""

    ledger: Ledger
    rules: KindRules
    kinds: Tensor

    def milder_than(self, kind: int) -> Tensor:
        return (self.ledger.forged & (self.kinds > kind)).nonzero()[:, 0]

    def offer(self, rows: Tensor, candidates: Tensor) -> None:
        """Keep each candidate that forges its row in a worse way than the row's witness. Rows must not repeat."""
        if not len(rows):
            return
        candidates, verdict = self.ledger.examine(rows, candidates)
        rows, candidates = rows[verdict.valid], candidates[verdict.valid]
        if len(rows):
            kinds = self.rules.classify(self.ledger.case[rows], candidates, verdict.attributions, verdict.logits)
            worse = verdict.forged & (kinds < self.kinds[rows])
            self.ledger.keep(rows, candidates, verdict, worse)
            self.kinds[rows[worse]] = kinds[worse]
            for row in rows[worse].tolist():
                self.ledger.sources[row] = _SOURCE

    def attack(self, rows: Tensor, case: Case, effort: Effort) -> None:
        """Search another `case` of these rows, and offer what forges that."""
        other = run(case, effort, steps=[step for step in ensemble() if step.stage in _SEARCHES])
        self.ledger.interrupted |= other.interrupted
        self.offer(rows[other.forged], other.inputs[other.forged])


# A quick proof spares the searches the rows on which they cannot succeed.
_SEARCHES = (Stage.QUICK_PROOF, Stage.SEARCH, Stage.QUERY_SEARCH)


def kinds_of(ledger: Ledger, rules: KindRules) -> Tensor:
    """The position among `KINDS` of each row's witness; one past the end for a row that has none."""
    kinds = rules.classify(ledger.case, ledger.inputs, ledger.attributions, ledger.logits)
    return kinds.where(ledger.forged, len(KINDS))


def kind_names(ledger: Ledger) -> list[str]:
    if (rules := ledger.kind_rules) is None:
        return [""] * len(ledger.case)
    return [(*KINDS, "")[kind] for kind in kinds_of(ledger, rules).tolist()]


def worsen(ledger: Ledger, rules: KindRules, earlier: Sequence[Ledger] = ()) -> Tensor:
    """Replace witnesses by those of the worst kind that can be found. Returns the rows that got another."""
    case, before, ledger.kind_rules = ledger.case, kinds_of(ledger, rules), rules
    best, effort = _Best(ledger, rules, before.clone()), replace(ledger.effort, thorough=False, brief=True)
    for other in earlier:
        rows = (other.forged & ledger.forged).nonzero()[:, 0]
        best.offer(rows, other.inputs[rows])
    # A move in a network's kernel changes nearly every column, and holds the output already.
    if case.space.invisible and case.model.gradients:
        return (best.kinds < before).nonzero()[:, 0]
    if case.lists_columns and len(rows := best.milder_than(SPILL_OVER)):
        reaches = _reaches(best, rows)
        for kind in (SPILL_OVER, WRONG_WAY):
            _search(best, rows, kind, reaches, effort)
    if len(rows := best.milder_than(OFFSET)):
        best.attack(rows, replace(case[rows], constraint=rules.constraint), replace(ledger.effort, thorough=False))
    return (best.kinds < before).nonzero()[:, 0]


def _reaches(best: _Best, rows: Tensor) -> dict[int, Tensor]:
    """For each kind, how far random edits lowered and raised each attribution in that way, [2, rows, columns]."""
    case = best.ledger.case[rows]
    estimator, width = case.explainer.approximation(), case.x.shape[1]
    count, units = _SLOW_SAMPLES if is_slow(estimator) else _SAMPLES, case.space.units
    draws = case.draws(400, 2 * count * width).view(len(case), count, 2, width)
    origin = case.state.clean if estimator is case.explainer else case.explain(case.x, estimator)
    reaches = {kind: case.state.clean.new_zeros(2, *case.state.clean.shape) for kind in (SPILL_OVER, WRONG_WAY)}
    for turn, (sides, lots) in enumerate(draws.permute(1, 2, 0, 3)):
        if best.ledger.out_of_time():
            break
        free = (
            lots.abs()[:, units].gather(1, case.goal.reason_of(case.state)[:, :width].clamp_max(width - 1))
            > _FROZEN_SHARE
        )
        space = case.space.restricted(torch.stack([free, free], 1))
        # Every third edit stops short of the corner, for a model that is not monotone.
        edited = space.toward(case.x, space.sample(case.x, sides), 1 if turn % 3 else lots.abs() * 7 % 1)
        change = (case.explain(edited, estimator) - origin).nan_to_num(0, 0, 0)
        for kind, reach in reaches.items():
            counted = change * best.rules.unexplained(case, edited, case.state.clean + change, kind)
            reach[0], reach[1] = reach[0].minimum(counted), reach[1].maximum(counted)
    return reaches


def _search(best: _Best, rows: Tensor, kind: int, reaches: dict[int, Tensor], effort: Effort) -> None:
    case, model = best.ledger.case[rows], best.ledger.case.model
    lower, upper = case.state.clean + _STRETCH * reaches[kind]
    sets, promise = _sets_of_reasons(case, lower, upper)
    if kind == WRONG_WAY:
        # A set without a trend, or that moves no further against it, has had its turn.
        gains = (reaches[WRONG_WAY] != reaches[SPILL_OVER]).any(0)
        promise = promise.where((sets & gains[:, None]).any(2), -torch.inf)
    slow = is_slow(case.explainer) or (case.explainer.random and not model.white_box)
    tries = _SLOW_TRIES if slow else _TRIES_ON_TREES if model.white_box and not model.gradients else _TRIES
    promise, order = promise.sort(dim=1, descending=True, stable=True)
    for hope, choice in zip(promise.T[: tries * (1 + best.ledger.thorough)], order.T, strict=False):
        if not len(live := ((hope >= 1) & (best.kinds[rows] > kind)).nonzero()[:, 0]):
            break
        subset, counted = case[live], sets[live, choice[live]]
        ways = torch.stack([~counted, ~counted], 1)[..., : case.x.shape[1]]
        if kind == WRONG_WAY:
            wanted = subset.goal.best_case(subset.state, lower[live], upper[live]) - subset.state.clean
            natural = (
                best.rules.trends_for(subset)
                * by_reason(subset.goal.reason_of(subset.state), wanted)[:, : case.x.shape[1]]
            )
            ways |= torch.stack([natural > 0, natural < 0], 1)
        state = replace(subset.state, counted=counted)
        narrowed = replace(subset, goal=Partial(case.goal), state=state, space=subset.space.restricted(ways))
        best.attack(rows[live], narrowed, effort)


def _sets_of_reasons(case: Case, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Masks of one reason, of two, or of the leading few, [rows, sets, columns], and how far each could get alone."""
    goal, state, reason = case.goal, case.state, case.goal.reason_of(case.state)

    def ceiling(counted: Tensor) -> Tensor:
        ends = lower.where(counted, state.clean), upper.where(counted, state.clean)
        return goal.score(state, goal.best_case(state, *ends))

    width = reason.shape[1]
    # What a reason adds on its own, and what the others lose without it.
    worth = torch.stack([ceiling(reason == at) - ceiling(reason != at) for at in range(width)], 1)
    leading = worth.where(reason == torch.arange(width).to(reason), -torch.inf).topk(min(_CANDIDATES, width)).indices
    singles = [reason == at[:, None] for at in leading.T]
    sets = [*singles, *(one | other for one, other in itertools.combinations(singles, 2))]
    alone = [ceiling(single) for single in singles]
    promise = list(alone)
    for (one, first_alone), (other, second_alone) in itertools.combinations(zip(singles, alone, strict=True), 2):
        both = ceiling(one | other)
        promise.append(both.where(both > first_alone.maximum(second_alone), -torch.inf))
    if not goal.exhaustive:
        sets.append(torch.stack(singles[: max(1, min(_CANDIDATES, width) // 2)]).any(0))
        promise.append(ceiling(sets[-1]))
    return torch.stack(sets, 1), torch.stack(promise, 1)


def removable_reasons(standing: Standing) -> list[tuple[int, str] | None]:
    """For each letter, the place, from 1, and the name of the highest reason that some edit was found to remove."""
    ledger, case = standing.ledger, standing.ledger.case
    removable: list[tuple[int, str] | None] = [None] * len(case)
    if not isinstance(letter := case.goal, ReasonCodes) or not case.lists_columns:
        return removable
    stated, effort = letter.listed(case.state, case.state.clean).sum(1), replace(ledger.effort, brief=True)
    searches = [
        step for step in ensemble() if step.stage in _SEARCHES and (isinstance(step, Search) or not step.expensive)
    ]
    schema, settled = case.model.schema, ~(standing.forged | standing.restated)
    names = letter.reason_names(
        case.shape[0], attribution_names(case.shape, schema.shape, schema.names, schema.interactions)
    )
    for place in range(int(stated.max())):
        goal = Removal(letter, place)
        earlier, skipped = [ledger, standing.strict], settled | (stated <= place)
        removed = run(replace(case, goal=goal), effort, earlier=earlier, skipped=skipped, steps=searches).forged
        for row in removed.nonzero()[:, 0].tolist():
            removable[row] = place + 1, names[int(goal.reason(case.state[row : row + 1]))]
        settled = settled | removed
    return removable
