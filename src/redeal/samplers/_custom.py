"""Users' own orders, made into samplers that the rest of the library can trust."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import islice
from typing import Any

import numpy as np

from redeal.environment import globals_restored, seed_globals
from redeal.errors import MAX_SEED, SamplerError, brief, check_int
from redeal.randomness import CHUNK, Ints, derive_key, digest
from redeal.samplers._arrays import as_counts
from redeal.samplers._base import Sampler, is_listed
from redeal.samplers._recent import Recent
from redeal.samplers._subset import SubsetSampler

MAX_LISTED = 2**28

# A listing borrows the global generators, so there is one at a time.
_LISTING = threading.RLock()


def as_sampler(order: Any, seed: int = 0, name: str = "sampler") -> Sampler:
    """A `Sampler` for one of ours, a user's subclass, a torch-style sampler or a list of indices.

    Whatever takes a sampler as an argument calls this, and may then rely on `_take`, `_length`,
    `_past` and `_bound`. `seed` keys the listing of an order that has no seed of its own.
    """
    if isinstance(order, Sampler):
        if is_listed(order):
            return Listed(order, seed)
        if type(order).take is Sampler.take:
            return order
        return Computed(order)
    if all(hasattr(order, attribute) for attribute in ("sampler", "batch_size", "drop_last")):
        raise SamplerError(
            f"{name}={brief(order)} yields batches, not indices: pass its `.sampler`, "
            "and set the batch size on the loader"
        )
    if isinstance(order, Iterator):
        raise SamplerError(
            f"{name}={brief(order)} can be read only once, so it can be neither repeated nor "
            "resumed: pass a list, or an object whose `__iter__` starts again"
        )
    if isinstance(order, Set | Mapping | str | bytes) or not isinstance(order, Iterable):
        raise SamplerError(
            f"{name}={brief(order)} is not an order: pass a Sampler, a torch-style sampler or a "
            "list of indices"
        )
    if isinstance(order, Sequence) or hasattr(order, "__array__"):
        return SubsetSampler(as_counts(name, order, copy=False))
    return Listed(order, seed)


def own_seed(order: Any) -> int | None:
    """The seed that an order says it has."""
    seed = getattr(order, "seed", None)
    return int(seed) if isinstance(seed, int | np.integer) and 0 <= seed <= MAX_SEED else None


class _Custom(Sampler):
    def __init__(self, order: Any) -> None:
        self._order = order
        self._name = type(order).__name__
        self.seed = own_seed(order)
        self.group_size = check_int(f"{self._name}.group_size", getattr(order, "group_size", 1), 1)
        self._is_shard = _is_shard(order)

    def __repr__(self) -> str:
        return self._name


def _is_shard(order: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return bool(
        getattr(order, "_is_shard", False)
        or (data and isinstance(order, data.DistributedSampler))
        or (hasattr(order, "num_replicas") and hasattr(order, "rank"))
    )


class Computed(_Custom):
    """A user's `take`, with what it returns checked."""

    def __init__(self, order: Sampler) -> None:
        super().__init__(order)
        self._size = len(order)

    def __len__(self) -> int:
        return self._size

    def _take(self, positions: Ints, epoch: int) -> Ints:
        indices = as_counts(f"{self._name}.take(...)", self._order.take(positions.copy(), epoch))
        if len(indices) != len(positions):
            raise SamplerError(
                f"{self._name}.take returned {len(indices)} indices for {len(positions)} "
                "positions: it must return one for each"
            )
        return indices

    def _identity(self) -> tuple[Any, ...]:
        # The probe also covers a subclass that changes the `take` of one of ours.
        return (self._order.fingerprint, *super()._identity())


class Listed(_Custom):
    """An order that can only be iterated, listed once per epoch."""

    check: Callable[[Ints, int], None] | None = None  # is given each listing, and its epoch

    def __init__(self, order: Any, seed: int = 0) -> None:
        super().__init__(order)
        self._key_seed = seed if self.seed is None else self.seed
        # A state names the finished epoch while the next one is planned.
        self._epochs: Recent[int, tuple[Ints, str]] = Recent(2)

    def __len__(self) -> int:
        return self._length(self.epoch)

    def _length(self, epoch: int) -> int:
        return len(self._epoch(epoch)[0])

    def _take(self, positions: Ints, epoch: int) -> Ints:
        return self._epoch(epoch)[0][positions]

    def _identity(self) -> tuple[Any, ...]:
        return ("listed/1", self._past(0, 0))

    def _past(self, epoch: int, consumed: int) -> str:
        return self._epoch(epoch)[1]

    def _hint(self) -> str:
        return (
            f"{self._name} yields another order than it did. Its `__iter__` must depend only on "
            "the epoch, its arguments and the global generators, not on a generator of its own "
            "that carries on between epochs."
        )

    def _epoch(self, epoch: int) -> tuple[Ints, str]:
        with _LISTING:
            return self._epochs.get(epoch, self._list)

    def _list(self, epoch: int) -> tuple[Ints, str]:
        order = self._order
        before = getattr(order, "epoch", None)
        with globals_restored():
            seed_globals(derive_key(self._key_seed, "listing", epoch))
            try:
                if hasattr(order, "set_epoch"):
                    order.set_epoch(epoch)
                if isinstance(order, Sampler):
                    order.epoch = epoch
                items = self._collect(iter(order))
            finally:
                if isinstance(order, Sampler) and before is not None:
                    order.epoch = before
                elif isinstance(before, int) and hasattr(order, "set_epoch"):
                    order.set_epoch(before)
        if self.check:
            self.check(items, epoch)
        return items, digest("listed/1", self.group_size, items)

    def _collect(self, items: Iterator[Any]) -> Ints:
        parts, count = [np.empty(0, dtype=np.int64)], 0
        while part := list(islice(items, 8 * CHUNK)):
            try:
                parts.append(as_counts(self._name, part))
            except SamplerError:
                for at, item in enumerate(part, count):
                    check_int(f"{self._name}'s index number {at}", item)
                raise
            count += len(part)
            if count > MAX_LISTED:
                raise SamplerError(
                    f"{self._name} yields more than {MAX_LISTED} indices in an epoch, too many to "
                    "list: make `__iter__` end, or define `__len__` and `take`"
                )
        return np.concatenate(parts)
