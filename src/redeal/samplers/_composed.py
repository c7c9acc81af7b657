"""What samplers that are made of other orders have in common: whose epoch they iterate."""

from __future__ import annotations

from typing import Any

from redeal.samplers._base import Sampler


class Composed(Sampler):
    """Follows the epoch of the orders that it was made of, until it is given one of its own.

    Otherwise a loop that calls `set_epoch` on the inner sampler would repeat epoch 0 in silence.
    """

    _parts: tuple[Any, ...] = ()  # as the user gave them
    _epoch: int | None = None

    @property
    def epoch(self) -> int:
        """The epoch that iteration gives; see `set_epoch`."""
        if self._epoch is not None:
            return self._epoch
        epochs = [getattr(part, "epoch", 0) for part in self._parts]
        return max((epoch for epoch in epochs if isinstance(epoch, int)), default=0)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._length(self.epoch)
