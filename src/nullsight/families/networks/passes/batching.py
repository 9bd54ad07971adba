"""Letting an exported model take any number of rows, whatever batch size it was exported with."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from nullsight.core.models.model import MODEL_ERRORS
from nullsight.core.models.readout import unwrap
from nullsight.errors import InputError


class Chunked(nn.Module):
    """Runs `body`, which takes exactly `rows` rows, on all chunks of a batch at once."""

    def __init__(self, body: nn.Module, rows: int) -> None:
        super().__init__()
        self.body = body
        self.rows = rows

    def forward(self, x: Tensor) -> Tensor:
        padding = x.new_zeros(-len(x) % self.rows, *x.shape[1:])
        chunks = (torch.cat([x, padding]) if len(padding) else x).unflatten(0, (-1, self.rows))
        out = torch.vmap(lambda chunk: unwrap(self.body(chunk)))(chunks)
        return out.reshape(len(chunks) * self.rows, -1)[: len(x)]


def probe_count(shape: Iterable[int], batch: int | None) -> int:
    """How many probes to run: few large ones or many small ones, in whole batches, and more than one batch."""
    wanted = 4 if torch.Size(shape).numel() > 10_000 else 32
    return wanted if batch is None else batch * max(2, wanted // batch)


def first_that_agrees(candidates: Iterable[nn.Module], x: Tensor, check: Callable[[Tensor, slice], None]) -> nn.Module:
    """The first candidate that passes `check` on all the rows of `x`, and on one of them alone."""
    failure: Exception = InputError("The model could not be converted.")
    for candidate in candidates:
        try:
            with torch.no_grad():
                for rows in (slice(None), slice(len(x) - 1, None)):
                    out = unwrap(candidate(x[rows].clone()))
                    if out.dim() == 0 or len(out) != len(x[rows]):
                        raise InputError(f"The model returns shape {tuple(out.shape)} for {len(x[rows])} rows.")
                    check(out, rows)
        except MODEL_ERRORS as error:
            failure = error
        else:
            return candidate
    raise failure
