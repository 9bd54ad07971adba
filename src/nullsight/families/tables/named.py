"""A threat by name, as the arrays of a box and the columns that may be switched."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from nullsight.core.inputs import feature_mask
from nullsight.core.schema import Schema
from nullsight.core.threat import Change, Percent, Std, Switch, Threat
from nullsight.errors import InputError
from nullsight.families.tables.evidence import Evidence

# A column of whole numbers with more distinct values than this holds amounts, and no categories to switch between.
_MOST_LEVELS = 100


def spell_out_names(threat: Threat, evidence: Evidence) -> Threat:
    """The threat with deviations in the columns' units, the other columns frozen, and what each `Switch` means."""
    schema, summary = evidence.schema, evidence.summary
    if not schema.tabular:
        raise InputError(f"A threat by name needs a table, and these inputs are {schema.things}. Give one number.")
    changes = {position(schema, name, "The threat"): change for name, change in threat.epsilon.items()}
    categorical, blankable = dict(threat.categorical or {}), list[str | int]()
    categories = {*schema.levels, *schema.marked, *(position(schema, name, "categorical") for name in categorical)}
    for column, change in changes.items():
        name = schema.label(column)
        if isinstance(change, Std):
            changes[column] = change.multiple * float(evidence.deviations[column])
        if not isinstance(change, Switch):
            if column in categories and change not in (0, (0, 0)):
                raise InputError(f"{name!r} holds categories, which cannot move by an amount. Give it ns.Switch().")
        elif evidence.blanks[column] or column in schema.blanks or name in (threat.blankable or ()):
            blankable.append(name)
        elif column not in categories:
            if summary.levels[column] > (_MOST_LEVELS if summary.whole[column] else 2):
                raise InputError(f"{name!r} has no categories or blanks to switch. Give it an amount, or ns.Percent.")
            categorical |= evidence.values_of([column])
    frozen = feature_mask(() if threat.frozen is None else threat.frozen, schema.shape, schema.names, "frozen")
    return replace(
        threat,
        epsilon={schema.label(column): change for column, change in changes.items()},
        frozen=[schema.label(column) for column in range(schema.width) if frozen[column] or column not in changes],
        switches=threat.switches or sum(isinstance(change, Switch) for change in changes.values()),
        categorical=categorical,
        blankable=blankable if threat.blankable is None else threat.blankable,
    )


def named_limits(changes: Mapping[str | int, Change], evidence: Evidence) -> tuple[Tensor, Tensor]:
    """A `Box`'s `epsilon` and `shares`. The first is about a typical row's widest change, for a search's steps."""
    schema = evidence.schema
    limits = torch.zeros(2, 2, schema.width, dtype=torch.float64)
    for name, change in changes.items():
        for side, end in enumerate(change if isinstance(change, tuple) else (change, change)):
            if isinstance(end, Percent):
                limits[side, 1, position(schema, name, "The threat")] = abs(end.percent) / 100
            elif isinstance(end, int | float):
                limits[side, 0, position(schema, name, "The threat")] = abs(end)
    size = evidence.summary.median.abs().nan_to_num(0) + evidence.summary.std.nan_to_num(0)
    # A power of two divides without rounding, so a limit comes back exactly as it was given.
    epsilon = (limits[:, 0] + limits[:, 1] * size.where(size > 0, 1)).amax(0).log2().ceil().exp2()
    return epsilon.to(schema.device), (limits / epsilon).nan_to_num(0).to(schema.device)


def position(schema: Schema, name: str | int, what: str) -> int:
    # JSON has only text for keys.
    unnamed = isinstance(name, str) and name.isdecimal() and not schema.names
    named = feature_mask(int(name) if unnamed else name, schema.shape, schema.names, what, columns=schema.by_column)
    return int(named.flatten().nonzero()[0])
