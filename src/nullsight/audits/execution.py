"""Running an audit's chunks here or on an executor, and keeping finished ones so that a run can be resumed."""

import hashlib
import importlib
import os
import pickle
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager, suppress
from pathlib import Path

import cloudpickle
import safetensors
import torch
from torch import Tensor, nn

from nullsight.audits.chunks import Chunk, Outcome, audit_chunk, from_bytes, to_bytes
from nullsight.audits.confirmation import Finished
from nullsight.core.models.guard import guarded
from nullsight.errors import InputError, check_count
from nullsight.reports.storage import pack, write_whole

# Chunks that wait for a worker hold a copy of the model each.
_IN_FLIGHT = 64
_COMPLETE = "chunks.complete"
_START_AGAIN = "To start again, choose another folder or delete the chunk-*.done files in this one."
_IMPORTED_IN = os.getpid()
# Random state and precision settings belong to the whole process, so its threads take turns.
_TURN = threading.Lock()


class Checkpoint:
    """A folder of finished chunks, valid only for the audit that began it.

    Hashes cannot see a change to the code of a model or an explainer, so `probes` of their results are compared too.
    The chunks of an interrupted audit are never deleted here. Those of a complete one make way for the next audit.
    """

    def __init__(self, folder: Path, fingerprint: dict[str, str], probes: dict[str, Tensor], *, resume: bool) -> None:
        self.folder, self.resume = folder, resume
        stamp, begun = folder / "fingerprint.safetensors", any(folder.glob("chunk-*.done"))
        if begun and not resume and not (folder / _COMPLETE).exists():
            raise InputError(
                f"{folder} holds the finished work of an interrupted audit. Pass --resume (resume=True) to go on from "
                f"it. {_START_AGAIN}"
            )
        obstacle = _mismatch(stamp, fingerprint, probes)
        if begun and resume and obstacle:
            raise InputError(f"Cannot resume from {folder}: {obstacle}. {_START_AGAIN}")
        if obstacle:
            clear_checkpoint(folder)
            write_whole(stamp, pack(probes, fingerprint))

    def read(self, number: int) -> dict[str, Outcome] | None:
        """A finished chunk; None if it is not there, or is damaged and must be done again."""
        path = self.folder / f"chunk-{number}.done"
        sealed = path.read_bytes() if self.resume and path.is_file() else b""
        return from_bytes(sealed[32:]) if hashlib.sha256(sealed[32:]).digest() == sealed[:32] else None

    def write(self, number: int, outcomes: dict[str, Outcome]) -> None:
        content = to_bytes(outcomes)
        write_whole(self.folder / f"chunk-{number}.done", hashlib.sha256(content).digest() + content)

    def mark_complete(self) -> None:
        write_whole(self.folder / _COMPLETE, b"")


def _mismatch(stamp: Path, fingerprint: dict[str, str], probes: dict[str, Tensor]) -> str:
    """Why the stamp is not this audit's, or an empty string."""
    try:
        with safetensors.safe_open(stamp, "pt") as began:
            changed = [name for name, value in fingerprint.items() if (began.metadata() or {}).get(name) != value]
            changed = changed or [name for name, now in probes.items() if not _near(began.get_tensor(name), now.cpu())]
    except OSError, safetensors.SafetensorError:
        return f"{stamp.name} is missing or damaged"
    return f"the {' and '.join(changed)} changed since that audit began" if changed else ""


def _near(before: Tensor, now: Tensor) -> bool:
    return before.shape == now.shape and bool((before - now).norm() <= 1e-3 * before.norm())


def clear_checkpoint(folder: Path) -> None:
    """Remove a checkpoint's own files, and its folder if nothing else is in it."""
    for pattern in (_COMPLETE, "fingerprint.safetensors", "chunk-*.done", ".chunk-*.partial"):
        for path in folder.glob(pattern):
            path.unlink()
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


def work(parcel: bytes) -> bytes:
    """A worker's side."""
    if os.getpid() != _IMPORTED_IN:
        # OpenMP's threads do not survive a fork.
        torch.set_num_threads(1)
    try:
        chunk = pickle.loads(parcel)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"A worker lacks your model's or explainer's code ({error}). Install it on every worker."
        ) from error
    with _TURN, guarded(chunk.model.module):
        return to_bytes(audit_chunk(chunk))


@contextmanager
def worker_pool(workers: int, executor: Executor | None, model: nn.Module) -> Iterator[Executor | None]:
    """So many new processes, which import what they need while the audit is being planned; or the user's executor."""
    import loky

    workers = loky.cpu_count() if workers == -1 else workers
    check_count("workers", workers)
    if workers > 1 and executor is not None:
        raise InputError("Both workers and an executor were passed. Pass one of them.")
    if workers == 1:
        yield executor
        return
    threads = str(max(1, min(torch.get_num_threads(), loky.cpu_count() // workers)))
    pool = loky.ProcessPoolExecutor(
        workers, env=dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), threads)
    )
    try:
        library = type(getattr(model, "original", None)).__module__
        for _ in range(workers):
            pool.submit(_import, __name__, *[library] * (library != "__main__"))
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _import(*modules: str) -> None:
    for module in modules:
        importlib.import_module(module)


def run_chunks(chunks: Iterable[Chunk], executor: Executor | None, checkpoint: Checkpoint | None) -> Iterator[Finished]:
    """Each chunk with its result, in order. Only a bounded number is held at once."""
    waiting: deque[tuple[int, Chunk, dict[str, Outcome] | None, Future[bytes] | None]] = deque()
    complete = True

    def finish() -> Finished:
        nonlocal complete
        number, chunk, outcomes, future = waiting.popleft()
        if outcomes is not None:
            return chunk, outcomes
        # A process pool dies with its worker. Its work is done here, with the same result.
        with suppress(BrokenExecutor):
            outcomes = None if future is None else from_bytes(future.result())
        if outcomes is None:
            with _TURN:
                outcomes = audit_chunk(chunk)
        if any(outcome.cut_short for outcome in outcomes.values()):
            complete = False
        elif checkpoint is not None:
            checkpoint.write(number, outcomes)
        return chunk, outcomes

    try:
        for number, chunk in enumerate(chunks):
            done = None if checkpoint is None else checkpoint.read(number)
            waiting.append((number, chunk, done, None if executor is None or done else _submit(executor, chunk)))
            if len(waiting) >= (1 if executor is None else _IN_FLIGHT):
                yield finish()
        while waiting:
            yield finish()
        if checkpoint is not None and complete:
            checkpoint.mark_complete()
    finally:
        for *_, future in waiting:
            if future is not None:
                future.cancel()


def _submit(executor: Executor, chunk: Chunk) -> Future[bytes] | None:
    try:
        parcel = cloudpickle.dumps(chunk)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            f"The model or an explainer cannot be sent to a worker ({error}). Run without an executor."
        ) from error
    try:
        return executor.submit(work, parcel)
    except BrokenExecutor:
        return None
