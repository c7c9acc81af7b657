"""Which positions of an epoch are unfinished, from the ranks' committed counts alone.

A round deals its scope out like cards, so the scope is a grid with a column for each rank, and a
rank's commits remove the top of its column. The cells that are left, row by row, are the next
round's scope.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec
import numpy as np

from redeal.errors import StateError, brief
from redeal.randomness import Ints


class _Round:
    """Between two distinct counts the same columns are left in every row: that is a band."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts = np.array(counts, dtype=np.int64)
        self.consumed = sum(counts)
        self._rows, opened = np.unique(self.counts, return_counts=True)
        cells = np.diff(self._rows) * np.cumsum(opened)[:-1]
        self._starts = np.concatenate(([0], np.cumsum(cells)))

    def positions(self, places: Ints) -> Ints:
        """Where these ascending places of the next scope were in this one."""
        result = places + self.consumed  # right for the last band, which has every column
        cuts = np.searchsorted(places, self._starts)
        for band in np.flatnonzero(cuts[1:] > cuts[:-1]).tolist():
            part = slice(cuts[band], cuts[band + 1])
            columns = np.flatnonzero(self.counts <= self._rows[band])
            cells = places[part] - self._starts[band]
            rows = cells // len(columns)
            cells -= rows * len(columns)
            rows += self._rows[band]
            rows *= len(self.counts)
            np.add(rows, columns.take(cells), out=result[part])
        return result


@dataclass(frozen=True)
class History:
    """The rounds of an epoch so far. `text` is their counts as JSON, oldest first."""

    text: str = "[]"
    consumed: int = 0
    _rounds: tuple[_Round, ...] = field(default=(), compare=False, repr=False)

    def positions(self, places: Ints) -> Ints:
        """The epoch's positions at these ascending places of what remains."""
        for past in reversed(self._rounds):
            places = past.positions(places)
        return places

    def then(self, counts: Sequence[int]) -> History:
        """The history after one more round.

        Rounds that together finished a plain prefix become one round of one rank, so level ranks
        add nothing to a state.
        """
        rounds = shortest = (*self._rounds, _Round(counts))
        first, consumed = np.zeros(1, dtype=np.int64), 0
        for at in reversed(range(len(rounds))):
            first, consumed = rounds[at].positions(first), consumed + rounds[at].consumed
            if first[0] == consumed:
                shortest = (*rounds[:at], _Round([consumed])) if consumed else rounds[:at]
        text = msgspec.json.encode([past.counts.tolist() for past in shortest]).decode()
        return History(text, consumed, shortest)


@lru_cache(maxsize=2)  # every rank's state holds the same text
def parse_history(text: str, epoch_size: int) -> History:
    """The history that a state spells out, checked against the epoch that it is of."""
    try:
        rounds = msgspec.json.decode(text, type=list[list[int]])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StateError(f"history={brief(text)} is not lists of counts ({error})") from None
    left = epoch_size
    for counts in rounds:
        world_size = len(counts)
        if not counts or not all(
            count >= 0 and (count - 1) * world_size + rank < left
            for rank, count in enumerate(counts)
        ):
            raise StateError(
                f"history has the counts {brief(counts)}, which do not fit the {left} examples "
                "that were dealt out"
            )
        left -= sum(counts)
    return History(text, epoch_size - left, tuple(map(_Round, rounds)))
