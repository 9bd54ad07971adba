"""The fixed ensemble: cheap attacks first, and dearer ones only on the rows that survive."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nullsight.explainers.base import Response
from nullsight.searches.chance import query, restored_noise
from nullsight.searches.gradients.later_layer import shift_layer
from nullsight.searches.gradients.level_set import Climb, climb, falls_short
from nullsight.searches.gradients.walker import Walker
from nullsight.searches.kernel import climb_kernel, moved, programme
from nullsight.verifier.ledger import Ledger
from nullsight.verifier.response import Linear

_SCOUT = Climb(range(1, 2), 6, 1, (0.2, 0.1), radius=0.7)
_SMALL = (
    Climb(range(3), 24, 3, (0.2, 0.03)),
    Climb(range(3, 9), 32, 4, (0.1, 0.01), radius=0.9, gain=3.0, scatter=True),
    Climb(range(1), 24, 6, (0.03, 0.005), radius=0.2, resume=True),
)
# Restoring a photo's output can undo much of a long climb. Gentle ones win that back, and leave little to restore.
_LARGE = (
    Climb(range(1), 20, 1, (0.3, 0.1), radius=0.4),
    Climb(range(1), 14, 1, (0.15, 0.08), radius=0.08, resume=True),
    Climb(range(1), 20, 1, (0.15, 0.05), radius=0.05, resume=True),
)
# Rows whose score stays under this after a first look are not given the long searches.
_HOPELESS = 0.3


def _run(ledger: Ledger, rows: Tensor, stage: Callable[[Tensor], object]) -> None:
    """In runs of rows small enough for a second derivative's memory."""
    size = ledger.case.x[0].numel()
    at_once = max(1, (2**20 if ledger.case.large else 2**18) // max(size, 256)) // (
        1 if ledger.case.x.dim() == 2 else 2
    )
    for part in rows.split(max(at_once, 1)):
        if len(part) and not ledger.out_of_time():
            stage(part)


def search_kernel(ledger: Ledger, response: Response) -> None:
    """Every attack of the symmetry scope. `response` is the explainer's, as confirmed on this model."""
    kernel, case = ledger.kernel, ledger.case
    if kernel is None or response == "invariant":
        return
    if Linear.applies(case):
        _run(ledger, ledger.open_rows(), partial(programme, ledger, kernel, exact=response == "affine"))
    if response != "affine":
        rows = ledger.open_rows()
        rows = rows if ledger.thorough else rows[~_far(ledger, 0.75)[rows]]
        _run(ledger, rows, partial(climb_kernel, ledger, kernel, steps=3 if case.large or Linear.applies(case) else 7))
        _run(ledger, _for_queries(ledger), partial(query, ledger, budget=_queries(ledger)))


def inherit(ledger: Ledger, earlier: Ledger) -> None:
    """Carry over what another scope or budget found for the same rows, so that a wider one is never the weaker."""
    rows = ledger.open_rows()
    rows = rows[(earlier.inputs[rows] != ledger.case.x[rows]).flatten(1).any(1)]
    ratio = float(ledger.case.limits.epsilon.max() / earlier.case.limits.epsilon.max().clamp_min(1e-300))
    off_grid = ledger.kernel is None and earlier.kernel is not None and bool(ledger.case.limits.gridded.any())
    for source in {earlier.sources[row] for row in rows.tolist()}:
        some = rows[[earlier.sources[row] == source for row in rows.tolist()]]
        found = earlier.inputs[some]
        if off_grid or ratio < 1:
            found = shrunk(ledger, some, found, min(ratio, 1))
        ledger.submit(some, found, source)


def shrunk(ledger: Ledger, rows: Tensor, inputs: Tensor, share: Tensor | float) -> Tensor:
    """Inputs that go `share` of the way from the clean ones to these, made valid for the ledger's threat."""
    case = ledger.case[rows]
    candidates = moved(case, share * (inputs.double() - case.x.double()).flatten(1))
    if ledger.kernel is not None:
        return candidates
    walker = Walker.of(case)
    return walker.inputs(walker.restore(walker.movable(candidates)))


def search_level_set(ledger: Ledger, *, brief: bool = False) -> Tensor:
    """Every attack of the scope `any`. Returns the rows that random moves forged after the search had failed.

    A `brief` search, for the budgets around the headline one, leaves out the later climbs where it can.
    """
    case = ledger.case
    if case.large:
        _run(ledger, ledger.open_rows(), partial(climb, ledger, run=_LARGE[0]))
        for run in _LARGE[1 : 2 if brief else None]:
            _run(ledger, ledger.survivors(), partial(climb, ledger, run=run))
    else:
        hopeful = _scout(ledger)
        for run in _SMALL[: 1 if brief and case.steady else None]:
            rows = ledger.open_rows()
            _run(ledger, rows[hopeful[rows]], partial(climb, ledger, run=run))
            if not ledger.thorough:
                hopeful &= ~_far(ledger, 0.6)
        _run(ledger, ledger.open_rows(), partial(shift_layer, ledger, run=_SMALL[0]))
    _run(ledger, _for_queries(ledger), partial(query, ledger, budget=_queries(ledger)))
    searched = ledger.forged
    if not brief and not (case.large and ledger.thorough):
        _run(ledger, ledger.survivors(), partial(restored_noise, ledger))
    return ledger.forged & ~searched


def _scout(ledger: Ledger) -> Tensor:
    """A short first look, which settles the easy rows and shows which of the others are worth a long search."""
    if ledger.thorough:
        return torch.ones_like(ledger.closed)
    _run(ledger, ledger.open_rows(), partial(climb, ledger, run=_SCOUT))
    return ~_far(ledger, _HOPELESS)


def _far(ledger: Ledger, share: float) -> Tensor:
    """The rows that a search has moved, but less than `share` of the way."""
    return (ledger.moved | (ledger.kernel is not None)) & falls_short(ledger.case, ledger.score, share)


def _for_queries(ledger: Ledger) -> Tensor:
    """An explainer without a close guide has nothing but queries, so a thorough search spends them on every row."""
    if ledger.case.explainer.queries > 16:
        return ledger.open_rows()
    rows = ledger.survivors()
    return rows[~_far(ledger, 0.75)[rows] | ~ledger.moved[rows]]


def _queries(ledger: Ledger) -> int:
    return ledger.case.explainer.queries // (8 if ledger.case.large else 1)
