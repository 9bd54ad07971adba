"""The provers for networks: a case is read as a `BoundProblem`, and its goal as objectives."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.edits import Box
from nullsight.core.explainer import as_points
from nullsight.core.goals.base import Objective, direction
from nullsight.core.ledger import FULL_PROOF, Effort, Ledger
from nullsight.core.steps import Prover, Stage
from nullsight.explainers.gradient import Gradient, InputXGradient
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.explainers.prefix import AffinePrefix
from nullsight.explainers.smoothgrad import SmoothGrad
from nullsight.families.networks.proofs.activations import IDENTITY, Interval
from nullsight.families.networks.proofs.branching import best_degree, excludes, least_effort
from nullsight.families.networks.proofs.chains import AffineLayer, read_chain
from nullsight.families.networks.proofs.enclosures import attribution_range, gradient_range, multiplications
from nullsight.families.networks.proofs.intervals import IntervalProver, out_of_reach, widened
from nullsight.families.networks.proofs.problem import BoundProblem, LogitBounds, Points, batches
from nullsight.families.tables.edits import TableEdits

# Numbers in the objectives of one batch of rows, which has about two objectives a feature.
_BATCH = 2**21
# The time budget is looked at between batches.
_ROWS_AT_ONCE = 64
# For one row's ranges. A network that needs more has too many units that can switch for them to prove anything.
_MOST_MULTIPLICATIONS = 2e9
# Ranges from this few of an explainer's points estimate the real ones, which are seldom narrower than this share.
_ESTIMATE_POINTS, _NARROWEST = 5, 0.8


class Propagation(IntervalProver):
    """Ranges over the whole box, whether or not the output is held. They cost about three explanations."""

    method = "bounds on the gradient were propagated through every move in the budget"
    spaces = (Box, TableEdits)

    def applies(self, case: Case) -> bool:
        explainer, space, encoder = case.explainer, case.space, case.model.encoder
        known = type(explainer) in (Gradient, InputXGradient, IntegratedGradients, SmoothGrad)
        if not known or explainer.output != "logit" or getattr(explainer, "directions", None) is not None:
            return False
        # A limit on the columns only narrows the box, but a switch leaves it.
        if isinstance(space, TableEdits) and space.switches:
            return False
        if encoder is None:
            return not case.x.isnan().any() and _chain(case) is not None
        stays = not case.box.epsilon[encoder.source[encoder.level >= 0]].any()
        return stays and not isinstance(explainer, SmoothGrad) and _chain(case) is not None

    def exact_ranges(self, case: Case, tight: Tensor | bool) -> Interval:
        return _ranges(case, _problem(case), 0 if tight is False else 1)

    def excludes(self, case: Case, effort: Effort) -> Tensor:
        # A certificate is checked at full effort, and must not fail there for a guess.
        proved = _promising(case, _problem(case), 0) | (effort.proof >= FULL_PROOF)
        if len(rows := proved.nonzero()[:, 0]):
            proved[rows] = super().excludes(case[rows], effort)
        return proved


class DualBounds(Prover):
    """The goal's own objectives, bounded over the moves that hold the output, within `effort.proof` a row."""

    method = "the goal itself was bounded, by linear and semidefinite relaxations of the model and its gradient"
    spaces = (Box, TableEdits)
    stage = Stage.BUDGETED_PROOF

    def applies(self, case: Case) -> bool:
        return Propagation().applies(case)

    def prove(self, ledger: Ledger, rows: Tensor) -> Tensor:
        # It is worth its cost only for a certificate.
        return super().prove(ledger, rows) if ledger.case.goal.strict() is ledger.case.goal else rows[:0]

    def excludes(self, case: Case, effort: Effort) -> Tensor:
        proved = torch.zeros_like(case.noise_dominated)
        if not effort.proof or multiplications(_problem(case[:1]), 1) > _MOST_MULTIPLICATIONS:
            return proved
        problem = _problem(case)
        if (logit_bounds := _logit_bounds(case)) is not None:
            problem = replace(problem, points=problem.points.with_input(), logit_bounds=logit_bounds)
        thorough = effort.proof >= least_effort(problem)
        rows = (~proved if thorough else _promising(case, problem, 1)).nonzero()[:, 0]
        for part in batches(len(rows), min(_ROWS_AT_ONCE, _BATCH // case.x[0].numel() ** 2)):
            if not effort.expired():
                proved[rows[part]] = _decide(case[rows[part]], problem[rows[part]], effort.proof * thorough)
        return proved


def _promising(case: Case, problem: BoundProblem, degree: int) -> Tensor:
    """The rows that ranges of this degree may prove, by a cheap guess that itself proves nothing."""
    if len(problem.points.scales) <= 2 * _ESTIMATE_POINTS:
        return torch.ones_like(case.noise_dominated)
    points, clean = problem.points.thinned(_ESTIMATE_POINTS), case.state.clean
    points = points if problem.logit_bounds is None else points.with_input()
    lower, upper = _ranges(case, replace(problem, points=points), degree)
    reach = _NARROWEST * (upper - lower) / 2
    middle = ((lower + upper) / 2).clamp(clean - reach, clean + reach)
    return out_of_reach(case, middle - reach, middle + reach)


def _decide(case: Case, problem: BoundProblem, effort: float) -> Tensor:
    """The rows proved: by ranges under the output constraint and then, if `effort` is not 0, by tighter bounds."""
    lower, upper, error = widened(case, *_ranges(case, problem, 1))
    sound = error.isfinite()[:, 0]
    proved = out_of_reach(case, lower, upper) & sound
    if not effort or not (left := sound & ~proved).any():
        return proved
    case, problem, error = case[left], problem[left], error[left]
    if case.goal.exhaustive:
        state = case.state.double()
        objectives = case.goal.starts(state, lower[left], upper[left])
        proved[left] = excludes(problem, _in_slots(case, objectives, error), effort)
    else:
        lower, upper = _ranges(case, problem, best_degree(problem))
        proved[left] = out_of_reach(case, lower - error, upper + error)
    return proved


def _in_slots(case: Case, objectives: Iterable[Objective], error: Tensor) -> list[Objective]:
    """The objectives over the chain's inputs, each raised by what an `error` in every attribution could add."""
    raised, encoder = [], case.model.encoder
    for objective in objectives:
        gain, slope = objective.gain, torch.zeros_like(objective.gain) if objective.slope is None else objective.slope
        offset = (error * (gain.abs() + slope)).sum(1) + (0 if objective.offset is None else objective.offset)
        if encoder is not None:
            # A column's attribution is the sum over its slots, whose magnitude is at least the sum with any one sign.
            summed = encoder.source.bincount(minlength=encoder.columns) > 1
            gain, slope = gain - slope * summed * direction(case.state.clean), slope * ~summed
            gain, slope = gain[:, encoder.source], slope[:, encoder.source]
        raised.append(Objective(gain, slope, offset=offset))
    return raised


def _ranges(case: Case, problem: BoundProblem, degree: int) -> Interval:
    lower, upper = attribution_range(problem, gradient_range(problem, degree))
    encoder = case.model.encoder
    return (lower, upper) if encoder is None else (encoder.gather(lower), encoder.gather(upper))


def _chain(case: Case) -> list[AffineLayer] | None:
    """What follows the model's encoder, with a hidden layer that does nothing if it has none."""
    model, encoder = case.model, case.model.encoder
    chain = read_chain(model, case.x) if encoder is None else read_chain(model.body, encoder(case.x))
    if chain is None or any(layer.activation is None for layer in chain):
        return None
    zero = torch.zeros_like(chain[-1].bias)
    return chain if len(chain) > 1 else [*chain, AffineLayer((zero + 1).diag(), zero, zero, IDENTITY, 1.0)]


def _problem(case: Case) -> BoundProblem:
    explainer, encoder, chain, x = case.explainer, case.model.encoder, _chain(case), case.x.flatten(1)
    assert chain is not None
    low, high = case.box.moves(case.x)
    slack = 3 * case.box.slack(x.abs().nan_to_num(0) + (high - low).to(x)) * (high > low)
    centre, radius = x.double() + (low + high) / 2, (high - low) / 2 + slack
    baseline = None
    if isinstance(explainer, IntegratedGradients):
        baseline = as_points(explainer.baseline, case.x, case.model).flatten(1).double().expand_as(centre)
    if encoder is not None:
        centre, radius, baseline = (
            encoder(centre),
            encoder.of_numbers(radius),
            None if baseline is None else encoder(baseline),
        )

    one, nowhere = centre.new_ones(1), torch.zeros_like(centre[:1])
    if isinstance(explainer, IntegratedGradients):
        scales, weights = (tensor.to(centre) for tensor in explainer.nodes())
        points = Points(scales, weights, nowhere.expand(len(scales), -1), "product")
    elif isinstance(explainer, SmoothGrad):
        draws = (
            torch.cat([noise for noise, _ in explainer.noisy(AffinePrefix(case.model), case.x[:1])]).flatten(1).double()
        )
        points = Points(one.expand(len(draws)), one.expand(len(draws)) / len(draws), draws, "gradient")
    elif isinstance(explainer, Gradient):
        points = Points(one, one, nowhere, "magnitude" if explainer.absolute else "gradient")
    else:
        points = Points(one, one, nowhere, "product")
    # A model in float64 is given the error of a cruder one, which covers the proof's own arithmetic too.
    resolution = max(32 * torch.finfo(x.dtype).eps, 1e-9)
    baseline = torch.zeros_like(centre) if baseline is None else baseline
    return BoundProblem(chain, points, resolution, centre, radius, baseline, case.target)


def _logit_bounds(case: Case) -> LogitBounds | None:
    """Linear conditions on the logits that every valid edit meets; None where none is known."""
    task, logits, constraint = case.model.task, case.logits.double(), case.constraint
    mix = torch.eye(task.outputs).to(logits).expand(len(logits), -1, -1)
    # The clean logits are rounded too, and a twin agrees with the user's own object only to about this.
    slack = max(32 * torch.finfo(case.logits.dtype).eps, 1e-5) * (1 + logits.abs().amax(1, keepdim=True))
    if not constraint.decision:
        return None
    if constraint.keep == "logits":
        room = constraint.tolerance * logits.new_tensor(constraint.shares) + slack
        return LogitBounds(mix, logits - room, logits + room)
    if task.link not in ("softmax", "independent") or (
        task.link == "independent" and task.kind != "multi-label" and task.outputs > 1
    ):
        return None
    chances, tolerance = (
        task.probabilities(logits),
        constraint.tolerance + 1e-5 if constraint.keep == "probabilities" else 1.0,
    )
    least, most = (chances - tolerance).clamp_min(0), (chances + tolerance).clamp_max(1)
    if task.outputs == 1 or task.link == "independent":
        low, high, given = least.logit(), most.logit(), logits >= task.threshold
        low, high = low.where(~given, low.clamp_min(task.threshold)), high.where(given, high.clamp_max(task.threshold))
        # A logit at the threshold itself may count either way.
        unclear = (logits - task.threshold).abs() <= slack
        return LogitBounds(
            mix, low.masked_fill(unclear, -torch.inf) - slack, high.masked_fill(unclear, torch.inf) + slack
        )
    # Under a softmax, each logit's distance below the decided class's is the logarithm of their probabilities' ratio.
    label = task.labels(case.logits)[:, None]
    low, high = least.gather(1, label).log() - most.log(), most.gather(1, label).log() - least.log()
    low = low.maximum(task.threshold * (2 * label - 1).to(low) * (torch.arange(task.outputs).to(label) != label))
    return LogitBounds(
        mix.gather(1, label[..., None].expand(-1, 1, task.outputs)) - mix, low - 2 * slack, high + 2 * slack
    )
