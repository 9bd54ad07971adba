"""One view of any model: a batch of inputs in, a matrix of logits out."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nullsight.errors import InputError
from nullsight.models import links
from nullsight.models.adapted import Adapted
from nullsight.models.guard import guarded
from nullsight.models.passes.dispatch import Watch

Output = Literal["logit", "probability"]

# Trained classifiers seldom have logits this large.
LARGEST_LOGIT = 100.0
_VALUES_PER_PASS = 2**21
_LARGE = 4096
# What a model raises on inputs that it cannot take.
MODEL_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError)


def unwrap(output: Any) -> Tensor:
    """The logits inside a tuple, a dict or an object with `.logits`."""
    if isinstance(output, Tensor):
        return output
    if isinstance(getattr(output, "logits", None), Tensor):
        return output.logits
    if isinstance(output, Mapping) and output:
        keys = [key for key in ("logits", "out", "output", "scores") if key in output] or list(output)
        if len(keys) == 1 or keys[0] == "logits":
            return unwrap(output[keys[0]])
        raise InputError(f"The model returns a dict with the keys {list(output)}. Name its prediction 'logits'.")
    if isinstance(output, tuple | list) and output:
        return unwrap(output[0])
    raise InputError(
        f"The model returns a {type(output).__name__}; expected a tensor, a tuple that starts with one, or an "
        "object with `.logits`. Wrap the model in a module that returns its logits."
    )


@dataclass(eq=False)
class Model:
    """A model as the rest of nullsight sees it. Get one from `open_network`.

    `per_graph` models take one node-feature matrix a call, so a batch of them is [graphs, nodes, features]. `node`
    picks the row of the output that is explained and held. `squashed` models end in a softmax or a sigmoid, and the
    logits are read from in front of it; it is None until the first pass has shown which, and `confirmed` once they
    have been found. The `link` turns them into probabilities. Until it is `settled`, the size of a lone
    output may still make the model a `regressor`. Every pass checks that the model has the class `highest_target`.
    """

    module: nn.Module
    per_graph: bool = False
    nodes: int | None = None
    node: int | None = None
    regressor: bool = False
    squashed: bool | None = None
    confirmed: bool = False
    link: links.Link = "softmax"
    settled: bool = False
    highest_target: int = 0
    # What has been worked out about the model during this one call of the library.
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def graph(self) -> bool:
        """Whether one input is a graph's node-feature matrix."""
        return self.per_graph or self.nodes is not None

    def at(self, node: int) -> "Model":
        """This graph model, as a classifier of one node."""
        if self.nodes is None or not 0 <= node < self.nodes:
            raise InputError(f"The target names node {node}, but the model predicts for {self.nodes or 'no'} nodes.")
        view = replace(self, node=node)
        view.memo["names"] = self.memo.get("names")
        return view

    def rows(self, out: Tensor, count: int) -> Tensor:
        """What `run` gave for `count` inputs, as [rows, outputs]."""
        if not out.is_floating_point():
            raise InputError(f"The model returns {out.dtype} values; expected logits. Leave out its final argmax.")
        if self.node is not None and self.nodes is not None:
            out = out.reshape(count, self.nodes, -1)[:, self.node]
        elif out.dim() != 2 or len(out) != count:
            out = out.reshape(count, -1)
        self.check_class(self.highest_target, out)
        return out

    def check_class(self, target: int, logits: Tensor) -> None:
        """Refuse a class that a model with these logits does not have."""
        if target >= (classes := max(logits.shape[1], 1 if self.regressor else 2)):
            raise InputError(f"The target is {target}; expected a class from 0 to {classes - 1}.")

    def logits(self, x: Tensor) -> Tensor:
        """[rows, ...] -> [rows, outputs], differentiable. A regressor's outputs count as its logits."""
        # The copy keeps `x` from a model that scales its input in place.
        x = x.clone()
        out = torch.stack([self.run(graph) for graph in x]) if self.per_graph else self.run(x)
        return self.rows(out, len(x))

    def probabilities(self, logits: Tensor) -> Tensor:
        """Shaped like the logits: one logit gives the probability of class 1."""
        if self.regressor:
            raise InputError(
                "Probabilities were asked for, but the model is a regressor. Use its output ('logit', 'logits'), or "
                "state that it classifies with ns.adapt(model, task='classification')."
            )
        if self.link == "unknown":
            raise InputError(
                "Probabilities were asked for, but this model does not get its own from a softmax or from sigmoids, so "
                "they cannot be followed. Use its decision function (output='logit', keep='logits')."
            )
        return links.probabilities(logits, self.link)

    def labels(self, logits: Tensor) -> Tensor:
        """The predicted class of each row; 0 for a regressor."""
        if self.regressor:
            return logits.new_zeros(len(logits), dtype=torch.long)
        return (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)

    def pick(self, logits: Tensor, target: Tensor, output: Output = "logit") -> Tensor:
        """The explained number of each row. A model with one output explains that output, whatever the class."""
        values = self.probabilities(logits) if output == "probability" else logits
        if values.shape[1] == 1:
            return values[:, 0]
        return values.gather(1, target[:, None])[:, 0]

    def score(self, x: Tensor, target: Tensor, output: Output = "logit") -> Tensor:
        """The explained number for each row of `x`."""
        return self.pick(self.logits(x), target, output)

    def run(self, x: Tensor, rest: Callable[[Tensor], Any] | None = None) -> Tensor:
        """One call of the module, or of the `rest` of it, giving logits in whatever shape it gives them."""
        forward = self.module if rest is None else rest
        if self.squashed is None:
            out = unwrap(forward(x.clone()))
            low, high = out.detach().aminmax()
            self.squashed = not self.regressor and float(low) >= 0 and float(high) <= 1
            if not self.squashed:
                return out
        return self._before_squash(forward, x) if self.squashed else unwrap(forward(x))

    def _before_squash(self, forward: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        last: list[Any] = []

        def note(operation: Any, args: Any, kwargs: Any) -> Any:
            result = operation(*args, **kwargs)
            if operation in (torch.ops.aten._softmax.default, torch.ops.aten.sigmoid.default):
                last[:] = args[0], result, operation
            return result

        with Watch(note):
            out = unwrap(forward(x))
        if (
            last
            and last[1].numel() == out.numel()
            and (self.confirmed or torch.equal(last[1].flatten(), out.flatten()))
        ):
            self.confirmed, self.link = True, "independent" if last[2] is torch.ops.aten.sigmoid.default else "softmax"
            return last[0].reshape(out.shape)
        if out.dim() > 1 and out.shape[-1] > 1 and (out.sum(-1) - 1).abs().max() < 16 * torch.finfo(out.dtype).eps:
            # Probabilities made in some other way: their logarithms are logits of the same distribution.
            return out.clamp_min(torch.finfo(out.dtype).tiny).log()
        self.squashed = False
        return out


def _looks_regressed(logits: Tensor) -> bool:
    both_signs = logits.min() < 0 < logits.max()
    return logits.shape[1] == 1 and bool(logits.abs().max() > LARGEST_LOGIT * (10 if both_signs else 1))


def _is_graph_library(module: nn.Module) -> bool:
    return any(hasattr(part, "propagate") and hasattr(part, "aggregate") for part in module.modules())


def _rows_interact(module: nn.Module, x: Tensor) -> bool:
    """Whether `x` is one input whose rows are nodes, and not a batch."""
    if all(type(part).__module__.startswith(("torch.nn.", "nullsight.models.")) for part in module.modules()):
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


@torch.no_grad()
def _inspect(module: nn.Module, x: Tensor) -> Model:
    task = getattr(module, "task", None)
    network = Model(module, regressor=task == "regression", settled=task is not None)
    if isinstance(module, Adapted):
        network.link = module.link
    if x.dim() == 2 and _rows_interact(module, x):
        network.per_graph = True
        out = unwrap(module(x.clone()))
        # A model closed over several graphs at once predicts one row a graph, which is picked as a node is.
        network.nodes = len(out) if (out.dim() == 2 and len(out) > 1) or out.shape == x.shape[:1] else None
    elif x.dim() == 3:
        try:
            out = unwrap(module(x[:1].clone()))[0]
        except MODEL_ERRORS:
            if not _is_graph_library(module):
                raise
            network.per_graph = True
            out = unwrap(module(x[0].clone()))
        network.nodes = x.shape[1] if out.dim() == 2 and len(out) == x.shape[1] > 1 else None
    return network


@contextmanager
def open_network(module: nn.Module, x: Tensor) -> Iterator[tuple[Model, Tensor]]:
    """Guard the model, and give it with `x` as a batch: a lone node-feature matrix gains a leading axis."""
    with guarded(module):
        try:
            network = _inspect(module, x)
        except InputError:
            raise
        except MODEL_ERRORS as error:
            raise rejected(x, error) from error
        yield network, x[None] if network.per_graph and x.dim() == 2 else x


def rejected(x: Tensor, error: Exception) -> InputError:
    """The error for a model that fails on the user's inputs."""
    return InputError(
        f"The model failed on inputs of shape {tuple(x.shape)} and dtype {x.dtype}: {error}. "
        "Pass a batch, with rows first, shaped as the model takes it."
    )


@torch.no_grad()
def predict(network: Model, x: Tensor) -> Tensor:
    """The logits of the user's own inputs, checked, in chunks of bounded size."""
    try:
        logits = torch.cat([network.logits(chunk) for chunk in x.split(rows_per_pass(x))])
    except InputError:
        raise
    except MODEL_ERRORS as error:
        raise rejected(x, error) from error
    if not is_finite(logits):
        row = int((~logits.isfinite()).any(1).nonzero()[0])
        raise InputError(f"The model's output for row {row} is NaN or infinite. Check its weights and that row.")
    if not network.settled and not network.squashed and _looks_regressed(logits):
        network.regressor = True
    return logits


def is_finite(values: Tensor) -> bool:
    # One sum is much quicker than a mask, and is finite whenever nothing is wrong and nothing overflows.
    return math.isfinite(values.sum().item()) or bool(values.isfinite().all())


def is_large(x: Tensor) -> bool:
    """Whether inputs are so large, like photos, that every pass through the model counts."""
    return x.shape[1:].numel() > _LARGE


def rows_per_pass(x: Tensor) -> int:
    """How many inputs like those of `x` one pass of a model may take, for bounded memory."""
    if x.is_cuda:
        values = torch.cuda.get_device_properties(x.device).total_memory // 4096
    else:
        values = _VALUES_PER_PASS // (1 if x.dim() == 2 else 2)
    # An image's activations outweigh its pixels, so small ones count as if they were larger.
    return max(1, values // max(x.shape[1:].numel(), 128 if x.dim() == 2 else 2 * _LARGE))
