"""Watching the operations that a model runs. This is the only file that imports torch's private modules."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = [
    "Rewriting",
    "Watch",
    "transformed",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
    "unwatched",
    "writes",
]

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Watch(TorchDispatchMode):
    """Inside this context, `handler(operation, args, kwargs)` runs in place of every ATen operation."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping it imports it, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})


def unwatched() -> AbstractContextManager[Any]:
    """A context for operations that are not the model's own, which no `Watch` sees."""
    return _disable_current_modes()


def writes(tensor: Tensor) -> int:
    """How often the tensor, or a view of it, has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def transformed() -> bool:
    """Whether the running code is being compiled or checkpointed, or is inside `torch.vmap` or the like."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or _checkpointed()


def _checkpointed() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class Rewriting(TorchFunctionMode):
    """A context in which `rewrite` is called in place of every torch function.

    Activation checkpointing is switched off in it. That would run the functions again as they were, and hand what they
    save to their replacements' backward pass.
    """

    def rewrite(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _checkpointed():
            return self.rewrite(func, args, kwargs or {})
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return self.rewrite(func, args, kwargs or {})
