"""Measuring a hardened explainer: what it changes for honest inputs, and what the same attack still achieves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.doubts import doubts
from nullsight.core.ledger import Effort, Ledger
from nullsight.core.runner import in_scope, run, without_dear_proofs

# A fix that keeps less of the honest top reasons, or of the variety of rankings, explains something else.
LEAST_AGREEMENT, LEAST_VARIETY = 0.8, 0.5


def fidelity(before: Tensor, after: Tensor) -> tuple[float, float]:
    """How often the top reason is the same, and how many distinct rankings of the top three are left, as shares.

    For a heat map, the first is the overlap of the top twentieth.
    """
    size = before.shape[1]
    first, second = (each.abs().topk(1 if size <= 4096 else size // 20).indices for each in (before, after))
    agreement = torch.stack([torch.isin(one, other).double().mean() for one, other in zip(first, second, strict=True)])
    kinds = [len(each.abs().topk(min(3, size)).indices.unique(dim=0)) for each in (before, after)]
    return float(agreement.mean()), min(kinds[1] / kinds[0], 1.0)


def count_broken(case: Case, scopes: Sequence[str], examples: Tensor, effort: Effort) -> dict[str, int] | None:
    """In each scope that has edits, how many rows are forged or inconclusive; None if time ran out."""
    counts: dict[str, int] = {}
    earlier: list[Ledger] = []
    for scope in scopes:
        if (narrow := in_scope(case, scope, examples)) is not None:
            earlier = [run(narrow, effort, earlier=earlier, steps=without_dear_proofs())]
            counts[scope] = int(earlier[0].forged.sum()) + sum(map(bool, doubts(earlier[0])))
    return None if any(each.interrupted for each in earlier) else counts
