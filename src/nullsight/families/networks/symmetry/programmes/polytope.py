"""Optimising over the moves that a symmetry allows: {δ : Wδ = 0, lo ≤ δ ≤ hi}."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from nullsight.families.networks.symmetry.kernels import Blocks, Kernel, least_norm
from nullsight.families.networks.symmetry.programmes.interior import FEASIBLE, Interior

# Above this much `_work`, first-order steps are quicker.
_MOST_NEWTON_WORK = 1.5e9
# Below this, an input can have hundreds of programmes.
_CHEAP_WORK = 1e7


@dataclass(frozen=True)
class Programme:
    """Σ gain·δ − ½ curvature·δ² − slope·|δ − kink|, to be maximised. Every field is [rows, columns]."""

    gain: Tensor
    curvature: Tensor | None = None
    slope: Tensor | None = None
    kink: Tensor | None = None


@dataclass(frozen=True)
class Optimum:
    """A feasible move for each row, and a bound on any feasible move's gain over δ = 0, converged or not."""

    move: Tensor
    bound: Tensor


def maximise(kernel: Kernel, objective: Programme, lo: Tensor, hi: Tensor, *, accuracy: float = 1e-3) -> Optimum:
    """Solve one programme a row. Everything is flat and float64, with lo ≤ 0 ≤ hi, both finite."""
    if not kernel.dim or not len(lo):
        return Optimum(torch.zeros_like(lo), lo.new_zeros(len(lo)))
    if isinstance(kernel, Blocks) and _work(kernel) <= _MOST_NEWTON_WORK:
        move, duals = _newton(kernel, objective, lo, hi, accuracy)
    elif isinstance(kernel, Blocks):
        move, duals = _block_by_block(kernel, objective, lo, hi, accuracy)
    else:
        move, duals = _first_order(kernel, objective, lo, hi, accuracy)
    # Weak duality: duals in the row space change no feasible move's gain, and what is left is bounded on the box.
    rounding = 1e-9 * (duals.abs() * (hi - lo)).sum(1)
    bound = torch.fmin(_on_box(objective, duals, lo, hi) + rounding, _on_box(objective, 0, lo, hi))
    return Optimum(move.nan_to_num(0, 0, 0).clamp(lo, hi), bound)


def is_expensive(kernel: Kernel) -> bool:
    """Whether an input can afford only a few programmes over this kernel."""
    return _work(kernel) > _CHEAP_WORK


def _work(kernel: Kernel) -> float:
    """Multiplications in one interior-point step for one input: a measure of how expensive a programme is."""
    return kernel.rank**2 * kernel.columns if isinstance(kernel, Blocks) else math.inf


