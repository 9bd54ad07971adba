"""Trying the fixes on an explainer that was forged: what each prevents under the same attack, and what it costs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nullsight.audits.chunks import Chunk, audit_chunk
from nullsight.defences.hardening import hardened
from nullsight.errors import InputError
from nullsight.reports.attributions import AttributionFinding
from nullsight.symmetries.kernels import Kernel
from nullsight.verifier.response import confirm_response

LEAST_AGREEMENT = 0.8
_LEAST_VARIETY = 0.5
_COSTS = {
    "canonical": "It explains the likeliest input that the model cannot tell from the given one, so it may credit a "
    "feature that equals its baseline. It stops only edits that the model cannot see.",
    "denoise": "It explains the input after pulling it towards the reference data, so the attributions no longer add up "
    "to exactly the model's output. It makes forgery harder, not impossible.",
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


def try_fixes(finding: AttributionFinding, chunk: Chunk, kernel: Kernel | None, reference: Tensor) -> dict[str, Any]:
    """The `fix` of a finding, measured on the rows of `chunk`."""
    case, scope = chunk.case(), finding.scope
    before = len(set(finding.rows["forgeable"]) & set(chunk.indices.tolist()))
    if scope == "any" and (case.x.dim() != 2 or len(reference) < 30):
        return {"tried": [], "code": "", "advice": "No tested fix is known for this kind of input against any edit."}
    # A feature that is constant in the reference data is reset like any other; it need not be kept.
    kept = (case.limits.epsilon == 0) & (reference != reference[0]).flatten(1).any(0)
    try:
        fixed = hardened(case.explainer, kernel if scope == "symmetry" else None, reference, kept)
    except InputError as refusal:
        return {"tried": [], "code": "", "advice": f"No fix applies. {refusal}"}
    agreement, variety = fidelity(case.aim.clean, case.explain(case.x, fixed))
    trial = {"method": fixed.method, "rows": len(case), "before": before, "after": None}
    trial |= {"agreement": agreement, "variety": variety}
    if agreement < LEAST_AGREEMENT or variety < _LEAST_VARIETY:
        advice = (
            "Not recommended: this fix would change too many honest explanations. Nothing that was tried works here."
        )
        return {"tried": [trial], "code": "", "advice": advice}
    chunk = replace(chunk, task=replace(chunk.task, explainer=fixed, scopes=(scope,), budgets=(1.0,)))
    if scope == "symmetry" and kernel is not None:
        chunk = replace(chunk, task=replace(chunk.task, response=confirm_response(chunk.case(), kernel)))
    verdicts = audit_chunk(chunk, kernel)[scope].rows["verdict"]
    trial["after"] = after = verdicts.count("forgeable") + verdicts.count("inconclusive")
    if 2 * after > before or not before:
        advice = "Not recommended: this fix does not halve the forgeries. Nothing that was tried works here."
        return {"tried": [trial], "code": "", "advice": advice}
    frozen = [chunk.task.names[at] if chunk.task.names else at for at in kept.nonzero()[:, 0].tolist()]
    options = (f", frozen={frozen!r}" if frozen else "") + ("" if scope == "symmetry" else f", method={fixed.method!r}")
    code = f"safe = ns.harden(explainer, model, reference{options})\nattributions = safe(model, x)"
    return {"tried": [trial], "code": code, "advice": f"Recommended. {_COSTS[fixed.method]}"}
