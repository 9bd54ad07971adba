"""Restating a library's splits on bins of the user's columns.

The preprocessing is run, never imitated: each edge is found by bisection over the float64 values, so it holds every
rounding that the pipeline and the library make.
"""

from collections.abc import Callable, Sequence

import numpy as np

from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.preprocessing import LARGEST, Source
from nullsight.families.trees.readers.base import ParsedTrees

Levels = Sequence[Sequence[object] | None]
# The preprocessing is given this many values at a time, which bounds the memory of its output.
_BATCH_VALUES = 2**22
# A column of whole or float32 numbers rounds values onto a break, so its surroundings are tried at every scale.
_LADDER = np.outer([-1, 1], 0.5 ** np.arange(40)).ravel()


def bind(
    parsed: ParsedTrees,
    sources: Sequence[Source],
    levels: Levels,
    features: Callable[[np.ndarray], np.ndarray],
    blank_row: np.ndarray,
) -> Ensemble:
    """`features` turns [rows, columns] of the user's into [rows, players], each made from its source.

    `blank_row` is blank wherever the preprocessing accepts that.
    """
    sizes = [len(tree.left) for tree in parsed.trees]
    roots = np.cumsum([0, *sizes[:-1]])
    left, right, player, threshold, blank_left, cover, value = (
        np.concatenate([getattr(tree, name) for tree in parsed.trees])
        for name in ("left", "right", "feature", "threshold", "blank_left", "cover", "value")
    )
    inner = left >= 0
    left, right = (np.where(inner, child + np.repeat(roots, sizes), -1) for child in (left, right))
    player = np.where(inner, player, 0)
    listed = {root + n: codes for root, t in zip(roots, parsed.trees, strict=True) for n, codes in t.categories.items()}
    is_listed = np.isin(np.arange(len(left)), list(listed))
    order = np.flatnonzero(inner)[np.argsort(player[inner], kind="stable")]
    nodes_of = np.split(order, np.cumsum(np.bincount(player[inner], minlength=len(sources)))[:-1])
    cuts = []
    for nodes in nodes_of:
        codes = [listed[node] + side for node in nodes[is_listed[nodes]] for side in (-0.5, 0.5)]
        cuts.append(np.unique(np.concatenate([threshold[nodes[~is_listed[nodes]]], *codes, parsed.blanked])))

    probe = _Probe(sources, levels, features)
    edges, values = _find_edges(probe, cuts)
    blanks = features(blank_row[None])[0]
    cut, mask_at, masks, used = np.full(len(left), -1), np.full(len(left), -1), [np.zeros(0, bool)], 0
    unnamed = set(parsed.unnamed)
    for feature, nodes in enumerate(nodes_of):
        seen, blank = values[feature], blanks[feature]
        if not np.isin(np.concatenate([[], *(listed[node] for node in nodes[is_listed[nodes]])]), seen).all():
            unnamed.add(feature)
        rising, falling = (np.all(signed[:-1] <= signed[1:]) and not np.isnan(signed[0]) for signed in (seen, -seen))
        by_cut = ~is_listed[nodes] & (rising or falling)
        for node in nodes[~by_cut]:
            at = np.append(seen, blank)
            goes_left = np.isin(at, listed[node]) if is_listed[node] else at <= threshold[node]
            masks.append(np.where(np.isnan(at), blank_left[node], goes_left))
            mask_at[node], used = used, used + len(at)
        nodes = nodes[by_cut]
        if not np.isnan(blank):
            blank_left[nodes] = blank <= threshold[nodes]
        if rising:
            cut[nodes] = np.searchsorted(seen, threshold[nodes], "right") - 1
        else:
            cut[nodes] = np.searchsorted(-seen, -threshold[nodes]) - 1
            left[nodes], right[nodes], blank_left[nodes] = right[nodes], left[nodes], ~blank_left[nodes]
    return Ensemble(
        edges=tuple(edges),
        column_of=np.array([source.column for source in sources], np.int32),
        roots=roots.astype(np.int32),
        output=np.array([tree.output for tree in parsed.trees], np.int32),
        base=parsed.base,
        stated_base=parsed.stated_base,
        left=left.astype(np.int32),
        right=right.astype(np.int32),
        player=player.astype(np.int32),
        cut=cut.astype(np.int32),
        blank_left=blank_left,
        mask_at=mask_at.astype(np.int32),
        masks=np.concatenate(masks),
        cover=cover.astype(float),
        value=np.where(inner[:, None], 0.0, value),
        link=parsed.link,
        slope=parsed.slope,
        unnamed_levels=frozenset(sources[feature].column for feature in unnamed if sources[feature].levels),
    )


