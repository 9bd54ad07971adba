"""Calling a user's module on a graph: the one that it came with, or copies of a part of it."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.core.models.readout import unwrap
from nullsight.errors import InputError, listed

# Gives the module's output for node features and a PyTorch Geometric `Data` with all else.
Call = Callable[[nn.Module, Tensor, Any], Any]

# What else a graph may call an argument that a model cannot do without.
_ALIASES = {"edge_weight": "edge_attr", "edge_attr": "edge_weight", "edge_weights": "edge_weight"}


class OnGraph(nn.Module):
    """`body` as a function of one graph's node features, [nodes, features]."""

    def __init__(self, body: nn.Module, call: Call, graph: Any) -> None:
        super().__init__()
        self.body, self.call, self.graph = body, call, graph

    def forward(self, x: Tensor) -> Any:
        return self.call(self.body, x, self.graph)


class OnCopies(OnGraph):
    """Takes [copies, nodes, features], and runs the copies side by side as the components of one graph."""

    def __init__(self, body: nn.Module, call: Call, graph: Any) -> None:
        super().__init__(body, call, graph)
        self._batches: dict[int, Any] = {}
        self._caches = [
            (part, {name: None for name in vars(part) if name.startswith("_cached_")} | {"cached": False})
            for part in body.modules()
            if getattr(part, "cached", False)
        ]

    def forward(self, x: Tensor) -> Tensor:
        if len(x) not in self._batches:
            from torch_geometric.data import Batch

            self._batches[len(x)] = Batch.from_data_list([self.graph] * len(x))
        with ExitStack() as stack:
            # A convolution that caches the whole graph's edges must neither use them here, nor keep these.
            for part, unset in self._caches:
                stack.enter_context(_assigned(part, unset))
            out = unwrap(self.call(self.body, x.flatten(0, 1), self._batches[len(x)]))
        return out.reshape(len(x), -1)


@dataclass(frozen=True)
class ByArguments:
    """`forward(x, edge_index, ...)`, with the graph's name for each further argument."""

    positional: tuple[str, ...]
    keywords: Mapping[str, str]

    def __call__(self, body: nn.Module, x: Tensor, graph: Any) -> Any:
        def value(key: str) -> Any:
            return graph[key] if key in graph else x.new_zeros(len(x), dtype=torch.long) if key == "batch" else None

        return body(x, *map(value, self.positional), **{name: value(key) for name, key in self.keywords.items()})


def as_one_object(body: nn.Module, x: Tensor, graph: Any) -> Any:
    """`forward(data)`. The copy is shallow, and keeps the user's graph from a model that assigns to it."""
    graph = copy.copy(graph)
    graph.x = x
    return body(graph)


@dataclass(frozen=True)
class ByAttributes:
    """A module that is closed over its graph, which its part `owner` holds. `keys` has the graph's name for each."""

    owner: str
    keys: Mapping[str, str]

    def __call__(self, body: nn.Module, x: Tensor, graph: Any) -> Any:
        with _assigned(body.get_submodule(self.owner), {name: graph[key] for name, key in self.keys.items()}):
            return body(x)


def find_call(body: nn.Module, graph: Any) -> Call:
    """How the module takes a graph, by the names of its arguments."""
    parameters = list(inspect.signature(getattr(body, "_orig_mod", body).forward).parameters.values())
    named = [
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    required = [parameter for parameter in named if parameter.default is parameter.empty]
    if len(named) < 2 and any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return ByArguments(("edge_index",), {})
    if len(required) < 2 and not any(parameter.name in graph for parameter in named):
        return as_one_object
    positional, keywords = list[str](), dict[str, str]()
    for place, parameter in enumerate(named[1:]):
        if parameter not in required:
            keywords |= {parameter.name: parameter.name} if parameter.name in graph else {}
            continue
        known = (parameter.name, _ALIASES.get(parameter.name), *["edge_index", "adj_t"] * (place == 0))
        if (key := "batch" if parameter.name == "batch" else next(filter(graph.__contains__, known), None)) is None:
            raise InputError(
                f"The model takes an argument {parameter.name!r}, but the graph has only "
                f"{listed(sorted(graph.keys()))}. Set data.{parameter.name}."
            )
        if parameter.kind is parameter.KEYWORD_ONLY:
            keywords[parameter.name] = key
        else:
            positional.append(key)
    return ByArguments(tuple(positional), keywords)


def find_held_graph(body: nn.Module, nodes: int) -> OnGraph | None:
    """For a module that holds one list of edges as an attribute, and perhaps their weights beside it."""
    edge_lists = []
    for owner, part in body.named_modules():
        held = {
            name: attribute for name, attribute in (vars(part) | part._buffers).items() if isinstance(attribute, Tensor)
        }
        lists = [name for name, tensor in held.items() if tensor.dtype == torch.long and tensor.shape[:-1] == (2,)]
        edge_lists += [(owner, held, name) for name in lists]
    if len(edge_lists) != 1:
        return None
    from torch_geometric.data import Data

    owner, held, edges = edge_lists[0]
    sizes = (nodes,), held[edges].shape[1:]
    keys = {name: name for name, tensor in held.items() if tensor.shape[:1] in sizes} | {edges: "edge_index"}
    return OnGraph(body, ByAttributes(owner, keys), Data(num_nodes=nodes, **{keys[name]: held[name] for name in keys}))


@contextmanager
def _assigned(module: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield
