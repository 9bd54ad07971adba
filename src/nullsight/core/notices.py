"""Telling the user of a wait that no progress bar covers, if they have asked for progress."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The notices that have been shown during the job; None outside a job that shows progress.
_SHOWN: ContextVar[set[str] | None] = ContextVar("shown", default=None)


@contextmanager
def showing_notices(shown: bool) -> Iterator[None]:
    with _SHOWN.set(set() if shown else None):
        yield


def notice(words: str) -> None:
    """Print to standard error, once in a job."""
    if (shown := _SHOWN.get()) is not None and words not in shown:
        shown.add(words)
        print(words, file=sys.stderr, flush=True)
