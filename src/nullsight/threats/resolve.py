"""Filling in a threat: the one place where budgets, bounds, grids and tolerances get their defaults."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nullsight.data.inputs import Batch, aligned, feature_mask
from nullsight.data.summary import Summary
from nullsight.errors import InputError
from nullsight.models.links import SCORES_ONLY
from nullsight.models.model import LARGEST_LOGIT, Model
from nullsight.threats.limits import Limits
from nullsight.threats.threat import Keep, Std, Threat, numbers

FEWEST_ROWS = 30
MANY_CLASSES = 20
_MOST_CATEGORIES = 10
_DOUBT = "The outputs are read as a classifier's logits. For a regressor, pass --task regression, or use ns.adapt."


@dataclass(frozen=True)
class Resolved:
    """A threat with nothing left unset, and a sentence on each choice that was made for the user, or guessed."""

    threat: Threat
    limits: Limits
    choices: tuple[str, ...]
    doubts: tuple[str, ...]


def infer_threat(
    batch: Batch, inputs: Summary, reference: Summary, *, epsilon: Any = None, frozen: Any = None
) -> tuple[Threat, list[str]]:
    """The default threat, and its choices in words. `epsilon` and `frozen` amend it."""
    shape = inputs.mean.shape
    low, high = torch.minimum(inputs.low, reference.low), torch.maximum(inputs.high, reference.high)
    if len(shape) == 3 and low.min() >= 0 and high.max() <= 1:
        if isinstance(epsilon, int | float) and epsilon > 1:
            raise InputError(
                f"epsilon is {epsilon:g}, but images run from 0 to 1. For levels of 8 bits, pass {epsilon:g}/255."
            )
        choices = ["The inputs are read as images: every value stays between 0 and 1."]
        if epsilon is None:
            choices.append("Each pixel may move by 8/255, the usual budget for a change that is hard to see.")
        if inputs.eight_bit:
            choices.append("Forged images stay 8-bit, so that they survive being saved.")
        step: Any = 1 / 255 if inputs.eight_bit else None
        return Threat(8 / 255 if epsilon is None else epsilon, bounds=(0.0, 1.0), frozen=frozen, step=step), choices
    if reference.rows < FEWEST_ROWS:
        raise InputError(
            f"A threat can be inferred from at least {FEWEST_ROWS} rows, but there are {reference.rows}. Pass more "
            "rows, or reference data (--reference), or state the threat with ns.Threat(epsilon=...)."
        )
    whole = inputs.whole & reference.whole
    levels = torch.maximum(inputs.levels, reference.levels)
    fixed = (reference.std == 0) | (levels <= 2) | (whole & (levels <= _MOST_CATEGORIES)) | _declared(batch, shape)
    choices = ["Each feature stays between the lowest and highest value in the reference and audited rows."]
    if epsilon is None:
        choices.insert(0, "Each feature may move by 0.25 of its standard deviation in the reference data.")
    if fixed.any():
        choices.append(
            f"{int(fixed.sum())} constant or categorical feature(s) may not move: those with at most two values, or "
            f"at most {_MOST_CATEGORIES} whole numbers, or declared as categories."
        )
    if frozen is not None:
        fixed = fixed | feature_mask(frozen, shape, batch.names, "frozen")
    if stepped := int((whole & ~fixed).sum()):
        choices.append(f"{stepped} feature(s) hold whole numbers, and stay whole outside the symmetry scope.")
    step = whole.double() if stepped else None
    return Threat(Std(0.25) if epsilon is None else epsilon, bounds=(low, high), frozen=fixed, step=step), choices


def resolve(
    threat: Threat, network: Model, batch: Batch, inputs: Summary, reference: Summary | None, logits: Tensor
) -> Resolved:
    """Check `threat` against the inputs and fill it in. `logits` are the model's on typical inputs."""
    if not isinstance(threat, Threat):
        raise InputError(f"The threat is a {type(threat).__name__}; expected ns.Threat(epsilon=...).")
    shape = batch.values.shape[-2:] if network.graph else batch.values.shape[1:]
    named: dict[str, Any] = {name: aligned(getattr(threat, name), batch.names, name) for name in ("epsilon", "step")}
    bounds = None if threat.bounds is None else tuple(aligned(end, batch.names, "bounds") for end in threat.bounds)
    threat = replace(threat, bounds=bounds, **named)
    epsilon = threat.epsilon
    if isinstance(epsilon, Std):
        spread = reference or inputs
        if spread.rows < (2 if reference else FEWEST_ROWS):
            raise InputError(
                f"A budget in standard deviations needs reference data, or at least {FEWEST_ROWS} input rows; there "
                f"are {spread.rows}. Pass reference=, or give epsilon in the inputs' own units."
            )
        epsilon = epsilon.multiple * spread.std

    def each(name: str, value: Any) -> Tensor:
        values = numbers(name, value)
        try:
            return values.expand(shape).flatten()
        except RuntimeError as error:
            raise InputError(
                f"{name} has shape {tuple(values.shape)}; expected a number, or one per feature: {tuple(shape)}."
            ) from error

    low, high = (each("bounds", end) for end in threat.ends())
    _check_inside(each("inputs", inputs.low), each("inputs", inputs.high), low, high, batch)
    frozen = _declared(batch, shape, coded_only=True)
    if threat.frozen is not None:
        frozen = frozen | feature_mask(threat.frozen, shape, batch.names, "frozen", columns=network.graph)
    step = each("step", 0 if threat.step is None else threat.step)
    budget = each("epsilon", epsilon).masked_fill(frozen.flatten(), 0)
    keep, tolerance, choices, doubts = _held_output(threat, network, logits, gridded=bool(step[budget > 0].any()))
    one_hot = _one_hot_groups(batch.values, (step == 1) & (budget > 0)) if threat.one_hot is None else threat.one_hot
    groups = torch.zeros(len(one_hot), len(step), dtype=torch.float64)
    for mask, group in zip(groups, one_hot, strict=True):
        mask += feature_mask(group, shape, batch.names, "one_hot").flatten()
    budget, low, high, step, groups = (part.to(batch.values.device) for part in (budget, low, high, step, groups))
    limits = Limits(budget, low, high, step, groups, keep, tolerance)
    # Indices are read as columns for a graph and wherever there are names, and otherwise as flat positions.
    rows = frozen.reshape(-1, shape[-1]) if network.graph or batch.names else frozen.reshape(1, -1)
    listed: Any = rows[0].nonzero()[:, 0].tolist() if (rows == rows[0]).all() else frozen
    labels = [batch.names[index] for index in listed] if batch.names and len(shape) == 1 else listed
    one_hot = [each.tolist() if hasattr(each, "tolist") else list(each) for each in one_hot]
    filled = replace(threat, epsilon=epsilon, keep=keep, tolerance=tolerance, frozen=labels, one_hot=one_hot)
    return Resolved(filled, limits, tuple(choices), tuple(doubts))


