"""Running an audit's chunks here or on an executor, and keeping finished ones so that a run can be resumed."""

import os
import pickle
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import replace
from pathlib import Path

import cloudpickle
import safetensors
import torch
from torch import Tensor

from nullsight.audits.chunks import Chunk, Outcome, audit_chunk, from_bytes, to_bytes
from nullsight.errors import InputError
from nullsight.models.guard import guarded
from nullsight.reports.storage import pack, write_whole
from nullsight.symmetries.discovery import discover
from nullsight.symmetries.kernels import Kernel

_IN_FLIGHT = 64
_IMPORTED_IN = os.getpid()
# Random state and precision settings belong to the whole process, so its threads take turns.
_TURN = threading.Lock()


class Checkpoint:
    """A folder of finished chunks, valid only for the audit that began it.

    Hashes cannot see a change to the code of a model or an explainer, so `probes` of their results are compared too.
    """

    def __init__(self, folder: Path, fingerprint: dict[str, str], probes: dict[str, Tensor], *, resume: bool) -> None:
        self.folder = folder
        stamp = folder / "fingerprint.safetensors"
        if not (resume and stamp.exists()):
            clear_checkpoint(folder)
            write_whole(stamp, pack(probes, fingerprint))
            return
        with safetensors.safe_open(stamp, "pt") as began:
            changed = [name for name, value in fingerprint.items() if began.metadata().get(name) != value]
            changed = changed or [name for name, now in probes.items() if not _near(began.get_tensor(name), now.cpu())]
        if changed:
            raise InputError(
                f"Cannot resume from {folder}: the {' and '.join(changed)} changed since that audit began. Restore "
                "them, or start again without resuming."
            )

    def path(self, number: int) -> Path:
        return self.folder / f"chunk-{number}.done"


def _near(before: Tensor, now: Tensor) -> bool:
    return before.shape == now.shape and bool((before - now).norm() <= 1e-3 * before.norm())


def clear_checkpoint(folder: Path) -> None:
    """Remove a checkpoint's own files, and its folder if nothing else is in it."""
    for pattern in ("fingerprint.safetensors", "chunk-*.done", ".chunk-*.partial"):
        for path in folder.glob(pattern):
            path.unlink()
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


def work(parcel: bytes) -> bytes:
    """A worker's side. It finds the kernel again from the same example rows, and so finds the same one."""
    if os.getpid() != _IMPORTED_IN:
        # OpenMP's threads do not survive a fork.
        torch.set_num_threads(1)
    try:
        chunk, examples = pickle.loads(parcel)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"A worker lacks your model's or explainer's code ({error}). Install it on every worker."
        ) from error
    with _TURN, guarded(chunk.network.module):
        chunk.network.memo["names"] = chunk.task.names
        kernel = discover(chunk.network, examples)[0] if "symmetry" in chunk.task.scopes else None
        return to_bytes(audit_chunk(chunk, kernel))


def run_chunks(
    chunks: Iterable[Chunk],
    kernel: Kernel | None,
    examples: Tensor,
    executor: Executor | None,
    checkpoint: Checkpoint | None,
) -> Iterator[tuple[Chunk, dict[str, Outcome]]]:
    """Each chunk with its result, in order. Only a bounded number is held at once."""
    waiting: deque[tuple[int, Chunk, Future[bytes] | None]] = deque()

    def finish() -> tuple[Chunk, dict[str, Outcome]]:
        number, chunk, future = waiting.popleft()
        if checkpoint is not None and checkpoint.path(number).exists():
            return chunk, from_bytes(checkpoint.path(number).read_bytes())
        try:
            outcomes = None if future is None else from_bytes(future.result())
        except BrokenExecutor:
            # A process pool dies with its worker. Its work is done here, with the same result.
            outcomes = None
        if outcomes is None:
            with _TURN:
                outcomes = audit_chunk(chunk, kernel)
        if checkpoint is not None and not any(any(each.rows["cut_short"]) for each in outcomes.values()):
            write_whole(checkpoint.path(number), to_bytes(outcomes))
        return chunk, outcomes

    try:
        for number, chunk in enumerate(chunks):
            done = checkpoint is not None and checkpoint.path(number).exists()
            waiting.append((number, chunk, None if executor is None or done else _submit(executor, chunk, examples)))
            if len(waiting) >= (1 if executor is None else _IN_FLIGHT):
                yield finish()
        while waiting:
            yield finish()
    finally:
        for _, _, future in waiting:
            if future is not None:
                future.cancel()


def _submit(executor: Executor, chunk: Chunk, examples: Tensor) -> Future[bytes] | None:
    try:
        # A copy of the network has an empty memo, which is only good in this process.
        parcel = cloudpickle.dumps((replace(chunk, network=replace(chunk.network)), examples))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            f"The model or an explainer cannot be sent to a worker ({error}). Run without an executor."
        ) from error
    try:
        return executor.submit(work, parcel)
    except BrokenExecutor:
        return None
