"""Work done ahead on threads and handed back in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def prefetched(
    work: Callable[[_In], _Out], items: Iterator[_In], threads: int, ahead: int
) -> Generator[tuple[_In, _Out], None, None]:
    """Each item with its result, at most `ahead` items early. Closing it ends the threads."""
    if not threads:
        for item in items:
            yield item, work(item)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="redeal")
    waiting: deque[tuple[_In, Future[_Out]]] = deque()
    try:
        while True:
            for item in islice(items, ahead + 1 - len(waiting)):
                waiting.append((item, pool.submit(work, item)))
            if not waiting:
                return
            item, result = waiting.popleft()
            yield item, result.result()
    finally:
        pool.shutdown(cancel_futures=True)
