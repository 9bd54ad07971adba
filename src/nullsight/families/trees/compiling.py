"""Compiling loops with numba."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import event

from nullsight.core.notices import notice


class _Announcer(event.Listener):
    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith("nullsight."):
            notice("Compiling the search for trees. This takes 15 to 25 seconds, and only the first time.")

    def on_end(self, ended: Any) -> None:
        """There is nothing to say."""


event.register("numba:compile", _Announcer())


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` with these options. The machine code is kept on disk if numba finds a folder that it can write."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:
            return numba.njit(**options)(function)

    return decorate
