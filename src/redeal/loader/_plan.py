"""From a cursor to each step's indices for one rank, many steps to a call of the sampler."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from redeal.errors import SamplerError
from redeal.layout import Steps
from redeal.progress._cursor import Mark
from redeal.randomness import CHUNK, Ints
from redeal.samplers._base import Sampler


class Share(NamedTuple):
    """One rank's part of a step."""

    position: int  # the step's first
    end: Mark  # where the step ends, and so its epoch
    start: int  # the share's first position; the others follow it
    indices: Ints
    real: int  # how many are not fillers; the fillers come last
    weight: float  # of each of those


def plan(
    sampler: Sampler, steps: Steps, at: Mark, rank: int, world_size: int, dataset_length: int
) -> Iterator[Share]:
    """The rank's shares from `at` to the end of that epoch."""
    position, ahead, left = at.position, 1, steps.count(at.position)
    while left:
        mine, size = steps.share(position, rank, world_size), steps.size(position)
        # Every whole step has the rank's share at the same offset.
        count = max(1, min(ahead, 2 * CHUNK // len(mine), (steps.length - position) // steps.batch))
        offsets = np.arange(count, dtype=np.int64)[:, None] * steps.batch
        positions = (offsets + np.arange(mine.start, mine.stop, dtype=np.int64)).ravel()
        real = max(0, min(mine.stop, steps.length) - mine.start)
        if real < len(mine):
            positions %= steps.length
        indices = sampler._take(positions, at.epoch)
        if indices.max() >= dataset_length:
            check_reach(repr(sampler), dataset_length, indices, at.epoch, positions)
        offset = mine.start - position
        for row in indices.reshape(count, len(mine)):
            left -= 1
            end = Mark(at.epoch, position + size, not left)
            yield Share(position, end, position + offset, row, real, world_size / size)
            position += size
        # Growing by degrees keeps the first step cheap, even if it is the only one taken.
        ahead = 16 * count


def check_reach(
    sampler: str, length: int, indices: Ints, epoch: int, positions: Ints | None = None
) -> None:
    """Name the first index that is past the dataset. With no positions, they are a whole epoch."""
    for bad in np.flatnonzero(indices >= length)[:1]:
        where = f"position {bad if positions is None else positions[bad]} of epoch {epoch}"
        raise past_the_dataset(f"{sampler}, at {where},", int(indices[bad]), length)


def past_the_dataset(sampler: str, index: int, length: int) -> SamplerError:
    """The error for an index that names no example."""
    return SamplerError(
        f"sampler={sampler} reaches index {index}, past a dataset of {length} examples: "
        f"indices are 0 to {length - 1}, so build the sampler from this dataset"
    )
