"""Options from a TOML file, and the ones that need turning from text into objects."""

import tomllib
from fractions import Fraction
from pathlib import Path
from typing import Any

import typer

from nullsight.errors import InputError, suggest


def read_settings(context: typer.Context, path: Path | None) -> Path | None:
    """Make the file's values the options' defaults, so that they are checked alike and the command line wins."""
    if path is None:
        return None
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Could not read the settings in {path}: {error}") from error
    known = {
        flag.removeprefix("--"): parameter
        for parameter in context.command.params
        for flag in parameter.opts
        if flag not in ("--config", "--help")
    }
    defaults: dict[str, Any] = {}
    for key, value in table.items():
        if (parameter := known.get(key.replace("_", "-"))) is None:
            raise InputError(f"{path} sets {key!r}, which is not an option. {suggest(key, known)}")
        if isinstance(value, dict) or (isinstance(value, list) and not parameter.multiple):
            raise InputError(f"{path} sets {key!r} to several values; expected one.")
        values = [
            entry if isinstance(entry, bool) else str(entry)
            for entry in (value if isinstance(value, list) else [value])
        ]
        defaults[str(parameter.name)] = values if parameter.multiple else values[0]
    context.default_map = defaults
    return path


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
