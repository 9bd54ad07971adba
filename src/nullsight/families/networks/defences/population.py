"""A Gaussian model of the reference data, and the affine maps that defences build from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nullsight.core.inputs import thinned
from nullsight.errors import InputError
from nullsight.families.networks.symmetry.kernels import row_space

_MOST_ROWS = 20_000


@dataclass(frozen=True)
class Population:
    """In standard units, the covariance is axesᵀ·diag(variances)·axes + floor·I. It is never formed."""

    mean: Tensor
    scale: Tensor
    axes: Tensor
    variances: Tensor
    floor: float

    @classmethod
    def fit(cls, rows: Tensor) -> Population:
        """`rows` is [rows, features]. Shrinkage (Chen et al.'s OAS) copes with fewer rows than features."""
        if len(rows) < 2:
            raise InputError(f"The reference data has {len(rows)} row; expected several, to learn how features vary.")
        rows = thinned(rows, _MOST_ROWS).double()
        count, size = rows.shape
        mean, spread = rows.mean(0), rows.std(0).where(rows.amax(0) > rows.amin(0), 0)
        # A constant feature gets a small scale: it should stay put, but the covariance must be invertible.
        scale = spread.where(
            spread > 0, 0.1 * spread[spread > 0].sort().values[int((spread > 0).sum()) // 10] if spread.any() else 1
        )
        standard = (rows - mean) / scale
        _, values, axes = torch.linalg.svd(
            torch.linalg.qr(standard, mode="r").R if count > size else standard, full_matrices=False
        )
        variances = values.square() / (count - 1)
        level, power = float(variances.sum()) / size or 1.0, float(variances.square().sum()) / size**2
        shrinkage = min(1.0, (power + level**2) / max((count + 1) * (power - level**2 / size), 1e-300))
        return cls(mean, scale, axes, (1 - shrinkage) * variances, max(shrinkage * level, 1e-6))

    def repeated(self, count: int) -> Population:
        """The population of `count` independent draws, side by side."""
        axes = torch.block_diag(*[self.axes] * count)
        return Population(
            self.mean.repeat(count), self.scale.repeat(count), axes, self.variances.repeat(count), self.floor
        )

    def mahalanobis(self, difference: Tensor) -> Tensor:
        """The squared size of each row of `difference`, [..., features]."""
        standard = difference / self.scale
        along = standard @ self.axes.T
        across = (standard - along @ self.axes).square().sum(-1)
        return (along.square() / (self.variances + self.floor)).sum(-1) + across / self.floor

    def given(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A and B such that mean + (x − mean)·Aᵀ·B is the likeliest point that `rows` cannot tell from x."""
        basis = torch.linalg.qr((row_space(rows, 1e-13) * self.scale).T).Q.T
        spread = (basis @ self.axes.T * self.variances) @ self.axes + self.floor * basis
        return basis / self.scale, torch.linalg.solve(spread @ basis.T, spread) * self.scale
