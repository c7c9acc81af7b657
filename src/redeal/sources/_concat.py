"""Datasets joined end to end."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redeal.errors import MAX_SIZE, SamplerError, check_int, is_table
from redeal.randomness import Ints, digest
from redeal.sources._collate import collate
from redeal.sources._readers import as_reader


class ConcatSource:
    """Datasets joined end to end: anything that `Loader` reads, or a dict's values.

    A checkpoint made on the leading parts still matches after more are appended, so that a
    `MixtureSampler` can take on a new source in the middle of a run.

    Examples:
        >>> joined = ConcatSource([range(3), range(100, 102)])
        >>> len(joined), joined.read_batch([4, 0]).tolist()
        (5, [101, 0])
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        parts = datasets.values() if isinstance(datasets, Mapping) else datasets
        self._parts = [as_reader(part, f"datasets[{at}]") for at, part in enumerate(parts)]
        self._names = list(datasets) if isinstance(datasets, Mapping) else []
        if not self._parts:
            raise SamplerError("datasets=[] has nothing to join: pass at least one dataset")
        starts = [0, *accumulate(part.length for part in self._parts)]
        check_int("the joined length", starts[-1], 0, MAX_SIZE)
        self._starts = np.array(starts, dtype=np.int64)
        self._inert = all(part.inert for part in self._parts)
        self._batched = all(part.batched or part.inert for part in self._parts)
        self._reads_blocks = self._inert and any(part.reads_blocks for part in self._parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        return self.__getitems__([index + len(self) if index < 0 else index])[0]

    def __getitems__(self, indices: Sequence[int] | Ints) -> list[Any]:
        wanted = np.asarray(indices, dtype=np.int64)
        if len(outside := wanted[(wanted < 0) | (wanted >= len(self))]):
            raise IndexError(f"index {outside[0]} is outside the {len(self)} joined examples")
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        examples: list[Any] = [None] * len(wanted)
        for owner in np.unique(owners).tolist():
            slots = np.flatnonzero(owners == owner)
            read = self._parts[owner].examples(wanted[slots] - self._starts[owner])
            for slot, example in zip(slots.tolist(), read, strict=True):
                examples[slot] = example
        return examples

    def read_batch(self, indices: Sequence[int] | Ints) -> Any:
        """The examples at `indices`, in columns."""
        return collate(self.__getitems__(indices))

    @cached_property
    def source_id(self) -> str:
        """A digest of each part's length and `source_id`, in order."""
        return list(self._leading())[-1][1]

    @property
    def block_sizes(self) -> NDArray[np.int64]:
        """The parts' blocks, in order. A part that has none is one block."""
        blocks = [getattr(part.dataset, "block_sizes", [part.length]) for part in self._parts]
        return np.concatenate(blocks).astype(np.int64)

    @property
    def _block_bytes(self) -> Ints:
        """What each block takes in its file; 0 where that is not known."""
        parts = [part.dataset for part in self._parts]
        unknown = [np.zeros(len(getattr(part, "block_sizes", [0])), np.int64) for part in parts]
        return np.concatenate(
            [getattr(p, "_block_bytes", u) for p, u in zip(parts, unknown, strict=True)]
        )

    def __repr__(self) -> str:
        return f"ConcatSource(<{len(self._parts)} parts, {len(self)} examples>)"

    def _leading(self) -> Iterator[tuple[int, str]]:
        """The length and `source_id` that the first part would have, then the first two, ..."""
        name = ""
        for count, part in enumerate(self._parts, 1):
            own = source_id_of(part.dataset)
            if count == 1:
                yield part.length, own
            name = "concat-" + digest(name, part.length, own)
            yield int(self._starts[count]), name


def source_id_of(dataset: Any) -> str:
    """The name that a dataset gives itself, or "" if it has none."""
    name = None if is_table(dataset) else getattr(dataset, "source_id", None)  # not a column
    return "" if name is None else str(name)
