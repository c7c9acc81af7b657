"""The samplers against torch's and pytorch-metric-learning's.

Each side builds its sampler and iterates one epoch to the end as Python ints, which is what a
`DataLoader` does with it. The two take turns, and the fastest run of each counts.

- Torch gets its weights as a float64 tensor, its quickest input, and keeps its default threads.
- `PKSampler` runs a later epoch, since its first has no boundaries between passes to mend.
  `MPerClassSampler` runs without `batch_size`, its quickest mode: with it, it reshuffles every
  class for every batch.
- Memory is what `tracemalloc` sees of Python and NumPy. What a sampler keeps is measured after it
  has drawn from three epochs and given its fingerprint, and leaves out the caller's own weights.
"""

from __future__ import annotations

import gc
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_metric_learning.samplers import MPerClassSampler
from torch.utils import data

import redeal
from benchmarks.measure import Row, best_seconds, peak_mib

SIZE = 10**7

Make = Callable[[], Iterable[int]]


def run_epoch(make: Make) -> None:
    sampler: Any = make()
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(3)
    deque(sampler, maxlen=0)


def against(work: str, ours: Make, theirs: Make, at_least: float) -> Row:
    mine, peer = best_seconds(partial(run_epoch, ours), partial(run_epoch, theirs))
    return Row(work, peer / mine, "x", f"{mine * 1e3:,.0f} ms against {peer * 1e3:,.0f}", at_least)


def distributed() -> Iterator[Row]:
    for ranks, target in ((8, 8), (64, 50)):
        work = f"One rank's epoch of 10^7 examples on {ranks} ranks"
        ours = partial(redeal.DistributedSampler, SIZE, ranks, 1)
        theirs = partial(data.DistributedSampler, range(SIZE), ranks, 1)
        yield against(f"{work}, against torch's `DistributedSampler`", ours, theirs, target)
        yield Row(f"{work}: peak memory", peak_mib(partial(run_epoch, ours)), "MiB", at_most=16)


def weighted() -> Iterator[Row]:
    weights = np.random.default_rng(0).lognormal(size=SIZE)
    for name, replacement, target in (("with", True, 2), ("without", False, 1)):
        yield against(
            f"10^7 draws from 10^7 weights {name} replacement, set-up included, against torch",
            partial(redeal.WeightedRandomSampler, weights, SIZE, replacement),
            partial(data.WeightedRandomSampler, torch.from_numpy(weights), SIZE, replacement),
            target,
        )


def kept_for_many_weights() -> Iterator[Row]:
    weights = np.random.default_rng(0).random(10 * SIZE, dtype=np.float32)
    for name, replacement in (("with", True), ("without", False)):
        gc.collect()
        tracemalloc.start()
        sampler = redeal.WeightedRandomSampler(weights, replacement=replacement)
        highest = max(sampler.take(np.arange(1000), epoch).max() for epoch in range(3))
        assert highest > 2**24 and sampler.fingerprint
        kept, peak = (size / len(weights) for size in tracemalloc.get_traced_memory())
        tracemalloc.stop()
        del sampler
        work = f"Kept for each of 10^8 weights, {name} replacement"
        yield Row(work, kept, "bytes", f"{peak:.1f} bytes at the peak", at_most=24)


def classes() -> Iterator[Row]:
    size = 10**6
    labels = np.random.default_rng(0).permutation(size) % 10**5
    yield against(
        "`PKSampler`, P=16 and K=4, 10^6 examples in 10^5 classes, against `MPerClassSampler`",
        partial(redeal.PKSampler, labels, 4, p=16, num_samples=1_200_000),
        # Its epochs are whole turns of the classes, and three of those are the nearest above 10^6.
        partial(MPerClassSampler, labels, 4, length_before_new_iter=1_200_000),
        10,
    )


def rows() -> Iterator[Row]:
    for part in (distributed, weighted, classes, kept_for_many_weights):
        yield from part()
