"""`ns.certify`: ranges that no forger within the threat can leave."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nullsight.errors import InputError
from nullsight.goals.base import strongest, weakest
from nullsight.goals.distance import Distance
from nullsight.models.guard import guarded
from nullsight.proofs.chains import read_chain
from nullsight.proofs.ranges import Prover, largest_budget
from nullsight.symmetries.discovery import discover
from nullsight.threats.threat import Threat
from nullsight.verifier.case import check_scope, open_scenario, whole_case
from nullsight.verifier.response import confirm_response
from nullsight.verifier.verdicts import is_random


@dataclass(frozen=True, eq=False)
class Certificate:
    """`lower` and `upper` bound each attribution over the whole scope, and are shaped like `attributions`.

    `vacuous` is true in the symmetry scope of a model without a kernel. Nothing can move there, which says nothing
    about the explanation's safety, so `top_k` is then false.
    """

    lower: Tensor
    upper: Tensor
    attributions: Tensor
    scope: str
    reason: str
    vacuous: bool
    _prover: Prover = field(repr=False)

    def top_k(self, k: int = 1) -> Tensor:
        """For each input, whether it is proved that the k features of greatest magnitude stay the top k."""
        return self._top_k(k, 1.0)

    def radius(self, k: int = 1) -> Tensor:
        """For each input, the largest multiple of the threat's epsilon, up to 16, for which `top_k` is proved."""
        case = self._prover.case
        return largest_budget(lambda budget: self._top_k(k, budget), len(case), case.x.device, steps=10)

    def _top_k(self, k: int, budget: Tensor | float) -> Tensor:
        case, clean = self._prover.case, self._prover.case.state.clean
        if not 0 < k < clean.shape[1]:
            raise InputError(f"k is {k}; expected a number from 1 to {clean.shape[1] - 1}.")
        rows = torch.arange(len(case), device=clean.device)
        inside = torch.zeros_like(clean, dtype=torch.bool).scatter(1, clean.abs().topk(k).indices, True)

        def contested(lower: Tensor, upper: Tensor) -> Tensor:
            least, most = weakest(lower, upper).abs(), strongest(lower, upper).abs()
            floor = least.masked_fill(~inside, torch.inf).amin(1, keepdim=True)
            return torch.where(inside, least <= most.masked_fill(inside, -1).amax(1, keepdim=True), most >= floor)

        with guarded(case.network.module):
            open_ = contested(*self._prover.ranges(rows, budget))
            # Tightening a few features can settle the question; where dozens are in doubt, it will not.
            hopeful = open_ & (open_.sum(1, keepdim=True) <= (16 if case.large else 128))
            if hopeful.any():
                open_ = contested(*self._prover.ranges(rows, budget, tight=hopeful))
        return ~open_.any(1) & (not self.vacuous)


def certify(
    model: Any,
    x: Any,
    explainer: Any,
    threat: Threat | None = None,
    *,
    scope: str = "symmetry",
    target: Any = None,
    reference: Any = None,
) -> Certificate:
    """Bound every attribution of `x`, for the predicted class unless `target` says otherwise.

    In the symmetry scope this needs an invariant or affine explainer. In the scope `any` it needs a ReLU or leaky ReLU
    MLP, and the gradient, input × gradient, integrated gradients or SmoothGrad of a logit.
    """
    check_scope(scope)
    with open_scenario(model, x, threat, reference) as scenario:
        case = whole_case(scenario, explainer, Distance(), target, 0)
        if is_random(case):
            raise InputError("The model gives different outputs for the same input, so nothing can be proved of it.")
        vacuous = False
        if scope == "any":
            prover = Prover(case, None, "other", read_chain(case.network, case.x))
        else:
            kernel, _ = discover(case.network, case.x)
            vacuous = not kernel.dim_without(case.limits.epsilon == 0)
            prover = Prover(case, kernel, "invariant" if vacuous else confirm_response(case, kernel), None)
        if not prover.method:
            raise InputError(f"No certificate exists for {case.explainer.name} on this model. {_NEEDS[scope]}")
        lower, upper = prover.ranges(torch.arange(len(case), device=case.x.device), tight=not case.large)
    reason = (
        "the model has no kernel over the features that may move, so this scope is empty" if vacuous else prover.method
    )
    shape = case.shape if scenario.lone_graph else (len(case), *case.shape)
    # Storing the bounds in the attributions' dtype must not round them inwards.
    lower, upper = (
        end.to(case.state.clean).nextafter(case.state.clean.new_tensor(way))
        for end, way in ((lower, -torch.inf), (upper, torch.inf))
    )
    return Certificate(
        lower.reshape(shape), upper.reshape(shape), case.state.clean.reshape(shape), scope, reason, vacuous, prover
    )


_NEEDS = {
    "symmetry": "The symmetry scope needs an invariant or affine explainer, and a model without data-dependent "
    "branches. ns.harden makes any explainer invariant.",
    "any": "The scope 'any' needs a plain ReLU or leaky ReLU MLP, and the gradient, input × gradient, integrated "
    "gradients or SmoothGrad of a logit. ns.attack works on the rest.",
}
