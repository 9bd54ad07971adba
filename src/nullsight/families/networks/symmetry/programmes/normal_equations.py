"""Solving A·diag(w)·Aᵀ y = r for one matrix A and a batch of weights w: most of an interior-point step's cost."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

# From [problems, rank] right-hand sides to their solutions.
Solver = Callable[[Tensor], Tensor]


def is_sparse(matrix: Tensor) -> bool:
    """Whether each feature is in only a few of the constraints, as under a convolution."""
    return 8 * int((matrix != 0).sum(0).max()) <= len(matrix)


def factoriser(matrix: Tensor) -> Callable[[Tensor], Solver]:
    """A function from weights, [problems, size], to the solver of their systems."""
    rank, size = matrix.shape
    small = rank**2 * size <= 2**22
    if not small and matrix.is_cpu and is_sparse(matrix):
        return partial(_banded, *_band_products(matrix))

    @cache
    def outer() -> Tensor:
        return (matrix[:, None] * matrix).flatten(0, 1).T

    def factorise(weights: Tensor) -> Solver:
        # With the outer products stored, all the systems come from one matrix product. A few do not repay that.
        if small and 2 * len(weights) >= rank:
            return _dense((weights @ outer()).view(len(weights), rank, rank))
        return _dense((matrix * weights[:, None]) @ matrix.T)

    return factorise


def _regularise(diagonal: Tensor) -> None:
    # Each entry is raised by its own rounding, so that constraints whose features are all near a bound are still met.
    diagonal += 1e-14 * diagonal + 1e-24 * diagonal.sum(1, keepdim=True) + 1e-200


def _dense(systems: Tensor) -> Solver:
    _regularise(systems.diagonal(dim1=1, dim2=2))
    factor = torch.linalg.cholesky_ex(systems).L
    return lambda right: torch.cholesky_solve(right[..., None], factor)[..., 0].nan_to_num(0, 0, 0)


def _band_products(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """An order of the rows that makes the systems banded, and the sparse map from weights to their lower bands."""
    order = (matrix != 0).byte().argmax(1).argsort(stable=True)
    columns = matrix[order].T
    rows = columns.abs().topk(int((matrix != 0).sum(0).max())).indices
    values = columns.gather(1, rows)
    products, gaps = values[:, :, None] * values[:, None], rows[:, :, None] - rows[:, None]
    column, lower, upper = ((products != 0) & (gaps >= 0)).nonzero().T
    gap = gaps[column, lower, upper]
    width = int(gap.max()) + 1
    places, shape = torch.stack([rows[column, upper] * width + gap, column]), (len(matrix) * width, len(columns))
    return order, torch.sparse_coo_tensor(
        places, products[column, lower, upper], shape, check_invariants=True
    ).coalesce()


def _banded(order: Tensor, products: Tensor, weights: Tensor) -> Solver:
    from scipy.linalg.lapack import dpbtrf, dpbtrs

    bands = torch.sparse.mm(products, weights.T.contiguous()).T.contiguous().view(len(weights), len(order), -1)
    _regularise(bands[..., 0])
    factors = [dpbtrf(band.T, lower=1, overwrite_ab=1)[0] for band in bands.numpy()]

    def solve(right: Tensor) -> Tensor:
        solutions = [
            dpbtrs(factor, row, lower=1)[0] for factor, row in zip(factors, right[:, order].numpy(), strict=True)
        ]
        return torch.empty_like(right).index_copy_(1, order, torch.from_numpy(np.stack(solutions))).nan_to_num(0, 0, 0)

    return solve
