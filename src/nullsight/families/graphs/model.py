"""A model whose input is a matrix of node features."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nullsight.core.derivatives import derivative
from nullsight.core.models.model import Model
from nullsight.errors import InputError
from nullsight.families.graphs.locality import Locality
from nullsight.families.graphs.schema import GraphSchema, SubgraphSchema


@dataclass(frozen=True, eq=False)
class GraphModel(Model):
    """One that is `per_graph` takes a single matrix a call.

    If it predicts for a number of `nodes`, or of the graphs of a batch, `node` picks the one that is explained and
    held, and `locality` finds the subgraph that it depends on.
    """

    schema: GraphSchema
    per_graph: bool = False
    nodes: int | None = None
    node: int | None = None
    locality: Locality | None = None

    @property
    def things(self) -> str:
        return "nodes" if self.nodes and not (self.locality and self.locality.pooled) else "graphs"

    @property
    def unpicked(self) -> Model:
        return replace(self, node=None)

    @property
    def undivided(self) -> Model:
        return self if self.locality is None else replace(self, locality=None)

    def logits(self, x: Tensor) -> Tensor:
        if not self.per_graph:
            return super().logits(x)
        return self.rows(torch.stack([self.run(graph.clone()) for graph in x]), len(x))

    def rows(self, out: Tensor, count: int) -> Tensor:
        if self.node is None or self.nodes is None:
            return super().rows(out, count)
        return out.reshape(count, self.nodes, -1)[:, self.node]

    def at(self, node: int) -> Model:
        if self.nodes is None or not 0 <= node < self.nodes:
            raise InputError(f"The target names row {node}, but the model predicts for {self.nodes} {self.things}.")
        return replace(self, node=node)

    def part(self) -> Model:
        subgraph = None if self.locality is None or self.node is None else self.locality.around(self.node)
        if subgraph is None:
            return self
        whole, nodes = self.schema, subgraph.nodes
        alike = {name: getattr(whole, name) for name in ("dtype", "device", "names")}
        shape = torch.Size([len(nodes), whole.width])
        schema = SubgraphSchema(shape=shape, whole_graph=whole, nodes=nodes, fixed=subgraph.fixed, **alike)
        return GraphModel(subgraph.module, schema, self.task, self.readout, nodes=subgraph.rows, node=subgraph.row)

    def reach(self, x: Tensor) -> Tensor | bool:
        if self.node is None:
            return True
        with torch.enable_grad():
            noise = torch.randn(3, *x.shape[1:], generator=torch.Generator().manual_seed(0)).to(x)
            at = torch.cat([x[:1], x[:1] + noise]).requires_grad_()
            slope = derivative(self.logits(at).square(), at, graph=False)
        return slope.any(2, keepdim=True).any(0).expand(x.shape[1:]).flatten() if slope.any() else True
