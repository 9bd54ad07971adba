"""A stepwise additive model as an ensemble with one tree a term, for the exact search over bins."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nullsight.families.trees.additive.terms import Table
from nullsight.families.trees.ensemble import Ensemble, InverseLink


def as_ensemble(tables: Sequence[Table], width: int, link: InverseLink) -> Ensemble:
    """Each axis of a table is a player of its own, and every leaf has the same cover."""
    column_of = [column for table in tables for column in table.columns]
    axes = [cuts for table in tables for cuts in table.cuts]
    cuts = [
        np.unique(np.hstack([[], *(own for own, at in zip(axes, column_of, strict=True) if at == column)]))
        for column in range(width)
    ]
    # For each player, the column's last bin before each of its own bins but the first. The blank comes last.
    last = [
        np.append(np.searchsorted(cuts[at], own), len(cuts[at])).tolist()
        for own, at in zip(axes, column_of, strict=True)
    ]
    nodes: list[list[Any]] = []

    def grow(values: np.ndarray, starts: tuple[int, ...], player: int) -> int:
        """Add the tree of this block of a table, which begins at these bins. Returns its root."""
        nodes.append(node := [-1, -1, 0, -1, values.size, values.flat[0]])
        root, axis = len(nodes) - 1, max(range(values.ndim), key=values.shape.__getitem__)
        if values.size > 1 and values.min() < values.max():
            half = values.shape[axis] // 2
            later = tuple(start + half * (at == axis) for at, start in enumerate(starts))
            before, after = (values[(slice(None),) * axis + (part,)] for part in (slice(half), slice(half, None)))
            node[:4] = (
                grow(before, starts, player),
                grow(after, later, player),
                player + axis,
                last[player + axis][later[axis] - 1],
            )
            node[5] = 0
        return root

    players = np.cumsum([0, *(len(table.columns) for table in tables)]).tolist()
    roots = [
        grow(table.values[..., 0], (0,) * len(table.columns), first)
        for table, first in zip(tables, players, strict=False)
    ]
    *indices, cover, value = np.array(nodes, float).T
    left, right, player, cut = (array.astype(np.int32) for array in indices)
    return Ensemble(
        edges=tuple(np.nextafter(own, -np.inf) for own in cuts),
        column_of=np.array(column_of, np.int32),
        roots=np.array(roots, np.int32),
        output=np.zeros(len(roots), np.int32),
        base=np.zeros(1),
        left=left,
        right=right,
        player=player,
        cut=cut,
        blank_left=np.zeros(len(nodes), bool),
        mask_at=np.full(len(nodes), -1, np.int32),
        masks=np.zeros(0, bool),
        cover=cover.copy(),
        value=value[:, None].copy(),
        link=link,
    )
