"""Remembering what is dear to work out about a model, for as long as the model cannot change."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

_MEMORY: ContextVar[dict[Hashable, Any] | None] = ContextVar("memory", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Inside, `remembered` functions keep their results. It spans one call of the library."""
    token = _MEMORY.set({})
    try:
        yield
    finally:
        _MEMORY.reset(token)


def remembered[**Arguments, Result](
    key: Callable[..., Hashable],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Cache a pure function by `key` of its arguments."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def cached(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if (memory := _MEMORY.get()) is None:
                return function(*args, **kwargs)
            if (place := (function, key(*args, **kwargs))) not in memory:
                # The arguments are kept too, so that a key may hold their `id`.
                memory[place] = function(*args, **kwargs), args
            return memory[place][0]

        return cached

    return decorate