def nearest(kernel: Kernel, wish: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """Roughly the feasible move nearest to `wish`, with each feature measured in the width of its box."""
    weight = (hi - lo).pow(-2).nan_to_num(0, 0, 0)
    return maximise(kernel, Programme(wish * weight, weight), lo, hi, accuracy=1e-2).move


def _on_box(objective: Programme, duals: Tensor | float, lo: Tensor, hi: Tensor) -> Tensor:
    gain = objective.gain - duals
    if objective.slope is None or objective.kink is None:
        return torch.maximum(gain * lo, gain * hi).sum(1)
    kink = objective.kink.clamp(lo, hi)
    values = [gain * at - objective.slope * ((at - kink).abs() - kink.abs()) for at in (lo, kink, hi)]
    return torch.stack(values).amax(0).sum(1)


def _by_block(kernel: Blocks, v: Tensor) -> Tensor:
    return kernel.split(v).flatten(0, 1)


def _newton(kernel: Blocks, objective: Programme, lo: Tensor, hi: Tensor, accuracy: float) -> tuple[Tensor, Tensor]:
    blocks = partial(_by_block, kernel)
    # Measured in box widths, the constraints are well conditioned whatever the features' units.
    unit = blocks(hi - lo).amax(0)
    free = unit > 0
    unit = unit[free]
    move, duals = (lo.new_zeros(len(lo) * kernel.blocks, kernel.size) for _ in range(2))
    solver = Interior(_constraints(kernel, free, unit))

    # A block that the objective ignores stays where it is.
    terms = [term for term in (objective.gain, objective.curvature, objective.slope) if term is not None]
    wanted = torch.stack([blocks(term)[:, free].any(1) for term in terms]).any(0).nonzero()[:, 0]

    def scaled(v: Tensor, power: int) -> Tensor:
        return (blocks(v)[wanted][:, free] * unit**power)[:, None]

    gain, low, high = scaled(objective.gain, 1), scaled(lo, -1), scaled(hi, -1)
    curvature = None if objective.curvature is None else scaled(objective.curvature, 2)
    if objective.slope is not None and objective.kink is not None:
        # Each side of a kink is a piece with its own gain; concavity fills the better piece first.
        slope, kink = scaled(objective.slope, 1), scaled(objective.kink, -1).clamp(low, high)
        kink = kink.where(slope > 0, high)
        gain = torch.cat([gain + slope, gain - slope], 1)
        low, high = torch.cat([low, 0 * low], 1), torch.cat([kink, high - kink], 1)
    columns, rank = free.nonzero()[:, 0], len(solver.basis)
    at_once = max(1, min(2**17 // max(len(unit), 1), 2**23 // max(rank * len(unit), 1)))
    for start in range(0, len(wanted), at_once):
        part = slice(start, start + at_once)
        solution, block_duals = solver.solve(
            gain[part], None if curvature is None else curvature[part], low[part], high[part], accuracy
        )
        solution = solution.where((solution @ solver.basis.T).norm(dim=1, keepdim=True) <= FEASIBLE, 0)
        move[wanted[part, None], columns], duals[wanted[part, None], columns] = solution * unit, block_duals / unit
    return kernel.join(move), kernel.join(duals)


def _constraints(kernel: Blocks, free: Tensor, unit: Tensor) -> Tensor:
    """Independent rows that span the row space over the `free` features, each measured in its `unit`."""
    if kernel.sparse is not None and kernel.rank <= len(unit):
        rows = torch.nn.functional.normalize(kernel.sparse[:, free] * unit, dim=1)
        squares = torch.linalg.eigvalsh(rows @ rows.T)
        if squares[0] > 1e-3 * squares[-1]:
            return rows / squares[0].sqrt()
    _, values, vectors = torch.linalg.svd(kernel.rows[:, free] * unit, full_matrices=False)
    return vectors[values > 1e-14 * values[:1]]


def _block_by_block(
    kernel: Blocks, objective: Programme, lo: Tensor, hi: Tensor, accuracy: float
) -> tuple[Tensor, Tensor]:
    """Each block is its own programme, so that one without room, such as a white patch, holds no other back."""
    blocks = partial(_by_block, kernel)
    split = replace(objective, **{name: blocks(term) for name, term in vars(objective).items() if term is not None})
    one = Blocks(kernel.basis, 1, None, lambda: kernel.spectrum)
    move, duals = _first_order(one, split, blocks(lo), blocks(hi), accuracy)
    return kernel.join(move), kernel.join(duals)


def _first_order(
    kernel: Kernel, objective: Programme, lo: Tensor, hi: Tensor, accuracy: float
) -> tuple[Tensor, Tensor]:
    """Chambolle and Pock's primal-dual steps in float32, then a repair that makes the move feasible in float64."""
    # The box is narrowed a little, so that the repair has room in every feature.
    gain, low, high = objective.gain.float(), lo.lerp(hi, 0.01).float(), hi.lerp(lo, 0.01).float()
    steepness = objective.gain.abs() if objective.slope is None else objective.gain.abs() + objective.slope
    # The step lets a typical active feature cross its box in a few iterations.
    typical = steepness.square().sum(1, keepdim=True) / steepness.sum(1, keepdim=True).clamp_min(1e-300)
    step = ((hi - lo).amax(1, keepdim=True) / typical.clamp_min(1e-30)).float().clamp(1e-30, 1e30)
    move = torch.zeros_like(gain)
    dual = kernel.forward(move)
    for _ in range(int(min(400, 4 / accuracy**0.5))):
        moved = move + step * (gain - kernel.adjoint(dual))
        if objective.curvature is not None:
            moved = moved / (1 + step * objective.curvature.float())
        if objective.slope is not None and objective.kink is not None:
            reach = step * objective.slope.float()
            moved = moved - (moved - objective.kink.float()).clamp(-reach, reach)
        moved = moved.clamp(low, high)
        dual, move = dual + kernel.forward(2 * moved - move) / step[..., None], moved
    return _repair(kernel, move.double(), lo, hi), kernel.adjoint(dual.double())


def _repair(kernel: Kernel, move: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """A move in the kernel and the box near one that is in the box and nearly in the kernel; 0 where none is found."""
    span = (hi - lo).amax(1, keepdim=True).clamp_min(1e-300)
    move, live = move.clamp(lo, hi), torch.arange(len(move), device=move.device)
    before = torch.full_like(span, torch.inf)
    for _ in range(8):
        residual = kernel.forward(move[live])
        size = residual.flatten(1).norm(dim=1)[:, None]
        going = ((size > 1e-13 * move[live].norm(dim=1, keepdim=True)) & (size < before / 2))[:, 0]
        if not going.any():
            break
        live, residual, before = live[going], residual[going], size[going]
        room = (torch.minimum(move - lo, hi - move).clamp_min(0) / span)[live].sqrt().float()
        correction, _ = least_norm(
            lambda v, room=room: kernel.forward(room * v),  # type: ignore[misc]
            lambda y, room=room: room * kernel.adjoint(y),  # type: ignore[misc]
            (residual / before[..., None]).float(),
            1e-4,
            60 if isinstance(kernel, Blocks) else 300,
        )
        move[live] = (move[live] - before * room * correction).clamp(lo[live], hi[live])
    return move.where((kernel.leak(move) <= 1e-10 * move.norm(dim=1))[:, None], 0)
