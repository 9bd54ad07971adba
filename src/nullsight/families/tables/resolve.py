"""From a threat to the edits of a table, or of any other block of numbers."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nullsight.core.edits import Box, EditSpace
from nullsight.core.inputs import aligned, feature_mask, thinned
from nullsight.core.resolve import ResolvedThreat, ThreatRequest
from nullsight.core.schema import Schema
from nullsight.core.threat import Std, Threat, numbers
from nullsight.errors import InputError, listed
from nullsight.families.tables.edits import TableEdits
from nullsight.families.tables.evidence import Evidence
from nullsight.families.tables.inference import infer_threat
from nullsight.families.tables.named import named_limits, position, spell_out_names

# Enough rows to show a column's common categories and its quantiles.
_TYPICAL_ROWS = 2000
# Rows that spread this many times as widely as the reference are not like it. Fewer rows cannot show that.
_WIDER, _ENOUGH_ROWS = 2.5, 20


def resolve_numbers(request: ThreatRequest) -> ResolvedThreat:
    if request.threat is not None and request.threat.synonyms is not None:
        raise InputError(
            f"The threat has synonyms, but the inputs are {request.schema.things}, not text. Leave them out."
        )
    schema, threat, choices = request.schema, request.threat, list[str]()
    if request.replayed and threat is not None and threat.step is None:
        # A saved threat is spelled out, so one without steps let every column hold any number.
        schema = replace(schema, whole=frozenset())
    evidence = Evidence(schema, request.x, request.reference)
    stated = request.amendments.get("epsilon") if threat is None else threat.epsilon
    if threat is None:
        threat, choices = infer_threat(evidence, **request.amendments)
        stated = Std(0.25) if stated is None and not isinstance(threat.epsilon, float) else stated
    elif schema.tabular and schema.names and not request.replayed:
        threat, choices = _with_facts_kept(threat, evidence)
    if by_name := isinstance(threat.epsilon, Mapping):
        threat = spell_out_names(threat, evidence)
    threat = _spelled_out(threat, evidence)
    if dates := [schema.label(column) for column in sorted(_dates(schema))]:
        choices.append(f"Dates and times are not edited: {listed(dates)}. To test them, give the model numbers.")
    box = _box(threat, evidence)
    if request.threat is not None and not request.replayed:
        _check_inside(evidence, box)
    for column, (least, most) in getattr(schema, "storable", {}).items():
        box.low[column].clamp_(min=float(least))
        box.high[column].clamp_(max=float(most))
    frozen = _mask(schema, threat.frozen, "frozen")
    options = {
        position(schema, name, "categorical"): numbers("categorical", levels)
        for name, levels in (threat.categorical or {}).items()
    }
    options |= {column: torch.arange(len(levels)).double() for column, levels in schema.levels.items()}
    one_hot = threat.one_hot or ()
    groups = [_mask(schema, set(group) - {None}, "one_hot").nonzero()[:, 0] for group in one_hot]
    free, still = box.movable | (box.epsilon == 0) | (threat.switches > 0), frozen.clone()
    still[[*options, *(int(column) for group in groups for column in group)]] = True
    space: EditSpace = (box := replace(box, epsilon=box.epsilon.masked_fill(still, 0)))
    if threat.switches or threat.edits is not None:
        if not schema.tabular:
            raise InputError("switches and edits count the columns of a table, and these inputs are not one.")
        ungrouped = ~frozen
        ungrouped[[int(column) for group in groups for column in group]] = False
        blankable = _mask(schema, threat.blankable, "blankable")
        # By name, a blank is filled in only where the column may be switched.
        fillable = blankable if by_name else _at(schema, schema.blanks) if schema.blanks else request.x.isnan().any(0)
        space = TableEdits(
            box,
            threat.switches,
            threat.edits,
            {column: values.to(schema.device) for column, values in options.items() if not frozen[column]},
            [group for group in groups if not frozen[group].any()],
            blankable & ungrouped,
            fillable & ungrouped,
            thinned(evidence.typical, _TYPICAL_ROWS).double(),
            frozenset(int(group[0]) for group, named in zip(groups, one_hot, strict=True) if None in named),
        )
    heavy = []
    if request.threat is None and isinstance(stated, Std) and schema.tabular:
        heavy = _labels(schema, (evidence.summary.spread < evidence.summary.std) & box.movable.cpu())
    if heavy:
        choices.append(f"For {listed(heavy)}, twice the usual difference between rows stands in for the deviation.")
    budget, unit = _budget(stated, box, schema)
    locked = _mask(
        schema, request.amendments.get("frozen") if request.threat is None else request.threat.frozen, "frozen"
    )
    if by_name:
        locked = frozen
    elif stated is not None and not isinstance(stated, Std) and numbers("epsilon", threat.epsilon).any():
        locked = locked | (_per_value(schema, "epsilon", threat.epsilon) == 0)
    locks = locked.nonzero()[:, 0].tolist(), bool((locked & free).any() or locked.all())
    misfit = _misfit(evidence, request) if request.threat is None and schema.tabular and not by_name else None
    return ResolvedThreat(
        threat, space, evidence.typical, budget, unit, choices, evidence.set_aside(), heavy, *locks, misfit
    )


def _spelled_out(threat: Threat, evidence: Evidence) -> Threat:
    """The threat with its budget in the inputs' units, labels in the columns' order, and defaults from the data."""
    schema, names = evidence.schema, evidence.schema.names
    epsilon, step = (aligned(getattr(threat, name), names, name) for name in ("epsilon", "step"))
    if isinstance(epsilon, Std):
        epsilon = epsilon.multiple * evidence.deviations
    if step is None and schema.whole:
        # Witnesses come back in the user's own dtypes, and these cannot hold a fraction.
        step = _at(schema, schema.whole).double().cpu()
    categorical = evidence.values_of(schema.marked) | dict(threat.categorical or {})
    if threat.switches and threat.categorical is None and schema.whole:
        # A column of two whole numbers that its budget cannot move is a yes or a no.
        stuck = _per_value(schema, "epsilon", epsilon) < _per_value(schema, "step", step)
        flags = evidence.values_of(stuck.nonzero()[:, 0].tolist())
        categorical |= {name: values for name, values in flags.items() if len(values) == 2}
    one_hot = threat.one_hot
    if one_hot is None:
        counted = threat.switches > 0 or threat.edits is not None
        whole = _per_value(schema, "step", 0 if step is None else step) == 1
        one_hot = evidence.one_hot_groups(whole | _mask(schema, list(categorical), "categorical") | counted)
    return replace(
        threat,
        epsilon=epsilon,
        step=step,
        bounds=None if threat.bounds is None else tuple(aligned(end, names, "bounds") for end in threat.bounds),
        frozen=_labels(schema, _mask(schema, threat.frozen, "frozen") | _at(schema, _dates(schema))),
        one_hot=[group.tolist() if hasattr(group, "tolist") else list(group) for group in one_hot],
        categorical=categorical,
        blankable=_labels(schema, evidence.blanks) if threat.blankable is None else list(threat.blankable),
    )


def _dates(schema: Schema) -> frozenset[int]:
    return getattr(schema, "dates", frozenset())


def _misfit(evidence: Evidence, request: ThreatRequest) -> Tensor:
    """The columns in which the audited rows vary far more than the reference data, which sets their budget."""
    typical, own = evidence.summary, evidence.own
    misfit = (typical.std == 0) & (own.std > 0)
    if own.rows >= _ENOUGH_ROWS and isinstance(request.amendments.get("epsilon"), Std | None):
        misfit |= (own.spread > _WIDER * typical.std) & ~(own.categorical & typical.categorical)
    return misfit


def _with_facts_kept(threat: Threat, evidence: Evidence) -> tuple[Threat, list[str]]:
    """A named column that is whole, or never negative, stays so. Blanks turn counts into floats."""
    schema, own, typical, choices = evidence.schema, evidence.own, evidence.summary, list[str]()
    numeric = (typical.levels > 0) & ~_at(schema, {*schema.levels, *schema.marked}).cpu()
    whole, positive = numeric & typical.whole & own.whole, numeric & (typical.low >= 0) & ~(own.low < 0)
    if threat.step is None and (whole & ~_at(schema, schema.whole).cpu()).any():
        threat = replace(threat, step=(whole | _at(schema, schema.whole).cpu()).double())
        choices.append(
            f"These hold whole numbers, and stay whole: {listed(_labels(schema, whole))}. Pass step=0 if not."
        )
    if threat.bounds is None and positive.any():
        threat = replace(threat, bounds=(torch.where(positive, 0, -torch.inf).double(), None))
        choices.append(
            f"These are never negative, and stay so: {listed(_labels(schema, positive))}. Pass bounds if not."
        )
    return threat, choices


def _box(threat: Threat, evidence: Evidence) -> Box:
    schema, by_name = evidence.schema, isinstance(threat.epsilon, Mapping)
    epsilon, shares = named_limits(threat.epsilon, evidence) if by_name else (threat.epsilon, None)
    low, high = (_per_value(schema, "bounds", end).clone() for end in threat.ends())
    step = _per_value(schema, "step", 0 if threat.step is None else threat.step)
    return Box(_per_value(schema, "epsilon", epsilon), low, high, step, shares)


def _per_value(schema: Schema, name: str, value: Any) -> Tensor:
    values = numbers(name, value)
    try:
        return values.expand(schema.shape).flatten().to(schema.device)
    except RuntimeError as error:
        raise InputError(
            f"{name} has shape {tuple(values.shape)}; expected a number, or one per feature: {tuple(schema.shape)}."
        ) from error


def _mask(schema: Schema, features: Any, what: str) -> Tensor:
    given = () if features is None else features
    return feature_mask(given, schema.shape, schema.names, what, columns=schema.by_column).flatten().to(schema.device)


def _at(schema: Schema, positions: Iterable[int]) -> Tensor:
    return feature_mask(sorted(positions), schema.shape, None, "columns").flatten().to(schema.device)


def _labels(schema: Schema, mask: Tensor) -> Any:
    """The names or indices that give this flat mask again, or else the mask itself."""
    rows = mask.cpu().reshape(-1, schema.shape[-1] if schema.by_column else len(mask))
    if not (rows == rows[0]).all():
        return mask.cpu().reshape(schema.shape)
    columns = rows[0].nonzero()[:, 0].tolist()
    return list(map(schema.label, columns)) if schema.tabular else columns


def _check_inside(evidence: Evidence, box: Box) -> None:
    if not (box.low.isfinite().any() or box.high.isfinite().any()):
        return
    schema, own = evidence.schema, evidence.own
    least, most = (_per_value(schema, "inputs", end) for end in (own.low, own.high))
    low, high = (end.to(schema.dtype).double() for end in (box.low, box.high))
    outside = (least < torch.minimum(box.low, low)) | (most > torch.maximum(box.high, high))
    outside &= _per_value(schema, "inputs", own.levels) > 0
    outside[list(schema.levels)] = False
    if outside.any():
        at = int(outside.nonzero()[0])
        name = repr(schema.names[at % len(schema.names)]) if schema.names else at
        raise InputError(
            f"The inputs lie outside the bounds: feature {name} runs from {least[at]:.6g} to {most[at]:.6g}, but its "
            f"bounds are ({low[at]:.6g}, {high[at]:.6g}). Widen the bounds, or scale the inputs."
        )


def _budget(stated: Any, box: Box, schema: Schema) -> tuple[float, str]:
    """The headline budget as a number and a unit: `std`, 8-bit `levels`, the data's `units`, or a feature's `own`."""
    moving = box.epsilon[box.epsilon > 0]
    if isinstance(stated, Std):
        return float(stated.multiple), "std"
    if box.shares is not None or (len(moving) and (moving != moving[0]).any()):
        return 1.0, "own"
    size = float(moving[0]) if len(moving) else 0.0
    eight_bit = schema.things == "images" and abs(255 * size - round(255 * size)) < 1e-6
    return (255 * size, "levels") if eight_bit else (size, "units")
