"""The few values of each term that can matter to a concave goal: its extremes, and those nearest to zero."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch

from nullsight.core.case import Case
from nullsight.families.tables.edits import TableEdits
from nullsight.families.trees.additive.terms import Additive, Table

# A term's options: to stay, four by a move of its number, and four by a switch.
STAY, MOVES, SWITCHES = 0, slice(1, 5), slice(5, 9)


@dataclass(frozen=True)
class Options:
    """`change` is [rows, terms, 9], and `inputs` has the column's value for each, [rows, columns, 9].

    An interaction has its range as its moves, as if it were free of the other terms. A row is `covered` if no allowed
    edit takes a term beyond its options.
    """

    change: np.ndarray
    inputs: np.ndarray
    covered: np.ndarray


def find_options(case: Case, terms: Additive) -> Options:
    x, clean = (values.cpu().double().numpy() for values in (case.x, case.state.clean))
    low, high, switches, covered = _reach(case, terms)
    output = case.target.cpu().numpy().clip(max=case.model.task.outputs - 1)
    own, *ends = np.split(terms.values(np.vstack([x, low, high]))[np.arange(3 * len(x)), np.tile(output, 3)], 3)
    turns = [_turning_points(terms, column) for column in range(x.shape[1])]
    asked = [
        np.hstack([() if column in terms.tables else turns[column], switches[column]]) for column in range(x.shape[1])
    ]
    answers = terms.alone(asked) if any(map(len, asked)) else [np.zeros((0, case.model.task.outputs))] * x.shape[1]
    may_switch = np.ones(x.shape, bool) if case.box.ways is None else case.box.ways.all(1).cpu().numpy()
    change, inputs = np.zeros((*own.shape, 9)), np.repeat(x[..., None], 9, 2)
    for column, points in enumerate(turns):
        table, lo, hi = terms.tables.get(column), low[:, column, None], high[:, column, None]
        at_turns, at_switches = np.split(answers[column], [len(answers[column]) - len(switches[column])])
        first, last = np.searchsorted(points, lo, "right"), np.searchsorted(points, hi, "right")
        inside = np.minimum(first + np.arange((last - first).max()), last - 1)
        if table is not None:
            # A value in the middle of a bin stays there however it is stored.
            points, at_turns = (points + np.append(points[1:], points[-1:] + 1)) / 2, table.values[1:]
        values = np.hstack([ends[0][:, column, None], ends[1][:, column, None], at_turns[inside, output[:, None]]])
        values[:, 2:] = np.where(first < last, values[:, 2:], values[:, :1])
        places = np.hstack([lo, hi, np.where(first < last, points[inside].clip(lo, hi), lo)])
        moves = _extremes(values - own[:, column, None], places, clean[:, column], smooth=table is None)
        change[:, column, MOVES], inputs[:, column, MOVES] = moves
        # Filling a blank in is a switch.
        filled = np.isnan(x[:, column, None]) & ~np.isnan(lo)
        values = np.hstack(
            [moves[0] * filled, (at_switches[:, output].T - own[:, column, None]) * may_switch[:, column, None]]
        )
        places = np.hstack([np.where(filled, moves[1], x[:, column, None]), np.tile(switches[column], (len(x), 1))])
        change[:, column, SWITCHES], inputs[:, column, SWITCHES] = _extremes(values, places, clean[:, column])
        change[:, column, MOVES] *= ~filled
    switching = np.array([len(values) > 0 for values in switches]) | (np.isnan(x) & ~np.isnan(low))
    for term in range(x.shape[1], terms.count):
        least, most = _range(terms.tables[term], output, low, high, switching) - own[:, term]
        change[:, term, MOVES] = np.stack([least, most, *[(-clean[:, term]).clip(least, most)] * 2], 1)
    return Options(np.nan_to_num(change), inputs, covered & np.isfinite(change).all((1, 2)))


def _reach(case: Case, terms: Additive) -> tuple[np.ndarray, np.ndarray, list[np.ndarray], np.ndarray]:
    """Each number's lowest and highest value, what each column can be switched to, and the rows that this covers."""
    space, box = getattr(case.space, "inner", case.space), case.box
    low, high = (end.cpu().double().numpy().copy() for end in box.ends(case.x))
    switches, covered = [np.zeros(0)] * low.shape[1], np.ones(len(low), bool)
    if not isinstance(space, TableEdits) or not space.switches:
        return low, high, switches, covered
    for column in range(low.shape[1]):
        options = space.options.get(column, torch.zeros(0)).cpu().numpy()
        switches[column] = np.append(options, [np.nan] * bool(space.blankable[column]))
        if space.fillable[column] and column not in space.options:
            blank, bounds = (
                case.x[:, column].isnan().cpu().numpy(),
                np.array([float(box.low[column]), float(box.high[column])]),
            )
            known = np.hstack([0, space.typical[:, column].nan_to_num(0).cpu(), _turning_points(terms, column)])
            low[blank, column], high[blank, column] = np.where(
                np.isinf(bounds), [known.min() - 1, known.max() + 1], bounds
            )
            covered &= ~blank | (column in terms.tables or np.isfinite(bounds).all())
    return low, high, switches, covered & (not space.groups)


def _turning_points(terms: Additive, column: int) -> np.ndarray:
    """The values at which a column's term may jump."""
    if column in terms.tables:
        return terms.tables[column].cuts[0]
    breaks = terms.reading.breaks.get(column, np.zeros(0))
    return np.unique(np.hstack([breaks, *np.nextafter(breaks, [[-np.inf], [np.inf]])]))


def _extremes(
    change: np.ndarray, places: np.ndarray, clean: np.ndarray, *, smooth: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Of [rows, values], the least and the greatest change, and those that come nearest to 0 from either side."""
    after = clean[:, None] + change
    below, above = np.where(after <= 0, after, -np.inf).argmax(1), np.where(after >= 0, after, np.inf).argmin(1)
    chosen = np.stack([change.argmin(1), change.argmax(1), below, above], 1)
    change, places = (np.take_along_axis(array, chosen, 1) for array in (change, places))
    if smooth:
        crosses = (change[:, 2] < -clean) & (-clean < change[:, 3])
        share = (-clean - change[:, 2])[crosses] / (change[:, 3] - change[:, 2])[crosses]
        places[crosses, 2] += share * (places[:, 3] - places[:, 2])[crosses]
        change[crosses, 2] = -clean[crosses]
    return change, places


def _range(table: Table, output: np.ndarray, low: np.ndarray, high: np.ndarray, switching: np.ndarray) -> np.ndarray:
    """An interaction's least and greatest value, [2, rows]. A column that can be switched may reach any bin."""
    ends = np.empty((2, len(low)))
    spans = [
        np.where(
            switching[:, column],
            [[0], [size]],
            [table.bins(axis, low[:, column]), table.bins(axis, high[:, column]) + 1],
        ).T.tolist()
        for axis, (column, size) in enumerate(zip(table.columns, table.values.shape, strict=False))
    ]
    for row, (own, *span) in enumerate(zip(output.tolist(), *spans, strict=True)):
        block = table.values[(*itertools.starmap(slice, span), own)]
        ends[:, row] = block.min(), block.max()
    return ends
