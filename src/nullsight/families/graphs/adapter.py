"""torch modules of graphs: those that take a PyTorch Geometric graph, and those that are closed over their edges."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.adapter import Adapter, Data, expected_by, is_built_in
from nullsight.core.models.model import MODEL_ERRORS, Model
from nullsight.core.models.readout import unwrap
from nullsight.core.models.task import Task
from nullsight.core.schema import Schema, block_schema
from nullsight.errors import InputError
from nullsight.families.graphs.calls import OnGraph, find_call, find_held_graph
from nullsight.families.graphs.locality import Locality
from nullsight.families.graphs.model import GraphModel
from nullsight.families.graphs.schema import GraphSchema, is_geometric
from nullsight.families.networks.adapter import inspected
from nullsight.families.networks.outputs import read_outputs

_STRUCTURE = ("edge_index", "edge_weight", "edge_attr", "edge_type", "batch")


class Graphs(Adapter):
    """A `Data` or a `Batch`, with a module of `(x, edge_index, ...)` or of the graph itself; or node features alone,
    with a module that holds the rest of the graph."""

    def open(self, described: nn.Module, data: Data) -> Model | None:
        if is_geometric(data.inputs):
            return self._open(described, data)
        if getattr(described, "original", None) is not None:
            return None
        # torch's own layers treat the rows of a matrix apart.
        if is_built_in(described) and len(getattr(data.inputs, "shape", "")) == 2:
            return None
        return inspected(described, data, _closed_graph)

    @torch.no_grad()
    def _open(self, described: nn.Module, data: Data) -> Model:
        body = described.body if isinstance(described, Adapted) else described
        if body is None or getattr(described, "original", None) is not None:
            raise InputError("The inputs are a graph, so the model must be a torch module.")
        schema = block_schema(data.inputs.x[None], expected_by(described))
        graph = copy.copy(data.inputs).to(schema.device)
        graph.apply(lambda tensor: tensor.detach().to(schema.dtype) if tensor.is_floating_point() else tensor)
        whole = OnGraph(body, find_call(body, graph), graph)
        module = described.changed(body=whole) if isinstance(described, Adapted) else whole
        x = schema.encode(graph.x[None], next(iter(data.tables)))
        try:
            out = unwrap(module(x[0].clone()))
        except InputError:
            raise
        except (*MODEL_ERRORS, AttributeError) as error:
            raise InputError(
                f"The model failed on the graph, with its features as {x.dtype}: {error}. It must take (x, edge_index, "
                "...), with further arguments named as the graph's attributes are, or else the graph itself."
            ) from error
        graphs = 1 if graph.batch is None else int(graph.batch.max()) + 1
        rows = len(out) if out.dim() and len(out) > 1 and len(out) in (graphs, x.shape[1]) else None
        if rows is None and (graphs > 1 or out.squeeze().dim() > 1):
            raise InputError(
                f"The model returns shape {tuple(out.shape)} for {graphs} graph(s) with {x.shape[1]} nodes; expected "
                "a row for each node or for each graph."
            )
        pooled = rows == graphs
        structure = tuple(graph[key] for key in _STRUCTURE if isinstance(getattr(graph, key, None), Tensor))
        model = _graph_model(module, schema, x, out, rows, lone=True, structure=structure)
        return replace(model, locality=Locality(whole, x[0], pooled)) if pooled or (rows and schema.large) else model


def _closed_graph(module: nn.Module, schema: Schema, x: Tensor) -> Model | None:
    """The model, if `x` turns out to be node features, and the module to hold the rest of the graph."""
    if x.dim() == 2 and not is_built_in(module) and _rows_interact(module, x):
        return _lone(module, schema, x[None])
    return _stacked(module, schema, x) if x.dim() == 3 else None


def _lone(module: nn.Module, schema: Schema, x: Tensor) -> Model:
    out = unwrap(module(x[0].clone()))
    # A model closed over several graphs at once predicts one row a graph, which is picked as a node is.
    rows = len(out) if (out.dim() == 2 and len(out) > 1) or out.shape == x.shape[1:2] else None
    model = _graph_model(module, schema, x, out, rows, lone=True)
    divisible = rows == x.shape[1] and model.schema.large and _is_graph_library(module)
    whole = find_held_graph(module, x.shape[1]) if divisible else None
    return model if whole is None else replace(model, locality=Locality(whole, x[0], False))


def _stacked(module: nn.Module, schema: Schema, x: Tensor) -> Model | None:
    """For several feature matrices of one graph. The module takes them all at once, or else one at a time."""
    try:
        out, per_graph = unwrap(module(x[:1].clone())), False
        if out.dim() != 3 or not out.shape[1] == x.shape[1] > 1:
            return None
    except MODEL_ERRORS:
        if not _is_graph_library(module):
            return None
        out, per_graph = unwrap(module(x[0].clone())), True
    rows = x.shape[1] if not per_graph or (out.dim() in (1, 2) and len(out) == x.shape[1] > 1) else None
    return _graph_model(module, schema, x, out, rows, per_graph=per_graph)


def _graph_model(
    module: nn.Module,
    schema: Schema,
    x: Tensor,
    out: Tensor,
    rows: int | None,
    *,
    per_graph: bool = True,
    lone: bool = False,
    structure: tuple[Tensor, ...] | None = None,
) -> GraphModel:
    """`out` is the module's output for the first matrix of `x`, and has `rows` predictions if it has several."""
    alike = {name: getattr(schema, name) for name in ("dtype", "device", "names")}
    graphs = GraphSchema(shape=x.shape[1:], lone=lone, structure=structure, **alike)
    model = GraphModel(module, graphs, Task(out.numel() // (rows or 1)), batched=not per_graph, nodes=rows)
    return read_outputs(model, x[0] if per_graph else x[:1], out)


def _is_graph_library(module: nn.Module) -> bool:
    return any(hasattr(part, "propagate") and hasattr(part, "aggregate") for part in module.modules())


def _rows_interact(module: nn.Module, x: Tensor) -> bool:
    """Whether `x` is one input whose rows are nodes, and not a batch."""
    if _is_graph_library(module):
        return True
    if len(x) < 3:
        return False
    try:
        three = unwrap(module(x[:3].clone()))
        # Three numbers may be one for each row, or one for each class of a whole graph.
        return three.shape[:1] != (3,) or (three.dim() == 1 and unwrap(module(x[:2].clone())).shape != (2,))
    except MODEL_ERRORS:
        return True
