"""Passes through a model: activations and class gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.core.models.model import Model, predict, rows_per_pass
from nullsight.core.models.opening import open_model
from nullsight.core.models.targets import as_target
from nullsight.errors import InputError
from nullsight.families.networks.passes.layers import activation, tapped
from nullsight.families.networks.passes.speed import Shortcuts, shortcuts


@dataclass(frozen=True)
class Reader:
    """Reads the layers of a guarded model. Get one from `open_reader`."""

    network: Model
    quick: Shortcuts

    @property
    def model(self) -> nn.Module:
        return self.network.module

    def run(self, x: Tensor) -> Any:
        """The model's own output, from a copy of `x`, which keeps it from a model that scales its input in place."""
        return self.model(self.quick.arranged(x).clone())

    def logits(self, x: Tensor) -> Tensor:
        return predict(self.network, self.quick.arranged(x))

    def class_index(self, target: Any) -> int:
        """The index of one class, given by name or number."""
        if target is None:
            raise InputError("The target is None; expected the name or the index of the class to explain.")
        return int(as_target(self.network, target, 1)[0])

    def search(self, layer: nn.Module, x: Tensor) -> Tensor:
        """The layer's output, differentiable and perhaps in bfloat16: good for a direction, never for a score."""
        with self.quick.precision(x):
            return _widened(activation(self.run, layer, x))

    @torch.no_grad()
    def sample(self, layer: nn.Module, x: Tensor) -> Tensor:
        """The layer's output on the first row of `x`, in its own shape."""
        return activation(self.run, layer, x[:1])

    @torch.no_grad()
    def activations(self, layers: Sequence[nn.Module], x: Tensor) -> list[Tensor]:
        """[rows, ...] -> each layer's [rows, width], from one pass that ends at the last of them."""
        with _first_outputs(layers) as seen:
            self.run(x[:1])
        if missing := [layer for layer in layers if layer not in seen]:
            raise InputError(f"The layer ({type(missing[0]).__name__}) is never run by the model. Choose another.")
        *earlier, last = seen
        stores = {layer: _widened(out).new_empty(len(x), *out.shape[1:]) for layer, out in seen.items()}
        for rows in chunks(x):
            with _first_outputs(earlier) as seen:
                seen[last] = activation(self.run, last, x[rows])
            for layer, out in seen.items():
                if out.shape != stores[layer][rows].shape:
                    raise InputError(
                        f"The layer ({type(layer).__name__}) puts out shape {tuple(out.shape)} for {len(x[rows])} "
                        "inputs; expected one row an input. Choose a layer whose output has the batch first."
                    )
                stores[layer][rows] = out
        if not all(store.sum().isfinite() for store in stores.values()):
            raise InputError("A layer puts out NaN or infinite values on these examples. Check them and the weights.")
        return [stores[layer].reshape(len(x), -1) for layer in layers]

    def gradients(self, layers: Sequence[nn.Module], x: Tensor, target: int) -> tuple[list[Tensor], Tensor]:
        """Each layer's gradient of the class's logit, [rows, width], and the predicted classes, [rows]."""
        parts, labels = [], []
        for rows in chunks(x):
            with _first_outputs(layers, differentiable=True) as seen:
                logits = self.network.logits(self.quick.arranged(x[rows]))
            if len(seen) < len(set(layers)) or not logits.requires_grad:
                raise InputError("A layer is never run, or no gradient reaches it from the output. Choose another.")
            task, classes = self.network.task, torch.full((len(logits),), target, device=logits.device)
            score = (task.towards(classes) * task.pick(logits, classes)).sum()
            slopes = torch.autograd.grad(score, [seen[k] for k in layers], materialize_grads=True)
            parts.append([_widened(slope).reshape(len(slope), -1) for slope in slopes])
            labels.append(task.labels(logits.detach()))
        gradients = [torch.cat(column) for column in zip(*parts, strict=True)]
        if not all(gradient.sum().isfinite() for gradient in gradients):
            raise InputError("The class's gradient is NaN or infinite on these images. Check them and the weights.")
        return gradients, torch.cat(labels)

    def class_gradients(
        self, layers: Sequence[nn.Module], images: Tensor, target: int, *, predicted_only: bool = True
    ) -> list[Tensor]:
        """The gradients of those images that the model puts in the class."""
        gradients, labels = self.gradients(layers, images, target)
        if not predicted_only:
            return gradients
        members = class_members(labels, target)
        return [gradient[members] for gradient in gradients]


@contextmanager
def open_reader(model: nn.Module, x: Tensor) -> Iterator[Reader]:
    """Guard the model, check that it takes inputs like `x`, and find out which shortcuts it tolerates."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}; expected a torch.nn.Module. See ns.load_model.")
    with open_model(model, x[:3]) as (opened, _):
        if not opened.batched:
            raise InputError("The model mixes the rows of its input, as a graph model does. Concepts need a batch.")
        predict(opened, x[:2])
        yield Reader(opened, shortcuts(opened, x))


def class_members(labels: Tensor, target: int, least: int = 1) -> Tensor:
    """The rows predicted as the class, of which there must be `least`."""
    members = (labels == target).nonzero()[:, 0]
    if len(members) < least:
        raise InputError(
            f"The model puts {len(members) or 'none'} of the {len(labels)} images in class {target} (most go to class "
            f"{int(labels.mode().values)}), and TCAV needs at least {least} that it does. Check the class, and that "
            "the images are prepared as the model expects."
        )
    return members


def chunks(x: Tensor) -> list[slice]:
    size = rows_per_pass(x)
    return [slice(start, start + size) for start in range(0, len(x), size)]


def by_channel(out: Tensor) -> Tensor:
    """[rows, channels, positions]; a view if `out` is contiguous. Transformers keep their channels last."""
    if out.dim() == 3 or (out.dim() == 4 and out.shape[1] == out.shape[2] != out.shape[3]):
        return out.reshape(len(out), -1, out.shape[-1]).transpose(1, 2)
    return out.reshape(len(out), out.shape[1], -1)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@contextmanager
def _first_outputs(layers: Sequence[nn.Module], *, differentiable: bool = False) -> Iterator[dict[nn.Module, Tensor]]:
    """Collects each layer's first output, in the order in which they are run."""
    seen: dict[nn.Module, Tensor] = {}

    def keep(layer: nn.Module, output: Tensor) -> Tensor:
        if differentiable and not output.requires_grad:
            output = output.detach().requires_grad_()
        seen.setdefault(layer, output)
        return output

    with ExitStack() as stack:
        for layer in dict.fromkeys(layers):
            visit: Callable[[Tensor], Tensor] = partial(keep, layer)
            stack.enter_context(tapped(layer, visit))
        yield seen