def sample_rows(levels: Levels) -> np.ndarray:
    """[rows, columns] that hold every level, and 1 for each number, which logarithms and roots accept."""
    steps = np.arange(max([2, *(len(categories) for categories in levels if categories is not None)]), dtype=float)
    return np.stack(
        [np.ones_like(steps) if categories is None else steps % len(categories) for categories in levels], axis=1
    )


class _Probe:
    """Asks the preprocessing about all columns at once, since no feature reads two of them."""

    def __init__(
        self,
        sources: Sequence[Source],
        levels: Levels,
        features: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.sources, self.levels, self.features = sources, levels, features
        self.usual = sample_rows(levels)[:1]
        self.players: list[list[int]] = [[] for _ in levels]
        for player, source in enumerate(sources):
            self.players[source.column].append(player)

    def at(self, points: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Some values of each column -> for each column, [its values, its players]."""
        batches: list[list[np.ndarray]] = [[np.empty((0, len(players)))] for players in self.players]
        most, step = max(map(len, points)), max(1, _BATCH_VALUES // max(len(self.sources), len(points)))
        for start in range(0, most, step):
            parts = [values[start : start + step] for values in points]
            rows = self.usual.repeat(min(step, most - start), axis=0)
            for column, part in enumerate(parts):
                rows[: len(part), column] = part
            made = self.features(rows)
            for column, part in enumerate(parts):
                batches[column].append(made[: len(part), self.players[column]])
        return [np.concatenate(blocks) for blocks in batches]


def _find_edges(probe: _Probe, cuts: list[np.ndarray]) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
    """Each column's edges, and each player's value in each of its column's bins.

    Two values whose players all lie between the same cuts have only such values between them. Every other gap is
    halved until its ends are neighbouring floats.
    """

    def differ(column: int, values: np.ndarray) -> np.ndarray:
        changes = np.zeros(len(values) - 1, bool)
        for player, own in zip(probe.players[column], values.T, strict=True):
            cell = own if probe.sources[player].stepped else np.searchsorted(cuts[player], own) + np.isnan(own)
            changes |= cell[1:] != cell[:-1]
        return changes

    points = [_first_points(probe, column, cuts) for column in range(len(probe.levels))]
    values = probe.at(points)
    while True:
        gaps, middles = [], []
        for column, known in enumerate(points):
            keep = np.ones(len(known), bool)
            open_gap = differ(column, values[column]) & (probe.levels[column] is None)
            if probe.levels[column] is None:
                keep[1:-1] = open_gap[1:] | open_gap[:-1]
            rank = _rank(known)
            open_gap &= rank[:-1] + 1 < rank[1:]
            low, high = rank[:-1][open_gap], rank[1:][open_gap]
            middles.append(_unrank((low >> 1) + (high >> 1) + (low & high & 1)))
            points[column], values[column] = known[keep], values[column][keep]
            gaps.append(np.searchsorted(points[column], middles[-1]))
        if not any(map(len, middles)):
            break
        for column, made in enumerate(probe.at(middles)):
            points[column] = np.insert(points[column], gaps[column], middles[column])
            values[column] = np.insert(values[column], gaps[column], made, axis=0)
    edges, in_bins = [], dict[int, np.ndarray]()
    for column, known in enumerate(points):
        ends = differ(column, values[column]) | (probe.levels[column] is not None)
        edges.append(known[:-1][ends] + (0.0 if probe.levels[column] is None else 0.5))
        in_bins.update(zip(probe.players[column], values[column][np.append(ends, True)].T, strict=True))
    return edges, in_bins


def _first_points(probe: _Probe, column: int, cuts: list[np.ndarray]) -> np.ndarray:
    """Every level, or a number's limits with the likely edges, which for a bare model are all of them."""
    if (levels := probe.levels[column]) is not None:
        return np.arange(len(levels), dtype=float)
    sources = {player: probe.sources[player] for player in probe.players[column]}
    likely = np.concatenate([[], *(cuts[player] for player, source in sources.items() if source.plain)])
    breaks = np.concatenate([[], *(source.breaks for source in sources.values())])
    likely = np.concatenate([likely, breaks, (breaks[:, None] + np.maximum(1, abs(breaks))[:, None] * _LADDER).ravel()])
    floor = max((source.floor for source in sources.values()), default=-LARGEST)
    ceiling = min((source.ceiling for source in sources.values()), default=LARGEST)
    points = np.concatenate([likely, *np.nextafter(likely, [[-np.inf], [np.inf]]), [floor, 1.0, ceiling]])
    return np.unique(points.clip(floor, ceiling))


def _rank(values: np.ndarray) -> np.ndarray:
    """Integers in the order of the floats, in which neighbours differ by one."""
    return np.abs(values).view(np.int64) * np.where(values < 0, -1, 1)


def _unrank(ranks: np.ndarray) -> np.ndarray:
    return np.abs(ranks).view(np.float64) * np.where(ranks < 0, -1, 1)
