"""What each feature's values look like, whatever blanks and outliers they hold."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nullsight.core.schema import Schema

# A column with at most this many whole values is read as categories.
MOST_CATEGORIES = 10
# In skewed but ordinary columns the standard deviation stays under twice the interquartile range.
_HEAVY_TAIL = 2.0
# Outliers are few, and lie this many times as far from the median as any other value does.
_MOST_OUTLIERS, _GAP = 0.05, 4.0
# One value that is repeated may fill more of its column, as a placeholder does, if it lies this much further out.
_MOST_REPEATED, _REPEATED_GAP = 0.25, 20.0
# A column with fewer values off its median shows little of its scale, so the gap must be wider than 8 bits allow.
_FEW_VALUES, _SPARSE_GAP = 20, 300.0


@dataclass(frozen=True)
class Summary:
    """Statistics per feature, over its filled cells, on the CPU.

    `spread` is the standard deviation, held down where a heavy tail would make it dwarf the usual differences between
    rows. `levels` counts distinct values, and `singles` those that occur once. `whole` is true of integers, and
    `blanks` where a value is missing.
    """

    rows: int
    median: Tensor
    std: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor
    whole: Tensor
    levels: Tensor
    singles: Tensor
    blanks: Tensor
    eight_bit: Tensor

    @property
    def categorical(self) -> Tensor:
        """The columns whose few values read as categories: at most two, or a few whole numbers.

        Whole numbers that are far apart and mostly occur once are amounts, in a column that is mostly zero.
        """
        codes = (2 * self.singles < self.levels) | (self.high - self.low <= MOST_CATEGORIES**2)
        return (self.levels <= 2) | (self.whole & (self.levels <= MOST_CATEGORIES) & codes)


def summarise(values: Tensor) -> Summary:
    """`values` is [rows, ...]."""
    resolution = torch.finfo(values.dtype).eps
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        parts = [_statistics(block, resolution) for block in _blocks(values)]
    joined = (
        torch.from_numpy(np.concatenate(statistic)).reshape(values.shape[1:]) for statistic in zip(*parts, strict=True)
    )
    return Summary(len(values), *joined)


def typical_row(schema: Schema, rows: Tensor) -> Tensor:
    """Each number's mean, and each category's commonest value, over the cells that are filled."""
    row = rows.nanmean(0) if schema.tabular else rows.mean(0)
    for column in (*schema.levels, *schema.marked):
        filled = rows[~rows[:, column].isnan(), column]
        row[column] = filled.mode().values if len(filled) else torch.nan
    return row


def outlier_rows(values: Tensor, skipped: frozenset[int] = frozenset()) -> Tensor:
    """The rows of a table that hold a value far from all others, such as a placeholder or a column's total.

    The `skipped` columns are not looked at. At most half of the rows is named, the furthest out.
    """
    excess = np.zeros(len(values))
    most, few = int(_MOST_REPEATED * len(values)), max(3, int(_MOST_OUTLIERS * len(values)))
    columns = [column for column in range(values.shape[1]) if column not in skipped]
    for block in _blocks(values[:, columns] if skipped else values) if most else ():
        ordered = np.sort(block)
        distance = np.nan_to_num(np.abs(block - _quantile(ordered, _filled(ordered), 0.5)[:, None]))
        tail = np.sort(distance)[:, -most - 1 :]
        beyond = np.arange(most, 0, -1)
        within = (distance > 0).sum(1, keepdims=True) - beyond
        gap = np.where(within < _FEW_VALUES, _SPARSE_GAP, np.where(beyond <= few, _GAP, _REPEATED_GAP))
        # A few outliers may lie beyond a placeholder.
        repeated = tail[:, 1:] == tail[:, -min(few, most) - 1, None]
        gaps = (tail[:, 1:] > gap * tail[:, :-1]) & (within >= 2 * beyond) & ((beyond <= few) | repeated)
        if (has_gap := gaps.any(1)).any():
            edge = tail[has_gap, gaps[has_gap].argmax(1)]
            excess = np.maximum(excess, (distance[has_gap] / edge[:, None]).max(0))
    furthest = np.argsort(-excess, kind="stable")[: max(3, len(values) // 2)]
    return torch.from_numpy(np.sort(furthest[excess[furthest] > 1]))


def _blocks(values: Tensor) -> Iterator[np.ndarray]:
    """Runs of features, [features, rows], of bounded size."""
    for part in values.flatten(1).split(max(1, 2**20 // len(values)), dim=1):
        yield part.T.cpu().double().contiguous().numpy()


def _filled(ordered: np.ndarray) -> np.ndarray:
    return (~np.isnan(ordered)).sum(1)


def _quantile(ordered: np.ndarray, count: np.ndarray, share: float, start: np.ndarray | int = 0) -> np.ndarray:
    """Of the `count` values from `start` on, in each sorted row; 0 where there are none."""
    places = np.minimum(start + (share * (count - 1)).round().astype(int).clip(0), ordered.shape[1] - 1)
    return np.where(count > 0, ordered[np.arange(len(ordered)), places], 0)


def _statistics(block: np.ndarray, resolution: float) -> tuple[np.ndarray, ...]:
    ordered = np.sort(block)
    count = _filled(ordered)
    low, first, median, third, high = (_quantile(ordered, count, share) for share in (0, 0.25, 0.5, 0.75, 1))
    blanks = count < block.shape[1]
    std = np.where(high > low, (np.nanstd if blanks.any() else np.std)(block, axis=1, ddof=1), 0)
    # Where most values are the same, the interquartile range is 0, and the others show the scale.
    distance = np.sort(np.abs(ordered - median[:, None]))
    same = (distance == 0).sum(1)
    usual = np.maximum(third - first, _quantile(distance, count - same, 0.5, same))
    whole = ~(np.abs(ordered - ordered.round()) > 0).any(1)
    levels = (np.diff(ordered) > 0).sum(1) + (count > 0)
    new = np.diff(ordered, prepend=np.nan, append=np.nan) != 0
    singles = (new[:, 1:] & new[:, :-1] & ~np.isnan(ordered)).sum(1)
    eight_bit = ~(np.abs(ordered * 255 - (ordered * 255).round()) > max(1e-3, 255 * resolution)).any(1)
    return median, std, np.minimum(std, _HEAVY_TAIL * usual), low, high, whole, levels, singles, blanks, eight_bit


class TrainingStatistics(NamedTuple):
    """Some `values` of the audited rows, [rows, columns], and the centre and spread that they had in the `source`."""

    source: str
    values: Tensor
    centre: Tensor
    spread: Tensor


# With fewer rows, a column's spread is too uncertain to set a budget by.
FEWEST_ROWS = 30
