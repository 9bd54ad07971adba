"""Watching the operations that a model runs. This is the only file that imports torch's private modules."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["Watch", "tree_leaves", "tree_map"]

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
