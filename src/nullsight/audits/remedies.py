"""Trying the fixes on an explainer that was forged: what each prevents under the same attack, and what it costs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nullsight.audits.chunks import Chunk, audit_chunk
from nullsight.defences.hardening import canonical, kept_features, smooth
from nullsight.errors import InputError
from nullsight.explainers.foreign.blackbox import BlackBox
from nullsight.symmetries.kernels import Kernel
from nullsight.threats.resolve import FEWEST_ROWS
from nullsight.verifier.case import Scenario
from nullsight.verifier.response import confirm_response

LEAST_AGREEMENT = 0.8
_LEAST_VARIETY = 0.5
_COSTS = {
    "canonical": "It explains the likeliest input that the model cannot tell from the given one, so it may credit a "
    "feature that equals its baseline. It stops only edits that the model cannot see.",
    "smooth": "It averages over 16 noisy copies of the input, so it takes 16 times as long, and the attributions no "
    "longer add up to exactly the model's output. It makes forgery harder, not impossible.",
}


def fidelity(before: Tensor, after: Tensor) -> tuple[float, float]:
    """How often the top reason is the same, and how many distinct rankings of the top three are left, as shares.

    For a heat map, the first is the overlap of the top twentieth.
    """
    size = before.shape[1]
    first, second = (each.abs().topk(1 if size <= 4096 else size // 20).indices for each in (before, after))
    agreement = torch.stack([torch.isin(one, other).double().mean() for one, other in zip(first, second, strict=True)])
    kinds = [len(each.abs().topk(min(3, size)).indices.unique(dim=0)) for each in (before, after)]
    return float(agreement.mean()), min(kinds[1] / kinds[0], 1.0)


def try_fix(
    scope: str, forged: Mapping[str, Sequence[int]], chunk: Chunk, kernel: Kernel | None, scenario: Scenario
) -> dict[str, Any]:
    """The `fix` of the finding in `scope`, measured on the rows of `chunk`. `forged` has each scope's forged rows."""
    case, task, reference = chunk.case(), chunk.task, scenario.reference
    if scope == "any" and (case.x.dim() != 2 or len(reference) < FEWEST_ROWS):
        return _unfixed("No tested fix is known for this kind of input against any edit.")
    if scope == "any" and isinstance(task.explainer, BlackBox) and not task.explainer.behaviour.batches:
        return _unfixed("Smoothing was not tried, since this explainer is slow. Audit ns.harden(..., method='smooth').")
    # A feature that is constant in the reference data is reset like any other; it need not be kept.
    fixed_in_place = (case.limits.epsilon == 0) & (reference != reference[0]).flatten(1).any(0)
    columns = fixed_in_place.view(-1, len(task.names)).all(0) if task.names else fixed_in_place
    frozen = [task.names[at] if task.names else at for at in columns.nonzero()[:, 0].tolist()]
    # The fix is built from the arguments of the code that is offered, so that it is the one that was measured.
    kept = kept_features(reference, task.names, scenario.declared, frozen)
    try:
        fixed = (
            smooth(task.explainer, reference, kept)
            if scope == "any" or kernel is None
            else canonical(task.explainer, kernel, reference, kept)
        )
    except InputError as refusal:
        return _unfixed(f"No fix applies. {refusal}")
    agreement, variety = fidelity(
        case.state.clean, case.explain(case.x, fixed.take(chunk.indices, (task.total, *case.x.shape[1:])))
    )
    fix: dict[str, Any] = {"method": fixed.method, "rows": len(case), "agreement": agreement, "variety": variety}
    if agreement < LEAST_AGREEMENT or variety < _LEAST_VARIETY:
        return _unfixed("Nothing that was tried works here: this fix would change too many honest explanations.") | fix

    # A fix for one scope can open the other, so the canonical one is attacked in both.
    chunk = replace(
        chunk, task=replace(task, explainer=fixed, scopes=task.scopes[task.scopes.index(scope) :], budgets=(1.0,))
    )
    if scope == "symmetry" and kernel is not None:
        chunk = replace(chunk, task=replace(chunk.task, response=confirm_response(chunk.case(), kernel)))
    outcomes = audit_chunk(chunk, kernel)
    if any(any(outcome.rows["cut_short"]) for outcome in outcomes.values()):
        return _unfixed("The time budget ran out before a fix could be tested.")
    counts = {
        each: {
            "before": len(set(forged[each]) & set(chunk.indices.tolist())),
            "after": sum(verdict in ("forgeable", "inconclusive") for verdict in outcome.rows["verdict"]),
        }
        for each, outcome in outcomes.items()
    }
    fix["forged"] = counts
    if 2 * counts[scope]["after"] > counts[scope]["before"] or not counts[scope]["before"]:
        return _unfixed("Nothing that was tried works here: this fix does not halve the forgeries.") | fix
    options = (f", frozen={frozen!r}" if frozen else "") + ("" if scope == "symmetry" else f", method={fixed.method!r}")
    backfires = any(each["after"] > each["before"] for each in counts.values())
    advice = (
        "Use it only if such edits are your sole concern: it makes other edits more effective."
        if backfires
        else "Recommended."
    )
    code = f"safe = ns.harden(explainer, model, reference{options})\nattributions = safe(model, x)"
    return fix | {"recommended": not backfires, "advice": f"{advice} {_COSTS[fixed.method]}", "code": code}


def _unfixed(advice: str) -> dict[str, Any]:
    return {"method": None, "forged": {}, "recommended": False, "advice": advice, "code": ""}
