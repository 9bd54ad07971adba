"""Why a search could not work on a row, which makes that row inconclusive."""

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.constraint import MANY_CLASSES
from nullsight.core.derivatives import gradient
from nullsight.core.goals.base import total
from nullsight.core.ledger import Ledger
from nullsight.core.models.model import predict, rows_per_pass

RANDOM_MODEL = "the model gives different outputs for the same input, from call to call or from batch to batch"
UNCONCERNED = "the row does not get the decision whose reasons are audited"
NO_ROOM = "no feature can move within the edit limit"
NO_ATTRIBUTION = "the explanation is zero everywhere"
UNREACHABLE = "no explanation at all could count as forged, so the audit tested nothing"
NOISY = "the explanation's own random noise is as large as a forgery"
OUT_OF_TIME = "the time budget ran out"
DEAD = "tiny edits have no effect at all, so the search had nothing to follow"
NOT_HELD = "every edit that was tried moved the model's output too far"
OVERHELD = (
    "every raw output had to be held, which is more than the search can do; if they are scores for classes, say so "
    "with --task classification or ns.adapt(model, task='classification')"
)


def is_random(case: Case) -> bool:
    """Whether the model's output for an input varies between calls or batches, by enough to matter."""
    return case.model.cache(("random", case.constraint), lambda: _varies(case))


def _varies(case: Case) -> bool:
    few = case.x[: min(16, rows_per_pass(case.x))]
    first, second = predict(case.model, few), predict(case.model, few)
    alone = torch.cat([predict(case.model, row) for row in few[:3].split(1)])
    if (alone - first[:3]).abs().max() > max(1e-3, 8 * torch.finfo(first.dtype).eps) * first.abs().max():
        return True
    if case.constraint.keep == "label":
        return not torch.allclose(first, second, rtol=1e-3, atol=1e-4)
    return bool((case.constraint.drift(case.model.task, first, second) > case.constraint.tolerance / 4).any())


def obstacles(case: Case) -> list[str]:
    """For each row, why no search can work on it, or an empty string."""
    clean, goal = case.state.clean, case.goal
    anything = 1e3 * total(clean)[:, None].expand_as(clean)
    return _first(
        len(case),
        (torch.full((len(case),), is_random(case)), RANDOM_MODEL),
        (~case.model.task.gives(case.logits, case.target) & (goal.concerns is not None), UNCONCERNED),
        (~case.space.has_room(case.x), NO_ROOM),
        (~clean.any(1), NO_ATTRIBUTION),
        (goal.score(case.state, goal.best_case(case.state, -anything, anything)) < 1, UNREACHABLE),
    )


def doubts(ledger: Ledger) -> list[str]:
    """For each row, why the attack shows nothing of it; an empty string if it worked, or the row is decided."""
    case, undecided = ledger.case, ledger.survivors()
    dead = ledger.zero_gradient & ledger.affected
    if case.model.gradients and case.space.box is not None and not case.space.invisible and len(undecided):
        dead[undecided] |= _flat_model(case[undecided])
    failures = _first(
        len(case),
        (case.noise_dominated | (case.noise >= 1) | ((ledger.score >= 1) & case.explainer.random), NOISY),
        (torch.full((len(case),), ledger.interrupted), OUT_OF_TIME),
        (dead, DEAD),
        (torch.full((len(case),), _overheld(case)), OVERHELD),
        (~ledger.moved & ~ledger.exhausted, NOT_HELD),
    )
    rows = zip(obstacles(case), failures, (ledger.forged | ledger.excluded).tolist(), strict=True)
    return ["" if decided else obstacle or failure for obstacle, failure, decided in rows]


def _overheld(case: Case) -> bool:
    """Whether only an unstated task asks for so many logits of a large input to be held that failing shows nothing."""
    many = case.model.task.kind is None and case.model.task.outputs > MANY_CLASSES
    return many and case.large and not case.space.invisible


def _flat_model(case: Case) -> Tensor:
    parts = zip(case.x.split(size := rows_per_pass(case.x)), case.target.split(size), strict=True)
    slopes = [gradient(lambda at, target=target: case.model.score(at, target), x) for x, target in parts]  # type: ignore[misc]
    return ~torch.cat(slopes).flatten(1).any(1)


def _first(count: int, *rules: tuple[Tensor, str]) -> list[str]:
    reasons = [""] * count
    for applies, reason in reversed(rules):
        for row in applies.nonzero()[:, 0].tolist():
            reasons[row] = reason
    return reasons
