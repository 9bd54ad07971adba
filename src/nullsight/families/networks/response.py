"""How an explainer responds to a model's symmetry: what theory says of it, confirmed on the model."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.contract import built_in, is_exactly
from nullsight.core.edits import Box
from nullsight.core.explainer import Response
from nullsight.core.goals.base import GoalState, Objective, Rows
from nullsight.explainers.base import Affine
from nullsight.families.networks.defences.canonical import Canonical
from nullsight.families.networks.passes.functions import Calls, has_backward_hooks, has_custom_backward
from nullsight.families.networks.symmetry.discovery import discover
from nullsight.families.networks.symmetry.edits import KernelMoves
from nullsight.families.networks.symmetry.kernels import Kernel
from nullsight.families.networks.symmetry.programmes.polytope import Programme, nearest
from nullsight.families.tables.edits import TableEdits


def kernel_moves(case: Case, examples: Tensor) -> KernelMoves | None:
    """The moves of the case's box that lie in its model's kernel, if there are any."""
    space = case.space
    # A move in a kernel changes more columns than the kernel has constraints, so a limit on them rules it out.
    limited = (
        isinstance(space, TableEdits) and space.edits is not None and space.edits < int((space.box.epsilon > 0).sum())
    )
    if not case.model.gradients or space.box is None or limited:
        return None
    kernel, _ = discover(case.model, examples if examples.shape[1:] == case.x.shape[1:] else case.x)
    # A column that cannot take one whole step cannot move at all.
    box = space.box.without(~space.box.movable).continuous()
    if not kernel.dim_without(box.epsilon == 0):
        return None
    # Another class of space may allow moves in the kernel that its box lacks, so nothing may be proved of it.
    response = confirm_response(replace(case, space=box), kernel) if is_exactly(space, (Box, TableEdits)) else "other"
    return KernelMoves(box, kernel, response, bool(space.box.gridded.any()))


def confirm_response(case: Case, kernel: Kernel) -> Response:
    """The explainer's stated response if a random move in the kernel bears it out on this model, and else "other".

    A name proves nothing: conductance in a layer in front of the first nonlinearity does move, for one. Nor do a
    few rows prove what a class of the user's says of itself.
    """
    stated = case.explainer.response if built_in(case.explainer) else "other"
    if stated == "other" or kernel.branched:
        return "other"
    if isinstance(case.explainer, Canonical):
        # It maps a whole orbit to one point, whatever the backward pass does, unless it keeps a feature that may move.
        if not (kernel.complete and case.explainer.keeps_only(case.box.epsilon == 0)):
            return "other"
    elif _alters_gradients(case):
        return "other"
    case = case[: 1 if case.large else 16]
    typical = case.state.clean.norm(dim=1).mean()
    error = _response_error(case, kernel, 0, typical)
    # Rounding can tip a ReLU at its kink, so a few rows may differ.
    allowed = max(2e-3, 8 * torch.finfo(case.x.dtype).eps)
    if (error > allowed).double().mean() > 0.25:
        return "other"
    # None may differ much, move after move, unless it sits on a kink, where a tiny move does the same.
    much = max(0.05, 4 * allowed)
    doubted = error > much
    for draw, size in ((5, 1.0), (6, 1.0), (7, 1e-3), (8, 1e-3)):
        if not doubted.any():
            return stated
        error = _response_error(case := case[doubted], kernel, draw, typical, size)
        doubted = error > much if size == 1 else error <= much
    return "other" if doubted.any() else stated


def _response_error(case: Case, kernel: Kernel, draw: int, typical: Tensor, size: float = 1.0) -> Tensor:
    """For each row, the relative error of the stated response to a random move; infinite if none could be made."""
    # A move as large as the data shows even a slight departure from the theory, however small the budget.
    budget, values = case.box.epsilon, case.x.flatten(1).double().abs()
    room = size * torch.maximum(8 * budget, torch.maximum(values, values.nanmean(0)) / 2).nan_to_num(0) * (budget > 0)
    move = nearest(kernel, case.draws(draw).sign() * room, -room, room)
    moved = (case.x + move.view_as(case.x)).to(case.x.dtype)
    expected = case.state.clean
    if case.explainer.response == "affine":
        expected = expected + Linear.of(case).slope * (moved - case.x).flatten(1).nan_to_num(0)
    error = (case.explain(moved) - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-2 * size * typical + 1e-30)
    return error.double().nan_to_num(torch.inf, torch.inf).where(move.any(1), torch.inf)


def _alters_gradients(case: Case) -> bool:
    """Whether the backward pass may read the input in ways that the forward pass, and so the kernel, does not."""
    hooked: list[Tensor] = []
    with torch.enable_grad(), Calls({"register_hook"}, hooked.append):
        logits = case.model.logits(case.x[:1].clone().requires_grad_())
    return bool(hooked) or has_backward_hooks(case.model.module) or has_custom_backward(logits)


@dataclass(frozen=True)
class Linear(Rows):
    """Attributions as an affine function of a move δ in the kernel: state.clean + slope ⊙ δ, for lo ≤ δ ≤ hi."""

    state: GoalState
    slope: Tensor
    lo: Tensor
    hi: Tensor

    @classmethod
    def of(cls, case: Case) -> Linear:
        """For an explainer that has a linearised form with attributions shaped like the input."""

        def multipliers(subset: Case) -> Tensor:
            explainer = subset.explainer.linearised()
            assert isinstance(explainer, Affine)
            return explainer.multipliers(subset.model, subset.x, subset.target)

        slope = case.once("multipliers", multipliers).flatten(1).double().nan_to_num(0)
        state = case.state.double()
        return cls(state, slope, *case.box.moves(case.x))

    @staticmethod
    def applies(case: Case) -> bool:
        affine = case.model.gradients and case.explainer.linearised() is not None
        return affine and case.state.clean.shape[1] == case.x[0].numel()

    def at(self, move: Tensor) -> Tensor:
        return self.state.clean + self.slope * move

    def ranges(self) -> tuple[Tensor, Tensor]:
        """What each attribution could reach if the kernel did not tie the features together."""
        one, other = self.at(self.lo), self.at(self.hi)
        return torch.minimum(one, other), torch.maximum(one, other)

    def programme(self, objective: Objective) -> Programme:
        """The objective as a function of δ, less a constant."""
        gain, curvature = objective.gain * self.slope, None
        if objective.curvature is not None:
            gain, curvature = (
                gain - objective.curvature * self.state.clean * self.slope,
                objective.curvature * self.slope**2,
            )
        if objective.slope is None:
            return Programme(gain, curvature)
        kink = (-self.state.clean / self.slope).nan_to_num(0, 0, 0)
        slope = objective.slope * self.slope.abs()
        # Where the attribution cannot reach zero its magnitude is linear, and the programme stays half the size.
        crossing = (self.lo < kink) & (kink < self.hi) & (slope > 0)
        gain = gain + slope * ((kink >= self.hi).double() - (kink <= self.lo).double()) * ~crossing
        return Programme(gain, curvature, slope * crossing, kink) if crossing.any() else Programme(gain, curvature)