def _declared(batch: Batch, shape: torch.Size, *, coded_only: bool = False) -> Tensor:
    names = [name for name, levels in batch.categories.items() if levels or not coded_only]
    return feature_mask(names, shape, batch.names, "categories")


def _check_inside(least: Tensor, most: Tensor, low: Tensor, high: Tensor, batch: Batch) -> None:
    dtype = batch.values.dtype
    outside = (least < torch.minimum(low, low.to(dtype).double())) | (
        most > torch.maximum(high, high.to(dtype).double())
    )
    if outside.any():
        at = int(outside.nonzero()[0])
        name = repr(batch.names[at % len(batch.names)]) if batch.names else at
        raise InputError(
            f"The inputs lie outside the bounds: feature {name} runs from {least[at]:.6g} to {most[at]:.6g}, but its "
            f"bounds are ({low[at]:.6g}, {high[at]:.6g}). Widen the bounds, or scale the inputs."
        )


def _held_output(
    threat: Threat, network: Model, logits: Tensor, *, gridded: bool
) -> tuple[Keep, float, list[str], list[str]]:
    keep = threat.keep
    choices: list[str] = []
    doubts: list[str] = []
    if network.regressor and keep not in (None, "logits"):
        raise InputError(f"keep is {keep!r}, but the model is a regressor. Use keep='logits', which holds its outputs.")
    loose = (gridded or logits.shape[1] > MANY_CLASSES) and not network.regressor and keep is None
    # If these were a regressor's outputs, saturated probabilities would not hold them at all.
    undeclared = getattr(network.module, "task", None) is None and not network.squashed and not network.regressor
    doubtful = undeclared and (logits.shape[1] == 1 or bool(logits.abs().max() > LARGEST_LOGIT))
    keep = keep or ("probabilities" if loose and not doubtful and network.link not in SCORES_ONLY else "logits")
    if threat.tolerance is not None:
        return keep, float(threat.tolerance), choices, doubts
    tolerance = 1e-4 if keep == "logits" and not loose else 1e-3
    values = logits.double()
    largest = float(values.abs().max()) if keep == "logits" else 1.0
    spread = (float(values.std(0).max()) if len(values) > 1 else 0.0) or float(values.abs().max())
    rounding = 4 * torch.finfo(logits.dtype).eps * largest
    if network.regressor:
        tolerance = max(1e-4 * spread, 2 * rounding)
        choices.append("The model is a regressor, so its tolerance is a ten-thousandth of its outputs' spread.")
    elif doubtful and keep == "logits":
        # Until the user says which it is, the tolerance must be tight enough for a regressor too.
        tolerance = min(tolerance, max(tolerance * spread, 4 * rounding))
        doubts.append(_DOUBT)
    if torch.finfo(logits.dtype).bits < 32 and rounding > tolerance:
        tolerance = rounding
        choices.append("The model computes in half precision, so the tolerance is four units of its rounding.")
    return keep, tolerance, choices, doubts


def _one_hot_groups(values: Tensor, stepped: Tensor) -> list[list[int]]:
    """Runs of neighbouring 0/1 columns, on a grid of 1, that sum to one in every row."""
    groups = []
    if values.dim() == 2 and values.shape[1] == len(stepped) and stepped.any():
        values = values.cpu()
        binary = (((values == 0) | (values == 1)).all(0) & stepped).tolist()
        start = 0
        while start < len(binary):
            end, total = start, torch.zeros(len(values))
            while end < len(binary) and binary[end] and (total + values[:, end]).max() <= 1:
                total, end = total + values[:, end], end + 1
            found = end - start > 1 and bool((total == 1).all())
            if found:
                groups.append(list(range(start, end)))
            start = end if found else start + 1
    return groups
