"""The words of the commands that repeat an audit, for its report's advice."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

from nullsight.errors import InputError

# A settings file's values are spelled out. The rest are about one run, or are set anew for each piece of advice.
_LEFT_OUT = {"model", "data", "config", "resume", "junit", "scheduler", "out", "explainer"}


def describe_commands(context: typer.Context, module: Any, labels: Iterable[str]) -> dict[str, Any]:
    """The arguments of the same `audit`, of a `repair` of its model, and of the audit of the `repaired` one.

    `explainers` gives what was typed for each of the report's `labels`.
    """
    from nullsight.files.models import names_factory
    from nullsight.files.saving import choose_writer

    given, root = context.params, context.find_root().command
    model, data, options = given["model"], given["data"], set(given) - _LEFT_OUT
    again = ["--out", f"{Path(given['out']).absolute().name}-again"]
    commands = {"audit": ["audit", model, data, *_words(context, options), *again]}
    with suppress(InputError):
        new = f"repaired{choose_writer(model, module)[1]}"
        shared = options & {option.name for option in root.commands["repair"].params}  # type: ignore[attr-defined]
        commands["repair"] = ["repair", model, given["reference"] or data, *_words(context, shared), "--out", new]
        source = [model, data, "--weights", new] if names_factory(model) else [new, data]
        commands["repaired"] = ["audit", *source, *_words(context, options - {"weights"}), *again]
    return commands | {"explainers": dict(zip(labels, given["explainer"] or (), strict=False))}


def _words(context: typer.Context, names: set[str]) -> Iterator[str]:
    """These options as they would be typed, where they are not at their defaults."""
    for option in context.command.params:
        if option.name not in names or (value := context.params[option.name]) in (None, (), [], option.default):
            continue
        if isinstance(value, bool):
            yield (option.opts if value else option.secondary_opts)[0]
        else:
            for argument in value if option.multiple else [value]:
                yield from (option.opts[0], str(argument))
