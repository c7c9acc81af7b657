"""Which positions a rank gets. Pure arithmetic that knows nothing of indices or data.

A position at or past the order's length is a filler: it stands for `position % length`, so
fillers are the epoch's first examples again.
"""

from __future__ import annotations

import enum
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from redeal.errors import check_choice
from redeal.randomness import Ints

__all__ = ["SampleTail"]


class SampleTail(str, enum.Enum):
    """What happens to the end of an epoch that does not divide evenly. Plain strings do too."""

    UNEVEN = "uneven"
    """Keep it, short."""
    DROP = "drop"
    """Skip it."""
    PAD = "pad"
    """Fill it up with the epoch's first examples."""

    def __str__(self) -> str:
        return self.value


def check_tail(value: Any) -> SampleTail:
    """Return the tail policy that a string or a `SampleTail` names."""
    return SampleTail(check_choice("tail", value, tuple(tail.value for tail in SampleTail)))


def ceil_div(count: int, size: int) -> int:
    """How many parts of `size` hold `count` items."""
    return -(-count // size)


def split(count: int, parts: int, part: int) -> range:
    """The `part`-th of `parts` contiguous runs of `range(count)`. The first runs get one more."""
    size, longer = divmod(count, parts)
    start = part * size + min(part, longer)
    return range(start, start + size + (part < longer))


@dataclass(frozen=True)
class Steps:
    """An epoch cut into steps of `batch` positions, for ranks that step together."""

    length: int
    batch: int
    tail: SampleTail = SampleTail.UNEVEN
    group: int = 1

    def count(self, position: int = 0) -> int:
        """The steps that are left from `position` on."""
        left = self.length - position
        return left // self.batch if self.tail is SampleTail.DROP else ceil_div(left, self.batch)

    def size(self, position: int) -> int:
        """The positions of the step that starts at `position`, without its fillers."""
        return min(self.batch, self.length - position)

    def share(self, position: int, rank: int, world_size: int) -> range:
        """A rank's positions in the step that starts at `position`: whole groups, never none."""
        size = self.batch if self.tail is SampleTail.PAD else self.size(position)
        groups = ceil_div(size, self.group)
        if rank >= groups:
            start = self.length + (rank - groups) * self.group
            return range(start, start + self.group)
        mine = split(groups, world_size, rank)
        return range(
            position + mine.start * self.group, position + min(mine.stop * self.group, size)
        )

    def rank_of(self, position: int, start: int, world_size: int) -> int:
        """The rank whose share holds `position`, in the step that starts at `start`."""
        ranks = range(world_size)
        return bisect_right(ranks, position, key=lambda r: self.share(start, r, world_size).stop)


@dataclass(frozen=True)
class Shard:
    """One rank's part of a whole epoch: every `world_size`-th group, or one block of groups."""

    length: int
    rank: int
    world_size: int
    tail: SampleTail = SampleTail.UNEVEN
    group: int = 1
    contiguous: bool = False

    def __len__(self) -> int:
        mine = self._groups()
        short = mine and self.tail is not SampleTail.PAD
        return len(mine) * self.group - (
            max((mine[-1] + 1) * self.group - self.length, 0) if short else 0
        )

    def positions(self, own: Ints) -> Ints:
        """The epoch's positions at these places of the rank's own part."""
        mine = self._groups()
        if self.group == 1:
            return own * mine.step + mine.start
        return (own // self.group * mine.step + mine.start) * self.group + own % self.group

    def _groups(self) -> range:
        count = ceil_div(self.length, self.group)
        if self.tail is SampleTail.PAD:
            count = ceil_div(count, self.world_size) * self.world_size
        elif self.tail is SampleTail.DROP:
            count = self.length // (self.group * self.world_size) * self.world_size
        if self.contiguous:
            return split(count, self.world_size, self.rank)
        return range(self.rank, count, self.world_size)
