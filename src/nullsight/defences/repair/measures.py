"""What a repair costs and what it gains, measured on the user's own kind of object."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.doubts import UNCONCERNED, doubts
from nullsight.core.goals.reasons import ReasonCodes
from nullsight.core.kinds import KindRules
from nullsight.core.ledger import Effort
from nullsight.core.models.links import SCORES_ONLY
from nullsight.core.models.scoring import decided_classes, ranking_scores
from nullsight.core.models.task import Task
from nullsight.core.runner import ensemble, in_scope, run, without_expensive_proofs
from nullsight.core.standing import settle
from nullsight.core.steps import Search, Stage
from nullsight.worsening import kind_names, worsen

# A prediction that is a number counts as kept while it moves by less than this many of their standard deviations.
NEAR = 0.2


@dataclass(frozen=True)
class Outcome:
    """One model on the unseen rows.

    Attributes:
        forged: How many of the attacked rows were forged.
        inconclusive: On how many the attack could not work, which is no sign of safety.
        commonest: The share of the attacked rows that have the commonest top reason.
        scores: Against the labels, if there are any: `accuracy` and, for two classes, `AUC`; or a regressor's `R²`.
        kinds: How many of the forged rows have each kind as their worst; empty unless the inputs are a table.
        mean_risk: The mean probability of the second of two classes; None for other models.
        calibration_error: With labels too, how far that probability is from the true rate, on average over ten bands.
        restated: For how many more the stated reasons changed, by less than the margin. None if the goal has none.
    """

    forged: int
    inconclusive: int
    commonest: float
    scores: dict[str, float]
    restated: int | None = None
    kinds: dict[str, int] = field(default_factory=dict)
    mean_risk: float | None = None
    calibration_error: float | None = None


def rarer_share(task: Task, logits: Tensor) -> float:
    """The share of rows that do not get the commonest decision."""
    return 1 - int(decided_classes(task, logits).unique(dim=0, return_counts=True)[1].max()) / len(logits)


def changed(task: Task, before: Tensor, after: Tensor) -> float:
    """The share of decisions that differ or, where all rows get one decision, of outputs that moved far."""
    differs = (decided_classes(task, before) != decided_classes(task, after)).any(1)
    if not rarer_share(task, before):
        differs |= ((after - before).abs() > NEAR * before.std(0)).any(1)
    return float(differs.double().mean())


def ranking_cost(task: Task, before: Tensor, after: Tensor) -> float:
    """The AUC that a two-class model would lose if the labels were drawn from its own first probabilities; else 0."""
    from sklearn.metrics import roc_auc_score

    if not _gives_risks(task):
        return 0.0
    chance = task.probabilities(before.double())[:, -1].cpu().numpy().clip(1e-9, 1 - 1e-9)
    labels, weights = np.repeat([1, 0], len(chance)), np.concatenate([chance, 1 - chance])
    old, new = (
        roc_auc_score(labels, np.tile(ranking_scores(logits), 2), sample_weight=weights) for logits in (before, after)
    )
    return float(old - new)


def top_reasons(case: Case) -> Tensor:
    goal, state = case.goal, case.state
    return (goal.contributions(state, state.clean) if isinstance(goal, ReasonCodes) else state.clean.abs()).argmax(1)


def commonest(case: Case) -> float:
    return int(top_reasons(case).bincount().max()) / len(case)


def letters(case: Case) -> Tensor:
    """The mask of each row's stated reasons, or of its top one under a goal that states none."""
    goal, state = case.goal, case.state
    return goal.listed(state, state.clean) if isinstance(goal, ReasonCodes) else goal.leaders(state)


def calibration(task: Task, logits: Tensor, labels: Tensor | None) -> tuple[float | None, float | None]:
    """An `Outcome`'s `mean_risk` and `calibration_error`."""
    if not _gives_risks(task):
        return None, None
    risks, order = task.probabilities(logits.double())[:, -1].cpu().sort()
    bands = [] if labels is None else (risks - labels[order, 0]).chunk(10)
    return float(risks.mean()), float(sum(band.sum().abs() for band in bands) / len(risks)) if bands else None


def _gives_risks(task: Task) -> bool:
    return task.classes == 2 and task.kind in (None, "classification") and task.link not in SCORES_ONLY


class Attacked(NamedTuple):
    """Masks of the rows that a fresh attack forges, restates, and cannot work on; and each row's worst kind."""

    forged: Tensor
    restated: Tensor
    unclear: Tensor
    kinds: list[str]

    def failing(self, kinds: Sequence[str] = ()) -> Tensor:
        """The rows that cannot be called free of forgeries of these kinds, or of any."""
        return self.unclear | (
            self.forged & self.forged.new_tensor([kind in kinds or not kinds for kind in self.kinds])
        )


def attacked(case: Case, rules: KindRules | None) -> Attacked:
    """The query search runs too, since training can hide gradients."""
    narrow = in_scope(case, "symmetry", case.x)
    earlier = [] if narrow is None else [run(narrow, Effort(brief=True))]
    ledger = run(case, Effort(), earlier=earlier)
    for step in ensemble():
        if isinstance(step, Search) and step.stage == Stage.QUERY_SEARCH and not step.applies(case):
            step.run(ledger)
    restated = settle(ledger, steps=without_expensive_proofs()).restated
    if rules is not None:
        worsen(ledger, rules, earlier)
    unclear = restated.new_tensor([doubt not in ("", UNCONCERNED) for doubt in doubts(ledger)])
    return Attacked(ledger.forged, restated, unclear, kind_names(ledger))
