"""Repairing a network: train a copy that gives the same outputs, and explanations that an edit moves less."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nullsight.core.case import AttackSpec
from nullsight.core.explainer import Explainer, as_points
from nullsight.core.goals.base import GoalState, RowContext, total
from nullsight.core.models.adapted import Adapted
from nullsight.core.models.guard import seeded
from nullsight.core.models.model import Model, predict
from nullsight.core.models.targets import as_target
from nullsight.core.models.task import Task
from nullsight.core.summary import typical_row
from nullsight.defences.repair.method import Aim, Method
from nullsight.errors import InputError
from nullsight.explainers.calculus import gradient
from nullsight.explainers.gradient import Gradient, InputXGradient
from nullsight.explainers.smoothgrad import Smoothed
from nullsight.explainers.wrapper import Wrapper
from nullsight.families.networks.search.smoothing import curved
from nullsight.families.tables.pipelines import flatten

# Each step attacks a few rows, and compares the outputs of many, which is far cheaper.
_STEPS, _ATTACKED, _COMPARED = 400, 64, 512
# A share of each weight's own size. A third of this left twice the forgeries on two of four tables.
_RATE = 0.1
# Points on the way from the baseline: fresh ones each step, so that a few stand for the whole integral.
_POINTS = 4
# The width of a kink's second derivative, as a share of its layer's size; it lets training move the kinks.
_KINK = 0.15
# The penalty starts at half of the goal's threshold, to leave room for a better attack than one step. The whole
# explanation's change is charged too: with it, about half as many rows stayed forgeable.
_SLACK, _CHANGE = 0.5, 3.0
# A flat explanation has no lead to reach, and no top reason either. So a row is charged this much for losing its top
# reason's share of the whole, up to a share that is clear enough.
_FLAT, _PEAK = 3.0, 0.2
# Decisions are kept by a hinge up to this many logits from the boundary, and these weigh it and the probabilities.
_MARGIN, _DECISIONS, _CHANCES = 0.3, 10.0, 3.0
# What is added to all of a softmax's logits changes no probability, and could fake a stable explanation for free.
_OUTPUTS, _COMMON = 0.1, 30.0


class Distillation(Method):
    name = "a copy of the network was trained to give the same outputs, with steadier explanations"
    # From 0.02 to 14: a rare class bears the least, and well-parted classes the most.
    strengths = tuple(round(0.02 * 1.6**step, 3) for step in range(15))

    def applies(self, model: Model, spec: AttackSpec) -> bool:
        if not model.gradients or not model.schema.tabular or spec.space.box is None:
            return False
        if model.original is not None:
            return hasattr(_perceptron(model.original.subject), "coefs_")
        return any(weight.is_floating_point() for weight in model.module.parameters())

    def prepare(self, model: Model, spec: AttackSpec, x: Tensor, aim: Aim) -> Callable[[float], Any]:
        return partial(_trained, _TrainingProblem.of(model, spec, x))


@dataclass(frozen=True, eq=False)
class _TrainingProblem:
    """The losses that the student is trained on.

    `baselines` and `sigma` define the explainer's approximation. `spread` is each logit's standard deviation.
    """

    teacher: Model
    spec: AttackSpec
    x: Tensor
    concerned: Tensor
    explainer: Explainer
    baselines: Tensor | None
    sigma: Tensor | None
    spread: Tensor

    @classmethod
    def of(cls, model: Model, spec: AttackSpec, x: Tensor) -> _TrainingProblem:
        explainer, logits, concerned = spec.explainer.surrogate(x), predict(model, x), x
        while isinstance(explainer, Wrapper):
            explainer = explainer.inner
        if (adverse := spec.goal.concerns) is not None:
            concerned = x[model.task.gives(logits, as_target(model, adverse, len(x)))]
        baselines = sigma = None
        if isinstance(explainer, Smoothed):
            sigma = as_points(explainer.sigma, x[:1], model, "sigma")
        elif not isinstance(explainer, Gradient | InputXGradient):
            points = getattr(explainer, "baseline", getattr(explainer, "background", None))
            baselines = as_points(typical_row(model.schema, x) if points is None else points, x, model, "background")
        spread = logits.std(0).clamp_min(1e-6 * float(logits.abs().max()) + 1e-30)
        return cls(model, spec, x, concerned if len(concerned) else x, explainer, baselines, sigma, spread)

    def draw(self, rows: Tensor, count: int) -> Tensor:
        """Rows near these, so that a small table is not learnt by heart. Numbers move as rows differ."""
        box = self.spec.space.box
        assert box is not None
        base, one, other = (pool[torch.randint(len(pool), (count,))] for pool in (rows, self.x, self.x))
        moved = base + (0.35 * torch.rand(count, 1).to(base) * (one - other)).nan_to_num(0)
        moved = box.snap(moved).clamp(box.low.to(base).minimum(base), box.high.to(base).maximum(base))
        return torch.where(box.epsilon > 0, moved, one.where(torch.rand(base.shape).to(base) < 0.05, base))

    def explanation(self, target: Tensor) -> Callable[[Model, Tensor], Tensor]:
        """An approximation of the explainer with its draws fixed, which is differentiable in the weights too.

        It averages gradients: around the row, or on the way from a baseline, which is close to any Shapley value.
        """
        encoder, count = self.teacher.encoder, 1 if self.baselines is None and self.sigma is None else _POINTS
        encode = nn.Identity() if encoder is None else encoder
        shares = ((torch.arange(count) + torch.rand(1)) / count).to(self.x)[:, None, None]
        start = noise = None
        if self.baselines is not None:
            start = encode(self.baselines[torch.randint(len(self.baselines), (count,))])[:, None]
        if self.sigma is not None:
            noise = self.sigma * torch.randn(count, 1, self.x.shape[1]).to(self.x)
            noise = noise if encoder is None else encoder.of_numbers(noise)

        def explain(model: Model, rows: Tensor) -> Tensor:
            body = model if encoder is None else model.body
            x = encode(rows if rows.requires_grad else rows.clone().requires_grad_())
            at = torch.lerp(start, x, shares) if start is not None else x[None] if noise is None else x + noise
            score = partial(body.score, target=target.repeat(count), output=self.explainer.output)
            slopes = gradient(score, at.flatten(0, 1)).view_as(at)
            factor = x - start if start is not None else x if isinstance(self.explainer, InputXGradient) else 1
            attributions = (factor * slopes).mean(0)
            return attributions if encoder is None else encoder.gather(attributions)

        return explain

    def instability(self, student: Model) -> Tensor:
        """How far one step of attack gets, from a random edit, along the inputs that keep the output."""
        x, goal, space, task = (
            self.draw(self.concerned, _ATTACKED),
            self.spec.goal,
            self.spec.space,
            student.task,
        )
        assert space.box is not None
        with torch.no_grad():
            target = task.labels(self.teacher.logits(x))
        approximation, rows = self.explanation(target), torch.arange(len(x))
        explain = partial(approximation, student)
        clean, peak = explain(x), _peak(approximation(self.teacher, x).detach()).clamp(1e-9, _PEAK)
        schema, sign = student.schema, task.towards(target)
        context = RowContext(x.shape[1:], schema.names, self.spec.total, rows, rows, sign, schema.by_column)
        state = GoalState(clean, goal.mark(clean.detach(), context))

        low, high = space.box.ends(x)
        corner = space.sample(x, 2 * torch.rand(x.shape).to(x) - 1)
        moves = (low < high) & ~corner.isnan()
        start = ((x + corner) / 2).where(moves, corner).requires_grad_()
        (uphill,) = torch.autograd.grad(goal.score(state, explain(start)).sum(), start, retain_graph=True)
        normal = gradient(partial(student.score, target=target), start.detach()) * (high - low).nan_to_num(0)
        uphill = uphill * (high - low).nan_to_num(0)
        uphill = uphill - normal * ((uphill * normal).sum(1) / normal.square().sum(1).clamp_min(1e-30))[:, None]
        edited = explain((start.detach() + 0.75 * (high - low) * uphill.sign()).clamp(low, high).where(moves, corner))
        change = (edited - clean).abs().sum(1) / total(clean)
        reach, flatness = (goal.score(state, edited) - _SLACK).relu().log1p(), (1 - _peak(clean) / peak).relu()
        return (reach + _CHANGE * change.clamp_max(3) + _FLAT * flatness).mean()

    def infidelity(self, student: Model) -> Tensor:
        x, task = self.draw(self.x, _COMPARED), student.task
        with torch.no_grad():
            wanted = self.teacher.logits(x)
        logits = student.logits(x)
        error = (logits - wanted) / self.spread
        if task.regressor:
            return _DECISIONS * error.square().mean()
        loss = _OUTPUTS * error.square().mean()
        if task.outputs > 1 and task.kind != "multi-label":
            loss = loss + _COMMON * ((logits - wanted).mean(1) / self.spread.mean()).square().mean()
        leads, goals = (_leads(task, task.decisions(wanted), outputs) for outputs in (logits, wanted))
        soft = functional.binary_cross_entropy_with_logits(leads, goals.sigmoid(), reduction="none")
        return loss + (_CHANCES * soft + _DECISIONS * (goals.clamp_max(_MARGIN) - leads).relu()).sum(1).mean()


def _peak(attributions: Tensor) -> Tensor:
    """The top reason's share of the whole."""
    return attributions.abs().amax(1) / total(attributions)


