"""Code and commands that ask a report's own question again, with one thing changed."""

import json
import math
import shlex
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

import nullsight
from nullsight.core.threat import Switch, write_change
from nullsight.defences.recipes import RECORDS
from nullsight.reports.attributions import AttributionResults
from nullsight.reports.subject import allowances, by_name

# A longer value is given by the name of its variable.
_LONGEST = 1000


def spell(value: Any, variable: str) -> str:
    """Python for a value that is made of literals and nullsight's own classes; for any other, the `variable`."""
    try:
        code = _literal(value)
    except ValueError:
        return variable
    return code if len(code) <= _LONGEST else variable


def _literal(value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(_literal, value))
        return f"({items})" if isinstance(value, tuple) and len(value) > 1 else f"[{items}]"
    if not is_dataclass(value) or getattr(nullsight, type(value).__name__, None) is not type(value):
        raise ValueError(type(value))
    arguments = []
    for place, field in enumerate(fields(value)):
        given, unnamed = getattr(value, field.name), place == 0 and not field.kw_only
        if field.name in RECORDS and isinstance(given, list | tuple):
            raise ValueError(field.name)
        if given is not field.default and (code := _literal(given)) != spell(field.default, ""):
            arguments.append(code if unnamed else f"{field.name}={code}")
        elif unnamed and isinstance(given, int):
            arguments.append(str(given))
    return f"ns.{type(value).__name__}({', '.join(arguments)})"


def audit_code(
    request: Mapping[str, Any], *, model: str = "model", threat: Mapping[str, str] | None = None, **options: str
) -> str:
    """The call of `ns.audit` that a report's `request` describes, with these `options` and fields of its `threat`.

    Every value is code.
    """
    amended = {**request["threat"], **(threat or {})}
    if request["stated"]:
        amended = {"threat": f"ns.Threat({_keywords(amended)})"}
    arguments = _keywords({**request["options"], **amended, **options})
    return f"report = ns.audit({model}, inputs{arguments and ', '}{arguments})"


def _keywords(arguments: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={code}" for name, code in arguments.items())


def shell_command(command: Mapping[str, Any], job: str, flags: str) -> str:
    """One of the commands in a report's `command`, with more `flags`. Explainers among them replace the audit's."""
    typed, added = command["explainers"], shlex.split(flags)
    kept = [] if "--explainer" in added else [word for name in typed.values() for word in ("--explainer", name)]
    added = [typed.get(word, word) if flag == "--explainer" else word for flag, word in zip(["", *added], added)]  # noqa: B905
    return shlex.join(["nullsight", *command[job], *kept, *added])


def named_threat(report: AttributionResults) -> tuple[str, str] | None:
    """A table's inferred threat by name: as a call of `ns.audit`, and as a table for a settings file."""
    request = report.subject.get("request")
    if request is None or request["stated"] or by_name(report):
        return None
    names, changes = report.subject["feature_names"], dict[Any, Any]()
    for at, column in enumerate(allowances(report)):
        if isinstance(size := column.rise, int | float) and not column.frozen:
            changes[names[at] if names else at] = (int(size) if size % 1 == 0 else float(f"{size:.6g}")) or Switch()
    if not changes:
        return None
    code = "".join(f"    {name!r}: {_literal(change)},\n" for name, change in changes.items())
    entries = [
        " = ".join(json.dumps(part, ensure_ascii=False) for part in (str(name), write_change(change)))
        for name, change in changes.items()
    ]
    return f"epsilon = {{\n{code}}}\n{audit_code(request, threat={'epsilon': 'epsilon'})}", "\n".join(
        ["[epsilon]", *entries]
    )
