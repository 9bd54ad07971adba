"""The one list of model families. Code outside a family reaches it only through here."""

import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any


def _in_use(*libraries: str) -> bool:
    return any(library in sys.modules for library in libraries)


def _is_column(subject: Any) -> bool:
    return hasattr(subject, "__len__") and len(getattr(subject, "shape", ".")) == 1


def _is_torch_module(subject: Any) -> bool:
    return hasattr(subject, "forward") and getattr(subject, "original", None) is None


# Each family's package, with whether a user's model or inputs may need it. An earlier family is asked first.
FAMILIES: dict[str, Callable[[Any], bool]] = {
    "text": lambda subject: _is_column(subject) or _in_use("transformers", "sklearn.feature_extraction.text"),
    "graphs": lambda subject: _is_torch_module(subject) or _in_use("torch_geometric"),
    "trees": lambda subject: _in_use(
        "xgboost", "lightgbm", "catboost", "sklearn.tree", "sklearn.linear_model", "interpret"
    ),
    "networks": lambda subject: True,
    "tables": lambda subject: True,
}


def families(*subjects: Any) -> list[Any]:
    """The `Family` records that are in use already, or that these models and inputs may need."""
    return [
        _record(name)
        for name, needs in FAMILIES.items()
        if _in_use(f"nullsight.families.{name}") or any(map(needs, subjects or [None]))
    ]


def all_families() -> list[Any]:
    """Every `Family` record, for a name or a file that does not say whose it is."""
    return [_record(name) for name in FAMILIES]


def first[Answer](answers: Iterable[Answer | None]) -> Answer | None:
    """The answer of the first family that has one."""
    return next((answer for answer in answers if answer is not None), None)


def _record(name: str) -> Any:
    return import_module(f"nullsight.families.{name}.family").FAMILY