def _leads(task: Task, decisions: Tensor, logits: Tensor) -> Tensor:
    """How far the logits are on the side of these decisions, from each boundary."""
    if task.kind == "multi-label":
        return (logits - task.threshold) * (2 * decisions - 1)
    label = decisions[:, :1].long()
    if task.outputs <= 2:
        return ((logits.diff() if task.outputs == 2 else logits) - task.threshold) * (2 * label - 1)
    return logits.gather(1, label) - logits


def _trained(problem: _TrainingProblem, strength: float) -> Any:
    try:
        module = copy.deepcopy(problem.teacher.module)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The model cannot be copied ({error}), and a repair trains a copy.") from error
    student, original = replace(problem.teacher, module=module), problem.teacher.original
    estimator = None if original is None else copy.deepcopy(original.subject)
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    if estimator is not None:
        # The pipeline's own steps stay as they were fitted, and only the perceptron's layers, which come last, learn.
        weights = weights[-2 * len(_perceptron(estimator).coefs_) :]
    _fit(problem, student, weights, strength)
    if estimator is None:
        bare = isinstance(module, Adapted) and module.encoder is None
        return module.body if bare else module
    final, arrays = _perceptron(estimator), [weight.detach().cpu().numpy() for weight in weights]
    final.coefs_ = [new.T.astype(old.dtype, "C") for old, new in zip(final.coefs_, arrays[::2], strict=True)]
    final.intercepts_ = [new.astype(old.dtype) for old, new in zip(final.intercepts_, arrays[1::2], strict=True)]
    return estimator


