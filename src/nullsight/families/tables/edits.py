"""A table's edits: moves in a box, switches of categories and blanks, and limits on how many columns change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from nullsight.core.edits import Box, EditSpace
from nullsight.core.inputs import differs
from nullsight.core.schema import Schema

# A search is offered this many of a column's categories, and fills a blank with these quantiles of the column.
_MOST_OFFERED = 32
_FILLS = (0.02, 0.25, 0.5, 0.75, 0.98)


@dataclass(frozen=True)
class Switches:
    """Single switches: the i-th writes `values[i]` where `touched[i]`, both [switches, columns].

    It belongs to the column or group `unit[i]`. One that `fills` a number in suits only a row that is blank there.
    """

    values: Tensor
    touched: Tensor
    unit: Tensor
    fills: Tensor

    def suit(self, x: Tensor) -> Tensor:
        """[rows, switches]: whether each is a change that the row can take."""
        changes = (differs(x[:, None], self.values) & self.touched).any(2)
        return changes & (~self.fills | (x.isnan()[:, None] & self.touched).any(2))

    def apply(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Each row of `x` with its own `chosen` switch."""
        return torch.where(self.touched[chosen], self.values[chosen].to(x), x)


@dataclass(frozen=True, eq=False)
class TableEdits(EditSpace):
    """Up to `switches` columns may be switched, and up to `edits` may change in any way; `numbers` may move besides.

    A column in `options` may be switched to any of its values there, and each one-hot group of `groups` to another of
    its columns. A `blankable` column may be blanked. A blank in a `fillable` one may be given one of its options or, if
    it has none, any value that the box holds. Frozen columns are in none of these. `typical` rows suggest switches.
    A group whose first column is in `optional` may also be all 0.
    """

    numbers: Box
    switches: int
    edits: int | None
    options: Mapping[int, Tensor]
    groups: Sequence[Tensor]
    blankable: Tensor
    fillable: Tensor
    typical: Tensor
    optional: frozenset[int] = frozenset()

    @property
    def box(self) -> Box:
        return self.numbers

    @cached_property
    def units(self) -> Tensor:
        units = self.numbers.units.clone()
        for group in self.groups:
            units[group] = group[0]
        return units

    @property
    def switchable(self) -> Tensor | None:
        return self.offered.touched.any(0) if len(self.offered.unit) else None

    def for_schema(self, schema: Schema) -> Self:
        levels = {column: torch.arange(len(names)).to(self.typical) for column, names in schema.levels.items()}
        return replace(self, options={column: levels.get(column, values) for column, values in self.options.items()})

    def reversible(self, reference: Tensor) -> Self:
        seen = {column: reference[:, column][~reference[:, column].isnan()] for column in self.options}
        all_zero = {int(group[0]) for group in self.groups if not reference[:, group].any(1).all()}
        blanks = self.blankable | self.fillable
        return replace(
            self,
            numbers=self.numbers.reversible(reference),
            options={at: torch.cat([values, seen[at].to(values)]).unique() for at, values in self.options.items()},
            blankable=blanks,
            fillable=blanks,
            optional=self.optional | all_zero,
            # A proof needs no suggestions, and what is served must not hold people's records.
            typical=self.typical.nanmedian(0, keepdim=True).values,
        )

    def restricted(self, ways: Tensor) -> Self:
        narrower = replace(self, numbers=self.numbers.restricted(ways))
        vars(narrower).update(units=self.units, offered=self.offered)
        return narrower

    def suited(self, x: Tensor) -> Tensor:
        """[rows, switches]: which of the `offered` switches each row can take."""
        suited, ways = self.offered.suit(x), self.numbers.ways
        return suited if ways is None else suited & ~(~ways.all(1, keepdim=True) & self.offered.touched).any(2)

    def choices(self, group: Sequence[int] | Tensor) -> int:
        """How many categories a one-hot group has. One that is all 0 comes last."""
        return len(group) + (int(group[0]) in self.optional)

    def count(self, cells: Tensor) -> Tensor:
        """In how many columns each row of a mask is true, with a one-hot group as one."""
        return (torch.zeros_like(cells, dtype=torch.long).index_add(1, self.units, cells.long()) > 0).sum(1)

    def contains(self, x: Tensor, changed: Tensor) -> Tensor:
        switched = ~self.numbers.allows(x, changed)
        legal = x.isnan() & self.fillable & self.numbers.holds(changed)
        for column, values in self.options.items():
            legal[:, column] = torch.isin(changed[:, column], values.to(changed))
        for group in self.groups:
            hot = changed[:, group]
            counted = (hot.sum(1) == 1) | ((hot.sum(1) == 0) & (int(group[0]) in self.optional))
            legal[:, group] = (((hot == 0) | (hot == 1)).all(1) & counted)[:, None]
        legal |= changed.isnan() & self.blankable
        if self.numbers.ways is not None:
            legal &= self.numbers.ways.all(1)
        allowed = (legal | ~switched).all(1) & (self.count(switched) <= self.switches)
        return allowed if self.edits is None else allowed & (self.count(differs(x, changed)) <= self.edits)

    def has_room(self, x: Tensor) -> Tensor:
        switchable = self.suited(x).any(1) | ((x.isnan() & self.fillable).any(1) & (self.switches > 0))
        return (self.numbers.has_room(x) | switchable) & (self.edits != 0)

    def sample(self, x: Tensor, draws: Tensor) -> Tensor:
        edited, offered = self.numbers.sample(x, draws), self.offered
        # A draw's size is independent of its sign, and its later digits give each switch a lot of its own.
        lots = (1e3 * draws[:, offered.unit].abs() * torch.arange(1, len(offered.unit) + 1).to(draws)) % 1
        suited = self.suited(x) * (1 + lots)
        switching = suited.any(1)
        if self.edits is not None:
            priority = (draws.abs() + 1e-9) * differs(x, edited)
            place = priority.argsort(dim=1, descending=True).argsort(1)
            edited = edited.where(place < self.edits - switching.long()[:, None], x)
        return offered.apply(edited, suited.argmax(1)).where(switching[:, None], edited) if suited.numel() else edited

    def scaled(self, factor: float) -> Self:
        return replace(self, numbers=self.numbers.scaled(factor))

    def without(self, frozen: Tensor) -> Self:
        return replace(
            self,
            numbers=self.numbers.without(frozen),
            options={column: values for column, values in self.options.items() if not frozen[column]},
            groups=[group for group in self.groups if not frozen[group].any()],
            blankable=self.blankable & ~frozen,
            fillable=self.fillable & ~frozen,
        )

    def size(self, x: Tensor, changed: Tensor) -> Tensor:
        """Switches have no size."""
        return self.numbers.size(x, changed)

    def project(self, x: Tensor, wish: Tensor, only: Tensor | None = None) -> Tensor:
        wish = wish.view_as(x)
        return self._with_switches(
            x, wish if only is None else wish.where(only, x), self.numbers.project(x, wish, only)
        )

    def toward(self, x: Tensor, changed: Tensor, share: Tensor | float) -> Tensor:
        return self._with_switches(x, changed, self.numbers.toward(x, changed, share))

    @cached_property
    def offered(self) -> Switches:
        """The switches that a search tries one by one."""
        like, offers = self.typical[0], list[tuple[Tensor | list[int], Tensor, bool]]()
        for column, values in self.options.items():
            counts = (self.typical[:, column, None] == values).sum(0)
            commonest = values[counts.argsort(descending=True, stable=True)[:_MOST_OFFERED]]
            offers += [([column], value, False) for value in commonest]
        for group in self.groups:
            categories = torch.eye(self.choices(group), len(group)).to(like)
            offers += [(group, hot, False) for hot in categories[:_MOST_OFFERED]]
        offers += [([column], like.new_tensor(torch.nan), False) for column in self.blankable.nonzero()[:, 0].tolist()]
        if self.fillable.any():
            shares = like.new_tensor(_FILLS)
            fills = self.numbers.snap(self.typical.nanquantile(shares, 0, interpolation="nearest"))
            for column in set(self.fillable.nonzero()[:, 0].tolist()) - set(self.options):
                held = fills[self.numbers.holds(fills)[:, column], column]
                offers += [([column], value, True) for value in held.unique()]
        offers = offers if self.switches else []
        values = like.new_zeros(len(offers), len(like))
        touched = torch.zeros_like(values, dtype=torch.bool)
        for index, (columns, value, _) in enumerate(offers):
            values[index, columns], touched[index, columns] = value.to(like), True
        unit = self.units[[int(columns[0]) for columns, *_ in offers]]
        return Switches(values, touched, unit, touched.new_tensor([fills for *_, fills in offers]))

    def _with_switches(self, x: Tensor, wish: Tensor, moved: Tensor) -> Tensor:
        return torch.where((self.numbers.epsilon == 0) | x.isnan() | wish.isnan(), wish.to(x.dtype), moved)
