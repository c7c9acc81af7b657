"""The loader's saved state, and the rules for what may have changed when it is loaded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from redeal.errors import StateError
from redeal.progress._cursor import Mark
from redeal.progress._encoding import Count, decode_state, short_label
from redeal.samplers._base import Sampler
from redeal.sources._concat import ConcatSource, source_id_of


class LoaderState(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """docs/state.md describes each field."""

    version: int
    kind: Literal["loader"]
    epoch: Count
    consumed: Count
    dropped: Count
    epoch_length: Count
    dataset_length: Count
    source_id: str
    seed: Annotated[int, msgspec.Meta(ge=0)]
    sampler: str
    order: str


def decode_loader_state(state: Any) -> LoaderState:
    """Check all that a state can be checked for without its loader."""
    saved = decode_state(state, LoaderState, "loader state")
    if saved.consumed > saved.epoch_length:
        raise StateError(
            f"the loader state is damaged: consumed={saved.consumed} is past "
            f"epoch_length={saved.epoch_length}. Load an earlier checkpoint"
        )
    if saved.dropped and not saved.dropped <= saved.consumed == saved.epoch_length:
        raise StateError(
            f"the loader state is damaged: dropped={saved.dropped} is not the end of a finished "
            f"epoch, with consumed={saved.consumed}. Load an earlier checkpoint"
        )
    return saved


@dataclass(frozen=True)
class Run:
    """All that a state must agree with."""

    dataset: Any
    length: int
    source_id: str | None
    seed: int
    sampler: Sampler

    def save(self, mark: Mark) -> dict[str, int | str]:
        epoch_length = self.sampler._length(mark.epoch)
        consumed = epoch_length if mark.finished else mark.position
        state = LoaderState(
            version=1,
            kind="loader",
            epoch=mark.epoch,
            consumed=consumed,
            dropped=consumed - mark.position,
            epoch_length=epoch_length,
            dataset_length=self.length,
            source_id=self._source_label(),
            seed=self.seed,
            sampler=short_label(repr(self.sampler)),
            order=self.sampler._past(mark.epoch, consumed),
        )
        return msgspec.structs.asdict(state)

    def load(self, state: Any) -> Mark:
        saved = decode_loader_state(state)
        epoch_length = self.sampler._length(saved.epoch)
        position = saved.consumed - saved.dropped
        if differences := self._data_differences(saved) or self._order_differences(saved):
            raise StateError(
                f"the state is from another run: {'; '.join(differences)}. If the change is on "
                f"purpose, call loader.seek({saved.epoch}, {min(position, epoch_length)}) instead "
                "of loading it"
            )
        if position % self.sampler.group_size and position != epoch_length:
            raise StateError(
                f"the state's consumed={position} is inside a group of "
                f"{self.sampler.group_size}: load an earlier checkpoint, or call loader.seek"
            )
        # An epoch that has grown goes on from its last step, with what was dropped.
        return Mark(saved.epoch, position, saved.consumed == epoch_length)

    def _source_label(self) -> str:
        return short_label(source_id_of(self.dataset) if self.source_id is None else self.source_id)

    def _data_differences(self, saved: LoaderState) -> list[str]:
        length, source_id = self.length, self._source_label()
        if isinstance(self.dataset, ConcatSource):
            for part_length, name in self.dataset._leading():
                label = short_label(name) if self.source_id is None else source_id
                if (part_length, label) == (saved.dataset_length, saved.source_id):
                    length, source_id = part_length, label
        pairs = {
            "dataset length": (saved.dataset_length, length),
            "source_id": (saved.source_id, source_id),
            "seed": (saved.seed, self.seed),
        }
        return [
            f"its {what} is {then!r} and this loader's is {now!r}"
            for what, (then, now) in pairs.items()
            if then != now
        ]

    def _order_differences(self, saved: LoaderState) -> list[str]:
        length = self.sampler._length(saved.epoch)
        if saved.consumed > length:
            problem = f"it has consumed {saved.consumed} positions, and an epoch has only {length}"
        elif saved.order != self.sampler._past(saved.epoch, saved.consumed):
            problem = f"the order up to position {saved.consumed} of epoch {saved.epoch} differs"
        else:
            return []
        samplers = f"its sampler is {saved.sampler} and this loader's is {self.sampler!r}"
        return [f"{samplers}, and {problem}. {self.sampler._hint()}".rstrip(". ")]
