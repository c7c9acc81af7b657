"""The shuffle buffer beside Hugging Face's and WebDataset's, and what a replay costs.

Every buffer shuffles the same list of 500,000 numbers into a consumer that does nothing, filling
and draining included. The peers are timed bare, at the same buffer size: Hugging Face's buffer
class with no `IterableDataset` around it, and WebDataset's filter with no pipeline. Each figure is
the best of five runs, taken in turns; of two against the popping buffer, which is slow.
"""

from __future__ import annotations

import json
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from datasets.iterable_dataset import BufferShuffledExamplesIterable
from webdataset import filters

from benchmarks.measure import Row, best_seconds
from redeal.streams import IterableSource, ShuffleTransformConfig, ShuffleTransformNode

ITEMS = 500_000

Buffer = Callable[[Any, int], Iterable[Any]]


def ours(items: Any, size: int, checkpoint: Any = "buffer") -> ShuffleTransformNode[Any]:
    cfg = ShuffleTransformConfig(size, checkpoint)
    return ShuffleTransformNode(IterableSource(items), cfg, rank=0, seed=0)


def hugging_face(items: Any, size: int) -> Iterable[Any]:
    return BufferShuffledExamplesIterable(items, size, np.random.default_rng(0))


def webdataset(items: Any, size: int) -> Iterable[Any]:
    return filters.shuffle(size, initial=size, seed=0)(iter(items))


def popping(items: Any, size: int) -> Iterator[Any]:
    """The buffer that is most often written by hand."""
    choose, buffer = random.Random(0).randrange, []
    for item in items:
        buffer.append(item)
        if len(buffer) == size:
            yield buffer.pop(choose(size))
    while buffer:
        yield buffer.pop(choose(len(buffer)))


class Records:
    """An endless sequence of 1 kB records that counts its reads."""

    reads = 0

    def __len__(self) -> int:
        return 10**12

    def __getitem__(self, index: int) -> bytes:
        self.reads += 1
        return index.to_bytes(1000, "little")


def consume(items: Iterable[Any], count: int | None = None) -> None:
    deque(items if count is None else islice(items, count), maxlen=0)


def speed_rows(size: int) -> Iterator[Row]:
    items = list(range(ITEMS))

    def run(buffer: Buffer) -> None:
        consume(buffer(items, size))

    def row(work: str, mine: float, theirs: float, at_least: float | None) -> Row:
        detail = f"{ITEMS / mine / 1e6:.2f} against {ITEMS / theirs / 1e6:.2f} million items/s"
        return Row(f"Buffer of {size:,}, {work}", theirs / mine, "x", detail, at_least)

    buffers = (ours, partial(ours, checkpoint="replay"), hugging_face, webdataset)
    mine, replay, hf, wds = best_seconds(*(partial(run, each) for each in buffers), repeat=5)
    yield row("against Hugging Face's", mine, hf, 1)
    yield row("against WebDataset's", mine, wds, 2)
    yield row("in replay mode, against Hugging Face's", replay, hf, None)
    if size == 100_000:
        mine, popped = best_seconds(partial(run, ours), partial(run, popping), repeat=2)
        yield row("against popping a random list entry", mine, popped, 8)


def state_rows() -> Iterator[Row]:
    work = "Replay state, buffer of 100,000 items of 1 kB"
    node = ours(Records(), 100_000, "replay")
    seconds = []
    for _ in range(20):
        consume(node, 100_000)  # to where the node takes a source state, which is the dearest place
        seconds += best_seconds(lambda: json.dumps(node.state_dict()), repeat=1)
    yield Row(f"{work}: size as JSON", len(json.dumps(node.state_dict())), "B", at_most=2000)
    detail = "the median of 20 places in a run, each saved once"
    yield Row(f"{work}: time to save", 1e3 * float(np.median(seconds)), "ms", detail, at_most=1)


def reread_rows() -> Iterator[Row]:
    node, done = ours(Records(), 1000, "replay"), 0
    for count in (10**5, 10**7):
        consume(node, count - done)
        records = Records()
        resumed = ours(records, 1000, "replay")
        resumed.reset(node.state_dict())
        work = f"Items read again on a replay restore after {count:,} items, buffer of 1,000"
        yield Row(work, records.reads, "", at_most=25_000)
        if list(islice(resumed, 5000)) != list(islice(node, 5000)):
            raise AssertionError("the restored stream differs")
        done = count + 5000


def rows() -> Iterator[Row]:
    yield from speed_rows(1024)
    yield from speed_rows(100_000)
    yield from state_rows()
    yield from reread_rows()
