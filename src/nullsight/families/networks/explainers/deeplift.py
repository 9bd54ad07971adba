"""DeepLIFT with the rescale rule (Shrikumar, Greenside and Kundaje, 2017)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.core.derivatives import derivative
from nullsight.core.explainer import Explainer, as_points
from nullsight.core.models.links import log_weights
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.explainers.base import Affine
from nullsight.explainers.integrated_gradients import IntegratedGradients
from nullsight.families.networks.explainers.rescale import Rescale, Unpaired

# Nodes for the mean slope of a softmax or the like. Most rows need the first; a saturated softmax needs the last.
_NODES = (8, 32, 128, 512)
# A row is refined until its sum is within this share of the change in its output, and refused at ten times that.
_TOLERANCE = 1e-4
# The rounding of a deep network, in units of the last place of the terms that it sums.
_ROUNDING = 64
# Multipliers so vast that rounding excuses more than this share of the output explain nothing.
_MOST_ROUNDING = 1e-3


@dataclass(frozen=True, eq=False)
class DeepLIFT(Affine):
    """(x − baseline) ⊙ a gradient in which each nonlinear step's slope is replaced by its chord to the baseline's.

    Each row's attributions are checked to sum to f(x) − f(baseline), and a model for which they do not is refused.
    Captum differs where it skips a step: functional activations, GELU, and one of two nonlinear modules that touch.
    """

    baseline: Any = 0.0

    name = "deeplift"
    differentiable = False

    def factors(self, model: Model, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        baseline = as_points(self.baseline, x, model)
        # One baseline row serves all inputs, unless the model folds its rows into another axis.
        for start in [baseline] * (len(baseline) < len(x) and model.batched) + [baseline.expand_as(x)]:
            try:
                multipliers = self._multipliers(model, x.detach(), start.detach(), target, _NODES)
            except Unpaired:
                continue
            return (x - baseline) * multipliers, multipliers
        raise InputError(
            "The model takes another branch on the baseline than on the input, so DeepLIFT cannot pair them."
        )

    @torch.enable_grad()
    def _multipliers(self, model: Model, x: Tensor, baseline: Tensor, target: Tensor, nodes: Sequence[int]) -> Tensor:
        start, end = baseline.clone().requires_grad_(), x.detach().requires_grad_()
        with Rescale() as record:
            # A lone baseline is scored for each row's own target.
            before = self._score(model, start, target).detach()
        with Rescale(record.steps, nodes[0]) as rules:
            after = self._score(model, end, target)
        multipliers = derivative(after, end, graph=False, last=True)
        after = after.detach()
        change, total = after - before, ((x - baseline) * multipliers).flatten(1).sum(1)
        gap, allowed = (total - change).abs(), _TOLERANCE * change.abs()
        if not (gap > allowed).any():
            return multipliers
        terms = ((x.abs() + baseline.abs()) * multipliers.abs()).flatten(1).sum(1) + after.abs() + before.abs()
        rounding = _ROUNDING * torch.finfo(x.dtype).eps * terms
        allowed += rounding.minimum(_MOST_ROUNDING * (1 + after.abs() + before.abs()))
        if rules.approximate and nodes[1:]:
            if (rows := gap > allowed).any():
                again = x[rows], baseline.expand_as(x)[rows], target[rows]
                multipliers = multipliers.index_put((rows,), self._multipliers(model, *again, nodes[1:]))
        elif (gap > 10 * allowed).any():
            row = int((gap - 10 * allowed).argmax())
            raise InputError(
                f"DeepLIFT's attributions must sum to the change in the output from the baseline, {change[row]:.4g} "
                f"for one input, but on this model they sum to {total[row]:.4g}. The model has a step that DeepLIFT "
                "cannot follow, such as TorchScript, a custom or detached gradient, or a choice by index; or "
                "it normalises a constant baseline. Use another baseline, integrated gradients or KernelSHAP."
            )
        return multipliers

    def _score(self, model: Model, x: Tensor, target: Tensor) -> Tensor:
        logits = model.logits(x).expand(len(target), -1)
        if self.output == "logit" or logits.shape[1] == 1 or model.task.link in ("independent", "unknown"):
            return model.task.pick(logits, target, self.output)
        # A probability is the sigmoid of its log-odds, so the rescale rule applies to that.
        logits = log_weights(logits, model.task.link)
        own = logits.gather(1, target[:, None])
        return (own - logits.scatter(1, target[:, None], -torch.inf).logsumexp(1, keepdim=True)).sigmoid()[:, 0]

    def surrogate(self, x: Tensor) -> Explainer:
        return IntegratedGradients(self.baseline, output=self.output).surrogate(x)
