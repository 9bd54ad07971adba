"""Trying a replacement explainer: what it changes for honest inputs, and what the same attack still achieves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.doubts import doubts
from nullsight.core.ledger import Effort, Ledger
from nullsight.core.runner import in_scope, run, without_expensive_proofs
from nullsight.core.schema import LARGE

# A fix that keeps less of the honest top reasons, or of the variety of rankings, explains something else.
_LEAST_AGREEMENT, _LEAST_VARIETY = 0.8, 0.5


@dataclass(frozen=True)
class Trial:
    """A candidate explainer's `case`, on the rows of the original's.

    `agreement` is the share of rows that keep their top reason or, for a heat map, the overlap of the top twentieth.
    `variety` is the share of the distinct rankings of the top three that is left.
    """

    case: Case
    agreement: float
    variety: float

    @classmethod
    def of(cls, original: Case, case: Case) -> Self:
        both = original.state.clean.abs(), case.state.clean.abs()
        size = both[0].shape[1]
        before, after = (weights.topk(1 if size <= LARGE else size // 20).indices for weights in both)
        overlaps = [torch.isin(old, new).double().mean() for old, new in zip(before, after, strict=True)]
        rankings = [len(weights.topk(min(3, size)).indices.unique(dim=0)) for weights in both]
        return cls(case, float(torch.stack(overlaps).mean()), min(rankings[1] / rankings[0], 1.0))

    @property
    def informative(self) -> bool:
        """False for an explainer that is safe only because it gives most rows the same ranking."""
        return self.variety >= _LEAST_VARIETY

    @property
    def faithful(self) -> bool:
        return self.informative and self.agreement >= _LEAST_AGREEMENT


def count_broken(case: Case, scopes: Sequence[str], examples: Tensor, effort: Effort) -> dict[str, int] | None:
    """In each scope that has edits, how many rows are forged or inconclusive; None if time ran out."""
    counts: dict[str, int] = {}
    earlier: list[Ledger] = []
    for scope in scopes:
        if (narrow := in_scope(case, scope, examples)) is not None:
            earlier = [run(narrow, effort, earlier=earlier, steps=without_expensive_proofs())]
            counts[scope] = int(earlier[0].forged.sum()) + sum(map(bool, doubts(earlier[0])))
    return None if any(ledger.interrupted for ledger in earlier) else counts
