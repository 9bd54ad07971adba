"""The moves in a box that lie in a network's kernel, and so leave its every activation as it is."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.edits import Box, Narrowed
from nullsight.core.explainer import Response
from nullsight.families.networks.symmetry.kernels import Kernel
from nullsight.families.networks.symmetry.programmes.polytope import nearest


@dataclass(frozen=True, eq=False)
class KernelMoves(Narrowed):
    """`inner` has no grid, since rounding leaves the kernel. `response` is that of the explainer under attack.

    `stepped` says whether the threat had a grid.
    """

    inner: Box
    kernel: Kernel
    response: Response = "other"
    stepped: bool = False

    @property
    def box(self) -> Box:
        return self.inner

    def describe(self) -> list[str]:
        kernel, moving = self.kernel, self.inner.epsilon > 0
        about = "" if kernel.complete and kernel.counted and moving.all() else "about "
        dim, free = kernel.dim_without(~moving), int(moving.sum())
        notes = [f"The model cannot see {about}{dim:,} of the {free:,} directions in which an input may be edited."]
        if self.stepped:
            notes.append(
                "Edits that the model cannot see are continuous: rounding them to whole steps would make them visible. "
                "Forgeries that stay on the grid are counted under any edit."
            )
        return notes

    def contains(self, x: Tensor, changed: Tensor) -> Tensor:
        """The move may leave the kernel by the rounding of storing it."""
        after = changed.flatten(1).double().nan_to_num(0)
        move = after - x.flatten(1).double().nan_to_num(0)
        stored = (after * (move != 0)).norm(dim=1) + after.norm(dim=1)
        rounding = torch.finfo(x.dtype).eps * stored + 1e-6 * move.norm(dim=1)
        return self.inner.contains(x, changed) & (self.kernel.leak(move) <= rounding)

    def project(self, x: Tensor, wish: Tensor, only: Tensor | None = None) -> Tensor:
        lo, hi = (end if only is None else end * only for end in self.inner.moves(x))
        move = (wish.flatten(1).double() - x.flatten(1).double()).nan_to_num(0)
        return self.moved(x, nearest(self.kernel, move, lo, hi))

    def moved(self, x: Tensor, move: Tensor) -> Tensor:
        """x + move in x's dtype, with rounding kept inside the box."""
        return (x.flatten(1).double() + move).to(x.dtype).clamp(*self.inner.ends(x)).view_as(x)
