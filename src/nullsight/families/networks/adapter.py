"""torch modules, which are their own judges."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.adapter import Adapter, Data, expected_by, is_built_in
from nullsight.core.models.model import MODEL_ERRORS, Model, rejected
from nullsight.core.models.readout import unwrap
from nullsight.core.models.task import Task
from nullsight.core.schema import ImageSchema, Schema
from nullsight.errors import InputError
from nullsight.families.networks.outputs import read_outputs, task_of
from nullsight.families.networks.passes.sequences import sequence
from nullsight.families.tables.opening import schema_of


class Modules(Adapter):
    def open(self, described: nn.Module, data: Data) -> Model | None:
        if isinstance(described, Adapted) and described.original is not None:
            return None
        return inspected(described, data, _inspect)


@torch.no_grad()
def inspected(
    module: nn.Module, data: Data, inspect: Callable[[nn.Module, Schema, Tensor], Model | None]
) -> Model | None:
    """What `inspect` makes of the module on the encoded inputs, with a clear error if the module fails on them."""
    schema = schema_of(data, expected_by(module))
    x = schema.encode(data.inputs, next(iter(data.tables)))
    try:
        return inspect(module, schema, x)
    except InputError:
        raise
    except MODEL_ERRORS as error:
        raise rejected(x, error) from error


def flattening(module: nn.Module, schema: Schema) -> tuple[Adapted, Schema]:
    """A model of flat inputs as one of the images in `schema`."""
    described = module if isinstance(module, Adapted) else Adapted(module)
    grey = len(schema.shape) == 2
    shape = torch.Size([1, *schema.shape]) if grey else schema.shape
    images = ImageSchema(shape=shape, dtype=schema.dtype, device=schema.device, grey=grey)
    return described.changed(encoder=nn.Flatten(), input_shape=shape, feature_names=None), images


def _inspect(module: nn.Module, schema: Schema, x: Tensor) -> Model:
    *others, last = sequence(module)
    if x.dim() == 2 and type(last) is nn.Linear and all(map(is_built_in, others)):
        # Running a row would take as long as a small explanation does.
        return Model(module, schema, task_of(module, last.out_features, None))
    few = x[: 1 if schema.large else 2]
    try:
        out = unwrap(module(few.clone()))
    except InputError:
        raise
    except MODEL_ERRORS as error:
        if x.dim() not in (3, 4):
            raise
        module, schema = flattening(module, schema)
        try:
            out = unwrap(module(few := few.reshape(-1, *schema.shape).clone()))
        except MODEL_ERRORS:
            raise error from None
    return read_outputs(Model(module, schema, Task(out.numel() // len(few))), few, out)
