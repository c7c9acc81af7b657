"""Where ranks that step together stand in a run: what is handed over, and what is committed."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from redeal.errors import SamplerError, check_int
from redeal.layout import SampleTail, Steps
from redeal.samplers._base import Sampler


class Mark(NamedTuple):
    """A place between two steps. After an epoch's last step it still names that epoch."""

    epoch: int
    position: int
    finished: bool = False


class Cursor:
    """Reads like a file. Each mark changes in one assignment, so a signal handler may read it."""

    def __init__(
        self, sampler: Sampler, batch: int, tail: SampleTail, auto_commit: bool, restart: bool
    ) -> None:
        self._sampler, self._batch, self._tail = sampler, batch, tail
        self._auto_commit, self._restart = auto_commit, restart
        self._uncommitted: deque[Mark] = deque()
        self.head = self.committed = Mark(0, 0)
        self._loaded_finished: int | None = None  # the epoch that a just-loaded state had finished
        self._empty_pass = False
        self.layout(0)

    def __copy__(self) -> Cursor:
        twin = object.__new__(Cursor)
        vars(twin).update(vars(self), _uncommitted=self._uncommitted.copy())
        return twin

    def layout(self, epoch: int) -> Steps:
        """How an epoch falls into steps. There is always at least one."""
        length = self._sampler._length(epoch)
        steps = Steps(length, self._batch, self._tail, self._sampler.group_size)
        if not length:
            raise SamplerError(
                f"sampler={self._sampler!r} has no positions in epoch {epoch}: "
                "pass one that yields at least one index"
            )
        if not steps.count():
            raise SamplerError(
                f'tail="drop" leaves no step: global_batch_size={self._batch} is more than the '
                f'{length} positions of an epoch. Use a smaller batch, or tail="uneven"'
            )
        return steps

    @property
    def next(self) -> Mark:
        """Where the next step starts."""
        if not self.head.finished:
            return self.head
        return Mark(0 if self._restart else self.head.epoch + 1, 0)

    @property
    def steps_left(self) -> int:
        return 0 if self._empty_pass else self.layout(self.next.epoch).count(self.next.position)

    @property
    def uncommitted(self) -> int:
        return len(self._uncommitted)

    def commit_by_hand(self) -> None:
        """Turn `auto_commit` off, for a trainer that knows when a step has been applied."""
        self._auto_commit = False

    def begin_pass(self) -> bool:
        """Whether the pass that starts now has any step."""
        if self._restart:
            self._move(Mark(0, 0))
        if self._empty_pass:
            self._empty_pass, self._loaded_finished = False, None
            return False
        return True

    def advance(self, mark: Mark) -> None:
        """Note that the step which ends at `mark` has been handed over."""
        self.head, self._loaded_finished = mark, None
        if self._auto_commit:
            self.committed = mark
        else:
            self._uncommitted.append(mark)

    def commit(self, steps: int) -> None:
        steps = check_int("steps", steps)
        if steps > len(self._uncommitted):
            why = (
                "auto_commit=True commits each by itself" if self._auto_commit else "take it first"
            )
            raise SamplerError(
                f"steps={steps} is more than the {len(self._uncommitted)} handed over and not yet "
                f"committed: a step is committed once, and {why}"
            )
        if steps:
            self.committed = [self._uncommitted.popleft() for _ in range(steps)][-1]

    def rewind(self) -> None:
        if self.head != self.committed:
            self._move(self.committed)

    def set_epoch(self, epoch: int) -> None:
        epoch, current = check_int("epoch", epoch), self.next.epoch
        if self._restart:
            return
        if epoch < current and epoch != self._loaded_finished:
            raise SamplerError(
                f"set_epoch({epoch}) would go back from epoch {current} and discard the position: "
                f"loop over range(loader.epoch, ...), or call loader.seek({epoch}) to go back on "
                "purpose"
            )
        self._empty_pass = epoch < current
        if epoch > current:
            self.head, self._loaded_finished = Mark(epoch, 0), None
            if not self._uncommitted:
                self.committed = self.head

    def seek(self, epoch: int, position: int) -> None:
        steps = self.layout(check_int("epoch", epoch))
        position = check_int("position", position, 0, steps.length)
        if position % steps.group and position != steps.length:
            raise SamplerError(
                f"position={position} is inside a group: it must be a multiple of the sampler's "
                f"group_size={steps.group}"
            )
        self._move(Mark(int(epoch), position, not steps.count(position)))

    def restore(self, mark: Mark) -> None:
        """Go to a saved mark, which the batch and tail of today may leave with no step."""
        finished = mark.finished or not self.layout(mark.epoch).count(mark.position)
        self._move(mark._replace(finished=finished))
        self._loaded_finished = mark.epoch if finished else None

    def _move(self, mark: Mark) -> None:
        self.head = self.committed = mark
        self._uncommitted.clear()
        self._empty_pass, self._loaded_finished = False, None
