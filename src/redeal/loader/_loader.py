"""The loader for ranks that step together."""

from __future__ import annotations

import copy
import warnings
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from redeal.environment import resolve_rank
from redeal.errors import SamplerError, brief, check_choice, check_flag, check_int, check_rank
from redeal.layout import SampleTail, check_tail
from redeal.loader._job import Collate, Job, Loaded, Transform, first_good
from redeal.loader._order import choose_order
from redeal.loader._plan import Share, plan
from redeal.loader._prefetch import prefetched
from redeal.loader._state import Run
from redeal.loader._step import Step
from redeal.progress._cursor import Cursor
from redeal.sources._readers import as_reader

Feed = Generator[tuple[Share, Loaded], None, None]


class Loader:
    """This rank's share of each global batch, from a position that any layout can resume.

    A loader is read like a file: a new pass goes on after the last batch handed over, and ends
    with its epoch. Joining the shares in rank order gives the same batches on every world size.

    Args:
        dataset: An array, a tuple or dict of arrays, a table, a `range`, or an object with
            `__len__` and one of `read_batch`, `__getitems__` and `__getitem__`.
        global_batch_size: The examples in a step, over all ranks. It need not divide evenly.
        sampler: The order: a `Sampler`, a torch-style sampler or a list of indices.
        shuffle: With no sampler, whether to shuffle. It does unless this is False.
        seed: For the shuffle and the per-example generators. By default the sampler's, else 0.
        tail: What to do with an epoch's short last step: `"uneven"` keeps it short, `"pad"` fills
            it up with invalid examples and `"drop"` skips it.
        rank: This process's data rank. Left out, it comes at first use from `torch.distributed`,
            else `RANK`, else 0. Tensor- and pipeline-parallel peers pass the same.
        world_size: The number of data ranks, found in the same way.
        transform: Called as `transform(example, rng)`, with a `numpy.random.Generator` keyed by
            seed, epoch and position.
        collate_fn: Makes a batch from a list of examples. The default stacks numbers and arrays
            through tuples and dicts, and leaves the rest in lists.
        num_workers: Threads that load batches ahead.
        prefetch: How many batches each worker may be ahead.
        source_id: A name for the data, which a state must match. By default the dataset's own.
        auto_commit: Whether handing a batch over commits it. If not, only `commit` does.
        restart: Start every pass at the top of epoch 0, for evaluation.
        on_error: With `"mask"`, an example that fails to load gives a warning, and a filler of
            weight 0 takes its place.

    Examples:
        >>> first = Loader(range(10), global_batch_size=4, shuffle=False)
        >>> next(iter(first))
        array([0, 1, 2, 3])
        >>> second = Loader(range(10), global_batch_size=4, shuffle=False, rank=1, world_size=2)
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [array([6, 7]), array([9])]
    """

    def __init__(
        self,
        dataset: Any,
        *,
        global_batch_size: int,
        sampler: Any = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        tail: SampleTail | str = "uneven",
        rank: int | None = None,
        world_size: int | None = None,
        transform: Transform | None = None,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        prefetch: int = 2,
        source_id: str | None = None,
        auto_commit: bool = True,
        restart: bool = False,
        on_error: Literal["raise", "mask"] = "raise",
    ) -> None:
        reader = as_reader(dataset)
        if not reader.length:
            raise SamplerError(f"dataset={brief(dataset)} is empty: pass at least one example")
        for name, function in (("transform", transform), ("collate_fn", collate_fn)):
            if function is not None and not callable(function):
                raise SamplerError(f"{name}={brief(function)} cannot be called: pass a function")
        if source_id is not None and not isinstance(source_id, str):
            raise SamplerError(f"source_id={brief(source_id)} is not text: pass a str")
        order, seed = choose_order(dataset, reader.length, sampler, shuffle, seed)
        self._batch = check_int("global_batch_size", global_batch_size, 1)
        if self._batch % order.group_size:
            raise SamplerError(
                f"global_batch_size={self._batch} would split the sampler's groups: "
                f"it must be a multiple of group_size={order.group_size}"
            )
        self._given_sampler = order if sampler is None else sampler
        self._run = Run(dataset, reader.length, source_id, seed, order)
        auto_commit = check_flag("auto_commit", auto_commit)
        self._restart = check_flag("restart", restart)
        self._tail = check_tail(tail)
        self._cursor = Cursor(order, self._batch, self._tail, auto_commit, self._restart)
        mask = check_choice("on_error", on_error, ("raise", "mask")) == "mask"
        self._job = Job(reader, seed, mask, transform, collate_fn)
        self._num_workers = check_int("num_workers", num_workers)
        self._prefetch = check_int("prefetch", prefetch)
        self._last_step: Step | None = None
        self._live_feed: weakref.ref[Feed] | None = None
        self._given_ranks = rank, world_size
        self._settled_ranks: tuple[int, int] | None = None
        self._passes = 0
        if world_size is not None:
            self._fit(*check_rank(0 if rank is None else rank, world_size))

    @property
    def dataset(self) -> Any:
        """The dataset, as it was given."""
        return self._run.dataset

    @property
    def sampler(self) -> Any:
        """The sampler that was given, or else the one that `shuffle` and `seed` stand for."""
        return self._given_sampler

    @property
    def global_batch_size(self) -> int:
        """The examples in a whole step, over all ranks."""
        return self._batch

    @property
    def rank(self) -> int:
        """This process's data rank."""
        return self._ranks[0]

    @property
    def world_size(self) -> int:
        """The number of data ranks."""
        return self._ranks[1]

    @property
    def epoch(self) -> int:
        """The epoch of the next step. After an epoch's last batch, that is the next epoch."""
        return self._cursor.next.epoch

    @property
    def steps_left(self) -> int:
        """The steps that are left in this epoch."""
        return self._cursor.steps_left

    @property
    def last_step(self) -> Step | None:
        """The `Step` behind the batch just handed over."""
        return self._last_step

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        return self._cursor.layout(self.epoch).count()

    def __iter__(self) -> Iterator[Any]:
        """The batches from the cursor to the end of its epoch. It has no effect until advanced."""
        with closing(self.steps()) as steps:
            for step in steps:
                yield step.data

    def steps(self) -> Generator[Step, None, None]:
        """The same pass as iteration gives, as `Step` objects."""
        cursor = self._cursor
        if not cursor.begin_pass():
            return
        epoch = self.epoch
        self._passes = mine = self._passes + 1
        # If the cursor is moved under a pass, what was read ahead is dropped and the pass follows.
        while self.epoch == epoch:
            with closing(self._open_feed()) as feed:
                for share, loaded in feed:
                    if share.end.finished:
                        feed.close()  # a caller that counts steps never asks for one more
                    self._last_step = step = self._step(share, loaded)
                    cursor.advance(share.end)
                    try:
                        yield step
                    except GeneratorExit:
                        if self._restart and self._passes == mine:
                            cursor.seek(0, 0)  # where the next pass will start
                        raise
                    if self._restart and self._passes != mine:  # each such pass is its own
                        self._passes = mine = self._passes + 1
                        cursor.advance(share.end)
                    if cursor.head is not share.end:
                        break
                    if share.end.finished:
                        return

    def peek(self) -> Step:
        """The next `Step`, loaded in this thread. Nothing moves."""
        share = next(self._shares())
        return self._step(share, self._job.load(share))

    def commit(self, steps: int = 1) -> None:
        """With `auto_commit=False`, move the saved position past the oldest uncommitted steps."""
        self._cursor.commit(steps)

    def rewind(self) -> None:
        """Go back to the saved position, so that the uncommitted steps come again."""
        self._cursor.rewind()

    def seek(self, epoch: int, position: int = 0) -> None:
        """Go to any position of any epoch, in constant time. The saved position goes too."""
        self._cursor.seek(epoch, position)

    def set_epoch(self, epoch: int) -> None:
        """Go forward to an epoch. It is never needed, and does nothing with `restart=True`.

        The current epoch keeps its position, a later one starts at the top, and the one that a
        just-loaded state had finished gives one empty pass. Any other is an error: see `seek`.
        """
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The committed position: a fresh flat dict of ints and strs, equal on all ranks."""
        return self._run.save(self._cursor.committed)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state that any rank saved, on any world size and with any batch size.

        Raises:
            StateError: The state is damaged, too new or from another run. Nothing has changed.
        """
        self._cursor.restore(self._run.load(state_dict))

    def __repr__(self) -> str:
        at = self._cursor.next
        return (
            f"{type(self).__name__}({self._run.sampler!r}, global_batch_size={self._batch}, "
            f"epoch={at.epoch}, position={at.position})"
        )

    def __copy__(self) -> Loader:
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__(), _cursor=copy.copy(self._cursor))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_step": None, "_live_feed": None}

    @property
    def _ranks(self) -> tuple[int, int]:
        ranks = self._settled_ranks or self._fit(*resolve_rank(*self._given_ranks))
        # A world of one is not settled: a launcher may come after a first look at the data.
        if ranks[1] > 1:
            self._settled_ranks = ranks
        return ranks

    def _fit(self, rank: int, world_size: int) -> tuple[int, int]:
        group = self._run.sampler.group_size
        if self._batch < world_size * group:
            each = "an example" if group == 1 else f"a group of {group}"
            raise SamplerError(
                f"global_batch_size={self._batch} is too small for world_size={world_size}: "
                f"every rank needs {each}, so it must be at least {world_size * group}"
            )
        return rank, world_size

    def _shares(self) -> Iterator[Share]:
        at = self._cursor.next
        steps = self._cursor.layout(at.epoch)
        return plan(self._run.sampler, steps, at, *self._ranks, self._run.length)

    def _open_feed(self) -> Feed:
        """Only one feed runs at a time, so a pass that was left behind holds no worker."""
        if self._live_feed and (earlier := self._live_feed()):
            earlier.close()
        feed = self._feed(self._shares())
        self._live_feed = weakref.ref(feed)
        return feed

    def _feed(self, shares: Iterator[Share]) -> Feed:
        threads = self._num_workers
        return prefetched(self._job.load, shares, threads, threads * self._prefetch)

    def _step(self, share: Share, loaded: Loaded) -> Step:
        indices = share.indices
        valid, weights = _flags(len(indices), share.real, share.weight)
        valid, weights = valid.copy(), weights.copy()
        # Other ranks cannot know what is masked here, so the rest weigh what they would have.
        for slot, message in loaded.failed.items():
            warnings.warn(message, stacklevel=4)
            indices[slot] = indices[first_good(loaded.failed)]
            valid[slot] = weights[slot] = 0
        weights = self._weights(weights)
        return Step(loaded.data, indices, valid, share.end.epoch, share.position, weights)

    def _weights(self, weights: NDArray[np.floating[Any]]) -> Any:
        return weights


def commit_all(loader: Any) -> None:
    """Commit every step that was handed over. A user's stand-in for a loader may have no cursor."""
    if (cursor := getattr(loader, "_cursor", None)) and cursor.uncommitted:
        loader.commit(cursor.uncommitted)


@lru_cache(maxsize=4)
def _flags(count: int, real: int, weight: float) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    """A share's `valid` and `weights`, which are the same in all but an epoch's last step."""
    valid = np.arange(count) < real
    return valid, valid * weight
