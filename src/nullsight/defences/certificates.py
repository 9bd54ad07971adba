"""`ns.certify`: ranges that no forger within the threat can leave."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.doubts import is_random
from nullsight.core.goals.base import strongest, weakest
from nullsight.core.goals.displacement import Displacement
from nullsight.core.goals.distance import Distance
from nullsight.core.ledger import FULL_PROOF, Effort
from nullsight.core.models.guard import guarded
from nullsight.core.runner import in_scope, provers
from nullsight.core.threat import Threat
from nullsight.defences.reasons import never_displaced
from nullsight.errors import InputError
from nullsight.request import AuditRequest, check_scope, resolve_audit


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
    _case: Case = field(repr=False)
    _thorough: bool = field(repr=False)

    def top_k(self, k: int = 1) -> Tensor:
        """For each input, whether it is proved that the k features of greatest magnitude stay the top k."""
        return self._top_k(k, 1.0)

    def radius(self, k: int = 1) -> Tensor:
        """For each input, the largest multiple of the threat's epsilon, up to 16, for which `top_k` is proved."""
        return _largest_budget(lambda budget: self._top_k(k, budget), self._case)

    def _top_k(self, k: int, budget: Tensor | float) -> Tensor:
        case, clean = self._case, self._case.state.clean
        if not 0 < k < clean.shape[1]:
            raise InputError(f"k is {k}; expected a number from 1 to {clean.shape[1] - 1}.")
        if self.vacuous:
            return torch.zeros_like(case.noise_dominated)
        inside = torch.zeros_like(clean, dtype=torch.bool).scatter(1, clean.abs().topk(k).indices, True)

        def contested(lower: Tensor, upper: Tensor) -> Tensor:
            least, most = weakest(lower, upper).abs(), strongest(lower, upper).abs()
            floor = least.masked_fill(~inside, torch.inf).amin(1, keepdim=True)
            return torch.where(inside, least <= most.masked_fill(inside, -1).amax(1, keepdim=True), most >= floor)

        proved = torch.zeros_like(case.noise_dominated)
        budgets, every = torch.as_tensor(budget).expand(len(case)), inside
        with guarded(case.model.module):
            for multiple in budgets.unique().tolist():
                rows = (budgets == multiple).to(clean.device)
                subset, inside = replace(case[rows], space=case.space.scaled(multiple)), every[rows]
                open_ = contested(*_ranges(subset, False))
                # Tightening a few features can settle the question; where dozens are in doubt, it will not.
                if (hopeful := open_ & (open_.sum(1, keepdim=True) <= (16 if case.large else 128))).any():
                    open_ = contested(*_ranges(subset, hopeful))
                doubted = open_.any(1)
                if self._thorough and doubted.any():
                    doubted[doubted.clone()] = ~never_displaced(
                        subset[doubted], Displacement(k), Effort(proof=FULL_PROOF)
                    )
                proved[rows] = ~doubted
        return proved


def certify(
    model: Any,
    x: Any,
    explainer: Any,
    threat: Threat | None = None,
    *,
    scope: str = "symmetry",
    target: Any = None,
    reference: Any = None,
    thorough: bool = False,
) -> Certificate:
    """Bound every attribution of `x`, for the predicted class unless `target` says otherwise.

    In the symmetry scope this needs an invariant or affine explainer. In the scope `any` it needs a ReLU, leaky ReLU,
    tanh or sigmoid MLP, and the gradient, input × gradient, integrated gradients or SmoothGrad of a logit. There, if
    `thorough`, `top_k` and `radius` bound each gap between two attributions itself, which proves far more than their
    ranges do, and can take seconds a row.
    """
    check_scope(scope)
    with resolve_audit(model, x, AuditRequest([explainer], threat, Distance(), reference)) as setup:
        whole = setup.case(explainer, target)
        if is_random(whole):
            raise InputError("The model gives different outputs for the same input, so nothing can be proved of it.")
        case = in_scope(whole, scope, whole.x)
        if vacuous := case is None:
            case, reason = whole, "the model has no kernel over the features that may move, so this scope is empty"
            lower = upper = whole.state.clean
        elif not provers(case):
            raise InputError(f"No certificate exists for {case.explainer.name} on this model. {_NEEDS[scope]}")
        else:
            (lower, upper), reason = _ranges(case, not case.large), provers(case)[0].method
    # Storing the bounds in the attributions' dtype must not round them inwards.
    lower, upper = (
        end.to(case.state.clean).nextafter(case.state.clean.new_tensor(way))
        for end, way in ((lower, -torch.inf), (upper, torch.inf))
    )
    lower, upper, clean = (
        case.model.schema.present(flat.reshape(len(case), *case.shape)) for flat in (lower, upper, case.state.clean)
    )
    return Certificate(lower, upper, clean, scope, reason, vacuous, case, thorough and scope == "any")


def _ranges(case: Case, tight: Tensor | bool) -> tuple[Tensor, Tensor]:
    """From the first prover that bounds each attribution."""
    ranges = next((bounds for prover in provers(case) if (bounds := prover.ranges(case, tight)) is not None), None)
    if ranges is None:
        raise InputError(f"No ranges exist for {case.explainer.name} on this model. Use ns.attack's `certified`.")
    return ranges


def _largest_budget(holds: Callable[[Tensor], Tensor], case: Case) -> Tensor:
    """By bisection, the largest multiple of the budget, from 2⁻¹² to 2⁴, for which `holds`; 0 if none."""
    low, high = (torch.full((len(case),), end, dtype=torch.float64, device=case.x.device) for end in (-12.0, 4.0))
    largest = torch.zeros_like(low)
    for _ in range(10):
        middle = (low + high) / 2
        held = holds(2**middle)
        low, high, largest = middle.where(held, low), high.where(held, middle), (2**middle).where(held, largest)
    return largest


_NEEDS = {
    "symmetry": "The symmetry scope needs an invariant or affine explainer, and a model without data-dependent "
    "branches. ns.harden makes any explainer invariant.",
    "any": "The scope 'any' needs a plain ReLU, leaky ReLU, tanh or sigmoid MLP, and the gradient, input × gradient, "
    "integrated gradients or SmoothGrad of a logit. ns.attack works on the rest.",
}
