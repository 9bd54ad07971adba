"""torch modules, which are their own judges."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from nullsight.data.schema import Expected, GraphSchema, ImageSchema, Schema
from nullsight.errors import InputError
from nullsight.models.adapted import Adapted
from nullsight.models.adapters.base import Adapter, Data
from nullsight.models.guard import placement
from nullsight.models.links import Link
from nullsight.models.model import MODEL_ERRORS, GraphModel, Model, rejected
from nullsight.models.passes.readouts import find_readout, plain, unwrap
from nullsight.models.passes.sequences import sequence
from nullsight.models.task import Task


class Modules(Adapter):
    def open(self, described: nn.Module, data: Data) -> Model | None:
        if isinstance(described, Adapted) and described.original is not None:
            return None
        schema = data.schema(expected_by(described))
        x = schema.encode(data.inputs, next(iter(data.tables)))
        try:
            with torch.no_grad():
                return _inspect(described, schema, x)
        except InputError:
            raise
        except MODEL_ERRORS as error:
            raise rejected(x, error) from error


def expected_by(module: nn.Module) -> Expected:
    return module.expected() if isinstance(module, Adapted) else Expected(None, None, {}, False, *placement(module))


def flattening(module: nn.Module, schema: Schema) -> tuple[Adapted, Schema]:
    """A model of flat inputs as one of the images in `schema`."""
    described = module if isinstance(module, Adapted) else Adapted(module)
    grey = len(schema.shape) == 2
    shape = torch.Size([1, *schema.shape]) if grey else schema.shape
    images = ImageSchema(shape=shape, dtype=schema.dtype, device=schema.device, grey=grey)
    return described.changed(encoder=nn.Flatten(), input_shape=shape, feature_names=None), images


def _inspect(module: nn.Module, schema: Schema, x: Tensor) -> Model:
    last = sequence(module)[-1]
    if x.dim() == 2 and type(last) is nn.Linear and _is_built_in(module):
        # Running a row would take as long as a small explanation does.
        return Model(module, schema, _task(module, last.out_features, None))
    if x.dim() == 2 and _rows_interact(module, x):
        return _graph_model(module, schema, x[None], per_graph=True, lone=True)
    few = x[: 1 if schema.large else 2]
    try:
        out = unwrap(module(few.clone()))
    except InputError:
        raise
    except MODEL_ERRORS as error:
        if x.dim() == 3 and _is_graph_library(module):
            return _graph_model(module, schema, x, per_graph=True, lone=False)
        if x.dim() not in (3, 4):
            raise
        module, schema = flattening(module, schema)
        try:
            out = unwrap(module(few := few.reshape(-1, *schema.shape).clone()))
        except MODEL_ERRORS:
            raise error from None
    if few.dim() == out.dim() == 3 and out.shape[1] == few.shape[1] > 1:
        return _graph_model(module, schema, x, per_graph=False, lone=False)
    return _read(Model(module, schema, Task(out.numel() // len(few))), few, out)


def _graph_model(module: nn.Module, schema: Schema, x: Tensor, *, per_graph: bool, lone: bool) -> Model:
    given = x[0] if per_graph else x[:1]
    out = unwrap(module(given.clone()))
    one = out if per_graph else out[0]
    # A model closed over several graphs at once predicts one row a graph, which is picked as a node is.
    by_node = (one.dim() == 2 and len(one) > 1 and (lone or len(one) == x.shape[1])) or one.shape == x.shape[1:2]
    nodes = len(one) if by_node else None
    graphs = GraphSchema(shape=x.shape[1:], dtype=schema.dtype, device=schema.device, names=schema.names, lone=lone)
    model = GraphModel(module, graphs, Task(one.numel() // (nodes or 1)), per_graph=per_graph, nodes=nodes)
    return _read(model, given, out)


def _read(model: Model, given: Tensor, out: Tensor) -> Model:
    """`model` with its readout and task, from its output `out` on the inputs `given`."""
    if not out.is_floating_point():
        raise InputError(f"The model returns {out.dtype} values; expected logits. Leave out its final argmax.")
    regressor = getattr(model.module, "task", None) == "regression"
    readout, link = (plain, None) if regressor else find_readout(model.module, given, out)
    return replace(model, readout=readout, task=_task(model.module, model.task.outputs, link))


def _task(module: nn.Module, outputs: int, link: Link | None) -> Task:
    if isinstance(module, Adapted) or link is not None:
        return (module if isinstance(module, Adapted) else Adapted(None)).task_of(outputs, link)
    return Task(outputs)


def _is_built_in(module: nn.Module) -> bool:
    return all(type(part).__module__.startswith(("torch.nn.", "nullsight.models.")) for part in module.modules())


def _is_graph_library(module: nn.Module) -> bool:
    return any(hasattr(part, "propagate") and hasattr(part, "aggregate") for part in module.modules())


def _rows_interact(module: nn.Module, x: Tensor) -> bool:
    """Whether `x` is one input whose rows are nodes, and not a batch."""
    if _is_built_in(module):
        return False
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
