"""Moving along a level set of the model: steps that keep the output, and Gauss–Newton steps that restore it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.derivatives import derivative, gradient
from nullsight.core.goals.base import Rows
from nullsight.families.networks.passes.speed import shortcuts
from nullsight.families.networks.shared_input import SharedInput
from nullsight.families.tables.conditions import (
    Conditions,
    held_values,
    holds_all,
    on_every_output,
    on_the_worst,
    project,
)

# A vector–Jacobian product: from seeds, [seeds, rows, outputs], to the gradients of Σ seed·logits, [seeds, rows, ...].
VJP = Callable[[Tensor], Tensor]

# Where only the worst outputs are held, this many conditions of earlier steps are kept beside the new ones.
_REMEMBERED = 18
# The share of the tolerance that a restored output may use.
_TOLERANCE_SHARE = 0.7
# Damping for remembered conditions, whose derivatives are out of date.
_STALE_DAMPING = 2e-2


@dataclass(frozen=True)
class Tangent(Rows):
    """Conditions, with their derivatives along each movable feature's budget: [rows, conditions, features]."""

    conditions: Conditions
    jacobian: Tensor


@dataclass(frozen=True, eq=False)
class LevelSetProjector(Rows):
    """A place is [rows, movable features], in the inputs' own units; `inputs` makes it a batch for the model."""

    case: Case
    columns: list[Tensor]
    home: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, case: Case) -> LevelSetProjector:
        low, high = case.box.ends(case.x)
        movable = case.box.movable & (case.model.reach(case.x) if isinstance(case.model, SharedInput) else True)
        columns = [] if movable.all() else [movable.nonzero()[:, 0]]
        dtype = torch.promote_types(case.x.dtype, torch.float32)
        parts = (part[:, columns[0]] if columns else part for part in (case.x.flatten(1), low, high))
        return cls(case, columns, *(part.to(dtype).nan_to_num(0) for part in parts))

    def restricted(self, free: Tensor) -> LevelSetProjector:
        """A projector that moves only the features in the flat mask `free`; the others keep their clean values."""
        free = self.movable(free) > 0
        return replace(self, low=self.low.where(free, self.home), high=self.high.where(free, self.home))

    def movable(self, flat: Tensor) -> Tensor:
        return (flat.index_select(-1, self.columns[0]) if self.columns else flat).to(self.home.dtype)

    def place_of(self, inputs: Tensor) -> Tensor:
        """The allowed place nearest to each of these inputs."""
        return self.movable(inputs.flatten(1)).nan_to_num(0).clamp(self.low, self.high)

    @cached_property
    def unit(self) -> Tensor:
        return self.movable(self.case.box.epsilon)

    def inputs(self, place: Tensor) -> Tensor:
        x = self.case.x
        place = place.to(x.dtype)
        moved = (x.flatten(1).index_copy(1, self.columns[0], place) if self.columns else place).reshape(x.shape)
        return moved.where(~x.isnan(), x) if x.dim() == 2 else moved

    def step(self, place: Tensor, wish: Tensor, radius: float) -> Tensor:
        """Move towards `wish`, by at most `radius` budgets in each feature, and back towards the clean output."""
        logits, vjp = self._run(place)
        move = self._move(
            place, wish, self._tangent(logits, vjp, None, 0), logits, radius, 1e-4, 2 if self.case.large else 3
        )
        return (place + move).clamp(self.low, self.high)

    def restore(self, place: Tensor, anchor: Tensor | None = None, shares: tuple[float, ...] = ()) -> Tensor:
        """A place on the grid with the clean output: near `place` or else nearer to `anchor`, which has it.

        `shares` are how far from the anchor towards the place to begin, in turn.
        """
        anchor = self.home if anchor is None else anchor
        step = self.movable(self.case.box.step)
        restored, live = anchor.clone(), torch.arange(len(place), device=place.device)
        for share in shares or ((1.0, 0.5) if self.case.large else (1.0, 0.7, 0.4, 0.15)):
            settled, off = self[live]._descend(anchor[live].lerp(place[live], share), 0 * step)
            if step.any():
                # Rounding disturbs the output far less than the large moves of the first descent would.
                settled, off = self[live]._descend(settled, step)
            held = off <= _TOLERANCE_SHARE * self.case.constraint.tolerance
            restored[live[held]], live = settled[held], live[~held]
            if not len(live):
                break
        return restored

    def _descend(self, place: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """Levenberg–Marquardt steps on the output's drift. Returns the best place of each row, and its drift."""
        constraint, few = self.case.constraint, holds_all(self.case)
        gridded = bool(step.any())
        # Logits are restored as far as the dtype allows, so that a replay elsewhere still passes.
        enough = _TOLERANCE_SHARE * constraint.tolerance
        if constraint.keep == "logits" and not gridded:
            enough = min(0.25 * constraint.tolerance, 2e4 * torch.finfo(place.dtype).eps)
        place = self._snap(place, step)
        best, least = place.clone(), torch.full((len(place),), torch.inf).to(place.device, torch.float64)
        damping = torch.full_like(place[:, 0], 1e-4 if few else _STALE_DAMPING)
        live, projector, tangent = torch.arange(len(place), device=place.device), self, None
        history: list[Tensor] = []
        rounds = 10 if few else 60
        for turn in range(rounds + 1):
            logits, vjp = projector._run(place)
            off = projector.case.drift(logits)
            better = off <= least[live]
            # At the limit of the dtype's rounding, further steps change nothing.
            going = (off > enough) & ~(
                (least[live] < _TOLERANCE_SHARE * constraint.tolerance) & (off > 0.5 * least[live])
            )
            best[live[better]], least[live[better]] = place[better], off[better]
            if few and not gridded:
                # These steps converge fast or not at all.
                history.append(least.clone())
                going &= turn < 3 or least[live] < 0.5 * history[-4][live]
            if turn == rounds or not going.any():
                break
            if few and not gridded:
                damping[live] = torch.where(better, damping[live] / 30, (100 * damping[live]).clamp(1e-4, 0.1))
            tangent = projector._tangent(logits, vjp, tangent, 2)
            if not going.all():
                live, projector, tangent, place, logits = (
                    live[going],
                    projector[going],
                    tangent[going],
                    place[going],
                    logits[going],
                )
            place = projector._snap(
                place + projector._settle(place, tangent, logits, step, damping[live, None], turn), step
            )
        return best, least

    def _snap(self, place: Tensor, step: Tensor) -> Tensor:
        if step.any():
            place = self.case.box.snap(place, *self.columns)
        return place.clamp(self.low, self.high)

    def _run(self, place: Tensor) -> tuple[Tensor, VJP]:
        model, x = self.case.model, self.inputs(place)
        with torch.enable_grad():
            logits = model.logits(at := shortcuts(model, x).arranged(x).detach().requires_grad_())

        @torch.enable_grad()
        def vjp(seeds: Tensor) -> Tensor:
            return torch.stack([derivative(logits * seed, at, graph=False) for seed in seeds])

        return logits.detach(), vjp

    @cached_property
    def _conditions(self) -> Conditions:
        return on_every_output(self.case)

    def _tangent(self, logits: Tensor, vjp: VJP, earlier: Tangent | None, singled_out: int) -> Tangent:
        few = holds_all(self.case)
        conditions = self._conditions if few else on_the_worst(self.case, logits, singled_out)
        seeds = conditions.weights.to(logits).transpose(0, 1)
        if held_values(self.case, logits) is not logits:
            copies = logits.repeat(len(seeds), 1)
            seeds = gradient(lambda at: held_values(self.case, at) * seeds.flatten(0, 1), copies).view_as(seeds)
        jacobian = (self.movable(vjp(seeds).flatten(2)).nan_to_num(0) * self.unit).transpose(0, 1).contiguous()
        if few or earlier is None:
            return Tangent(conditions, jacobian)

        def joined(old: Tensor, new: Tensor) -> Tensor:
            return torch.cat([old[:, -_REMEMBERED:], new], 1)

        parts = zip(vars(earlier.conditions).values(), vars(conditions).values(), strict=True)
        return Tangent(Conditions(*(joined(*pair) for pair in parts)), joined(earlier.jacobian, jacobian))

    def _needed(self, tangent: Tangent, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The range in which a move's effect on each condition must lie."""
        conditions = tangent.conditions
        change = held_values(self.case, logits.double()) - held_values(self.case, self.case.logits.double())
        now = (conditions.weights @ change[..., None])[..., 0]
        return conditions.low - now, conditions.high - now

    def _move(
        self,
        place: Tensor,
        wish: Tensor,
        tangent: Tangent,
        logits: Tensor,
        radius: Tensor | float,
        damping: Tensor | float,
        steps: int,
    ) -> Tensor:
        unit = self.unit
        lo, hi = ((self.low - place) / unit).clamp(min=-radius), ((self.high - place) / unit).clamp(max=radius)
        return unit * project(wish, lo, hi, tangent.jacobian, *self._needed(tangent, logits), damping, steps)

    def _settle(
        self, place: Tensor, tangent: Tangent, logits: Tensor, step: Tensor, damping: Tensor, turn: int
    ) -> Tensor:
        """A restoring move that stays on the grid."""
        gridded, nothing = step > 0, torch.zeros_like(place)
        spare = int((~gridded).sum()) >= tangent.jacobian.shape[1]
        if not gridded.any() or (spare and turn % 4 != 3):
            return self._move(
                place, nothing, tangent, logits, 2.0 * ~gridded, damping, 2 if holds_all(self.case) else 4
            )
        move = self._move(place, nothing, tangent, logits, 2.0, damping, 3)
        # Rounding at random is right on average. Of many such roundings, take the one that the tangent likes best.
        size = place.shape[1]
        draws = max(1, min(256, 2**14 // size))
        generator = torch.Generator().manual_seed(turn)
        dither = torch.rand(draws, size, generator=generator)
        if draws > 1:
            stray = torch.rand(draws, size, generator=generator) < torch.linspace(0, 4 / size, draws)[:, None]
            dither = dither + stray * torch.where(torch.rand(draws, size, generator=generator) < 0.5, -1, 1)
        moves = torch.where(gridded, (move[:, None] / step + dither.to(move)).floor() * step, move[:, None])
        moves = moves.clamp((self.low - place)[:, None], (self.high - place)[:, None])
        below, above = (end[:, None] for end in self._needed(tangent, logits))
        effects = ((moves / self.unit) @ tangent.jacobian.mT).double()
        misses = (effects - effects.clamp(below, above)).square().sum(2)
        return moves[torch.arange(len(moves)), misses.argmin(1)]


def restore_by_gradients(case: Case, candidates: Tensor, free: Tensor | None = None) -> Tensor | None:
    """Allowed inputs near the candidates that have the clean output, if gradients can find any.

    Only the features in the flat mask `free` move for that, and switches stay as they are.
    """
    if case.space.invisible or case.space.box is None or not case.model.gradients or not case.box.movable.any():
        return None
    candidates = candidates.view_as(case.x)
    switched = ~case.box.movable.view(case.x.shape[1:]) | case.x.isnan() | candidates.isnan()
    projector = LevelSetProjector.of(replace(case, x=candidates.where(switched, case.x)))
    stays = (case.x.isnan() | candidates.isnan()).flatten(1)
    projector = projector.restricted(~stays if free is None else free & ~stays)
    return projector.inputs(projector.restore(projector.place_of(candidates)))
