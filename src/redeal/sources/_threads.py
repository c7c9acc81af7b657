"""Reads side by side. Threads last for one call, so a fork finds none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

REMOTE_THREADS = 16  # these wait on the network
UNPACKING_THREADS = 4  # these decompress; for other work on a local disk, threads cost time

_T = TypeVar("_T")
_R = TypeVar("_R")


def map_threads(work: Callable[[_T], _R], items: Sequence[_T], threads: int) -> list[_R]:
    """`work` on each item. The first failure, in order, is raised without waiting for the rest."""
    if min(threads, len(items)) <= 1:
        return [work(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads, thread_name_prefix="redeal-read")
    try:
        results = list(pool.map(work, items))
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()
    return results
