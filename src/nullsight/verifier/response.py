"""How an explainer responds to a model's symmetry: what theory says of it, confirmed on the model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.explainers.base import Response
from nullsight.goals.base import Aim, Plan, Rows
from nullsight.symmetries.kernels import Kernel
from nullsight.symmetries.polytope import Objective, nearest
from nullsight.verifier.case import Case


def confirm_response(case: Case, kernel: Kernel) -> Response:
    """The explainer's stated response if a random move in the kernel bears it out on this model, and else "other".

    A name proves nothing: conductance in a layer in front of the first nonlinearity does move, for one.
    """
    stated = case.explainer.response
    if stated == "other" or kernel.branched or not case.explainer.covers(kernel.complete, case.limits.epsilon == 0):
        return "other"
    case = case[: 1 if case.large else 16]
    # A move far over the budget shows even a slight departure from the theory.
    room = 8 * case.limits.continuous().epsilon.expand(len(case), -1)
    move = nearest(kernel, case.noise(0).sign() * room, -room, room)
    moved = (case.x + move.view_as(case.x)).to(case.x.dtype)
    expected = case.aim.clean
    if stated == "affine":
        expected = expected + Linear.of(case).slope * (moved - case.x).flatten(1)
    error = (case.explain(moved) - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    # Rounding can tip a ReLU at its kink, so a few rows may differ.
    return stated if error.double().quantile(0.75) <= max(2e-3, 8 * torch.finfo(case.x.dtype).eps) else "other"


@dataclass(frozen=True)
class Linear(Rows):
    """Attributions as an affine function of a move δ in the kernel: aim.clean + slope ⊙ δ, for lo ≤ δ ≤ hi."""

    aim: Aim
    slope: Tensor
    lo: Tensor
    hi: Tensor

    @classmethod
    def of(cls, case: Case) -> "Linear":
        """For an explainer that has a linearised form with attributions shaped like the input."""
        explainer = case.explainer.linearised()
        assert explainer is not None
        slope = explainer.multipliers(case.network, case.x, case.target).flatten(1).double()
        aim = Aim(case.aim.clean.double(), case.aim.mark.double())
        return cls(aim, slope, *case.limits.continuous().moves(case.x))

    @staticmethod
    def applies(case: Case) -> bool:
        return case.explainer.linearised() is not None and case.aim.clean.shape[1] == case.x[0].numel()

    def at(self, move: Tensor) -> Tensor:
        return self.aim.clean + self.slope * move

    def ranges(self) -> tuple[Tensor, Tensor]:
        """What each attribution could reach if the kernel did not tie the features together."""
        one, other = self.at(self.lo), self.at(self.hi)
        return torch.minimum(one, other), torch.maximum(one, other)

    def objective(self, plan: Plan) -> Objective:
        """The plan as a function of δ, less a constant."""
        gain, curvature = plan.gain * self.slope, None
        if plan.curvature is not None:
            gain, curvature = gain - plan.curvature * self.aim.clean * self.slope, plan.curvature * self.slope**2
        if plan.slope is None:
            return Objective(gain, curvature)
        kink = (-self.aim.clean / self.slope).nan_to_num(0, 0, 0)
        slope = plan.slope * self.slope.abs()
        # Where the attribution cannot reach zero its magnitude is linear, and the programme stays half the size.
        crossing = (self.lo < kink) & (kink < self.hi) & (slope > 0)
        gain = gain + slope * ((kink >= self.hi).double() - (kink <= self.lo).double()) * ~crossing
        return Objective(gain, curvature, slope * crossing, kink) if crossing.any() else Objective(gain, curvature)
