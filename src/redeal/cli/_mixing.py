"""How well an order mixes labels into batches, and what it costs to read."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from redeal.randomness import Ints


@dataclass(frozen=True)
class Score:
    order: str
    labels_per_batch: float
    skew: float  # the part of a batch that must change for it to have the data's own mix
    bytes_read: int


@dataclass(frozen=True)
class Layout:
    """Labelled examples in blocks, read by one rank that keeps the blocks it used last."""

    labels: Ints  # numbered from 0
    block_sizes: Ints
    block_bytes: Ints
    cached_blocks: int

    def score(self, name: str, order: Iterable[int], batch: int, read_once: bool) -> Score:
        """Go through an epoch. `read_once` is for a stream, or examples read one by one."""
        ends, sizes = np.cumsum(self.block_sizes), self.block_bytes.tolist()
        mix = np.bincount(self.labels) / len(self.labels)
        cache: OrderedDict[int, None] = OrderedDict()
        read, distinct, skew = sum(sizes) if read_once else 0, 0.0, 0.0
        for indices in _batches(iter(order), batch):
            labels, counts = np.unique(self.labels[indices], return_counts=True)
            weight = len(indices) / len(self.labels)
            distinct += weight * len(labels)
            skew += weight * float(np.maximum(counts / len(indices) - mix[labels], 0).sum())
            if not read_once:
                blocks = np.unique(np.searchsorted(ends, indices, side="right")).tolist()
                for block in sorted(blocks, key=lambda block: block not in cache):
                    if block not in cache:
                        read += sizes[block]
                        cache[block] = None
                    cache.move_to_end(block)
                    if len(cache) > self.cached_blocks:
                        cache.popitem(last=False)
        return Score(name, distinct, skew, read)


def _batches(indices: Iterator[int], size: int) -> Iterator[Ints]:
    while len(batch := np.fromiter(islice(indices, size), np.int64)):
        yield batch