def _fit(problem: _TrainingProblem, student: Model, weights: list[nn.Parameter], strength: float) -> None:
    """Adam, in units of each weight's size. A matrix has one for each input, whose own units may be anything."""
    frozen, first = [not weight.requires_grad for weight in weights], [weight.detach().clone() for weight in weights]
    sizes = [
        weight.square().mean(0).sqrt().clamp_min(0.05 if weight.dim() < 2 else 0) if weight.dim() else 0.05
        for weight in first
    ]
    shifts = [torch.zeros_like(weight) for weight in first]
    optimiser = torch.optim.Adam(shifts, _RATE, foreach=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.01, _STEPS)
    for weight in weights:
        weight.requires_grad_()
    with seeded(problem.spec.seed):
        for _ in range(_STEPS):
            with curved(_KINK):
                penalty = problem.instability(student)
            loss = problem.infidelity(student) + strength * penalty
            slopes = torch.autograd.grad(loss, weights, materialize_grads=True)
            for shift, slope, size in zip(shifts, slopes, sizes, strict=True):
                shift.grad = (slope * size).nan_to_num(0, 0, 0)
            optimiser.step()
            schedule.step()
            with torch.no_grad():
                for weight, start, shift, size in zip(weights, first, shifts, sizes, strict=True):
                    weight.copy_(start + size * shift)
    for weight, was_frozen in zip(weights, frozen, strict=True):
        weight.requires_grad_(not was_frozen)


def _perceptron(estimator: Any) -> Any:
    """The last step that runs."""
    final = (flatten(estimator) or [estimator])[-1]
    return _perceptron(final.regressor_) if hasattr(final, "regressor_") else final
