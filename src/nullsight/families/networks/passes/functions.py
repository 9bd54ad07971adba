"""Recognising a torch function however a model spells it: as a function, a method, an operator or in place."""

from collections.abc import Callable, Set
from functools import lru_cache
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

# Calls that take a tensor's values out of torch without running an operation that a tracer could see.
ESCAPES = frozenset({"tolist", "numpy", "__array__"})


def _spelling(function: Any) -> str:
    return str(getattr(function, "__name__", "")).partition(".")[0]


@lru_cache(maxsize=1024)
def call_name(function: Any) -> str:
    """`relu` for `torch.relu`, `Tensor.relu_`, `functional.relu` and `aten.relu.default` alike."""
    return _spelling(function).removesuffix("_")


def in_place(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call of an activation overwrites its first argument."""
    return _spelling(function).endswith("_") or bool(kwargs.get("inplace")) or (len(args) > 1 and args[-1] is True)


def has_backward_hooks(model: nn.Module) -> bool:
    """Whether the model's gradients may differ from its derivatives, as in guided backpropagation."""
    return any(module._backward_hooks or module._backward_pre_hooks for module in model.modules())


def has_custom_backward(value: Tensor) -> bool:
    """Whether `value` was computed with a `torch.autograd.Function`, whose backward pass may do anything."""
    seen, pending = set(), [value.grad_fn]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [parent for parent, _ in step.next_functions]
    return any(isinstance(step, BackwardCFunction) for step in seen)


class Calls(TorchFunctionMode):
    """Inside this context, `notice` sees each tensor that one of the named methods is called on."""

    def __init__(self, names: Set[str], notice: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.names, self.notice = names, notice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _spelling(func) in self.names:
            self.notice(args[0])
        return func(*args, **(kwargs or {}))
