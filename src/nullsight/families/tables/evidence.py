"""What the audited and reference rows show of each column, once outlier rows are set aside."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nullsight.core.inputs import is_finite, thinned
from nullsight.core.schema import Schema
from nullsight.core.summary import FEWEST_ROWS, Summary, outlier_rows, summarise
from nullsight.errors import InputError

# Two independent flags that should meet in this many rows meet in none once in a thousand tables.
_NO_CHANCE = 7


@dataclass(frozen=True, eq=False)
class Evidence:
    """Each statistic is worked out only if a threat needs it."""

    schema: Schema
    x: Tensor
    reference: Tensor | None

    @cached_property
    def typical(self) -> Tensor:
        """The reference rows, or else the audited ones, without those that are set aside."""
        return _without(self._given, self._outliers_given)

    @cached_property
    def summary(self) -> Summary:
        return summarise(self.schema.observations(self.typical))

    @cached_property
    def own(self) -> Summary:
        """The summary of the audited rows that are not set aside."""
        if self.reference is None:
            return self.summary
        return summarise(self.schema.observations(_without(self.x, self._outlier_inputs)))

    @property
    def deviations(self) -> Tensor:
        """Each feature's standard deviation, which a budget may be given in."""
        if (rows := self.summary.rows) < (FEWEST_ROWS if self.reference is None else 2):
            raise InputError(
                f"A budget in standard deviations needs reference data, or at least {FEWEST_ROWS} input rows; there "
                f"are {rows}. Pass reference=, or give epsilon in the inputs' own units."
            )
        return self.summary.std

    @property
    def blanks(self) -> Tensor:
        """The flat mask of the features in which the reference has blanks."""
        return self._given.isnan().any(0).flatten()

    def values_of(self, columns: Iterable[int]) -> dict[str | int, list[float]]:
        """The values that each of these columns takes, under its label."""
        by_label = {}
        for column in sorted(columns):
            values = torch.cat([self.typical[:, column], _without(self.x, self._outlier_inputs)[:, column]])
            by_label[self.schema.label(column)] = values[~values.isnan()].unique().tolist()
        return by_label

    def one_hot_groups(self, eligible: Tensor) -> list[list[str | int | None]]:
        """Runs of neighbouring `eligible` columns of 0 and 1, of which no row has two.

        A run that is all 0 in some rows ends in None, and counts only as far as chance cannot explain it.
        """
        if not self.schema.tabular or not eligible.any():
            return []
        values = (self.typical if self.reference is None else torch.cat([self.x, self.typical])).cpu()
        binary = (((values == 0) | (values == 1)).all(0) & eligible.cpu()).tolist()
        binary = [flag and column not in self.schema.levels for column, flag in enumerate(binary)]
        groups: list[list[str | int | None]] = []
        start = 0
        while start < len(binary):
            end, related, total = start, start, torch.zeros(len(values))
            while end < len(binary) and binary[end] and (total + values[:, end]).max() <= 1:
                expected = float(total.mean() * values[:, end].sum())
                if related == end and (end == start or expected >= _NO_CHANCE or self._same_stem(start, end)):
                    related = end + 1
                total, end = total + values[:, end], end + 1
            complete = bool((total == 1).all())
            end = end if complete else related
            if end - start > 1:
                groups.append([*map(self.schema.label, range(start, end)), *[None] * (not complete)])
            start = max(end, start + 1)
        return groups

    def _same_stem(self, first: int, other: int) -> bool:
        """Whether two columns are named as encoders name one column's categories: `job_clerk` and `job_manager`."""
        stem = str(self.schema.label(first)).rpartition("_")[0]
        return bool(stem) and str(self.schema.label(other)).startswith(f"{stem}_")

    def set_aside(self) -> dict[str, list[int]]:
        """The positions of the outlier rows, in the inputs and in the reference data."""
        reference = [] if self.reference is None else self._outliers_given.tolist()
        return {"inputs": self._outlier_inputs.tolist(), "reference": reference}

    @property
    def _given(self) -> Tensor:
        return self.x if self.reference is None else self.reference

    @cached_property
    def _outliers_given(self) -> Tensor:
        return self._outliers(self._given)

    @cached_property
    def _outlier_inputs(self) -> Tensor:
        if self.reference is None or not self.schema.tabular:
            return self._outliers_given
        pooled = self._outliers(torch.cat([self.x, thinned(self.typical, 20_000)]))
        outliers = pooled[pooled < len(self.x)]
        return outliers if len(outliers) < len(self.x) else outliers[:0]

    def _outliers(self, rows: Tensor) -> Tensor:
        return outlier_rows(rows, frozenset(self.schema.levels)) if self.schema.tabular else torch.arange(0)


def _without(rows: Tensor, dropped: Tensor) -> Tensor:
    """An infinity has no size, so it counts as a blank."""
    if not is_finite(rows):
        rows = rows.masked_fill(rows.isinf(), torch.nan)
    return rows[torch.ones(len(rows), dtype=torch.bool).index_fill(0, dropped, False)] if len(dropped) else rows
