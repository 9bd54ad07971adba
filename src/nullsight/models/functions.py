"""Recognising a torch function however a model spells it: as a function, a method, an operator or in place."""

from typing import Any


def _spelling(function: Any) -> str:
    return str(getattr(function, "__name__", "")).partition(".")[0]


def call_name(function: Any) -> str:
    """`relu` for `torch.relu`, `Tensor.relu_`, `functional.relu` and `aten.relu.default` alike."""
    return _spelling(function).removesuffix("_")


def in_place(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call of an activation overwrites its first argument."""
    return _spelling(function).endswith("_") or bool(kwargs.get("inplace")) or (len(args) > 1 and args[-1] is True)
