"""Sources that read and decode a block at a time, and keep the latest blocks."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from redeal.errors import check_int
from redeal.randomness import Ints
from redeal.sources._cache import Cache
from redeal.sources._index import Index, Scan, scan_all
from redeal.sources._listing import as_path
from redeal.sources._source import BLOCK_BYTES, Source
from redeal.sources._storage import File, Storage
from redeal.sources._threads import LOCAL_THREADS, REMOTE_THREADS, map_threads

CACHE_BYTES = 2 * 2**30
_WASTE = 3  # examples decoded again for each one served, from which an order thrashes
_GROWTH = 4  # a guess at decoded bytes for each stored byte


class Block(NamedTuple):
    """A row of `Scan.blocks`, after the number of its file."""

    file: int
    size: int
    start: int
    stop: int
    mark: int


class BlockSource(Source):
    """A format says how to `_scan` a file, `_decode` a block and `_pick` rows from blocks."""

    _reads_blocks = True
    _has_index = False  # the files' own headers say where the blocks lie

    def __init__(
        self,
        files: Sequence[File],
        storage: Storage,
        *,
        meaning: tuple[Any, ...] = (),
        limit: int | None = None,
        cache_bytes: int = CACHE_BYTES,
        index_dir: Any = None,
    ) -> None:
        """`meaning` is the options that decide which example an index names."""
        self._files, self._storage = files, storage
        self._cache = Cache(check_int("cache_bytes", cache_bytes))
        self._remote = any(file.origin for file in files)
        folder = None if index_dir is None else as_path(index_dir)
        if self._has_index and not self._remote:
            scans = scan_all(files, self._scan, storage)
        else:
            recipe = (self._format, meaning, limit, BLOCK_BYTES)
            scans = Index(folder, recipe, storage).scan_all(files, self._scan)
        self._adopt([scan.detail for scan in scans])
        owners = np.repeat(np.arange(len(files)), [len(scan.blocks) for scan in scans])
        self._table = np.column_stack([owners, np.concatenate([scan.blocks for scan in scans])])
        _, sizes, starts, stops, _ = self._table.T
        self._lay_out(sizes, stops - starts, (meaning, [scan.sample for scan in scans]))
        self._firsts = np.cumsum(sizes) - sizes
        # Blocks in the making are outside the cache, so large ones are made few at a time.
        room = self._cache.limit // (_GROWTH * int(self._block_bytes.max(initial=1)))
        self._threads = min(room, REMOTE_THREADS if self._remote else LOCAL_THREADS)
        self._seen = np.zeros(len(sizes), dtype=bool)
        self._served = self._reloads = self._reloaded = 0
        self._warned = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_seen": np.zeros_like(self._seen)}

    def _scan(self, file: File) -> Scan:
        """Find the blocks of a file that is not empty."""
        raise NotImplementedError

    def _adopt(self, details: list[bytes]) -> None:
        """Take in each file's `Scan.detail`, and refuse files that do not go together."""

    def _decode(self, block: Block) -> tuple[Any, int]:
        """A block as `_pick` wants it, and the bytes of memory that it takes."""
        raise NotImplementedError

    def _pick(self, blocks: list[Any], rows: list[int]) -> list[Any]:
        """A row from each decoded block, which neither keeps it alive nor can change it."""
        raise NotImplementedError

    def _examples(self, indices: Ints) -> list[Any]:
        return self._gather(indices)

    def _gather(self, indices: Ints) -> list[Any]:
        """What `_pick` gives for each index, without holding more blocks than the cache does."""
        places = self._firsts.searchsorted(indices, side="right") - 1
        numbers, rows = places.tolist(), (indices - self._firsts[places]).tolist()
        self._served += len(rows)
        wanted = dict.fromkeys(numbers)
        hits = self._cache.hits(wanted)
        if len(hits) == len(wanted):
            return self._pick(list(map(hits.__getitem__, numbers)), rows)

        picked: list[Any] = [None] * len(rows)

        def fill(slots: list[int], blocks: list[Any]) -> None:
            items = self._pick(blocks, [rows[slot] for slot in slots])
            for slot, item in zip(slots, items, strict=True):
                picked[slot] = item

        def fetch(number: int) -> None:
            fill(missing[number], [self._cache.get(number, self._load)] * len(missing[number]))

        ready: list[int] = []
        missing: dict[int, list[int]] = defaultdict(list)
        for slot, number in enumerate(numbers):
            (ready if number in hits else missing[number]).append(slot)
        fill(ready, [hits[numbers[slot]] for slot in ready])
        del hits
        map_threads(fetch, list(missing), self._threads)
        self._warn_of_thrashing()
        return picked

    def _load(self, number: int) -> tuple[Any, int]:
        block = Block(*self._table[number].tolist())
        decoded = self._decode(block)
        if self._seen[number]:
            self._reloads += 1
            self._reloaded += block.size
        self._seen[number] = True
        return decoded

    def _warn_of_thrashing(self) -> None:
        """A new epoch reads blocks again too, but it goes on to use what it reads."""
        wasteful = self._reloaded > _WASTE * self._served
        if wasteful and self._reloads > len(self._cache) + 2 and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self!r} has read {self._reloads:,} blocks again to serve {self._served:,} "
                f"examples: the order needs more blocks at once than the {len(self._cache):,} "
                f"that fit in cache_bytes={self._cache.limit}. Shuffle with "
                "sampler=redeal.BlockShuffleSampler.for_source(source, global_batch_size); if you "
                "do already, raise cache_bytes= in redeal.open or use a smaller window",
                stacklevel=2,
            )
