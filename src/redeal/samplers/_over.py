"""One order read through another."""

from __future__ import annotations

from typing import Any

import numpy as np

from redeal.errors import SamplerError
from redeal.randomness import Ints, digest
from redeal.samplers._base import Sampler
from redeal.samplers._composed import Composed
from redeal.samplers._custom import as_sampler, own_seed
from redeal.samplers._sequential import SequentialSampler


class Over(Composed):
    """What `parent.over(child)` returns: the parent's indices are positions in the child."""

    def __init__(self, parent: Sampler, child: Any, seed: int = 0) -> None:
        self._given, self._key_seed = (parent, child), seed
        self._parent = as_sampler(parent, seed)
        self._child = as_sampler(child, seed, "child")
        self._parts = (parent, child) if hasattr(child, "epoch") else (parent,)
        self._bound = self._child._bound
        self._is_shard = self._parent._is_shard or self._child._is_shard
        self.group_size = self._parent.group_size
        group = self._child.group_size
        if isinstance(self._parent, SequentialSampler) and self._parent._start % group == 0:
            self.group_size = group
        elif self._parent._is_shard and group > 1:
            raise SamplerError(
                f"{parent!r} would split the child's groups of {group} between ranks: "
                "use child.into_distributed(num_replicas, rank), which keeps them whole"
            )
        # Orders of the user's own have no bound, and may change length: `_take` checks those.
        reach = self._parent._bound
        if reach and self._bound is not None:
            self._check(reach - 1, self._child._length(0))

    @property
    def seed(self) -> int | None:
        """The parent's seed, else the child's, else None."""
        seed = own_seed(self._parent)
        return own_seed(self._child) if seed is None else seed

    def _keyed(self, seed: int) -> Sampler:
        return self if seed == self._key_seed else Over(*self._given, seed)

    def _length(self, epoch: int) -> int:
        return self._parent._length(epoch)

    def _take(self, positions: Ints, epoch: int) -> Ints:
        places, length = self._parent._take(positions, epoch), self._child._length(epoch)
        self._check(int(places[np.argmax(places >= length)]), length)
        return self._child._take(places, epoch)

    def _check(self, place: int, length: int) -> None:
        if place >= length:
            raise SamplerError(
                f"{self._parent!r} gives {place}, which is past the end of {self._child!r}: "
                f"the parent's indices are positions in the child, so they must be below {length}"
            )

    def _identity(self) -> tuple[Any, ...]:
        return ("over/1", self._parent.fingerprint, self._child.fingerprint)

    def _past(self, epoch: int, consumed: int) -> str:
        # The parent can have reached any position of the child.
        child = self._child._past(epoch, self._child._length(epoch))
        return digest("over/1", self._parent._past(epoch, consumed), child)

    def _hint(self) -> str:
        return self._parent._hint() or self._child._hint()

    def __repr__(self) -> str:
        return f"{self._parent!r}.over({self._child!r})"
