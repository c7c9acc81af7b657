"""A cache bounded in bytes, in which a value that several threads want is made once."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet, WeakValueDictionary


class _Slot:
    """A value in the making. It lives as long as some thread waits for it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None


class Cache:
    """Drops the least recently used values, but never the newest, however large that is.

    A copy in another process, forked or unpickled, starts empty.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._reset()
        _CACHES.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.limit,)

    def __len__(self) -> int:
        return len(self._values)

    def hits(self, keys: Iterable[int]) -> dict[int, Any]:
        """Those of the values that are here."""
        with self._lock:
            values = self._values
            found = {key: values[key] for key in keys if key in values}
            for key in found:
                values.move_to_end(key)
        return found

    def get(self, key: int, make: Callable[[int], tuple[Any, int]]) -> Any:
        """The value, from `make` if need be, which also gives its size. No failure is kept."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
            slot = self._slots.setdefault(key, _Slot())
        with slot.lock:
            if slot.value is None:
                slot.value, size = make(key)
                self._keep(key, slot.value, size)
            return slot.value

    def _keep(self, key: int, value: Any, size: int) -> None:
        with self._lock:
            self._values[key], self._sizes[key] = value, size
            self.held += size
            while self.held > self.limit and len(self._values) > 1:
                self.held -= self._sizes.pop(self._values.popitem(last=False)[0])

    def _reset(self) -> None:
        self.held = 0
        self._lock = threading.Lock()
        self._values: OrderedDict[int, Any] = OrderedDict()
        self._sizes: dict[int, int] = {}
        self._slots: WeakValueDictionary[int, _Slot] = WeakValueDictionary()


def _after_fork() -> None:
    """The threads that held the locks did not come along."""
    for cache in _CACHES:
        cache._reset()


_CACHES: WeakSet[Cache] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
