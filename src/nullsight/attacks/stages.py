"""The fixed ensemble: cheap attacks first, and dearer ones only on the rows that survive."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nullsight.attacks.chance import query, restored_noise
from nullsight.attacks.kernel import climb_kernel, programme
from nullsight.attacks.later_layer import shift_layer
from nullsight.attacks.level_set import Climb, climb
from nullsight.attacks.walker import Walker
from nullsight.explainers.base import Response
from nullsight.verifier.ledger import Ledger
from nullsight.verifier.response import Linear

_SCOUT = Climb(range(1, 2), 6, 1, (0.2, 0.1), radius=0.7)
_SMALL = (
    Climb(range(3), 24, 3, (0.2, 0.03)),
    Climb(range(3, 9), 32, 4, (0.1, 0.01), scatter=True),
    Climb(range(1), 24, 6, (0.03, 0.005), radius=0.2, resume=True),
)
_LARGE = (Climb(range(1), 24, 1, (0.3, 0.1)), Climb(range(1), 60, 2, (0.2, 0.1), radius=0.3, resume=True))
# Rows whose score stays under this after a first look are not given the long searches.
_HOPELESS = 0.3


def _run(ledger: Ledger, rows: Tensor, stage: Callable[[Tensor], object]) -> None:
    """In runs of rows small enough for a second derivative's memory."""
    size = ledger.case.x[0].numel()
    at_once = max(1, (2**18 if size <= 4096 else 2**20) // max(size, 256)) // (1 if ledger.case.x.dim() == 2 else 2)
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
        _run(ledger, ledger.open_rows(), partial(climb_kernel, ledger, kernel, steps=4 if case.large else 7))
        _run(ledger, _for_queries(ledger), partial(query, ledger, budget=_queries(ledger)))


def inherit(ledger: Ledger, earlier: Ledger, rows: Tensor | None = None) -> None:
    """Carry over what a narrower scope or a smaller budget found, so that this search is never the weaker.

    `rows` says which of this ledger's rows the earlier one's are.
    """
    found = (earlier.inputs != earlier.case.x).flatten(1).any(1)
    rows = found.nonzero()[:, 0] if rows is None else rows[found]
    candidates = earlier.inputs[found]
    if len(rows) and ledger.kernel is None and earlier.kernel is not None and ledger.case.limits.gridded.any():
        walker = Walker.of(ledger.case[rows])
        candidates = walker.inputs(walker.restore(walker.movable(candidates.flatten(1))))
    ledger.submit(rows, candidates, "kernel" if earlier.kernel is not None else "level-set")


def search_level_set(ledger: Ledger) -> Tensor:
    """Every attack of the scope `any`. Returns the rows that random moves forged after the search had failed."""
    case = ledger.case
    if case.large:
        first, second = _LARGE
        _run(ledger, ledger.open_rows(), partial(climb, ledger, run=first))
        _run(ledger, ledger.survivors(), partial(climb, ledger, run=second))
        hopeful = torch.ones_like(ledger.closed)
    else:
        hopeful = _scout(ledger)
        for run in _SMALL:
            rows = ledger.open_rows()
            _run(ledger, rows[hopeful[rows]], partial(climb, ledger, run=run))
            if not ledger.thorough:
                hopeful &= ~_far(ledger, 0.6)
        _run(ledger, ledger.open_rows(), partial(shift_layer, ledger, run=_SMALL[0]))
    _run(ledger, _for_queries(ledger), partial(query, ledger, budget=_queries(ledger)))
    searched = ledger.forged
    _run(ledger, ledger.survivors(), partial(restored_noise, ledger, draws=1))
    return ledger.forged & ~searched


def _scout(ledger: Ledger) -> Tensor:
    """A short first look, which settles the easy rows and shows which of the others are worth a long search."""
    if ledger.thorough:
        return torch.ones_like(ledger.closed)
    _run(ledger, ledger.open_rows(), partial(climb, ledger, run=_SCOUT))
    return ~_far(ledger, _HOPELESS)


def _far(ledger: Ledger, share: float) -> Tensor:
    """Rows that have covered less than `share` of the way from the clean score to the threshold.

    Only an explainer that averages over many points moves steadily enough for that to predict a longer search.
    """
    case = ledger.case
    resting = case.goal.score(case.aim, case.aim.clean)
    steady = case.explainer.linearised() is not None and case.explainer.guide(case.x) is not case.explainer
    return steady & ledger.moved & (ledger.score - resting < share * (1 - resting))


def _for_queries(ledger: Ledger) -> Tensor:
    """An explainer without a close guide has nothing but queries, so a thorough search spends them on every row."""
    return ledger.open_rows() if ledger.case.explainer.queries > 16 else ledger.survivors()


def _queries(ledger: Ledger) -> int:
    return ledger.case.explainer.queries // (8 if ledger.case.large else 1)
