"""Proving that no objective reaches 1 in a row's box: dual bounds, and halving the box where they fall short.

Work is counted, never timed, and each row has its own allowance, so a row's answer does not depend on its company.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.goals.base import Objective, Rows
from nullsight.proofs.networks.descent import STEPS, minimise
from nullsight.proofs.networks.dual import Dual, Relaxation
from nullsight.proofs.networks.enclosures import attribution_range, enclose, gradient_range, multiplications
from nullsight.proofs.networks.question import Question, joined

# Work is counted in visits to one unit at one point, in one step. An effort of 1 is about a second on one core.
_VISITS = 8e6
# A visit takes about as long as this many multiplications in a matrix product.
_MULTIPLICATIONS = 1000
# Beyond this, second-degree polynomials cost more than the steps that they save.
_MOST_MULTIPLICATIONS = 1e9
# Visits in one batch: enough to hide Python's overhead, and few enough to stay in the processor's cache.
_BATCH = 2**17
# Most objectives of a row fall below 1 within this many steps.
_EASY_STEPS = 3
# Measured on the benchmark's networks: halving one of n sides takes a bound 1/n of the way to what a linear model would
# reach, taken to be within this range, and leaves about 1.4 of the two halves open. It only foretells lost causes.
_FLOORS, _GROWTH = (0.2, 0.95), 1.4


@dataclass(frozen=True)
class _Parts(Rows):
    """What is left to prove: a row, a piece of its box, an objective, and the range of gradients that it covers.

    `floor` is a guess at what the objective can really reach.
    """

    row: Tensor
    centre: Tensor
    radius: Tensor
    objective: Objective
    lower: Tensor
    upper: Tensor
    bound: Tensor
    floor: Tensor

    def __len__(self) -> int:
        return len(self.row)

    def open(self) -> "_Parts":
        return self[~(self.bound < 1)]

    def question(self, whole: Question) -> Question:
        return replace(whole[self.row], centre=self.centre, radius=self.radius)

    def stakes(self) -> Tensor:
        return self.objective.gain.abs() + (0 if self.objective.slope is None else self.objective.slope)


@dataclass(frozen=True)
class _Costs:
    """In visits: the units alone, one step of one bound, and enclosing one box with polynomials of `degree`."""

    units: int
    step: float
    box: float
    degree: int

    @classmethod
    def of(cls, question: Question) -> "_Costs":
        features, first = question.centre.shape[1], len(question.chain[0].weight)
        units = len(question.points.scales) * sum(len(layer.weight) for layer in question.chain[:-1])
        products = 6 * multiplications(question, 0) + 3 * first * features**2 + 20 * features**3
        degree = best_degree(question)
        # Small tensors cost more than their size says.
        step = units + 1000 + products / _MULTIPLICATIONS
        return cls(units, step, 4 * step + multiplications(question, degree) / _MULTIPLICATIONS, degree)

    @property
    def part(self) -> float:
        return self.box + STEPS * self.step


def best_degree(question: Question) -> int:
    return 2 if multiplications(question, 2) <= _MOST_MULTIPLICATIONS else 1


def least_effort(question: Question) -> float:
    """The effort below which `excludes` does not start."""
    return _Costs.of(question).part / _VISITS


@torch.no_grad()
def excludes(question: Question, objectives: Sequence[Objective], effort: float) -> Tensor:
    """For each row, whether every objective is proved to stay below 1, within about `effort` seconds' work a row."""
    costs, rows = _Costs.of(question), torch.arange(len(question), device=question.centre.device)
    proved = torch.zeros_like(rows, dtype=torch.bool)
    if effort < least_effort(question) or not len(rows):
        return proved
    floors = _linear_reach(question, objectives)
    if question.window is None:
        rows = rows[floors.amax(1) < 1]
    for some in rows.split(max(1, 2 * _BATCH // costs.units)) if len(rows) else ():
        proved[some] = _decide(question[some], [each[some] for each in objectives], floors[some], effort, costs)
    return proved


def _linear_reach(question: Question, objectives: Sequence[Objective]) -> Tensor:
    """How far each objective would get in the box if the gradient stayed as at its centre, [rows, objectives]."""
    centre = replace(question, radius=torch.zeros_like(question.radius))
    lower, upper = gradient_range(centre, enclose(centre, 0))
    ranges = attribution_range(question, ((lower + upper) / 2,) * 2)
    return torch.stack([each.ceiling(*ranges) for each in objectives], 1)


def _decide(
    question: Question, objectives: Sequence[Objective], floors: Tensor, effort: float, costs: _Costs
) -> Tensor:
    enclosure = enclose(question, costs.degree)
    relaxation = Relaxation.of(question, enclosure)
    parts = _first_parts(question, objectives, floors, *gradient_range(question, enclosure))
    left = torch.full_like(question.centre[:, 0], effort * _VISITS - costs.box)
    alive = torch.ones_like(left, dtype=torch.bool)

    def lowered(parts: _Parts, relaxation: Relaxation, boxes: Tensor) -> _Parts:
        bounds = parts.bound.clone()
        for some in _batches(parts, costs):
            dual = Dual(relaxation[boxes[some]], parts.objective[some], parts.lower[some], parts.upper[some])
            found, steps = minimise(dual)
            bounds[some] = bounds[some].fmin(found)
            left.index_add_(0, parts.row[some], -costs.step * steps)
        return replace(parts, bound=bounds).open()

    def hopeful(parts: _Parts, needs: Tensor) -> _Parts:
        """Give up the rows whose parts need more than they have left. Every other part stays until it is proved."""
        alive.logical_and_(torch.zeros_like(left).index_add(0, parts.row, needs) <= left.clamp_min(0))
        return parts[alive[parts.row]]

    # The likeliest objective of each row goes first, since most rows that fail do so on it.
    parts = hopeful(parts, torch.full_like(parts.bound, _EASY_STEPS * costs.step))
    first = parts.bound == torch.zeros_like(left).scatter_reduce(0, parts.row, parts.bound, "amax")[parts.row]
    hard, others = lowered(parts[first], relaxation, parts.row[first]), parts[~first]
    hard = hopeful(hard, _foreseen(hard, costs))
    others = others[alive[others.row]]
    parts = joined([hard, lowered(others, relaxation, others.row)])
    while len(parts := hopeful(parts, _foreseen(parts, costs))):
        halves, found = _halved(question, parts), []
        left.index_add_(0, halves.row, torch.full_like(halves.bound, -costs.box))
        for some in _batches(halves, costs):
            asked = halves[some].question(question)
            enclosure = enclose(asked, costs.degree)
            lower, upper = gradient_range(asked, enclosure)
            lower = lower.maximum(halves.lower[some])
            narrowed = replace(halves[some], lower=lower, upper=upper.minimum(halves.upper[some]).maximum(lower))
            found.append(lowered(narrowed, Relaxation.of(asked, enclosure), some - some[0]))
        parts = joined(found)
    return alive


def _batches(parts: _Parts, costs: _Costs) -> Sequence[Tensor]:
    return torch.arange(len(parts), device=parts.row.device).split(max(1, _BATCH // costs.units)) if len(parts) else ()


def _first_parts(
    question: Question, objectives: Sequence[Objective], floors: Tensor, lower: Tensor, upper: Tensor
) -> _Parts:
    """The objectives that the ranges alone leave open, each in cases by the signs of its two weightiest gradients.

    Knowing a gradient's sign makes its product with the input, or its magnitude, nearly linear.
    """
    rows, zero = torch.arange(len(question), device=lower.device), torch.zeros_like(lower)

    def bounded(parts: _Parts) -> _Parts:
        ranges = attribution_range(parts.question(question), (parts.lower, parts.upper))
        return replace(parts, bound=parts.objective.ceiling(*ranges)).open()

    found = []
    for each, floor in zip(objectives, floors.clamp(*_FLOORS).T, strict=True):
        # Dropping the curvature, which only subtracts, leaves an upper bound.
        slope, offset = zero if each.slope is None else each.slope, zero[:, 0] if each.offset is None else each.offset
        objective = Objective(each.gain.double(), slope.double(), offset=offset.double())
        found.append(bounded(_Parts(rows, question.centre, question.radius, objective, lower, upper, floor, floor)))
    parts = joined(found)
    for _ in range(0 if question.points.form == "gradient" else 2):
        doubt, feature = (parts.stakes() * torch.minimum(parts.upper, -parts.lower)).max(1, keepdim=True)
        split = doubt[:, 0] > 0
        whole, parts, feature = parts[~split], parts[split], feature[split]
        positive, negative = parts.lower.scatter(1, feature, 0), parts.upper.scatter(1, feature, 0)
        parts = bounded(joined([whole, replace(parts, lower=positive), replace(parts, upper=negative)]))
    return parts


def _foreseen(parts: _Parts, costs: _Costs) -> Tensor:
    """The work that halving is likely to take, to bring each part's bound below 1."""
    sides = (parts.radius > 0).sum(1)
    depth = (sides * ((parts.bound - parts.floor) / (1 - parts.floor)).log()).clamp_min(1)
    return (2 * costs.part * (_GROWTH**depth - 1) / (_GROWTH - 1)).where(sides > 0, torch.inf)


def _halved(question: Question, parts: _Parts) -> _Parts:
    """Along the side that moves the first layer most. The objective's own features count double."""
    influence = parts.radius * question.chain[0].weight.abs().sum(0) * (1 + (parts.stakes() > 0))
    half = torch.zeros_like(influence).scatter(1, influence.argmax(1, keepdim=True), 0.5) * parts.radius
    return joined([replace(parts, centre=parts.centre + side * half, radius=parts.radius - half) for side in (-1, 1)])
