"""Graphs as inputs: a matrix of node features, or some of its rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.core.schema import Schema
from nullsight.errors import InputError


def is_geometric(value: Any) -> bool:
    """Whether it is one of PyTorch Geometric's objects, which is not imported to find out."""
    return any(kind.__module__.startswith("torch_geometric.") for kind in type(value).__mro__)


def as_graph(inputs: Any) -> Any:
    """A `Data` or a `Batch`, from one of those or a list, a dataset or a loader of them; otherwise None."""
    if not is_geometric(inputs[0] if isinstance(inputs, list | tuple) and inputs else inputs):
        return None
    from torch_geometric.data import Batch, Data, Dataset
    from torch_geometric.loader import DataLoader

    graph = inputs.dataset if isinstance(inputs, DataLoader) else inputs
    if isinstance(graph, Dataset | list | tuple):
        graph = graph[0] if len(graph) == 1 else Batch.from_data_list(list(graph))
    if not isinstance(graph, Data):
        raise InputError(
            f"The inputs are a {type(graph).__name__}; expected a graph with one kind of node: a Data, a Batch or a "
            "dataset of them. For several kinds, close the model over the rest, and pass one kind's node features."
        )
    if not isinstance(graph.x, Tensor) or graph.x.dim() != 2:
        raise InputError("The graph has no matrix of node features to explain. Set its `x`, [nodes, features].")
    return graph


@dataclass(frozen=True, eq=False, kw_only=True)
class GraphSchema(Schema):
    """[nodes, features], of which columns are named and counted. A `lone` graph came without a batch's axis.

    `structure` has the tensors that came with the features and that the model reads, such as the edges.
    """

    lone: bool = False
    structure: tuple[Tensor, ...] | None = None

    things = "graphs"

    @property
    def by_column(self) -> bool:
        return True

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def chunk_size(self) -> int:
        return 1

    def observations(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)

    def identity(self) -> list[Any]:
        return [*super().identity(), *(self.structure or ())]

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"needs_graph": self.structure is not None}

    def present(self, values: Tensor) -> Tensor:
        return values[0] if self.lone else values

    def restore(self, x: Tensor, like: Any) -> Any:
        return like.clone().update({"x": self.shown(x)}) if is_geometric(like) else super().restore(x, like)

    def _fits(self, shape: torch.Size) -> bool:
        # Reference data may be another graph.
        return shape[1:] == self.shape[1:]

    def _batch(self, inputs: Any, what: str) -> Tensor:
        values = super()._batch(inputs.x if is_geometric(inputs) else inputs, what)
        return values[None] if values.dim() == 2 else values


@dataclass(frozen=True, eq=False, kw_only=True)
class SubgraphSchema(GraphSchema):
    """The rows `nodes` of the features of the `whole_graph`. Results are given back in the shape of the whole.

    The `fixed` nodes stand for the rest of the graph, and may not be edited. There are none if no edge leads there.
    """

    whole_graph: GraphSchema
    nodes: Tensor
    fixed: Tensor

    @property
    def excerpt(self) -> bool:
        """Whether the model reads these nodes in further ways on the whole graph."""
        return bool(self.fixed.any())

    @property
    def large(self) -> bool:
        # Every node of one graph gets the same search, however few neighbours it has.
        return self.whole_graph.large if self.excerpt else super().large

    def present(self, values: Tensor) -> Tensor:
        return self.whole_graph.present(values.new_zeros(1, *self.whole_graph.shape).index_copy(1, self.nodes, values))
