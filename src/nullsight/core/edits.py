"""What every edit space provides, and the box: the edit space of plain numbers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from nullsight.core.inputs import differs
from nullsight.core.schema import Schema
from nullsight.errors import InputError

# In steps: 8/255 over 1/255 is not exactly 8.
GRID_SLACK = 1e-4


class EditSpace(ABC):
    """The inputs that an attacker may put in a row's place. The batches `x` and `changed` match row by row."""

    # Whether the model cannot see any of these edits, so that none needs its output restored.
    invisible = False
    # How far the output may move where the threat does not say, if these edits call for a default of their own.
    usual_tolerance: ClassVar[float | None] = None

    @property
    def box(self) -> Box | None:
        """How far each number may move, if the inputs are numbers. The space may allow less, or other edits besides."""
        return None

    @property
    def units(self) -> Tensor | None:
        """For each value of an input, the number of the edit that it belongs to; None if edits cannot be told apart."""
        return None

    @property
    def switchable(self) -> Tensor | None:
        """The flat mask of the values that may jump to another category, or to or from a blank; None if none may."""
        return None

    @abstractmethod
    def contains(self, x: Tensor, changed: Tensor) -> Tensor:
        """For each row, whether the change is allowed."""

    @abstractmethod
    def has_room(self, x: Tensor) -> Tensor:
        """For each row, whether any change is allowed."""

    @abstractmethod
    def sample(self, x: Tensor, draws: Tensor) -> Tensor:
        """One random edit of each row, from uniform `draws` in (−1, 1), [rows, values]."""

    @abstractmethod
    def scaled(self, factor: float) -> Self:
        """The same space at a multiple of its budget."""

    @abstractmethod
    def size(self, x: Tensor, changed: Tensor) -> Tensor:
        """For each row, the least multiple of the budget that allows the change, in float64."""

    def around(self, x: Tensor, reasons: Tensor, explainer: Any) -> Self:
        """This space, once the rows, their top `reasons` and the explainer are known."""
        return self

    def for_schema(self, schema: Schema) -> Self:
        """This space for the same model, opened on other rows, which may have shown it more categories."""
        return self

    def reversible(self, reference: Tensor) -> Self:
        """This space with the way back from every edit, to any honest row that is like those of the reference."""
        raise InputError("Proved reasons need inputs that are numbers or a table.")

    def describe(self) -> list[str]:
        """What a reader should know of this space, beyond its threat."""
        return []

    def without(self, frozen: Tensor) -> Self:
        """The same space with the values of this flat mask frozen too. Only one that has `units` need offer it."""
        raise NotImplementedError

    def restricted(self, ways: Tensor) -> Self:
        """The same space for a batch in which each value may fall or rise only where `ways` says, [rows, 2, values].

        A switch needs both. Only a space that has `units` need offer this.
        """
        raise NotImplementedError

    def take(self, rows: Tensor | slice) -> Self:
        """This space for some rows of its batch. It differs only if it is `restricted`."""
        box = self.box
        return self if box is None or box.ways is None else self.restricted(box.ways[rows])

    def project(self, x: Tensor, wish: Tensor, only: Tensor | None = None) -> Tensor:
        """An allowed input near `wish`, which differs from x `only` where that flat mask says."""
        return wish

    def toward(self, x: Tensor, changed: Tensor, share: Tensor | float) -> Tensor:
        """An allowed input that goes about `share` of the way from x to `changed`."""
        return changed


@dataclass(frozen=True, eq=False)
class Box(EditSpace):
    """Each number may move by its own `epsilon`, between `low` and `high`, and in multiples of `step` unless that is 0.

    The tensors are flat, [values], and float64. A blank stays blank. Where a number may move further one way than the
    other, or by a part of its own size, `shares` has its limits as multiples of `epsilon`, [2, 2, values]: for falling
    and for rising, a fixed one and one for each unit of its size.
    """

    epsilon: Tensor
    low: Tensor
    high: Tensor
    step: Tensor
    shares: Tensor | None = None
    ways: Tensor | None = None

    @property
    def box(self) -> Box:
        return self

    @property
    def units(self) -> Tensor:
        return torch.arange(len(self.epsilon), device=self.epsilon.device)

    @property
    def movable(self) -> Tensor:
        """The features whose budget reaches at least one step."""
        relative = self.shares is not None and self.shares[:, 1].any(0)
        return (self.epsilon > 0) & ((self.epsilon >= self.step * (1 - GRID_SLACK)) | relative)

    @property
    def gridded(self) -> Tensor:
        """The features that may move, but only in steps."""
        return (self.step > 0) & self.movable

    def scaled(self, factor: Tensor | float) -> Self:
        return replace(self, epsilon=self.epsilon * factor)

    def without(self, frozen: Tensor) -> Self:
        return replace(self, epsilon=self.epsilon.masked_fill(frozen, 0))

    def reversible(self, reference: Tensor) -> Self:
        # An edit must end within the bounds and on the grid, but need not start there.
        on_grid = self.on_grid(reference.flatten(1))[1] | reference.flatten(1).isnan()
        unbounded = torch.full_like(self.low, torch.inf)
        shares = self.shares
        if shares is not None:
            # The honest value is at most the submitted one's size plus the distance d, so d ≤ a + r·(size + d).
            rest = 1 - self.epsilon * shares[:, 1:]
            if (rest <= 0).any():
                raise InputError("A change of 100% or more can start from any value, so no reason can be proved.")
            shares = (shares / rest).flip(0)
        return replace(self, low=-unbounded, high=unbounded, step=self.step * on_grid.all(0), shares=shares)

    def restricted(self, ways: Tensor) -> Self:
        return replace(self, ways=ways)

    def reach(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """How far each of these values may fall and rise, whatever the bounds. They broadcast to [rows, values]."""
        down = up = self.epsilon
        if self.shares is not None:
            size = flat.double().abs().nan_to_num(0, 0, 0)
            down, up = (self.epsilon * (fixed + relative * size) for fixed, relative in self.shares)
        return (down, up) if self.ways is None else (down * self.ways[:, 0], up * self.ways[:, 1])

    def continuous(self) -> Self:
        """Without the grid, which a move in a kernel cannot respect."""
        return replace(self, step=torch.zeros_like(self.step))

    def contains(self, x: Tensor, changed: Tensor) -> Tensor:
        return self.allows(x, changed).all(1)

    def allows(self, x: Tensor, changed: Tensor) -> Tensor:
        """For each value, [rows, values]: unchanged, or else within its budget and bounds, and on its grid."""
        x, changed = x.flatten(1), changed.flatten(1)
        before, after = (self.on_grid(batch)[0] if self.step.any() else batch.double() for batch in (x, changed))
        down, up = self.reach(before)
        near = (after - before).abs() <= up.where(after > before, down) + GRID_SLACK * self.step
        return (near & self.holds(changed)) | ~differs(before, after)

    def holds(self, flat: Tensor) -> Tensor:
        """For each value, whether it is a finite number within its bounds, and on its grid."""
        values, fine = self.on_grid(flat) if self.step.any() else (flat.double(), flat.isfinite())
        slack = GRID_SLACK * self.step
        fine = values.isfinite() & (fine | (self.step == 0))
        return fine & (values >= self.low - slack) & (values <= self.high + slack)

    def has_room(self, x: Tensor) -> Tensor:
        low, high = self.ends(x)
        return (differs(low, x.flatten(1)) | differs(high, x.flatten(1))).any(1)

    def sample(self, x: Tensor, draws: Tensor) -> Tensor:
        low, high = self.ends(x)
        return torch.where(draws > 0, high, low).view_as(x)

    def size(self, x: Tensor, changed: Tensor) -> Tensor:
        move = (changed.double() - x.double()).flatten(1).abs()
        if self.step.any():
            # Four levels of 8 bits are half of eight, however the pixels were rounded to be stored.
            move = (whole := self.snap(move)).where((move - whole).abs() <= GRID_SLACK * self.step, move)
        down, up = self.reach(x.flatten(1))
        return (move / up.where((changed > x).flatten(1), down)).nan_to_num(0, 0, 0).amax(1)

    def project(self, x: Tensor, wish: Tensor, only: Tensor | None = None) -> Tensor:
        flat = x.flatten(1)
        projected = self.snap(wish.flatten(1)).to(x.dtype).clamp(*self.ends(x))
        # A value that was off its grid, or blank, is not drawn onto the grid unless it is meant to move.
        moves = (wish.flatten(1) - flat).abs() > 0
        return projected.where(moves if only is None else moves & only, flat).view_as(x)

    def toward(self, x: Tensor, changed: Tensor, share: Tensor | float) -> Tensor:
        return self.project(x, x.double().flatten(1) + share * (changed.double() - x.double()).flatten(1))

    def snap(self, values: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        """The nearest grid points, for the flat values of these columns."""
        step = self.step[columns]
        return torch.where(step > 0, ((values / step).round() * step).to(values.dtype), values)

    def moves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The exact range lo ≤ δ ≤ hi of each feature's move, [rows, values] in float64, whatever the grid."""
        flat = x.flatten(1).double()
        down, up = self.reach(flat)
        lo, hi = torch.maximum(self.low - flat, -down), torch.minimum(self.high - flat, up)
        return lo.clamp_max(0).nan_to_num(0), hi.clamp_min(0).nan_to_num(0)

    def ends(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest value that a search may give each feature: on the grid, and exact in x's dtype."""
        flat = x.flatten(1)
        exact = flat.double()
        down, up = self.reach(exact)
        lo, hi = torch.maximum(exact - down, self.low), torch.minimum(exact + up, self.high)
        # A value that lies further outside its bounds than its budget reaches cannot move at all.
        lo, hi = (end.where(lo <= hi, exact) for end in (lo.clamp_max(exact), hi.clamp_min(exact)))
        # Rounding, even in float64, may have put an end just outside the budget.
        low, high = lo.to(x.dtype), hi.to(x.dtype)
        low = torch.where((low < lo) | (exact - low > down), low.nextafter(flat), low)
        high = torch.where((high > hi) | (high - exact > up), high.nextafter(flat), high)
        if (stepped := (self.step > 0) & (self.epsilon > 0)).any():
            home, _ = self.on_grid(flat)
            first = (torch.maximum(home - down, self.low) / self.step - GRID_SLACK).ceil()
            last = (torch.minimum(home + up, self.high) / self.step + GRID_SLACK).floor()
            # A value that is off its grid may have one grid point in reach.
            moves = (first < last) | ((first == last) & (first * self.step != home))
            low = torch.where(stepped, (first * self.step).to(x.dtype).where(moves, flat), low)
            high = torch.where(stepped, (last * self.step).to(x.dtype).where(moves, flat), high)
        return low, high

    def on_grid(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """The exact values that stored ones stand for, in float64, and which of them are grid points."""
        values = flat.double()
        nearest = self.snap(values)
        is_grid_point = (values - nearest).abs() <= self.slack(flat)
        return nearest.where(is_grid_point, values), is_grid_point

    def slack(self, flat: Tensor) -> Tensor:
        """How far storing a value in this dtype can put it from its grid point; 0 for a continuous feature."""
        return (torch.finfo(flat.dtype).eps * flat.abs().double()).clamp(GRID_SLACK * self.step, self.step / 2)


@dataclass(frozen=True, eq=False)
class Narrowed(EditSpace):
    """The edits of `inner` that the model cannot see. A subclass says which those are."""

    inner: EditSpace

    invisible = True

    @property
    def box(self) -> Box | None:
        return self.inner.box

    @property
    def units(self) -> Tensor | None:
        return self.inner.units

    def has_room(self, x: Tensor) -> Tensor:
        return self.inner.has_room(x)

    def sample(self, x: Tensor, draws: Tensor) -> Tensor:
        return self.project(x, self.inner.sample(x, draws))

    def scaled(self, factor: float) -> Self:
        return replace(self, inner=self.inner.scaled(factor))

    def restricted(self, ways: Tensor) -> Self:
        return replace(self, inner=self.inner.restricted(ways))

    def size(self, x: Tensor, changed: Tensor) -> Tensor:
        return self.inner.size(x, changed)

    def project(self, x: Tensor, wish: Tensor, only: Tensor | None = None) -> Tensor:
        return self.inner.project(x, wish, only)

    def toward(self, x: Tensor, changed: Tensor, share: Tensor | float) -> Tensor:
        return self.inner.toward(x, changed, share)
