"""Elements of the group P_W ⋉ ker W and of its Lie algebra, stored as low-rank factors and never as n×n matrices."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class _LowRank:
    """The matrix leftᵀ·right, both [rank, n], and a shift, [n]. The shift and the rows of `left` lie in ker W."""

    left: Tensor
    right: Tensor
    shift: Tensor

    def _times(self, v: Tensor) -> Tensor:
        return (v @ self.right.T) @ self.left


@dataclass(frozen=True, eq=False)
class Element(_LowRank):
    """The symmetry x ↦ (I + leftᵀ·right)x + shift. `g(x)` moves a batch, and `g @ h` is g after h."""

    def __call__(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, len(self.shift)).to(self.shift)
        return (flat + self._times(flat) + self.shift).reshape(x.shape).to(x)

    def __matmul__(self, other: Element) -> Element:
        left = torch.cat([self.left, other.left + self._times(other.left)])
        return Element(left, torch.cat([self.right, other.right]), self(other.shift))

    def inverse(self) -> Element:
        """By the Woodbury identity."""
        core = torch.eye(len(self.left)).to(self.left) + self.left @ self.right.T
        linear = Element(-torch.linalg.solve(core, self.left), self.right, 0 * self.shift)
        return Element(linear.left, linear.right, -linear(self.shift))

    def matrix(self) -> Tensor:
        """The linear part as a dense n×n matrix."""
        return torch.eye(len(self.shift)).to(self.shift) + self.left.T @ self.right


@dataclass(frozen=True, eq=False)
class Generator(_LowRank):
    """The vector field x ↦ Ax + shift, with A = leftᵀ·right and WA = 0. Generators add, and scale by numbers."""

    def __add__(self, other: Generator) -> Generator:
        left, right = torch.cat([self.left, other.left]), torch.cat([self.right, other.right])
        return Generator(left, right, self.shift + other.shift)

    def __mul__(self, factor: float) -> Generator:
        return Generator(factor * self.left, self.right, factor * self.shift)

    __rmul__ = __mul__

    def matrix(self) -> Tensor:
        """A as a dense n×n matrix."""
        return self.left.T @ self.right

    def exp(self, t: float = 1.0) -> Element:
        """The flow after time t. Only a matrix of the generator's own rank is exponentiated."""
        # In homogeneous coordinates the field is UVᵀ, and exp(UVᵀ) = I + U φ(VᵀU) Vᵀ with φ(z) = (eᶻ − 1) / z.
        left = t * torch.cat([self.left, self.shift[None]])
        rank = len(left)
        block = left.new_zeros(2 * rank, 2 * rank)
        block[: rank - 1, :rank] = self.right @ left.T
        block[:rank, rank:] = torch.eye(rank)
        flowed = torch.linalg.matrix_exp(block)[:rank, rank:].T @ left
        return Element(flowed[:-1], self.right, flowed[-1])
