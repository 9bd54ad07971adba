"""Getting logits from whatever a module returns."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from nullsight.errors import InputError

Forward = Callable[[Tensor], Any]


Readout = Callable[[Forward, Tensor], Tensor]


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


def plain(forward: Forward, x: Tensor) -> Tensor:
    return unwrap(forward(x))
