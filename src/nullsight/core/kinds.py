"""The kinds of forgery of a table, which tell a faulty explanation from one that follows the facts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from nullsight.core.case import Case
from nullsight.core.constraint import OutputConstraint
from nullsight.core.explainer import Explainer, encoded
from nullsight.core.inputs import differs, thinned
from nullsight.core.models.model import Model, evaluate
from nullsight.core.summary import FEWEST_ROWS
from nullsight.registry import families, first

# Worst first. The first two show a fault in the model.
KINDS = ("spill-over", "wrong-way", "offset", "direct")
SPILL_OVER, WRONG_WAY, OFFSET, DIRECT = range(len(KINDS))
FAULTS = KINDS[:OFFSET]
# A column has a trend if its rank correlation with its own attribution is at least this strong.
_TREND = 0.7
# The reference rows that a trend is measured on: fewer where an explanation is sampled, or is the user's own code.
_TREND_ROWS, _SAMPLED_TREND_ROWS = 2000, 100


@dataclass(frozen=True, eq=False)
class KindRules:
    """`trends` is [outputs, columns]: 1 where an attribution should rise with its column, −1 where it should fall, and
    else 0. `constraint` is the default one, within which a score gives nothing away."""

    trends: Tensor
    constraint: OutputConstraint

    def trends_for(self, case: Case) -> Tensor:
        return self.trends.to(case.x.device)[case.target.clamp_max(len(self.trends) - 1)]

    def classify(self, case: Case, inputs: Tensor, attributions: Tensor, logits: Tensor) -> Tensor:
        """The position among `KINDS` of each row's witness."""
        held = self.constraint.drift(case.model.task, case.logits, logits) <= self.constraint.tolerance
        kinds = torch.where(held, OFFSET, DIRECT)
        if not case.lists_columns:
            return kinds
        for kind in (WRONG_WAY, SPILL_OVER):
            counted = self.unexplained(case, inputs, attributions, kind)
            score = case.goal.score(case.state, attributions.where(counted, case.state.clean))
            kinds[score - case.noise > 1] = kind
        return kinds

    def unexplained(self, case: Case, inputs: Tensor, attributions: Tensor, kind: int) -> Tensor:
        """The attributions of reasons with no edited column and, for `WRONG_WAY`, that went against their trend."""
        reasons, change = case.goal.reason_of(case.state), attributions - case.state.clean
        edited = edited_attributions(case.x, inputs, case.interactions)
        unedited = by_reason(reasons, edited) == 0
        if kind == SPILL_OVER:
            return unedited
        return unedited | against_trend(reasons, edited, self.trends_for(case) * (inputs - case.x).sign(), change)


def edited_attributions(x: Tensor, inputs: Tensor, interactions: Sequence[Sequence[int]]) -> Tensor:
    """For each column, and then each of these sets of columns, whether it was edited."""
    edited = differs(x, inputs)
    return torch.cat([edited, *(edited[:, list(columns)].any(1, keepdim=True) for columns in interactions)], 1)


def against_trend(reasons: Tensor, edited: Tensor, expected: Tensor, change: Tensor) -> Tensor:
    """The attributions of the reasons whose `change` is opposite to what is `expected` of each column's edit."""
    # A blank, a category or an interaction has no direction, and all edited parts of a reason must point one way.
    expected = by_reason(reasons, functional.pad(expected.nan_to_num(0), (0, edited.shape[1] - expected.shape[1])))
    return (expected.abs() == by_reason(reasons, edited)) & (expected * by_reason(reasons, change) < 0)


def by_reason(reasons: Tensor, values: Tensor) -> Tensor:
    """For each column, the sum of the values over all the columns that have the same one of the `reasons`."""
    return torch.zeros_like(values).double().scatter_add(1, reasons, values.double()).gather(1, reasons)


def find_trends(model: Model, explainer: Explainer, reference: Tensor, classes: Tensor | None, *, slow: bool) -> Tensor:
    """`KindRules.trends` for these classes, or for all that the reference rows get: each column's declared monotone
    constraint or, failing that, its rank correlation with its attribution."""
    schema, outputs = model.schema, model.task.outputs
    trends = torch.zeros(outputs, schema.width, dtype=torch.float64)
    rows = thinned(reference, _SAMPLED_TREND_ROWS if slow else _TREND_ROWS)
    rows = rows[(logits := evaluate(model, rows)).isfinite().all(1)]
    if not len(rows) or explainer.take(slice(1), (len(reference), schema.width)) is not explainer:
        return trends
    declared = first(family.monotone_columns(model) for family in families()) or ()
    classes = model.task.labels(logits.nan_to_num(0)) if classes is None else classes
    for output in classes.clamp_max(outputs - 1).unique().tolist():
        # A lone output's attributions are the same for both classes.
        target = torch.full((len(rows),), output, device=rows.device)
        attributions = encoded(explainer, model).explain(model, rows, target).flatten(1).double().cpu()
        if schema.lists_columns(attributions.shape[1:]):
            correlations = rank_correlations(rows.double().cpu(), attributions[:, : schema.width])
            trends[output] = correlations.sign() * (correlations.abs() >= _TREND)
        for column in declared:
            if len(values := rows[rows[:, column].isfinite(), column]):
                low, high = (
                    model.score(rows.index_fill(1, target.new_tensor(column), end), target) for end in values.aminmax()
                )
                trends[output, column] = (high - low).sum().sign()
    trends[:, [*schema.levels, *schema.marked]] = 0
    return trends


def rank_correlations(x: Tensor, attributions: Tensor) -> Tensor:
    """Spearman's, for each column with its own attribution, over the rows that are not blank; 0 if those are few."""
    from scipy.stats import rankdata

    filled = x.isfinite()
    ranks = (
        torch.from_numpy(rankdata(part.where(filled, torch.nan), axis=0, nan_policy="omit"))
        for part in (x, attributions)
    )
    one, other = (functional.normalize((rank - rank.nanmean(0)).nan_to_num(0), dim=0) for rank in ranks)
    return (one * other).sum(0) * (filled.sum(0) >= FEWEST_ROWS)
