"""A model whose input is a matrix of node features."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from nullsight.core.derivatives import derivative
from nullsight.core.models.model import Model
from nullsight.families.graphs.locality import Locality
from nullsight.families.graphs.schema import GraphSchema, SubgraphSchema


@dataclass(frozen=True, eq=False)
class GraphModel(Model):
    """If it predicts for a number of `nodes`, or of the graphs of a batch, `node` picks the one that is explained and
    held, and `locality` finds the subgraph that it depends on. `parent` is the model that it was picked from."""

    schema: GraphSchema
    nodes: int | None = None
    node: int | None = None
    locality: Locality | None = None
    parent: GraphModel | None = None

    @cached_property
    def unpicked(self) -> GraphModel:
        return self.parent or (self if self.node is None else replace(self, node=None))

    @property
    def excerpt(self) -> bool:
        return isinstance(self.schema, SubgraphSchema) and self.schema.excerpt

    def rows(self, out: Tensor, count: int) -> Tensor:
        if self.node is None or self.nodes is None:
            return super().rows(out, count)
        return out.reshape(count, self.nodes, -1)[:, self.node]

    def part(self) -> GraphModel:
        """A model with the same output that takes only some of the nodes, or else this one."""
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
