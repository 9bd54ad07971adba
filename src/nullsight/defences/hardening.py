"""`ns.harden`: explainers that a forger has less hold on."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nullsight.core.case import make_case
from nullsight.core.goals.base import Goal
from nullsight.core.inputs import feature_mask
from nullsight.core.ledger import Effort
from nullsight.core.models.model import Model, predict, require_gradients
from nullsight.core.summary import summarise
from nullsight.core.threat import Threat
from nullsight.defences.storage import read_defence
from nullsight.defences.trial import LEAST_AGREEMENT, LEAST_VARIETY, count_broken, fidelity
from nullsight.defences.wrappers import Canonical, Hardened, Smooth, Unchanged
from nullsight.errors import InputError, suggest
from nullsight.explainers.adopted.libraries import adopt
from nullsight.explainers.base import Explainer
from nullsight.families.networks.defences.canonical import Filter, canonical_filter
from nullsight.families.networks.symmetry.discovery import discover
from nullsight.families.networks.symmetry.kernels import Blocks
from nullsight.families.text.defences import Normalised, normalised
from nullsight.families.text.readers import TextModel
from nullsight.request import SCOPES, Brief, Scenario, open_scenario

# In standard deviations: twice the default budget, so that an edit moves the noisy copies by little of their spread.
_NOISE = 0.5
_MEASURED_ROWS = 100


def harden(
    explainer: Any,
    model: Any,
    reference: Any,
    *,
    frozen: Any = None,
    method: str | None = None,
    threat: Threat | None = None,
    goal: Goal | None = None,
) -> Hardened:
    """Wrap `explainer` in a defence. Categorical columns, and those in `frozen`, are left as they are.

    Without a `method`, each is attacked on a sample of the reference rows, and one is chosen only if it clearly stops
    forgeries, keeps honest explanations and makes no scope worse. If none does, a warning says so, and the explainer
    comes back unchanged, with the method `"none"`.

    Args:
        explainer: An explainer object or a short name.
        model: The model that it will explain.
        reference: Typical data.
        frozen: Columns that nobody can edit.
        method: `"canonical"` explains the likeliest input that the model cannot tell from the given one. That stops
            every edit which the model cannot see, and often makes other edits stronger. `"smooth"` averages over 16
            noisy copies of the input. `"normalised"`, which text gets, explains the string as the model reads it.
        threat: What to measure the methods against. Unset, the inferred threat.
        goal: What counts as forged in that measure.
    """
    if method is not None and method not in METHODS:
        raise InputError(f"method is {method!r}. {suggest(method, METHODS)}")
    amendments = {"frozen": frozen} if method is None and threat is None else {}
    brief = Brief([explainer], threat if method is None else Threat(0), goal, amendments=amendments)
    with open_scenario(model, reference, brief) as scenario:
        inner = scenario.explainer(explainer)
        if method is not None or isinstance(scenario.model, TextModel):
            return build(method or "normalised", inner, scenario.model, scenario.reference, frozen)
        return _best(scenario, inner, frozen)


def build(method: str, explainer: Explainer, model: Model, reference: Tensor, frozen: Any) -> Hardened:
    """One defence, fitted to the reference rows."""
    predict(model, reference[:2])
    return METHODS[method](explainer, model, reference, () if frozen is None else frozen)


def _best(scenario: Scenario, explainer: Explainer, frozen: Any) -> Hardened:
    model, reference = scenario.model, scenario.reference
    count = min(_MEASURED_ROWS, model.schema.sample_size // (1 if model.schema.tabular else 3))
    rows = torch.randperm(len(reference), generator=torch.Generator().manual_seed(0))[:count]
    judged = model if model.nodes is None else model.at(0)
    question = scenario.question(explainer, judged, reference[rows], None, len(reference))
    case = make_case(judged, question, reference[rows], None, rows)
    before = count_broken(case, SCOPES, reference, Effort()) or {}
    best, least, tried = Unchanged(explainer, seed=explainer.seed), sum(before.values()), []
    for method in METHODS if least else ():
        try:
            with warnings.catch_warnings(action="error", category=_NoKernel):
                fixed = build(method, explainer, model, reference, frozen)
        except InputError, _NoKernel:
            continue
        ready = fixed.prepare(judged, case.x[:3], case.target[:3], reference)
        hardened = make_case(judged, replace(question, explainer=ready), case.x, None, rows)
        agreement, variety = fidelity(case.state.clean, hardened.state.clean)
        if agreement < LEAST_AGREEMENT or variety < LEAST_VARIETY:
            tried.append(f"{method} changes too many honest explanations")
            continue
        after = count_broken(hardened, SCOPES, reference, Effort()) or {}
        tried.append(f"{method} leaves {max(after.values())}")
        # Counts on a sample vary by about their square root, so a smaller gain may be luck.
        worst, gained = (
            max(before.values()),
            max(before[scope] - after[scope] - before[scope] ** 0.5 for scope in before),
        )
        if gained > 0 and max(after.values()) <= worst and sum(after.values()) < least:
            best, least = fixed, sum(after.values())  # type: ignore[assignment]
    if isinstance(best, Unchanged):
        warnings.warn(
            f"No defence helps, so the explainer is unchanged: {max(before.values())} of {len(case)} reference rows "
            f"are forged{''.join(f'; {each}' for each in tried)}. What might: ns.repair, which changes the model; "
            "verifying the columns in a finding's `locks`; or another explainer, such as SmoothGrad.",
            stacklevel=3,
        )
    return best


class _NoKernel(UserWarning):
    """The canonical fix has nothing to remove."""


def _kept(model: Model, reference: Tensor, frozen: Any) -> Tensor:
    """The flat mask of what a fix leaves as it is: categories and the `frozen` features."""
    schema = model.schema
    kept = feature_mask(frozen, schema.shape, schema.names, "frozen")
    if schema.tabular:
        summary = summarise(reference)
        # In sparse data such as pixels, a column that is rarely lit may hold only 0 and 1 by chance.
        sparse = bool((~summary.whole & (summary.levels == 2) & (summary.low == 0)).any())
        kept |= summary.categorical & summary.whole & (summary.std > (0.1 if sparse else 0))
        kept[[*schema.levels, *schema.marked]] = True
    return kept.flatten().to(reference.device)


def _smooth(explainer: Explainer, model: Model, reference: Tensor, frozen: Any) -> Smooth:
    if len(reference) < 2 or not reference.is_floating_point() or isinstance(model, TextModel):
        raise InputError("Smoothing needs several reference rows of numbers, to learn how much each feature varies.")
    finite = reference.where(reference.isfinite(), torch.nan).flatten(1)
    spread = summarise(finite).std.to(reference.device, torch.float32).nan_to_num(0)
    return Smooth(explainer, _NOISE * spread * ~_kept(model, reference, frozen), seed=explainer.seed)


def _canonical(explainer: Explainer, model: Model, reference: Tensor, frozen: Any) -> Hardened:
    """Without a kernel each orbit is one point, and the explainer is unchanged."""
    if isinstance(model, TextModel):
        return normalised(explainer, model, reference, frozen)
    require_gradients(model, "The canonical fix")
    kernel, kept = discover(model, reference)[0], _kept(model, reference, frozen)
    if model.schema.tabular:
        # A blank has no place in the affine map to the canonical point.
        kept |= reference.isnan().any(0)
        kept[list(model.schema.blanks)] = True
    if not kernel.dim:
        warnings.warn(
            "The model has no kernel, so the canonical fix changes nothing. Try method='smooth'.", _NoKernel, 4
        )
        one = torch.ones(1, 1, dtype=torch.float64)
        return Canonical(explainer, Filter(0 * one[0], one, one, None, kept=one[0].bool()), seed=explainer.seed)
    if isinstance(kernel, Blocks) and kernel.rank * kernel.blocks <= 1:
        raise InputError(
            "The model reads its input through a single direction (its first layer has rank 1), so the canonical "
            "point would give every input the same ranking of features. This fix does not suit it."
        )
    if kept.any() and not isinstance(kernel, Blocks):
        raise InputError("Features cannot be frozen in the canonical point of a large overlapping convolution.")
    return Canonical(explainer, canonical_filter(kernel, reference, kept)[0], seed=explainer.seed)


METHODS: dict[str, Callable[[Explainer, Model, Tensor, Any], Hardened]] = {
    "canonical": _canonical,
    "smooth": _smooth,
    "normalised": normalised,
}


def load_hardened(path: str | Path, explainer: Any) -> Hardened:
    """`explainer` inside the defence that `save` wrote. It serves only the model that it was made for."""
    metadata, parts = read_defence(path, "hardened explainer")
    inner = adopt(explainer)
    if metadata["method"] == Unchanged.method:
        return Unchanged(inner, seed=inner.seed)
    if metadata["method"] == Normalised.method:
        return Normalised(inner, seed=inner.seed)
    if metadata["method"] == Smooth.method:
        return Smooth(inner, parts["sigma"], seed=inner.seed)
    loaded = Filter(parts["mean"], *(parts.get(name) for name in ("read", "write", "order", "kept")))
    return Canonical(inner, loaded, seed=inner.seed)
