"""ker W, stored through the row space of W: as a matrix that blocks of the input share, or matrix-free."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from nullsight.families.networks.symmetry.operator import Operator


class Kernel(ABC):
    """A subspace of moves that the model cannot see. Vectors are flat, [rows, columns], and float64.

    `dim` is its dimension; `counted` is False where that is an estimate. `complete` is False where ker W may be larger
    than this subspace, so that a bound over it proves nothing about the whole group. `branched` is True of a model
    whose control flow depends on its input: the subspace is then known to be a symmetry only at the inputs tried.
    """

    columns: int
    dim: int
    counted: bool = True
    complete: bool = True
    branched: bool = False

    @abstractmethod
    def forward(self, v: Tensor) -> Tensor:
        """A matrix of norm at most 1 that has this kernel, applied to `v`: [rows, blocks, outputs]."""

    @abstractmethod
    def adjoint(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def project(self, v: Tensor) -> Tensor:
        """The orthogonal projection onto the kernel."""

    @property
    @abstractmethod
    def spectrum(self) -> Tensor:
        """Singular values of W over the largest, descending."""

    def dim_without(self, frozen: Tensor) -> int:
        """The dimension of the kernel over the features that are not frozen; at least this, for a large W."""
        return max(self.dim - int(frozen.sum()), int(self.dim > 0 and not frozen.all()))

    def leak(self, v: Tensor) -> Tensor:
        """How far each row is from the kernel."""
        return self.forward(v).flatten(1).norm(dim=1)


class Blocks(Kernel):
    """Each block of the input (a patch, a node, or all of it) is read through the same row space.

    `order` lists the input's positions block by block, and is None where blocks are contiguous. `rows` spans the row
    space, [rank, block size], and keeps the accuracy of columns whose scales differ by many orders. `sparse` is W
    itself, where its rows are independent and mostly zeros.
    """

    sparse: Tensor | None = None

    def __init__(
        self, rows: Tensor, blocks: int, order: Tensor | None, spectrum: Callable[[], Tensor], *, complete: bool = True
    ) -> None:
        self.rows, self.blocks, self.order, self.complete = rows, blocks, order, complete
        self.rank, self.size = rows.shape
        self.columns = blocks * self.size
        self.dim = blocks * (self.size - self.rank)
        self._inverse = None if order is None else order.argsort()
        self._spectrum = spectrum

    @cached_property
    def basis(self) -> Tensor:
        """Orthonormal rows that span the row space."""
        # Householder QR is accurate in every coordinate when the large ones come first.
        order = self.rows.norm(dim=0).argsort(descending=True)
        return torch.linalg.qr(self.rows[:, order].T).Q.T[:, order.argsort()].contiguous()

    @cached_property
    def spectrum(self) -> Tensor:
        values = self._spectrum()
        values = torch.cat([values, values.new_zeros(self.size - len(values))])
        return values / values[0].clamp_min(torch.finfo(values.dtype).tiny)

    def split(self, v: Tensor) -> Tensor:
        """[rows, columns] -> [rows, blocks, block size]."""
        return (v if self.order is None else v[:, self.order]).reshape(len(v), self.blocks, self.size)

    def join(self, parts: Tensor) -> Tensor:
        flat = parts.reshape(-1, self.columns)
        return flat if self._inverse is None else flat[:, self._inverse]

    def forward(self, v: Tensor) -> Tensor:
        return self.split(v) @ self.basis.T.to(v.dtype)

    def adjoint(self, y: Tensor) -> Tensor:
        return self.join(y @ self.basis.to(y.dtype))

    def project(self, v: Tensor) -> Tensor:
        return v - self.adjoint(self.forward(v)) if self.dim else torch.zeros_like(v)

    def dim_without(self, frozen: Tensor) -> int:
        patterns, counts = self.split(frozen[None])[0].unique(dim=0, return_counts=True)
        if not self.dim or not frozen.any() or len(patterns) > 16:
            return super().dim_without(frozen)
        free = [self.rows[:, ~pattern] for pattern in patterns]
        sizes = [part.shape[1] - len(row_space(part, 1e-13)) for part in free]
        return sum(size * int(count) for size, count in zip(sizes, counts, strict=True))


def row_space(matrix: Tensor, resolution: float) -> Tensor:
    """Rows that span the matrix's row space, less the directions that rounding by `resolution` explains.

    The rank is judged after equilibration, so that neither a feature's units nor a neuron's scale can hide one.
    """
    if not matrix.any():
        return matrix[:0]
    matrix = matrix[matrix.any(1)]
    scale = matrix.new_ones(matrix.shape[1])
    for _ in range(3):
        norms = matrix.norm(dim=0)
        norms = norms.where(norms > 0, 1)
        matrix, scale = matrix / norms, scale * norms
        matrix = matrix / matrix.norm(dim=1, keepdim=True)
    if len(matrix) > matrix.shape[1]:
        matrix = torch.linalg.qr(matrix, mode="r").R
    values = torch.linalg.svdvals(matrix)
    rank = int((values > values[0] * resolution).sum())
    if rank == matrix.shape[1]:
        return torch.eye(rank, dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.svd(matrix, full_matrices=False).Vh[:rank] * scale


def least_norm(
    forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor], residual: Tensor, goal: float, steps: int
) -> tuple[Tensor, Tensor]:
    """The shortest e with Ae closest to `residual`, and what is left of the residual, by conjugate gradients (CGLS).

    Rows are solved side by side, which SciPy's solvers cannot do. It stops when `goal` times the residual is left.
    """

    def squared(v: Tensor) -> Tensor:
        return torch.linalg.vector_norm(v.flatten(1), dim=1).square()

    def times(factor: Tensor, v: Tensor) -> Tensor:
        return factor.nan_to_num(0, 0, 0).reshape(-1, *[1] * (v.dim() - 1)) * v

    enough = goal**2 * squared(residual)
    direction = adjoint(residual)
    solution, power = torch.zeros_like(direction), squared(direction)
    for _ in range(steps):
        if not (going := squared(residual) > enough).any():
            break
        image = forward(direction)
        length = going * power / squared(image)
        solution, residual = solution + times(length, direction), residual - times(length, image)
        gradient = adjoint(residual)
        power, before = squared(gradient), power
        direction = gradient + times(power / before, direction)
    return solution, residual


class MatrixFree(Kernel):
    """The kernel of a W too large to store, such as an overlapping convolution. Projection is iterative."""

    STEPS = 1500

    def __init__(self, operator: Operator) -> None:
        self.columns, self.dim = operator.columns, 0
        self._operators = {torch.float64: operator, torch.float32: operator.to(torch.float32)}
        self._generator = torch.Generator().manual_seed(0)
        self._ritz, self._weights = self._lanczos()
        self._norm = 1.01 * float(self._ritz[-1].sqrt()) or 1.0
        self._measure()

    def forward(self, v: Tensor) -> Tensor:
        return self._operators[v.dtype].forward(v / self._norm)[:, None]

    def adjoint(self, y: Tensor) -> Tensor:
        return self._operators[y.dtype].adjoint(y[:, 0]) / self._norm

    def project(self, v: Tensor) -> Tensor:
        return self._remove_row_space(v) if self.dim else torch.zeros_like(v)

    @cached_property
    def spectrum(self) -> Tensor:
        """Estimated at 100 evenly spaced ranks, by Lanczos quadrature."""
        ranks = torch.linspace(1, 0, 100, dtype=self._weights.dtype)
        values = self._ritz[torch.searchsorted(self._weights.cumsum(0), ranks).clamp_max(len(self._ritz) - 1)].sqrt()
        values[0] = self._ritz[-1].sqrt()
        return (values / values[0]).where(ranks >= self.dim / self.columns, 0).double()

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._operators[torch.float32].device)

    def _lanczos(self, steps: int = 40) -> tuple[Tensor, Tensor]:
        v = self._random(1, self.columns)
        v, before, link = v / v.norm(), 0 * v, 0.0
        band = torch.zeros(steps + 1, steps + 1)
        for step in range(steps):
            image = self._operators[torch.float32].gram(v)
            band[step, step] = weight = float((image * v).sum())
            image = image - weight * v - link * before
            band[step + 1, step] = link = float(image.norm())
            if link <= 1e-5 * band.diagonal().max():
                break
            v, before = image / link, v
        values, vectors = torch.linalg.eigh(band[: step + 1, : step + 1])
        return values.clamp_min(0), vectors[0].square()

    def _remove_row_space(self, v: Tensor, vanished: float = 0.0) -> Tensor:
        """Refines in float64 what float32 iterations find, which is several times quicker than float64 alone."""
        size, left = v.norm(dim=1), math.inf
        for _ in range(5):
            residual = self.forward(v)
            left, before = float((residual.flatten(1).norm(dim=1) / size).nan_to_num().max()), left
            if left < 1e-14 or left > before / 50 or v.norm() < vanished:
                break
            scale = residual.flatten(1).norm(dim=1).clamp_min(1e-300)[:, None]
            step, _ = least_norm(self.forward, self.adjoint, (residual / scale[..., None]).float(), 1e-4, self.STEPS)
            v = v - step.double() * scale
        return v

    def _measure(self) -> None:
        # A standard normal vector has a part of squared length about `dim` in the kernel: rarely under 1e-4 if dim ≥ 1.
        rest = self._remove_row_space(self._random(1, self.columns).double(), vanished=1e-2)
        if rest.norm() < 1e-2:
            return
        if self.leak(rest) > 1e-11 * rest.norm():
            # Directions that W nearly ignores are not a kernel, but they might hide one.
            self.complete = False
            return
        outputs = self._operators[torch.float64].outputs
        if outputs < self.columns:
            _, left = least_norm(self.forward, self.adjoint, self._random(1, 1, outputs), 1e-5, self.STEPS)
            if left.norm() < 1e-2:
                self.dim = self.columns - outputs
                return
        self.dim, self.counted = max(round(float(rest.square().sum())), self.columns - outputs, 1), False
