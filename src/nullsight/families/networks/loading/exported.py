"""TorchScript and `torch.export` files. Both can run code as they load, so callers check for trust first."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nullsight.core.models.adapted import Adapted
from nullsight.core.models.readout import unwrap
from nullsight.errors import InputError
from nullsight.families.networks.passes.batching import Chunked, first_that_agrees, probe_count
from nullsight.families.tables.agreement import check_agreement, probe_rows


class Reopened(nn.Module):
    """Makes a module that pickle refuses picklable, by keeping the file's bytes and opening them again."""

    def __init__(self, opener: Callable[[bytes], nn.Module], content: bytes) -> None:
        super().__init__()
        self.opener = opener
        self.content = content
        with warnings.catch_warnings(action="ignore"):
            self.body = opener(content).eval()

    def forward(self, x: Tensor) -> Any:
        return self.body(x)

    def __reduce__(self) -> tuple[Any, ...]:
        return Reopened, (self.opener, self.content), {"weights": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The module may have been cast or moved since it was opened.
        for tensor in [tensor for tensor in state["weights"].values() if tensor.is_floating_point()][:1]:
            self.to(tensor.device, tensor.dtype)
        self.load_state_dict(state["weights"])
        self.eval()


def _open_script(content: bytes) -> nn.Module:
    if not hasattr(torch.jit, "load"):
        raise InputError(
            f"torch {torch.__version__} no longer reads TorchScript files. Export the model with torch.export, or "
            "install torch 2.15."
        )
    return torch.jit.load(io.BytesIO(content), map_location="cpu")


def _open_program(content: bytes) -> nn.Module:
    # Hooks fire only on an unflattened module.
    module = torch.export.unflatten(torch.export.load(io.BytesIO(content)))
    module.check_input_constraints = False
    return module


def load_script(path: Path) -> nn.Module:
    """A TorchScript file."""
    return Reopened(_open_script, path.read_bytes())


def load_program(path: Path) -> Adapted:
    """A `.pt2` file, as a module that takes any number of rows."""
    content = path.read_bytes()
    program = torch.export.load(io.BytesIO(content))
    names = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in names]
    if len(examples) != 1 or not examples[0].is_floating_point():
        raise InputError(
            f"{path} takes the inputs {list(names)}; expected one tensor of floats. Token ids cannot be moved by a "
            "small ε. Export the part that takes embeddings or floats."
        )
    sizes = examples[0].shape
    fixed = [isinstance(size, int) for size in sizes]
    batch, *shape = program.example_inputs[0][0].shape if program.example_inputs else map(int, sizes)
    x = torch.from_numpy(probe_rows(shape, rows=probe_count(shape, batch))).to(examples[0].dtype)
    exact = program.module()
    with torch.no_grad():
        original = torch.cat([unwrap(exact(chunk.clone())).reshape(batch, -1) for chunk in x.split(batch)])

    def check(out: Tensor, rows: slice) -> None:
        check_agreement(out.double().numpy(), original[rows].double().numpy(), what=str(path), tolerance=1e-3)

    module = Reopened(_open_program, content)
    body = first_that_agrees([module, Chunked(module, batch)], x, check)
    return Adapted(body, input_shape=shape if all(fixed[1:]) else None)
