"""Covering the level set of a model with few inputs, where a climb has too few ways to go."""

from torch import Tensor
from torch.quasirandom import SobolEngine

from nullsight.core.case import Case
from nullsight.core.ledger import Ledger
from nullsight.core.steps import Search, submit_best
from nullsight.families.networks.search.last_resort import FEW_QUERIES, query_budget
from nullsight.families.networks.search.projector import LevelSetProjector
from nullsight.families.networks.search.schedules import can_climb
from nullsight.families.tables.search import QuerySearch

# With more features, even points lie too far apart to find what the climbs miss.
_MOST_FEATURES = 6
# Points a row in each round: the first covers the box, and the others close in on the best point so far.
_ROUNDS = ((64, 1.0), (192, 1.0), (48, 0.3), (32, 0.08))
_POINTS_AT_ONCE = 2**14


class Scatter(Search):
    """Even points in the box are each moved to the clean output, which also finds its separate branches.

    Without gradients they stay where they fall, and those that keep the output count.
    """

    def applies(self, case: Case) -> bool:
        searched = (can_climb(case) and query_budget(case.explainer, case.x) <= FEW_QUERIES) or QuerySearch().applies(
            case
        )
        return searched and 0 < int(case.box.movable.sum()) <= _MOST_FEATURES

    def run(self, ledger: Ledger) -> None:
        engine = SobolEngine(int(ledger.case.box.movable.sum()), scramble=True, seed=0)
        for count, radius in _ROUNDS[: 1 if ledger.effort.brief else None]:
            points = 2 * engine.draw(count).to(ledger.case.x.device) - 1
            for rows in ledger.survivors().split(_POINTS_AT_ONCE // count):
                if len(rows) and not ledger.out_of_time():
                    self._try(ledger, rows, points, radius)

    def _try(self, ledger: Ledger, rows: Tensor, points: Tensor, radius: float) -> None:
        copies = rows.repeat_interleave(len(points))
        case = ledger.case[copies]
        projector = LevelSetProjector.of(case)
        centre = projector.home if radius == 1 else projector.movable(ledger.inputs[copies].flatten(1)).nan_to_num(0)
        # Reaching past the box puts a share of the points on its faces, where optima often lie.
        place = (centre + 1.2 * radius * projector.unit * points.repeat(len(rows), 1)).clamp(
            projector.low, projector.high
        )
        if can_climb(case):
            candidates = projector.inputs(projector.restore(place, shares=(1.0,)))
        else:
            candidates = case.space.project(case.x, projector.inputs(place))
        submit_best(ledger, copies, candidates, "scatter")
