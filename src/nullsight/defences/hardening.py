"""`ns.harden`: explainers that a forger has less hold on."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nullsight.core.case import make_case
from nullsight.core.explainer import Explainer
from nullsight.core.goals.base import Goal
from nullsight.core.instances import instances_of
from nullsight.core.ledger import Effort
from nullsight.core.models.model import Model, predict
from nullsight.core.threat import Threat
from nullsight.defences.reasons import ProvedReasons
from nullsight.defences.storage import read_defence
from nullsight.defences.trial import Trial, count_broken
from nullsight.defences.wrappers import Hardened, NothingToDefend, Smooth, Unchanged
from nullsight.errors import InputError, suggest
from nullsight.explainers.adopted.libraries import adopt
from nullsight.registry import all_families
from nullsight.request import SCOPES, AuditRequest, ResolvedAudit, resolve_audit

# Each defence is attacked on this many rows, which shows a share to about ten points.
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
    if method is not None and method not in defences():
        raise InputError(f"method is {method!r}. {suggest(method, defences())}")
    amendments = {"frozen": frozen} if method is None and threat is None else {}
    brief = AuditRequest([explainer], threat if method is None else Threat(0), goal, amendments=amendments)
    with resolve_audit(model, reference, brief) as setup:
        inner = setup.explainer(explainer)
        if method is not None or not setup.model.schema.numeric:
            return build(method or "canonical", inner, setup.model, setup.reference, frozen)
        return _best(setup, inner, frozen)


def defences() -> dict[str, type[Hardened]]:
    """By their `method`, in the order in which they are tried."""
    return {kind.method: kind for kind in (*(kind for family in all_families() for kind in family.defences), Smooth)}


def build(method: str, explainer: Explainer, model: Model, reference: Tensor, frozen: Any) -> Hardened:
    """One defence, fitted to the reference rows."""
    predict(model, reference[:2])
    # A text's canonical form is the string as the model reads it.
    method = "normalised" if method == "canonical" and not model.schema.numeric else method
    return defences()[method].fit(explainer, model, reference, () if frozen is None else frozen)


def _best(setup: ResolvedAudit, explainer: Explainer, frozen: Any) -> Hardened:
    model, reference = setup.model, setup.reference
    count = min(_MEASURED_ROWS, model.schema.sample_size // (1 if model.schema.tabular else 3))
    rows = torch.randperm(len(reference), generator=torch.Generator().manual_seed(0))[:count]
    judged = instances_of(model).at(0)
    spec = setup.spec(explainer, judged, reference[rows], None, len(reference))
    case = make_case(judged, spec, reference[rows], None, rows)
    before = count_broken(case, SCOPES, reference, Effort()) or {}
    best, least, tried = Unchanged(explainer, seed=explainer.seed), sum(before.values()), []
    for method in defences() if least else ():
        try:
            with warnings.catch_warnings(action="error", category=NothingToDefend):
                fixed = build(method, explainer, model, reference, frozen)
        except InputError, NothingToDefend:
            continue
        ready = fixed.prepare(judged, case.x[:3], case.target[:3], reference)
        trial = Trial.of(case, make_case(judged, replace(spec, explainer=ready), case.x, None, rows))
        if not trial.faithful:
            tried.append(f"{method} changes too many honest explanations")
            continue
        after = count_broken(trial.case, SCOPES, reference, Effort()) or {}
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
            f"are forged{''.join(f'; {note}' for note in tried)}. What might: ns.repair, which changes the model; "
            "verifying the columns in a finding's `locks`; or another explainer, such as SmoothGrad.",
            stacklevel=3,
        )
    return best


def load_hardened(path: str | Path, explainer: Any = None, *, model: Any = None) -> Any:
    """`explainer` inside the defence that `save` wrote. It serves only the model that it was made for.

    The file of `proved_reasons` holds its explainer, unless that is your own object. Its letters need the `model`,
    unless that is a tree ensemble, which the file holds too.
    """
    metadata, parts = read_defence(path, "hardened explainer")
    if metadata["method"] == ProvedReasons.method:
        try:
            return ProvedReasons.loaded(json.loads(metadata["settings"]), parts, explainer, model)
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"The reasons in {path} are damaged ({error!r}). Make and save them again.") from error
    if (kind := (defences() | {Unchanged.method: Unchanged}).get(metadata["method"])) is None:
        raise InputError(f"{path} holds the defence {metadata['method']!r}, which this release does not know. Upgrade.")
    if explainer is None:
        raise InputError(f"{path} holds only a defence. Pass the explainer that goes inside it.")
    return kind.restored(adopt(explainer), parts)
