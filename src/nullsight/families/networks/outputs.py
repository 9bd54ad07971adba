"""What a torch module's outputs are, from what it says and from the operations that end it."""

from dataclasses import replace

from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.links import Link
from nullsight.core.models.model import Model
from nullsight.core.models.readout import plain
from nullsight.core.models.task import Kind, Task
from nullsight.errors import InputError
from nullsight.families.networks.passes.readouts import find_readout

PROBLEMS: dict[str | None, Kind] = {"regression": "regression", "multi_label_classification": "multi-label"}


def read_outputs[M: Model](model: M, given: Tensor, out: Tensor) -> M:
    """`model` with its readout and task, from its output `out` on the inputs `given`."""
    if not out.is_floating_point():
        raise InputError(f"The model returns {out.dtype} values; expected logits. Leave out its final argmax.")
    regressor = getattr(model.module, "task", None) == "regression"
    readout, link = (plain, None) if regressor else find_readout(model.module, given, out)
    return replace(model, readout=readout, task=task_of(model.module, model.task.outputs, link))


def task_of(module: nn.Module, outputs: int, link: Link | None) -> Task:
    if isinstance(module, Adapted) or link is not None:
        return (module if isinstance(module, Adapted) else Adapted(None)).task_of(outputs, link)
    return Task(outputs)
