"""Choosing how to store a kernel, from the structure that W turns out to have."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from nullsight.families.networks.symmetry.kernels import Blocks, Kernel, MatrixFree, row_space
from nullsight.families.networks.symmetry.operator import Operator
from nullsight.families.networks.symmetry.programmes.normal_equations import is_sparse

# W, or a block of it, is formed and decomposed only up to these sizes.
_DENSE_ENTRIES = 2**25
_DENSE_SIDE = 3072
_LARGEST_BLOCK = 4096


def find_kernel(operator: Operator, dtype: torch.dtype, *, by_row: bool = False) -> Kernel:
    """The kernel of W, whose weights were stored as `dtype`; `by_row`, only the moves that W ignores in any one row."""
    # Half precision is too coarse to tell rounding from a small singular value, so it is judged as float32.
    resolution = 1e-13 if dtype == torch.float64 else 4 * torch.finfo(torch.float32).eps
    if by_row:
        return _shared_blocks(operator, operator.shape[0], None, resolution)
    entries = operator.outputs * operator.columns
    dense = entries <= _DENSE_ENTRIES and min(operator.outputs, operator.columns) <= _DENSE_SIDE
    partial = None
    if not dense or entries > 2**18:
        for blocks, order in _partitions(operator):
            kernel = _shared_blocks(operator, blocks, order, resolution)
            if kernel.complete:
                return kernel
            if kernel.dim and len(operator.shape) == 2 and order is None:
                partial = kernel
    if dense:
        matrix = operator.matrix()
        whole = Blocks(row_space(matrix, resolution), 1, None, lambda: torch.linalg.svdvals(matrix))
        whole.sparse = matrix if whole.rank == len(matrix) and is_sparse(matrix) else None
        return whole
    return partial or MatrixFree(operator)


def no_kernel(columns: int, device: torch.device) -> Kernel:
    """For a model whose symmetry could not be confirmed."""
    one = torch.ones(1, 1, dtype=torch.float64, device=device)
    return Blocks(one, columns, None, lambda: one[0], complete=False)


def _partitions(operator: Operator) -> Iterator[tuple[int, Tensor | None]]:
    """Ways to cut the input into equal blocks: rows (a graph's nodes), then patches across all channels."""
    shape = operator.shape
    if len(shape) == 2 and shape[1] <= _LARGEST_BLOCK and not operator.strides:
        yield shape[0], None
    if len(shape) not in (2, 3):
        return
    channels, *sides = shape
    for patch in sorted(operator.strides or ({1} if len(shape) == 3 else ())):
        size = channels * patch ** len(sides)
        if size <= _LARGEST_BLOCK and size < operator.columns and all(side % patch == 0 for side in sides):
            grid = torch.arange(operator.columns, device=operator.device)
            grid = grid.reshape(channels, *(length for side in sides for length in (side // patch, patch)))
            across, within = range(1, grid.dim(), 2), range(2, grid.dim(), 2)
            yield operator.columns // size, grid.permute(*across, 0, *within).flatten()


def _shared_blocks(operator: Operator, blocks: int, order: Tensor | None, resolution: float) -> Blocks:
    """The moves that W ignores in every block alike.

    The blocks of random vectors in W's row space span all that W reads of any block, so the result lies in ker W
    whatever W is. It is all of ker W if WᵀW is that same matrix on each block and zero between blocks.
    """
    size = operator.columns // blocks
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(operator.device, torch.float64)

    layout = Blocks(random(0, size), blocks, order, lambda: random(0))
    # The rank is mostly far below a block's size, so the sketch grows only until it spans a further draw.
    most = min(size, operator.outputs) + 16
    for count in sorted({min(wanted, most) for wanted in (64, 256, most)}):
        draws = (operator.adjoint(random(1, operator.outputs)) for _ in range(math.ceil(count / blocks)))
        samples = torch.cat([layout.split(draw)[0] for draw in draws])
        # Mixing, and not choosing, keeps a block that is read differently from the rest.
        sketch = random(count, len(samples)) @ samples if len(samples) > 2 * count else samples
        rows = row_space(sketch, resolution)
        check = layout.split(operator.adjoint(random(1, operator.outputs)))[0]
        basis = Blocks(rows, blocks, order, lambda: random(0)).basis
        if (check - check @ basis.T @ basis).norm() <= 1e-10 * check.norm():
            break

    # If WᵀW is one matrix on each block, then a pass shows what it does to as many vectors as there are blocks.
    units = torch.cat([basis, basis.new_zeros(-len(basis) % blocks if len(basis) else blocks, size)])
    images = torch.cat([layout.split(operator.gram(layout.join(part)))[0] for part in units.split(blocks)])[
        : len(basis)
    ]
    probe = layout.split(random(1, operator.columns))
    image = layout.split(operator.gram(layout.join(probe)))
    complete = bool((image - probe @ basis.T @ images).norm() <= 1e-10 * image.norm())

    def spectrum() -> Tensor:
        if not complete or not len(basis):
            return torch.linalg.svdvals(sketch)
        return torch.linalg.eigvalsh(images @ basis.T).flip(0).clamp_min(0).sqrt()

    return Blocks(rows, blocks, order, spectrum, complete=complete)
