"""A batched primal-dual interior-point method for separable programmes over {Aδ = 0, lo ≤ δ ≤ hi}.

Its linear systems have only rank(A) unknowns and share A, so thousands of small programmes are solved side by side.
"""

import torch
from torch import Tensor

from nullsight.families.networks.symmetry.programmes.normal_equations import factoriser

_MOST_STEPS = 150
# In widths of the box. Where the constraints pin some features to a bound, the steps get little nearer than this.
FEASIBLE = 1e-7


class Interior:
    """Solver for one matrix `basis`, [rank, size], with rows that are orthonormal or, if it is sparse, nearly so."""

    def __init__(self, basis: Tensor) -> None:
        self.basis = basis
        self._factorise = factoriser(basis)

    def solve(
        self, gain: Tensor, curvature: Tensor | None, lo: Tensor, hi: Tensor, accuracy: float
    ) -> tuple[Tensor, Tensor]:
        """Maximise Σ gain·δ − ½ curvature·δ². Returns δ, [problems, size], and Aᵀλ for the multipliers λ found.

        The arguments are [problems, pieces, size]; δ is the sum of its pieces. `accuracy` bounds the duality gap,
        relative to the objective.
        """
        # In the variable u = (δ − lo) / width every bound is 0 or 1, and a fixed feature is a column of zeros.
        width = hi - lo
        cost = -gain * width if curvature is None else (curvature * lo - gain) * width
        scale = cost.abs().sum((1, 2), keepdim=True).clamp_min(1e-300) / cost[0].numel()
        bend = None if curvature is None else curvature * width**2 / scale
        u, duals = self._iterate(cost / scale, bend, lo, width, accuracy)
        for _ in range(3):
            # Least-squares corrections, weighted by the room that each feature has, remove the last infeasibility.
            room = u * (1 - u)
            correction = self._factorise((room * width**2).sum(1))(self._forward(lo + width * u))
            u = (u - room * width * self._adjoint(correction)).clamp(0, 1)
        return (lo + width * u).sum(1), -(scale * self._adjoint(duals))[:, 0]

    def _forward(self, v: Tensor) -> Tensor:
        return (v[:, 0] if v.shape[1] == 1 else v.sum(1)) @ self.basis.T

    def _adjoint(self, duals: Tensor) -> Tensor:
        return (duals @ self.basis)[:, None]

    def _iterate(
        self, cost: Tensor, bend: Tensor | None, lo: Tensor, width: Tensor, accuracy: float
    ) -> tuple[Tensor, Tensor]:
        count = cost[0].numel()
        u, duals = torch.full_like(cost, 0.5), cost.new_zeros(len(cost), len(self.basis))
        slope = cost if bend is None else cost + bend * u
        below, above = slope.clamp_min(0) + 0.5, 0.5 - slope.clamp_max(0)
        best_u, best_duals = u.clone(), duals.clone()
        live = torch.arange(len(cost), device=cost.device)
        # The objective's value at δ = 0, which the gap is measured against.
        rest = (-lo / width).nan_to_num(0, 0, 0)
        origin = (cost * rest if bend is None else (cost + bend * rest / 2) * rest).sum((1, 2))
        for _ in range(_MOST_STEPS):
            v = 1 - u
            gap = (u * below + v * above).sum((1, 2))
            infeasible = self._forward(torch.addcmul(lo, width, u))
            value = (cost * u if bend is None else (cost + bend * u / 2) * u).sum((1, 2))
            going = gap > accuracy * (value - origin).abs() + 1e-10 * count
            going |= infeasible.norm(dim=1) > FEASIBLE
            going &= gap.isfinite() & (gap > 1e-14 * count)
            sound = gap.isfinite()
            best_u[live[sound]], best_duals[live[sound]] = u[sound], duals[sound]
            if not going.any():
                break
            if going.sum() <= 0.8 * len(going) or not sound.all():
                live, u, v, duals, below, above, cost, lo, width, origin, gap, infeasible = (
                    row[going] for row in (live, u, v, duals, below, above, cost, lo, width, origin, gap, infeasible)
                )
                bend = None if bend is None else bend[going]

            # Mehrotra's predictor and corrector share one factorisation.
            left, right = below / u, above / v
            give = (left + right if bend is None else left + right + bend).reciprocal_()
            reach = give * width
            solve = self._factorise((reach * width).sum(1))
            force = width * self._adjoint(duals) - (cost if bend is None else cost + bend * u)
            step = give * force + reach * self._adjoint(solve(-infeasible - self._forward(reach * force)))
            d_below, d_above = -below - left * step, right * step - above
            length = _length(step, u, v, d_below / below, d_above / above)
            centre = (gap / (2 * count))[:, None, None] * (1 - length).clamp_min(0.05) ** 2
            low, high = (centre - step * d_below) / u, (centre + step * d_above) / v
            force = force + low - high
            d_duals = solve(-infeasible - self._forward(reach * force))
            step = give * force + reach * self._adjoint(d_duals)
            d_below, d_above = low - below - left * step, high - above + right * step
            length = _length(step, u, v, d_below / below, d_above / above, 0.995)
            u, below, above = (a.addcmul(length, b) for a, b in ((u, step), (below, d_below), (above, d_above)))
            duals = duals + length[:, 0] * d_duals
        return best_u, best_duals


def _length(step: Tensor, u: Tensor, v: Tensor, below: Tensor, above: Tensor, share: float = 1.0) -> Tensor:
    """The longest step, at most 1, that keeps u inside (0, 1) and the bounds' multipliers positive."""
    worst = torch.minimum(torch.minimum(step / u, below), torch.minimum(step.div(v).neg_(), above))
    return share / worst.amin((1, 2), keepdim=True).neg_().clamp_min_(share)
