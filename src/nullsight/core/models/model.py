"""One view of any model: a batch of inputs in, a matrix of raw outputs out."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.core.inputs import is_finite
from nullsight.core.models.encoder import Encoder
from nullsight.core.models.original import Original
from nullsight.core.models.task import Output, Task
from nullsight.core.schema import LARGE, Schema
from nullsight.errors import InputError
from nullsight.families.networks.passes.readouts import Readout, plain
from nullsight.families.tables.pipelines import transform
from nullsight.families.trees.ensemble import Ensemble
from nullsight.families.trees.players import Players

_VALUES_PER_PASS = 2**21
# What a model raises on inputs that it cannot take.
MODEL_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError, TypeError)


@dataclass(frozen=True, eq=False)
class Model:
    """A model as the rest of nullsight sees it. Get one from `open_model`.

    `module` takes a batch in the schema's encoding, and `readout` gets its raw outputs, here called logits. Where the
    module only stands in for the user's object, `original` is that object, and has the last word on every witness.
    A model may offer `gradients`, and `trees` if it is an ensemble that could be read exactly.
    An ensemble has `players` if each feature of its trees comes from one column. If it is `batch_dependent`, its
    library's SHAP values of a row depend on the rows that are explained with it. `notes` are for reports.
    """

    module: nn.Module
    schema: Schema
    task: Task
    readout: Readout = plain
    original: Original | None = None
    gradients: bool = True
    trees: Ensemble | None = None
    players: Players | None = None
    notes: tuple[str, ...] = ()
    batch_dependent: bool = False

    # A model of graphs overrides these.
    per_graph = False
    nodes = None  # type: int | None
    node = None  # type: int | None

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

    def logits(self, x: Tensor) -> Tensor:
        """[rows, ...] -> [rows, outputs]; differentiable if the model offers gradients."""
        # The copy keeps `x` from a model that scales its input in place.
        return self.rows(self.run(x.clone()), len(x))

    def score(self, x: Tensor, target: Tensor, output: Output = "logit") -> Tensor:
        """The explained number for each row of `x`."""
        return self.task.pick(self.logits(x), target, output)

    def library_values(self, rows: Any) -> Tensor:
        """The tree library's SHAP values of rows in the user's own form, summed by column: [rows, outputs, columns]."""
        if (players := self.players) is None or players.contributions is None:
            raise InputError("The model's library has no SHAP values of its own.")
        try:
            with warnings.catch_warnings(action="ignore"):
                values = players.contributions(transform(players.steps, rows))
        except Exception as error:
            # Each library has its own exceptions.
            raise InputError(f"The model's library gives no SHAP values for the rows ({str(error)[:300]}).") from error
        return torch.stack([players.gather(values, torch.tensor(output)) for output in range(values.shape[1])], 1)

    def run(self, x: Tensor, rest: Callable[[Tensor], Any] | None = None) -> Tensor:
        """One call of the module, or of the `rest` of it, giving logits in whatever shape it gives them."""
        return self.readout(self.module if rest is None else rest, x)

    def rows(self, out: Tensor, count: int) -> Tensor:
        """What `run` gave for `count` inputs, as [rows, outputs]."""
        return out if out.dim() == 2 and len(out) == count else out.reshape(count, -1)

    @property
    def things(self) -> str:
        """What it predicts for, in the plural."""
        return self.schema.things

    @property
    def unpicked(self) -> Model:
        """This model with the outputs of every node, if one node's were picked."""
        return self

    @property
    def undivided(self) -> Model:
        """This model, with no `part` but itself."""
        return self

    def at(self, node: int) -> Model:
        """This model of a graph's nodes, as a classifier of one of them."""
        raise InputError(f"The target names node {node}, but the model predicts for no nodes.")

    def part(self) -> Model:
        """A model with the same output that takes only some of the nodes, or else this one."""
        return self

    def reach(self, x: Tensor) -> Tensor | bool:
        """The flat mask of the features that the output can depend on, near the inputs `x`."""
        return True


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
