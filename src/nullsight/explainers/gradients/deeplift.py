"""DeepLIFT with the rescale rule (Shrikumar, Greenside and Kundaje, 2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.errors import InputError
from nullsight.explainers.base import Affine, Explainer, as_points
from nullsight.explainers.calculus import gradient
from nullsight.explainers.gradients.integrated_gradients import IntegratedGradients
from nullsight.models.links import log_weights
from nullsight.models.model import Model
from nullsight.models.passes.dispatch import Rewriting
from nullsight.models.passes.functions import call_name, in_place

_RESCALED = frozenset(
    [
        "relu",
        "leaky_relu",
        "elu",
        "sigmoid",
        "log_sigmoid",
        "tanh",
        "softplus",
        "relu6",
        "hardtanh",
        "gelu",
        "silu",
        "mish",
        "selu",
        "celu",
        "hardswish",
    ]
)
_POOLS = frozenset(f"max_pool{axes}d" for axes in (1, 2, 3))
_TINY = 1e-10


@dataclass(frozen=True, eq=False)
class DeepLIFT(Affine):
    """(x − baseline) ⊙ a gradient in which each activation's slope is replaced by its chord to the baseline's.

    The rule is applied to every activation, whether it is a module, a function or a module that is used twice.
    """

    baseline: Any = 0.0

    name = "deeplift"
    differentiable = False

    def factors(self, network: Model, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        baseline = as_points(self.baseline, x, network)
        if network.per_graph and len(baseline) < len(x):
            baseline = baseline.expand_as(x)
        with torch.no_grad():
            if network.squashed is None:
                network.logits(x[:1])
            with _Rescale() as rule:
                self._score(network, baseline, target[: len(baseline)])

        def rescaled(at: Tensor) -> Tensor:
            with _Rescale(rule.seen):
                return self._score(network, at, target)

        multipliers = gradient(rescaled, x.detach())
        return (x - baseline) * multipliers, multipliers

    def _score(self, network: Model, x: Tensor, target: Tensor) -> Tensor:
        logits = network.logits(x)
        if self.output == "logit" or logits.shape[1] == 1 or network.link in ("independent", "unknown"):
            return network.pick(logits, target, self.output)
        # A probability is the sigmoid of its log-odds, so the rescale rule applies to that.
        logits = log_weights(logits, network.link)
        own = logits.gather(1, target[:, None])
        return (own - logits.scatter(1, target[:, None], -torch.inf).logsumexp(1, keepdim=True)).sigmoid()[:, 0]

    def guide(self, x: Tensor) -> Explainer:
        return IntegratedGradients(self.baseline, output=self.output).guide(x)


class _Rescale(Rewriting):
    """Records each activation of the baseline's pass or, given that record, applies the rule in the input's pass."""

    def __init__(self, record: list[tuple[Tensor, Tensor]] | None = None) -> None:
        super().__init__()
        self.record = None if record is None else list(record)
        self.seen: list[tuple[Tensor, Tensor]] = []

    def rewrite(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = call_name(func)
        if (name not in _RESCALED and name not in _POOLS) or not args:
            return func(*args, **kwargs)

        def function(z: Tensor) -> Tensor:
            return func(z.clone() if in_place(func, args, kwargs) else z, *args[1:], **kwargs)

        z = args[0]
        if self.record is None:
            result = function(z)
            self.seen.append((z.clone(), result.clone()))
        elif not self.record:
            raise InputError(
                "The model takes another branch on the baseline than on the input, so DeepLIFT cannot pair them."
            )
        else:
            result = _Chord.apply(z, function, *self.record.pop(0), name in _POOLS)
        return z.copy_(result) if in_place(func, args, kwargs) else result


class _Chord(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, function: Callable[[Tensor], Tensor], z0: Tensor, y0: Tensor, pool: bool
    ) -> Tensor:
        y = function(z)
        run = z - z0
        flat = run.abs() < _TINY
        ctx.pool = pool
        if pool:
            ctx.parts = function, z.detach().clone(), z0.expand_as(z), y.clone(), y0, run, flat
        else:
            ctx.chord = (y - y0) / run
            if flat.any():
                ctx.chord[flat] = gradient(function, z.detach())[flat] if z.dim() else 0
        return y

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.pool:
            return slope * ctx.chord, None, None, None, None
        function, z, z0, y, y0, run, flat = ctx.parts

        def unpool(at: Tensor, values: Tensor) -> Tensor:
            return gradient(lambda point: function(point) * values, at.detach())

        # A rise is credited to the input's maximum, and a fall to the baseline's.
        top = torch.maximum(y, y0)
        credit = unpool(z, slope * (top - y0)) + unpool(z0.contiguous(), slope * (y - top))
        return torch.where(flat, unpool(z, slope), credit / run), None, None, None, None
