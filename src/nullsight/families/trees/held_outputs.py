"""A threat's output constraint, as bounds on an ensemble's raw outputs."""

from dataclasses import replace

import numpy as np
import torch
from scipy import special

from nullsight.core.case import Case
from nullsight.core.constraint import NOTHING_HELD
from nullsight.core.judge import usable_tolerance
from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.search.output_bounds import OutputBounds

# The share of the judge's tolerance that the search uses, which leaves the rest to the library's rounding.
_USED = 0.99


def output_bounds(case: Case, trees: Ensemble, raw: np.ndarray, error: float) -> tuple[OutputBounds, OutputBounds]:
    """What a witness must keep to, and what a proof must cover, when the library's sums may be off by `error`."""
    if case.space.invisible or case.constraint == NOTHING_HELD:
        return (OutputBounds(np.zeros((0, len(raw))), np.zeros(0)),) * 2
    decided = _decided(case, trees, raw)
    # A witness stays clear of the line between two decisions, unless the row itself is nearer.
    clear = replace(decided, limits=decided.widened(-error).limits.clip(0))
    inner = _held(case, trees, raw, _USED * usable_tolerance(case)) & clear
    slack = 0 if case.constraint.keep == "logits" else 4 * float(np.finfo(np.float32).eps)
    # The outputs before and after the edit are each rounded.
    return inner.widened(1e-9 * error), (_held(case, trees, raw, case.constraint.tolerance + slack) & decided).widened(
        2 * error
    )


def _held(case: Case, trees: Ensemble, raw: np.ndarray, tolerance: float) -> OutputBounds:
    keep = case.constraint.keep
    if keep == "label" or (keep == "logits" and not case.model.task.regressor):
        size = np.full_like(raw, np.inf if keep == "label" else tolerance / trees.slope)
        return OutputBounds.between(-size, size)
    if trees.link == "softmax":
        return OutputBounds.near_softmax(raw, trees.slope, tolerance)
    ends = trees.predictions(raw[None]) + np.outer([-tolerance, tolerance], case.constraint.shares)
    with np.errstate(divide="ignore"):
        if trees.link != "identity":
            ends = np.log(ends.clip(0)) if trees.link == "exp" else special.logit(ends.clip(0, 1))
    return OutputBounds.between(*(ends / trees.slope - raw))


def _decided(case: Case, trees: Ensemble, raw: np.ndarray) -> OutputBounds:
    """The moves after which `Task.decisions` is the same, with its ties on either side."""
    task, axes = case.model.task, np.eye(len(raw))
    if task.regressor or not case.constraint.decision:
        return OutputBounds(axes[:0], raw[:0])
    if len(raw) > 1 and task.cutoff is None and task.kind != "multi-label":
        return OutputBounds.ranked(raw, int(raw.round(12).argmax()))
    if task.kind != "multi-label":
        axes = axes[-1:] - axes[:1] * (trees.link == "softmax")
    line = ((task.cutoff or 0.5) if task.link == "identity" else task.threshold) / trees.slope
    given = task.decisions(torch.from_numpy((trees.slope * raw[None]).round(12)))[0].double().numpy()
    return OutputBounds(axes * (1 - 2 * given[:, None]), (line - axes @ raw) * (1 - 2 * given))
