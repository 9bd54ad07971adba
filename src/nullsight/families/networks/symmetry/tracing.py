"""Finding everything affine that reads the input, by following the input through the operations that a model runs.

A tensor is *followed* while it is an affine function of the input, plus anything that the kernel cannot change. One
that meets any other operation is *pinned*: the kernel must leave it as it is. By induction over the operations, a move
that leaves every pinned tensor unchanged leaves the output unchanged. Pinning is always sound, so it is also the
answer to whatever cannot be followed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nullsight.families.networks.passes.dispatch import Watch, tree_leaves, tree_map
from nullsight.families.networks.passes.functions import ESCAPES, Calls, call_name
from nullsight.families.networks.symmetry.operations import linear_part, reads_values


@dataclass(frozen=True)
class Node:
    """Stands for a followed tensor in a recorded call. Node 0 is the input."""

    index: int


@dataclass(frozen=True)
class LinearStep:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[int, ...]

    @cached_property
    def reads(self) -> set[int]:
        return {leaf.index for leaf in tree_leaves(self.args) if isinstance(leaf, Node)}


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _view(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.layout != torch.strided:
        return ()
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Tracer:
    """Records the linear part of what happens to a source tensor while `watch()` is open."""

    def __init__(self) -> None:
        self.steps: list[LinearStep] = []
        self.pinned: set[int] = set()
        self.branched = False
        self._count = 0
        # For each storage that depends on the source: its followed views. Keeping the tensors keeps addresses unique.
        self._views: dict[int, dict[tuple[Any, ...], int]] = {}
        self._written: dict[int, set[int]] = {}
        self._alive: list[Tensor] = []

    @contextmanager
    def watch(self) -> Iterator[None]:
        with Calls(ESCAPES, self._escape), Watch(self.handle):
            yield

    def _escape(self, tensor: Tensor) -> None:
        self.branched |= self.varies(tensor)
        self.pin(tensor)

    def follow(self, tensor: Tensor) -> int:
        """Start following a tensor. The first one is the source."""
        self._mark(tensor)
        self._views[_storage(tensor)][_view(tensor)] = self._count
        self._count += 1
        return self._count - 1

    def pin(self, tensor: Tensor) -> None:
        if (node := self.node(tensor)) is not None:
            self.pinned.add(node)

    def node(self, value: Any) -> int | None:
        """The node of a tensor that is still followed."""
        if not self.varies(value):
            return None
        node = self._views[_storage(value)].get(_view(value))
        if node is None:
            # An alias that was not followed into this shape may see whatever was written through the others.
            self.pinned |= self._written.get(_storage(value), set())
        return None if node in self.pinned else node

    def varies(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.numel() > 0 and _storage(value) in self._views

    def _mark(self, tensor: Tensor) -> None:
        self._views.setdefault(_storage(tensor), {})
        self._alive.append(tensor)

    def handle(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        varying = [leaf for leaf in tree_leaves((args, kwargs)) if self.varies(leaf)]
        if not varying or not reads_values(operation):
            return operation(*args, **kwargs)
        nodes = {id(leaf): node for leaf in varying if (node := self.node(leaf)) is not None}
        call = linear_part(operation, args, kwargs, lambda v: id(v) in nodes, self.varies) if nodes else None
        result = operation(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        self.branched |= not results
        if operation._schema.is_mutable:
            for tensor in results or varying:
                self._overwrite(tensor)
        for tensor in results:
            self._mark(tensor)
        if call is None or not results[0].is_floating_point():
            self.pinned.update(nodes.values())
            return result
        function, args, kwargs = call
        args = tree_map(lambda leaf: Node(nodes[id(leaf)]) if id(leaf) in nodes else leaf, args)
        followed = results[:1] if "batch_norm" in call_name(operation) else results
        self.steps.append(LinearStep(function, args, kwargs, tuple(map(self.follow, followed))))
        if operation._schema.is_mutable:
            self._written.setdefault(_storage(results[0]), set()).add(self.steps[-1].results[0])
        return result

    def _overwrite(self, tensor: Tensor) -> None:
        """Forget the views of a storage that was written to. Whoever reads through one of them later pins them."""
        views = self._views.get(_storage(tensor), {})
        if tensor.layout == torch.strided and tensor.nbytes < tensor.untyped_storage().nbytes():
            self._written.setdefault(_storage(tensor), set()).update(views.values())
        views.clear()
