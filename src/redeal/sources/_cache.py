"""The decoded blocks of a source, bounded in bytes.

A shuffled batch takes a row or two from each of a hundred blocks. So all blocks share one array a
column, cut into pages, and a batch is one `take` from each instead of a loop over the blocks.
"""

from __future__ import annotations

import heapq
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike, NDArray

from redeal.layout import ceil_div
from redeal.randomness import Ints
from redeal.sources._threads import map_threads

Columns = list[NDArray[Any]]

_PAGES_A_BLOCK = 8  # on average: more waste less of a block's last page, in a longer table


class Decoded(NamedTuple):
    """One block."""

    columns: Columns  # an entry a row
    extra: int = 0  # the bytes that the columns' objects take


class _Loading:
    """A block in the making. It lives as long as some thread waits for it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.columns: Columns | None = None


class BlockCache:
    """Drops the least recently used blocks, but keeps the newest, however large that is.

    A block that several threads want is loaded once. A copy in another process starts empty.
    """

    _pages: int  # in the pool, counting page 0, which is never used

    def __init__(self, sizes: Ints, dtypes: Sequence[DTypeLike], limit: int) -> None:
        self.limit = limit
        self._sizes, self._dtypes = sizes, dtypes
        self._page = max(ceil_div(int(sizes.sum()), _PAGES_A_BLOCK * max(len(sizes), 1)), 1)
        self._entries = np.append(0, np.cumsum(-(-sizes // self._page)))  # each block's, in a table
        self._reset()
        _CACHES.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self._sizes, self._dtypes, self.limit)

    def __len__(self) -> int:
        return len(self._ages)

    def take(
        self, blocks: Ints, rows: Ints, load: Callable[[int], Decoded], threads: int = 1
    ) -> Columns:
        """These rows of these blocks. Each thread holds one block beside those in the cache."""
        taken, here = self._take(blocks, rows)
        if here.all():
            return taken

        def fetch(block: int) -> None:
            slots = np.flatnonzero(blocks == block)
            for column, part in zip(taken, self._fetch(block, rows[slots], load), strict=True):
                column[slots] = part

        map_threads(fetch, list(dict.fromkeys(blocks[~here].tolist())), threads)
        return taken

    def _take(self, blocks: Ints, rows: Ints) -> tuple[Columns, NDArray[np.bool_]]:
        """The rows that are here, with anything in place of the others."""
        entries, within = np.divmod(rows, self._page)
        entries += self._entries[blocks]
        with self._lock:
            self._clock += 1
            self._used[blocks] = self._clock
            pages = self._table[entries]
            here = pages > 0
            slots = (pages * self._page + within) * here
            return [column.take(slots, axis=0) for column in self._pool], here

    def _fetch(self, block: int, rows: Ints, load: Callable[[int], Decoded]) -> Columns:
        with self._lock:
            loading = self._loading.setdefault(block, _Loading())
        with loading.lock:
            if loading.columns is None:
                taken, here = self._take(np.full(len(rows), block), rows)
                if here.all():
                    return taken
                decoded = load(block)
                with self._lock:
                    self._keep(block, decoded)
                loading.columns = decoded.columns
        return [column[rows] for column in loading.columns]

    def _keep(self, block: int, decoded: Decoded) -> None:
        entries = self._table[self._entries[block] : self._entries[block + 1]]
        size = len(entries) * self._page_bytes + decoded.extra
        while self._ages and self.held + size > self.limit:
            self._drop_oldest()
        self._make_room(len(entries))
        pages = np.array([self._free.pop() for _ in entries])
        slots = (pages[:, None] * self._page + np.arange(self._page)).ravel()[: self._sizes[block]]
        for column, values in zip(self._pool, decoded.columns, strict=True):
            column[slots] = values
        heapq.heappush(self._ages, (self._clock, block, size))
        self.held += size
        entries[:] = pages

    def _drop_oldest(self) -> None:
        """Ages in the heap are brought up to date only here, which keeps `_take` free of loops."""
        while (oldest := self._ages[0])[0] < (used := int(self._used[oldest[1]])):
            heapq.heapreplace(self._ages, (used, *oldest[1:]))
        _, block, size = heapq.heappop(self._ages)
        entries = self._table[self._entries[block] : self._entries[block + 1]]
        pages, entries[:] = entries.copy(), 0
        for column in self._pool:
            if column.dtype.hasobject:
                column.reshape(-1, self._page)[pages] = None
        self._free += pages.tolist()
        self.held -= size

    def _make_room(self, pages: int) -> None:
        if (short := pages - len(self._free)) > 0:
            most = min(self.limit // self._page_bytes, int(self._entries[-1])) + 1
            count = max(self._pages + short, min(self._pages * 5 // 4, most))
            for column in self._pool:  # no view of it outlives the lock
                column.resize((count * self._page, *column.shape[1:]), refcheck=False)
            self._free += range(self._pages, count)
            self._pages = count

    def _reset(self) -> None:
        self.held = self._clock = 0
        self._lock = threading.Lock()
        self._loading: WeakValueDictionary[int, _Loading] = WeakValueDictionary()
        self._table = np.zeros(self._entries[-1], dtype=np.int64)  # page 0 stands for none
        self._used = np.zeros(len(self._sizes), dtype=np.int64)
        self._ages: list[tuple[int, int, int]] = []  # a heap: when used, block, bytes
        self._pool: Columns = [np.zeros(1, dtype) for dtype in self._dtypes]
        self._page_bytes = max(self._page * sum(column.nbytes for column in self._pool), 1)
        self._pages = 1
        self._free: list[int] = []


def objects(values: Sequence[Any]) -> NDArray[np.object_]:
    """A column of Python objects, whatever they are."""
    return np.fromiter(values, object, len(values))


def _after_fork() -> None:
    """The threads that held the locks did not come along."""
    for cache in _CACHES:
        cache._reset()


_CACHES: WeakSet[BlockCache] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
