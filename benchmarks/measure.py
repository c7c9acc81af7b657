"""How every benchmark times, weighs and judges."""

from __future__ import annotations

import gc
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass

MIB = 2**20


@dataclass(frozen=True)
class Row:
    """One measured figure. With neither limit it is only reported."""

    work: str
    value: float
    unit: str  # "x" for a ratio, else as "ms" or "MiB"
    detail: str = ""  # the raw figures behind a ratio
    at_least: float | None = None
    at_most: float | None = None

    @property
    def missed(self) -> bool:
        return (self.at_least is not None and self.value < self.at_least) or (
            self.at_most is not None and self.value > self.at_most
        )


def best_seconds(*works: Callable[[], object], repeat: int = 3) -> list[float]:
    """Each work's fastest run. They take turns, so a slow spell of the machine hits them all."""
    best = [float("inf")] * len(works)
    for _ in range(repeat):
        for at, work in enumerate(works):
            gc.collect()
            start = time.perf_counter()
            work()
            best[at] = min(best[at], time.perf_counter() - start)
    return best


def peak_mib(work: Callable[[], object]) -> float:
    """The most that Python and NumPy held at once for the work."""
    gc.collect()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / MIB
    finally:
        tracemalloc.stop()
