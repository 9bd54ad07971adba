"""Proving that no objective reaches 1 in a row's box: dual bounds, and halving the box where they fall short.

Work is counted, never timed, and each row has its own allowance, so a row's answer does not depend on its company.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from nullsight.core.goals.base import Objective, Rows
from nullsight.families.networks.proofs.activations import Rectifier
from nullsight.families.networks.proofs.descent import minimise
from nullsight.families.networks.proofs.dual import Dual
from nullsight.families.networks.proofs.enclosures import attribution_range, enclose, gradient_range, multiplications
from nullsight.families.networks.proofs.problem import BoundProblem, batches, joined
from nullsight.families.networks.proofs.relaxation import Relaxation


class _Round(NamedTuple):
    """Steps of descent. Later rounds may still take a bound down by the share `fall` of its height over its floor."""

    steps: int
    rate: float
    fall: float


# Most objectives of a row fall below 1 within the first round. Ten times the steps would gain only another 0.05.
_WHOLE_BOX = _Round(4, 0.3, 0.7), _Round(8, 0.2, 0.25), _Round(16, 0.12, 0.0)
# A half starts from the whole's multipliers, which need the less change the more features there are.
_HALF_BOX, _RATE_BY_FEATURE = _Round(9, 0.15, 0.0), 0.7
# So few steps leave a bound about 0.01 too high, which no halving mends. One that is stuck this near 1 gets a long run.
_NEARLY, _LONG = 1.003, 48
# Work is counted in visits to one unit at one point, in one step. An effort of 1 is about a second on one core.
_VISITS = 1.2e7
# A visit takes about as long as this many multiplications in a matrix product.
_MULTIPLICATIONS = 1000
# Beyond this, second-degree polynomials cost more than the steps that they save.
_MOST_MULTIPLICATIONS = 1e9
# They have smaller errors but more terms. For rectifiers that pays only if the first layer has this many units.
_WIDE = 64
# Visits in one batch: enough to hide Python's overhead, and few enough to stay in the processor's cache.
_BATCH = 2**18
# Measured on the benchmark's networks: halving one of n sides takes a bound 1/n of the way to what a linear model would
# reach, taken to be within this range, and leaves about 1.4 of the two halves open. Used only to give up early.
_FLOORS, _GROWTH = (0.2, 0.95), 1.4


@dataclass(frozen=True)
class _Domains(Rows):
    """What is left to prove: a row, a piece of its box, an objective, and the range of gradients that it covers.

    `floor` is a guess at what the objective can really reach, and `multipliers` are where its descent stopped.
    """

    row: Tensor
    centre: Tensor
    radius: Tensor
    objective: Objective
    lower: Tensor
    upper: Tensor
    bound: Tensor
    floor: Tensor
    multipliers: Tensor | None = None

    def __len__(self) -> int:
        return len(self.row)

    def open(self) -> _Domains:
        return self[~(self.bound < 1)]

    def problem(self, whole: BoundProblem) -> BoundProblem:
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
    def of(cls, problem: BoundProblem) -> _Costs:
        features, first = problem.centre.shape[1], len(problem.chain[0].weight)
        units = len(problem.points.scales) * sum(len(layer.weight) for layer in problem.chain[:-1])
        products = 6 * multiplications(problem, 0) + 3 * first * features**2 + 20 * features**3
        degree = best_degree(problem)
        # Small tensors cost more than their size says.
        step = units + 1000 + products / _MULTIPLICATIONS
        return cls(units, step, 4 * step + multiplications(problem, degree) / _MULTIPLICATIONS, degree)

    @property
    def domain(self) -> float:
        return self.box + _HALF_BOX.steps * self.step


def best_degree(problem: BoundProblem) -> int:
    first = problem.chain[0]
    pays = len(first.weight) >= _WIDE or not isinstance(first.activation, Rectifier)
    return 2 if pays and multiplications(problem, 2) <= _MOST_MULTIPLICATIONS else 1


def least_effort(problem: BoundProblem) -> float:
    """The effort below which `excludes` does not start."""
    costs = _Costs.of(problem)
    return (costs.box + costs.step * sum(descent.steps for descent in _WHOLE_BOX)) / _VISITS


@torch.no_grad()
def excludes(problem: BoundProblem, objectives: Sequence[Objective], effort: float) -> Tensor:
    """For each row, whether every objective is proved to stay below 1, within about `effort` seconds' work a row."""
    costs, rows = _Costs.of(problem), torch.arange(len(problem), device=problem.centre.device)
    proved = torch.zeros_like(rows, dtype=torch.bool)
    if effort < least_effort(problem) or not len(rows):
        return proved
    floors = _linear_reach(problem, objectives)
    if problem.logit_bounds is None:
        rows = rows[floors.amax(1) < 1]
    for batch in (rows[part] for part in batches(len(rows), _BATCH // costs.units)):
        proved[batch] = _branch_and_bound(
            problem[batch], [objective[batch] for objective in objectives], floors[batch], effort, costs
        )
    return proved


def _linear_reach(problem: BoundProblem, objectives: Sequence[Objective]) -> Tensor:
    """How far each objective would get in the box if the gradient stayed as at its centre, [rows, objectives]."""
    centre = replace(problem, radius=torch.zeros_like(problem.radius))
    lower, upper = gradient_range(centre, 0)
    ranges = attribution_range(problem, ((lower + upper) / 2,) * 2)
    return torch.stack([objective.ceiling(*ranges) for objective in objectives], 1)


def _branch_and_bound(
    problem: BoundProblem, objectives: Sequence[Objective], floors: Tensor, effort: float, costs: _Costs
) -> Tensor:
    enclosure = enclose(problem, costs.degree)
    whole, domains = (
        Relaxation.of(problem, enclosure),
        _initial_domains(problem, objectives, floors, *enclosure.gradients),
    )
    left = torch.full_like(problem.centre[:, 0], effort * _VISITS - costs.box)
    # A row is proved if it is never given up, since each of its domains stays until its bound is below 1.
    alive = torch.zeros_like(left).index_add(0, domains.row, torch.full_like(domains.bound, 2 * costs.step)) <= left

    def lowered(domains: _Domains, descent: _Round, relax: Callable[[_Domains], Dual]) -> _Domains:
        """The domains that stay open. A row is given up as soon as they need more than it has left."""
        still_open, needs, waiting = [], torch.zeros_like(left), domains.bound.argsort(descending=True, stable=True)
        size = max(1, _BATCH // costs.units)
        while len(waiting := waiting[alive[domains.row[waiting]]]):
            batch, waiting = domains[waiting[:size]], waiting[size:]
            dual = relax(batch)
            bound, steps, multipliers = minimise(dual, descent.steps, descent.rate, batch.multipliers)
            if (stuck := (batch.bound <= bound) & (batch.bound < _NEARLY)).any():
                bound[stuck], more, multipliers[stuck] = minimise(dual[stuck], _LONG, descent.rate, multipliers[stuck])
                steps[stuck] += more
            left.index_add_(0, batch.row, -costs.step * steps)
            batch = replace(batch, lower=dual.lower, upper=dual.upper, bound=batch.bound.fmin(bound))
            still_open.append(batch := replace(batch, multipliers=multipliers).open())
            needs.index_add_(0, batch.row, _expected_work(batch, costs, descent.fall))
            alive.logical_and_(needs <= left.clamp_min(0))
        domains = joined(still_open or [domains])
        return domains[alive[domains.row]]

    def in_whole_box(domains: _Domains) -> Dual:
        return Dual(whole[domains.row], domains.objective, domains.lower, domains.upper)

    def in_own_box(domains: _Domains) -> Dual:
        left.index_add_(0, domains.row, torch.full_like(domains.bound, -costs.box))
        enclosure = enclose(asked := domains.problem(problem), costs.degree)
        lower = enclosure.gradients[0].maximum(domains.lower)
        upper = enclosure.gradients[1].minimum(domains.upper).maximum(lower)
        return Dual(Relaxation.of(asked, enclosure), domains.objective, lower, upper)

    # The likeliest objective of each row goes first, since most rows that fail do so on it.
    first = domains.bound == torch.zeros_like(left).scatter_reduce(0, domains.row, domains.bound, "amax")[domains.row]
    groups = []
    for group in domains[first], domains[~first]:
        for descent in _WHOLE_BOX:
            group = lowered(group, descent, in_whole_box)
        groups.append(group)
    domains = joined([group for group in groups if len(group)] or groups[:1])
    descent = _HALF_BOX._replace(rate=min(_HALF_BOX.rate, _RATE_BY_FEATURE / problem.centre.shape[1]))
    while len(domains):
        domains = lowered(_bisected(problem, domains), descent, in_own_box)
    return alive


def _initial_domains(
    problem: BoundProblem, objectives: Sequence[Objective], floors: Tensor, lower: Tensor, upper: Tensor
) -> _Domains:
    """The objectives that the ranges alone leave open, each in cases by the signs of its two weightiest gradients.

    Knowing a gradient's sign makes its product with the input, or its magnitude, nearly linear.
    """
    rows, zero = torch.arange(len(problem), device=lower.device), torch.zeros_like(lower)

    def bounded(domains: _Domains) -> _Domains:
        ranges = attribution_range(domains.problem(problem), (domains.lower, domains.upper))
        return replace(domains, bound=domains.objective.ceiling(*ranges)).open()

    by_objective = []
    for given, floor in zip(objectives, floors.clamp(*_FLOORS).T, strict=True):
        # Dropping the curvature, which only subtracts, leaves an upper bound.
        slope, offset = (
            zero if given.slope is None else given.slope,
            zero[:, 0] if given.offset is None else given.offset,
        )
        objective = Objective(given.gain.double(), slope.double(), offset=offset.double())
        by_objective.append(
            bounded(_Domains(rows, problem.centre, problem.radius, objective, lower, upper, floor, floor))
        )
    domains = joined(by_objective)
    for _ in range(0 if problem.points.form == "gradient" else 2):
        doubt, feature = (domains.stakes() * torch.minimum(domains.upper, -domains.lower)).max(1, keepdim=True)
        split = doubt[:, 0] > 0
        whole, domains, feature = domains[~split], domains[split], feature[split]
        positive, negative = domains.lower.scatter(1, feature, 0), domains.upper.scatter(1, feature, 0)
        domains = bounded(joined([whole, replace(domains, lower=positive), replace(domains, upper=negative)]))
    return domains


def _expected_work(domains: _Domains, costs: _Costs, fall: float) -> Tensor:
    """The work that halving is likely to take, to bring each domain's bound below 1."""
    sides, height = (domains.radius > 0).sum(1), (1 - fall) * (domains.bound - domains.floor)
    depth = (sides * (height / (1 - domains.floor)).log()).clamp_min(0.2 if fall else 1)
    work = 2 * costs.domain * (_GROWTH**depth - 1) / (_GROWTH - 1)
    return work if fall else work.where(sides > 0, torch.inf)


def _bisected(problem: BoundProblem, domains: _Domains) -> _Domains:
    """Halve each box along the side that moves the first layer most. The objective's own features count double."""
    influence = domains.radius * problem.chain[0].weight.abs().sum(0) * (1 + (domains.stakes() > 0))
    half = torch.zeros_like(influence).scatter(1, influence.argmax(1, keepdim=True), 0.5) * domains.radius
    return joined(
        [replace(domains, centre=domains.centre + side * half, radius=domains.radius - half) for side in (-1, 1)]
    )
