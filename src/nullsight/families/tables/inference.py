"""The default threat, inferred from the data."""

from collections.abc import Mapping
from typing import Any

import torch

from nullsight.core.inputs import feature_mask
from nullsight.core.summary import FEWEST_ROWS, MOST_CATEGORIES
from nullsight.core.threat import Std, Threat
from nullsight.errors import InputError
from nullsight.families.tables.evidence import Evidence


def infer_threat(
    evidence: Evidence, *, epsilon: Any = None, frozen: Any = None, switches: int | None = None, **others: Any
) -> tuple[Threat, list[str]]:
    """The default threat, and its choices in words. The other arguments amend it."""
    schema, own, summary = evidence.schema, evidence.own, evidence.summary
    low, high = (
        torch.minimum(own.low.where(own.levels > 0, summary.low), summary.low),
        own.high.where(own.levels > 0, summary.high).maximum(summary.high),
    )
    if schema.things == "images" and low.min() >= 0 and high.max() <= 1:
        return _for_images(bool(own.eight_bit.all()), epsilon, frozen=frozen, switches=switches or 0, **others)
    if summary.rows + len(evidence.set_aside()["reference"] or evidence.set_aside()["inputs"]) < FEWEST_ROWS:
        raise InputError(
            f"A threat can be inferred from at least {FEWEST_ROWS} rows, but there are {summary.rows}. Pass more "
            "rows, or reference data (--reference), or state the threat with ns.Threat(epsilon=...)."
        )
    choices = ["Each feature stays between the lowest and highest value in the reference and audited rows."]
    if epsilon is None:
        choices.insert(0, "Each feature may move by 0.25 of its standard deviation in the reference data.")
    declared = feature_mask(sorted({*schema.levels, *schema.marked}), own.low.shape, None, "categories")
    categorical = (own.categorical & summary.categorical) | declared
    if amounts := schema.things == "graphs" and bool((categorical | (summary.std == 0)).all()):
        categorical = declared
        choices.append(
            "Every node feature is an indicator or a small count, which would leave nothing to move, so they are read "
            "as amounts. A forgery then holds fractions: it shows how the explainer behaves, and not that whole "
            "values can do the same."
        )
    if isinstance(epsilon, Mapping):
        # The user has said which columns may change, and how.
        whole = own.whole & summary.whole
        threat = Threat(
            epsilon, bounds=(low, high), frozen=frozen, step=whole.double(), switches=switches or 0, **others
        )
        return threat, choices
    fixed = (summary.std == 0) | (categorical & (not switches))
    if (fixed | categorical).any():
        choices.append(
            f"{int((fixed | categorical).sum())} constant or categorical feature(s) "
            f"{'change only by a switch' if switches else 'may not move'}: "
            f"those with at most two values, or at most {MOST_CATEGORIES} whole numbers, or declared as categories."
        )
    if isinstance(epsilon, Std) or epsilon is None:
        epsilon = (epsilon or Std(0.25)).multiple * summary.spread
    if frozen is not None:
        fixed = fixed | feature_mask(frozen, own.low.shape, schema.names, "frozen")
    whole = own.whole & summary.whole & (not amounts)
    whole[sorted(schema.whole)] = True
    if stepped := int((whole & ~fixed & ~categorical).sum()):
        choices.append(f"{stepped} feature(s) hold whole numbers, and stay whole.")
    numbered = set((categorical & ~fixed).nonzero()[:, 0].tolist()) - set(schema.levels) if schema.tabular else set()
    threat = Threat(
        epsilon,
        bounds=(low, high),
        frozen=fixed,
        step=whole.double() if stepped else None,
        switches=switches or 0,
        categorical=evidence.values_of(numbered),
        **others,
    )
    return threat, choices


def _for_images(eight_bit: bool, epsilon: Any, **amendments: Any) -> tuple[Threat, list[str]]:
    if isinstance(epsilon, int | float) and epsilon > 1:
        raise InputError(
            f"epsilon is {epsilon:g}, but images run from 0 to 1. For levels of 8 bits, pass {epsilon:g}/255."
        )
    choices = ["The inputs are read as images: every value stays between 0 and 1."]
    if epsilon is None:
        choices.append("Each pixel may move by 8/255, the usual budget for a change that is hard to see.")
    if eight_bit:
        choices.append("Forged images stay 8-bit, so that they survive being saved.")
    step = 1 / 255 if eight_bit else None
    return Threat(8 / 255 if epsilon is None else epsilon, bounds=(0.0, 1.0), step=step, **amendments), choices
