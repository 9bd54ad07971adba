"""Options from a TOML file, and the ones that need turning from text into objects."""

import tomllib
from fractions import Fraction
from pathlib import Path
from typing import Any

import typer

from nullsight.errors import InputError, suggest

# The options that a file may give as a table of names, and what joins the values of one name on the command line.
_TABLES = {"epsilon": "..", "group": ",", "monotone": ""}


def read_settings(context: typer.Context, path: Path | None) -> Path | None:
    """Make the file's values the options' defaults, so that they are checked alike and the command line wins."""
    if path is None:
        return None
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Could not read the settings in {path}: {error}") from error
    commands = context.find_root().command.commands.values()  # type: ignore[attr-defined]
    known, of_any = _options(context.command), {flag for command in commands for flag in _options(command)}
    defaults: dict[str, Any] = {}
    for key, value in table.items():
        flag = key.replace("_", "-")
        if flag not in of_any:
            raise InputError(f"{path} sets {key!r}, which is not an option. {suggest(key, known)}")
        # One file serves every command, and each passes over what is about another job.
        if flag not in known or (flag == "out" and context.command.name != "audit"):
            continue
        parameter = known[flag]
        if isinstance(value, dict) and (separator := _TABLES.get(parameter.name)) is not None:
            value = [f"{name}={separator.join(map(str, _as_list(entry)))}" for name, entry in value.items()]
        elif isinstance(value, dict) or (isinstance(value, list) and not parameter.multiple):
            raise InputError(f"{path} sets {key!r} to several values; expected one.")
        elif parameter.name == "epsilon" and isinstance(value, list) and not all("=" in str(entry) for entry in value):
            raise InputError(f"{path} sets {key!r} to several values; expected one, or a table of columns by name.")
        values = [entry if isinstance(entry, bool) else str(entry) for entry in _as_list(value)]
        defaults[str(parameter.name)] = values if parameter.multiple else values[0]
    context.default_map = defaults
    return path


def _options(command: Any) -> dict[str, Any]:
    flags = {flag.removeprefix("--"): parameter for parameter in command.params for flag in parameter.opts}
    return {flag: parameter for flag, parameter in flags.items() if flag not in ("config", "help")}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def parse_epsilon(text: str) -> tuple[float, bool]:
    """The number in `0.1`, `8/255` or `0.5std`, and whether it counts standard deviations."""
    number = text.strip().removesuffix("std")
    try:
        value = float(Fraction(number.strip()))
    except (ValueError, ZeroDivisionError) as error:
        raise InputError(f"--epsilon is {text!r}; expected a number such as 0.1, 8/255 or 0.5std.") from error
    if value < 0:
        raise InputError(f"--epsilon is {text}; expected a number that is not negative.")
    return value, number != text.strip()


def parse_group(text: str) -> tuple[str, list[str]]:
    name, _, columns = text.partition("=")
    if not name or not columns:
        raise InputError(f"--group is {text!r}; expected a name and its columns, as in bills=january,february.")
    return name, [column.strip() for column in columns.split(",")]


def parse_rows(text: str | None) -> int | str | None:
    if text is None or text == "all":
        return text
    if not text.isdecimal() or not int(text):
        raise InputError(f"--rows is {text!r}; expected a whole number of at least 1, or 'all'.")
    return int(text)
