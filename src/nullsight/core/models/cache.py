"""Remembering what is expensive to work out about a model."""

from collections.abc import Callable, Hashable
from typing import Any


class Cache(dict[Hashable, Any]):
    """It lives as long as the object that holds it, and arrives empty in a worker process."""

    def __call__[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self:
            self[key] = compute()
        return self[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()
