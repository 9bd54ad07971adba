"""One view of any model: a batch of inputs in, a matrix of raw outputs out."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.core.inputs import is_finite
from nullsight.core.models.cache import Cache
from nullsight.core.models.encoder import Encoder
from nullsight.core.models.original import Original
from nullsight.core.models.readout import Readout, plain
from nullsight.core.models.task import Output, Task
from nullsight.core.schema import LARGE, Schema
from nullsight.errors import InputError

# With their activations, this many input values take some hundreds of megabytes.
_VALUES_PER_PASS = 2**21
# A symmetry that holds on this many rows is taken to hold on the rest.
_MOST_EXAMPLES = 256
# What a model raises on inputs that it cannot take.
MODEL_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError, TypeError)


@dataclass(frozen=True, eq=False)
class Model:
    """A model as the rest of nullsight sees it. Get one from `open_model`.

    `module` takes a batch in the schema's encoding, and `readout` gets its raw outputs, here called logits. Where the
    module only stands in for the user's object, `original` is that object, and has the last word on every witness.
    A model may offer `gradients`. It is a `white_box` if we hold its weights or its trees, and can do more than query
    it. A module that is not `batched` takes one input a call, without the batch's axis. `notes` are for reports.
    """

    module: nn.Module
    schema: Schema
    task: Task
    readout: Readout = plain
    original: Original | None = None
    gradients: bool = True
    white_box: bool = True
    batched: bool = True
    notes: tuple[str, ...] = ()
    cache: Cache = field(default_factory=Cache, init=False, repr=False)

    @property
    def encoder(self) -> Encoder | None:
        """What turns categories and blanks into numbers in front of the module's `body`, if there are any."""
        encoder = getattr(self.module, "encoder", None)
        return encoder if isinstance(encoder, Encoder) else None

    @cached_property
    def body(self) -> Model:
        """What follows the encoder, as a model of plain numbers."""
        assert self.encoder is not None
        schema = Schema(shape=self.encoder.source.shape, dtype=self.schema.dtype, device=self.schema.device)
        return replace(self, module=self.module.get_submodule("body"), schema=schema, original=None)

    def extended[M: Model](self, kind: type[M], **more: Any) -> M:
        """This model as one of a family's subclass, with that class's further fields."""
        return kind(**{part.name: getattr(self, part.name) for part in fields(self) if part.init}, **more)

    def logits(self, x: Tensor) -> Tensor:
        """[rows, ...] -> [rows, outputs]; differentiable if the model offers gradients."""
        # The copy keeps `x` from a model that scales its input in place.
        out = self.run(x.clone()) if self.batched else torch.stack([self.run(row.clone()) for row in x])
        return self.rows(out, len(x))

    def score(self, x: Tensor, target: Tensor, output: Output = "logit") -> Tensor:
        """The explained number for each row of `x`."""
        return self.task.pick(self.logits(x), target, output)

    def run(self, x: Tensor) -> Tensor:
        """One call of the module, giving logits in whatever shape it gives them."""
        return self.readout(self.module, x)

    def rows(self, out: Tensor, count: int) -> Tensor:
        """What `run` gave for `count` inputs, as [rows, outputs]."""
        return out if out.dim() == 2 and len(out) == count else out.reshape(count, -1)


def require_gradients(model: Model, what: str) -> None:
    if not model.gradients:
        raise InputError(
            f"{what} needs a model with gradients, such as a torch module, an MLP or a linear model. This one has "
            "none: use KernelSHAP, LIME or occlusion, or TreeSHAP for trees."
        )


def rejected(x: Tensor, error: Exception) -> InputError:
    """The error for a model that fails on the user's inputs."""
    return InputError(
        f"The model failed on inputs of shape {tuple(x.shape)} and dtype {x.dtype}: {error}. "
        "Pass a batch, with rows first, shaped as the model takes it, to a model that takes that one input."
    )


@torch.no_grad()
def evaluate(model: Model, x: Tensor) -> Tensor:
    """The logits of any number of inputs, in passes of bounded size."""
    return torch.cat([model.logits(part) for part in x.split(rows_per_pass(x))])


def predict(model: Model, x: Tensor) -> Tensor:
    """The logits of the user's own inputs, checked."""
    try:
        logits = evaluate(model, x)
    except InputError:
        raise
    except MODEL_ERRORS as error:
        raise rejected(x, error) from error
    if not is_finite(logits):
        failed = (~logits.isfinite()).any(1)
        if (blanks := x.isnan() & failed.view(-1, *[1] * (x.dim() - 1))).any():
            raise InputError(
                f"The model does not take missing (NaN) values, and there is one in {model.schema.locate(blanks)}. "
                "Audit the whole pipeline, with the step that fills them in, or drop those rows."
            )
        raise InputError(
            f"The model's output for row {int(failed.nonzero()[0])} is NaN or infinite. Check its weights and that row."
        )
    return logits


def is_large(x: Tensor) -> bool:
    """Whether inputs are so large, like photos, that every pass through the model counts."""
    return x.shape[1:].numel() > LARGE


def rows_per_pass(x: Tensor) -> int:
    """How many inputs like those of `x` one pass of a model may take, for bounded memory."""
    if x.is_cuda:
        values = torch.cuda.get_device_properties(x.device).total_memory // 4096
    else:
        values = _VALUES_PER_PASS // (1 if x.dim() == 2 else 2)
    # An image's activations outweigh its pixels, so small ones count as if they were larger.
    return max(1, values // max(x.shape[1:].numel(), 128 if x.dim() == 2 else 2 * LARGE))


def examples_of(x: Tensor) -> Tensor:
    """The rows that a symmetry is confirmed on."""
    return x[: min(_MOST_EXAMPLES, rows_per_pass(x))]
