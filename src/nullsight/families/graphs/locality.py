"""The part of a graph that one prediction depends on: a node's receptive field, or one graph of a batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nullsight.core.inputs import thinned
from nullsight.core.models.model import MODEL_ERRORS
from nullsight.core.models.readout import unwrap
from nullsight.families.graphs.calls import OnCopies, OnGraph

# A model that reaches further than this sees all of a real graph anyway.
_DEEPEST = 16
# Outputs differ by about a tenth of this share of the largest when their terms are summed in another order.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Subgraph:
    """`module` takes the features of `nodes`, and predicts `rows` rows, of which `row` is the one that is wanted.

    The `fixed` nodes stand for the rest of the graph.
    """

    module: OnCopies
    nodes: Tensor
    fixed: Tensor
    rows: int
    row: int


@dataclass(frozen=True, eq=False)
class Locality:
    """Cuts subgraphs for a model that predicts for each node or, if `pooled`, for each graph of a batch.

    Nothing is assumed of the model: a subgraph is used only if it is seen to give the whole graph's output. Once the
    cached properties are worked out, the cost of one depends on its own size alone.
    """

    whole: OnGraph
    x: Tensor
    pooled: bool

    @torch.no_grad()
    def around(self, row: int) -> Subgraph | None:
        """The smallest subgraph that gives this row's output; None if only the whole graph does."""
        for subgraph in self._graph_of(row) if self.pooled else self._fields_of(row):
            features, outputs = self._probes
            try:
                actual = subgraph.module(features[:, subgraph.nodes]).view(2, subgraph.rows, -1)[:, subgraph.row]
            except (*MODEL_ERRORS, AttributeError):
                return None
            expected = outputs.view(2, -1, actual.shape[1])[:, row]
            if ((actual - expected).abs().amax(1) <= _ROUNDING * expected.abs().amax(1)).all():
                return subgraph
        return None

    @cached_property
    @torch.no_grad()
    def depth(self) -> int | None:
        """How many edges the model reaches across; None if it also reads nodes that no path leads to.

        A NaN is put at one end of a path, and spreads through every weight, ReLU and maximum, whatever their values.
        Global pooling, a virtual node or a norm over all nodes takes it to a node that is not on the path.
        """
        if not self._edges.shape[1]:
            return None
        steps = torch.arange(_DEEPEST + 3, device=self.x.device)
        path = torch.stack([steps[:-2], steps[1:-1]])
        path = torch.cat([path, path.flip(0)], 1)
        edges = torch.arange(path.shape[1], device=path.device) % self._edges.shape[1]
        module, clean = self._module(nodes := steps % len(self.x), edges, path), self.x[None, nodes]
        try:
            before, after = (
                module(features).view(len(nodes), -1)
                for features in (clean.clone(), clean.index_fill(1, steps[:1], torch.nan))
            )
        except (*MODEL_ERRORS, AttributeError):
            return None
        reached = max((before != after).any(1).nonzero()[:, 0].tolist(), default=0)
        return max(reached, 1) if reached <= _DEEPEST else None

    @cached_property
    def _probes(self) -> tuple[Tensor, Tensor]:
        """The clean features and noisy ones, on which no unit is dead for the same reason; and the outputs of both."""
        # A prime number of noisy rows is repeated, since drawing one for each node takes longer than the pass.
        noise = torch.randn(101, self.x.shape[1], generator=torch.Generator().manual_seed(0)).to(self.x)
        features = self.x.repeat(2, 1, 1)
        for start in range(len(noise)):
            features[1, start :: len(noise)] += noise[start] * self._scale
        return features, torch.stack([unwrap(self.whole(probe.clone())) for probe in features])

    @cached_property
    def _scale(self) -> Tensor:
        sizes = thinned(self.x, 256).abs().mean(0)
        return sizes.where(sizes > 0, sizes.mean())

    @cached_property
    def _edges(self) -> Tensor:
        edges = getattr(self.whole.graph, "edge_index", None)
        listed = isinstance(edges, Tensor) and edges.layout == torch.strided
        return edges if listed else self.x.new_zeros(2, 0, dtype=torch.long)  # type: ignore[return-value]

    @cached_property
    def _incidence(self) -> Any:
        """A sparse matrix of nodes by the edges that they are an end of."""
        from scipy.sparse import csr_array

        ends, count = self._edges.cpu().numpy(), self._edges.shape[1]
        entries = np.ones(2 * count, bool), (ends.ravel(), np.tile(np.arange(count), 2))
        return csr_array(entries, shape=(len(self.x), count))

    def _touching(self, nodes: Tensor) -> Tensor:
        """The edges with an end among these nodes, in the graph's own order."""
        return torch.from_numpy(np.unique(self._incidence[nodes.cpu().numpy()].indices)).to(nodes)

    def _graph_of(self, row: int) -> Iterator[Subgraph]:
        nodes = (self.whole.graph.batch == row).nonzero()[:, 0]
        edges = self._touching(nodes)
        module = self._module(nodes, edges, torch.searchsorted(nodes, self._edges[:, edges]))
        yield Subgraph(module, nodes, torch.zeros_like(nodes, dtype=torch.bool), 1, 0)

    def _fields_of(self, node: int) -> Iterator[Subgraph]:
        """The node's receptive field, with more and more of what lies beyond it."""
        if self.depth is None:
            return
        field = self._edges.new_tensor([node])
        for _ in range(self.depth):
            inner = self._touching(field)
            field = torch.cat([field, self._edges[:, inner].flatten()]).unique()
        if len(field) + 1 >= len(self.x):
            return
        # One node from outside is always kept, since the zero attributions out there are rivals too.
        first = torch.arange(len(field) + 1).to(field)
        outsider = first[~torch.isin(first, field)][:1]
        yield self._subgraph(node, field, outsider, inner, self._edges[:, inner])
        # The degrees of the outermost nodes count their other edges. Where those lead matters only if edges are merged.
        outer = self._touching(field)
        ends = self._edges[:, outer]
        inside = torch.isin(ends, field)
        yield self._subgraph(node, field, outsider, outer, ends.where(inside, outsider))
        if len(ring := ends[~inside].unique()) and len(field) + len(ring) < len(self.x):
            yield self._subgraph(node, field, ring, outer, ends)

    def _subgraph(self, node: int, field: Tensor, outside: Tensor, edges: Tensor, ends: Tensor) -> Subgraph:
        nodes = torch.cat([field, outside]).sort().values
        module = self._module(nodes, edges, torch.searchsorted(nodes, ends))
        return Subgraph(module, nodes, torch.isin(nodes, outside), len(nodes), int((nodes < node).sum()))

    def _module(self, nodes: Tensor, edges: Tensor, ends: Tensor) -> OnCopies:
        """The model on a graph that has the attributes of these nodes and edges, with the edges joining `ends`."""
        from torch_geometric.data import Data

        graph, part = self.whole.graph, Data(edge_index=ends, num_nodes=len(nodes))
        for key, value in graph.items():
            if key in ("x", "edge_index", "batch", "ptr") or not isinstance(value, Tensor) or not value.dim():
                continue
            if value.layout != torch.strided:
                continue
            if len(value) == self._edges.shape[1] and ("edge" in key or len(value) != len(self.x)):
                part[key] = value[edges]
            elif len(value) == len(self.x):
                part[key] = value[nodes]
            elif len(value) == getattr(graph, "num_graphs", 1):
                part[key] = value if graph.batch is None else value[graph.batch[nodes[:1]]]
        return OnCopies(self.whole.body, self.whole.call, part)
