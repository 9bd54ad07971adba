"""The verdict on each input, and why a search could not work where it could not."""

import torch
from torch import Tensor

from nullsight.explainers.calculus import gradient
from nullsight.models.model import predict, rows_per_pass
from nullsight.verifier.case import Case
from nullsight.verifier.checks import drift
from nullsight.verifier.ledger import Ledger

RANDOM_MODEL = "the model gives different outputs for the same input, from call to call or from batch to batch"
NO_ROOM = "no feature can move within this budget"
NO_ATTRIBUTION = "the explanation is zero everywhere"
NOISY = "the explainer's own sampling noise is as large as the effect"
OUT_OF_TIME = "the time budget ran out"
DEAD = "the gradients are zero, so the search had nothing to follow"
NOT_HELD = "no change kept the output within the tolerance"


def is_random(case: Case) -> bool:
    """Whether the model's output for an input varies between calls or batches, by enough to matter."""
    few = case.x[: min(16, rows_per_pass(case.x))]
    first, second = predict(case.network, few), predict(case.network, few)
    alone = torch.cat([predict(case.network, row) for row in few[:3].split(1)])
    if (alone - first[:3]).abs().max() > max(1e-3, 8 * torch.finfo(first.dtype).eps) * first.abs().max():
        return True
    if case.limits.keep == "label":
        return not torch.allclose(first, second, rtol=1e-3, atol=1e-4)
    return bool((drift(case.network, case.limits, first, second) > case.limits.tolerance / 4).any())


def obstacles(ledger: Ledger, *, random_model: bool) -> list[str]:
    """For each row, why no search can work on it, or an empty string. Such rows are closed to attacks."""
    case = ledger.case
    low, high = case.limits.box(case.x)
    reasons = _first(
        len(case),
        (torch.full((len(case),), random_model), RANDOM_MODEL),
        ((low >= high).all(1), NO_ROOM),
        (~case.state.clean.any(1), NO_ATTRIBUTION),
    )
    ledger.closed |= torch.tensor([bool(reason) for reason in reasons], device=ledger.closed.device)
    return reasons


def verdicts(ledger: Ledger, blocked: list[str], certified: Tensor | None = None) -> tuple[list[str], list[str]]:
    """Each row's verdict after the search, and the reason if it is inconclusive. `blocked` is from `obstacles`."""
    case, forged = ledger.case, ledger.forged
    certified = torch.zeros_like(forged) if certified is None else certified
    dead = ledger.blind & ledger.affected
    if ledger.kernel is None and (open_ := ~(forged | certified | ledger.closed)).any():
        dead[open_] |= _flat_model(case[open_])
    failures = _first(
        len(case),
        ((ledger.noise >= 1) | ((ledger.score >= 1) & case.explainer.random), NOISY),
        (torch.full((len(case),), ledger.interrupted), OUT_OF_TIME),
        (dead, DEAD),
        (~ledger.moved & ~ledger.closed, NOT_HELD),
    )
    found = []
    for block, failure, is_forged, is_certified in zip(
        blocked, failures, forged.tolist(), certified.tolist(), strict=True
    ):
        if block:
            found.append(("inconclusive", block))
        elif is_forged or is_certified:
            found.append(("forgeable" if is_forged else "certified", ""))
        else:
            found.append(("inconclusive" if failure else "unbroken", failure))
    return [verdict for verdict, _ in found], [reason for _, reason in found]


def _flat_model(case: Case) -> Tensor:
    parts = zip(case.x.split(size := rows_per_pass(case.x)), case.target.split(size), strict=True)
    slopes = [gradient(lambda at, target=target: case.network.score(at, target), x) for x, target in parts]  # type: ignore[misc]
    return ~torch.cat(slopes).flatten(1).any(1)


def _first(count: int, *rules: tuple[Tensor, str]) -> list[str]:
    reasons = [""] * count
    for applies, reason in reversed(rules):
        for row in applies.nonzero()[:, 0].tolist():
            reasons[row] = reason
    return reasons
