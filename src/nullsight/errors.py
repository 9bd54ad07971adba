"""Errors that a user can mend, and notes that a reader must not miss."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from numbers import Integral
from types import ModuleType

# The extra that installs each optional module.
EXTRAS = {
    **dict.fromkeys(["pyarrow", "python_calamine"], "tables"),
    **dict.fromkeys(["catboost", "lightgbm", "xgboost"], "trees"),
    **dict.fromkeys(["onnx", "onnx2pytorch", "onnxruntime"], "onnx"),
    **dict.fromkeys(["skimage", "timm", "torchmetrics", "torchvision"], "vision"),
    **dict.fromkeys(["lime", "transformers"], "text"),
    **dict.fromkeys(["interpret", "optbinning"], "scorecards"),
    "skops": "skops",
    "torch_geometric": "graphs",
    "distributed": "dask",
}


class InputError(ValueError):
    """Something the user passed cannot be used. The message says what arrived, what was expected and what to do."""


class Caution(str):
    """A note that bears on how far a result can be trusted, and so stands on a report's first screen."""


def suggest(name: object, known: Iterable[object]) -> str:
    """A sentence that lists the known names nearest to a wrong one."""
    names = [str(each) for each in known]
    longer = [each for each in names if len(str(name)) > 2 and str(name) in each]
    near = list(dict.fromkeys([*difflib.get_close_matches(str(name), names), *longer]))[:5]
    if near:
        return f"Did you mean {', '.join(map(repr, near))}?"
    return f"Choose from {', '.join(map(repr, names[:20]))}{', …' if len(names) > 20 else '.'}"


def listed(names: Sequence[object]) -> str:
    """Names for a sentence."""
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def require(module: str) -> ModuleType:
    """Import an optional dependency, or say which command installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This needs {module}, which could not be imported ({error}). {_install(module)}") from error


def check_installed(what: str, error: Exception) -> None:
    """Refuse a file or a module of the user's that failed to load only because an extra is missing."""
    if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
        raise InputError(f"{what} needs {error.name}, which is not installed. {_install(error.name)}") from error


def _install(module: str) -> str:
    return f'In the nullsight checkout, run: pip install ".[{EXTRAS[module.partition(".")[0]]}]"'


def printable(words: str) -> str:
    """Text with its control characters written out, so that a terminal or a parser cannot act on them."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in words)


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}; expected a whole number of at least {least}.")


def check_unambiguous(what: str, given: object, names: Sequence[str] | None, thing: str) -> None:
    """Refuse a number that is the position of one thing and the name of another."""
    if not names or isinstance(given, str) or str(given) not in names or given not in range(len(names)):
        return
    if (there := names[int(str(given))]) != str(given):
        raise InputError(
            f"{what} is {given}, which may be the {thing} called '{given}' or the one at that position, called "
            f"'{there}'. Pass the name, as text."
        )
