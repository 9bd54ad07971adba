"""Getting a module's logits from in front of its final softmax or sigmoid."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nullsight.core.models.links import Link, sum_to_one
from nullsight.core.models.readout import Forward, Readout, plain, unwrap
from nullsight.families.networks.passes.dispatch import Watch

_SOFTMAX, _SIGMOID = torch.ops.aten._softmax.default, torch.ops.aten.sigmoid.default


def find_readout(forward: Forward, x: Tensor, out: Tensor) -> tuple[Readout, Link | None]:
    """How to read a module whose output on `x` is `out`, and its link if its own operations show one."""
    low, high = map(float, out.aminmax())
    if high <= 0 and sum_to_one(out.exp()):
        return plain, "softmax"
    if low < 0 or high > 1:
        return plain, None
    out, last = _watched(forward, x.clone())
    if last is not None:
        operation, _, result = last
        if torch.equal(result.flatten(), out.flatten()):
            return _before_squash, "independent" if operation is _SIGMOID else "softmax"
        for column in range(result.shape[-1] if operation is _SOFTMAX else 0)[::-1]:
            if torch.equal(result[..., column].flatten(), out.flatten()):
                return _LogOdds(column), "softmax"
    return (_logarithms, "softmax") if sum_to_one(out) else (plain, None)


def _watched(forward: Forward, x: Tensor) -> tuple[Tensor, tuple[Any, Tensor, Tensor] | None]:
    """The output, and the last softmax or sigmoid with its argument and result."""
    last: list[Any] = [None]

    def note(operation: Any, args: Any, kwargs: Any) -> Any:
        result = operation(*args, **kwargs)
        if operation in (_SOFTMAX, _SIGMOID):
            last[0] = operation, args[0], result
        return result

    with Watch(note):
        return unwrap(forward(x)), last[0]


def _before_squash(forward: Forward, x: Tensor) -> Tensor:
    out, last = _watched(forward, x)
    return out if last is None else last[1].reshape(out.shape)


def _logarithms(forward: Forward, x: Tensor) -> Tensor:
    """Probabilities made in some other way: their logarithms are logits of the same distribution."""
    out = unwrap(forward(x))
    return out.clamp_min(torch.finfo(out.dtype).tiny).log()


@dataclass(frozen=True)
class _LogOdds:
    """For a module that returns one `column` of a softmax: that class's log-odds against all others."""

    column: int

    def __call__(self, forward: Forward, x: Tensor) -> Tensor:
        out, last = _watched(forward, x)
        assert last is not None
        logits = last[1]
        others = torch.cat([logits[..., : self.column], logits[..., self.column + 1 :]], -1)
        return (logits[..., self.column] - others.logsumexp(-1)).reshape(out.shape)
