"""Torch's `DataLoader` used as a plain pool: a share goes in, its batch comes out, in order."""

from __future__ import annotations

import pickle
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from redeal.loader._job import Job, Loaded
from redeal.loader._loader import Feed
from redeal.loader._plan import Share
from redeal.loader._prefetch import prefetched

_Request = tuple[Share, Loaded | None]


class Workers:
    """The processes of one loader. They start with a pass, and end with it unless persistent."""

    def __init__(self, job: Job, count: int, prefetch: int, options: dict[str, Any]) -> None:
        self._job, self._prefetch, self._options = job, prefetch, options
        self._processes, self._threads = count, 0
        self._loader: DataLoader[Any] | None = None
        self._build()  # so that torch checks its keywords now
        if job.reader.reads_blocks and count:
            # Each process would read every block again, so the rank reads and they only decode.
            self._threads = 1
            if job.in_columns:
                self._processes, self._threads = 0, count
                self._options = {"pin_memory": options.get("pin_memory", False)}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loader": None}

    def feed(self, shares: Iterator[Share], key: int) -> Feed:
        """Each share with its batch. `key` seeds the workers as they start."""
        loader = self._build() if self._loader is None else self._loader
        self._loader = None
        if not self._options.get("generator"):
            loader.generator = torch.Generator().manual_seed(key >> 1)  # not the global one
        ahead = self._threads * self._prefetch
        fetch = self._job.fetch if self._threads else lambda share: None
        requests: Generator[_Request, None, None] = prefetched(fetch, shares, self._threads, ahead)
        sender: _Sender = loader.sampler  # type: ignore[assignment]
        sender.start(requests)
        with closing(requests):
            batches, keep = iter(loader), False
            try:
                for result in batches:
                    keep = loader.persistent_workers
                    if isinstance(result, _Failure):
                        raise result.rebuild()
                    yield sender.sent.popleft(), result
                    keep = False  # an error from torch itself means that a worker is lost
                keep = loader.persistent_workers
            finally:
                if keep:
                    self._loader = loader
                elif loader.num_workers:
                    _stop(batches)
        if sender.error:
            raise sender.error

    def _build(self) -> DataLoader[Any]:
        options = dict(self._options)
        options["worker_init_fn"] = partial(_start_worker, options.get("worker_init_fn"))
        return DataLoader(
            _Work(self._job),
            batch_size=None,
            sampler=_Sender(),
            collate_fn=_unchanged,
            num_workers=self._processes,
            prefetch_factor=max(self._prefetch, 1) if self._processes else None,
            **options,
        )


class _Sender:
    """Torch's sampler. It is read ahead, so an error in it waits until its step is due."""

    def start(self, requests: Iterator[_Request]) -> None:
        self._requests = requests
        self.sent: deque[Share] = deque()
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[_Request]:
        try:
            for request in self._requests:
                self.sent.append(request[0])
                yield request
        except Exception as error:
            self.error = error


class _Work(Dataset[Any]):
    def __init__(self, job: Job) -> None:
        self.job = job

    def __getitem__(self, request: _Request) -> Loaded | _Packed | _Failure:
        if get_worker_info() is None:
            return self.job.load(*request)
        try:
            return _Packed(self.job.load(*request))
        except Exception as error:
            return _Failure(error)


class _Packed:
    """A batch that arrives as itself. If torch's queue failed to pickle it, the pass would hang."""

    def __init__(self, loaded: Loaded) -> None:
        self._data = bytes(ForkingPickler.dumps(loaded))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


class _Failure:
    """An error on its way out of a worker.

    Torch would call its type with one string, and give a RuntimeError if that fails.
    """

    def __init__(self, error: Exception) -> None:
        self._trace = "".join(traceback.format_exception(error))
        self._type = next(filter(_travels, type(error).__mro__))
        self._args = error.args if _travels(error.args) else (str(error),)
        self._fields = {name: value for name, value in vars(error).items() if _travels(value)}
        if isinstance(error, OSError) and error.strerror:
            self._args = (error.errno, error.strerror, error.filename)

    def rebuild(self) -> BaseException:
        # The built-in base knows what to do with the args; the user's own `__init__` may not.
        base: Any = next(cls for cls in self._type.__mro__ if cls.__module__ == "builtins")
        error: BaseException = base.__new__(self._type, *self._args)
        base.__init__(error, *self._args)
        vars(error).update(self._fields)
        error.__cause__ = RuntimeError(f"in a worker process:\n{self._trace}")
        return error


def _travels(value: Any) -> bool:
    """Whether a value can cross to the training process. One that cannot would hang the queue."""
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _unchanged(result: Any) -> Any:
    return result


def _start_worker(users_init: Callable[[int], None] | None, worker_id: int) -> None:
    """Let `get_worker_info().dataset` be the user's dataset, as code written for torch expects."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.job.reader.dataset)
    if users_init:
        users_init(worker_id)


def _stop(batches: Any) -> None:
    """End the workers now. Torch has no public way, and a traceback can keep its iterator alive.

    These private names are tested with torch 2.13.
    """
    batches._shutdown_workers()
    for queue in batches._index_queues:
        if queue._thread:
            queue._thread.join(timeout=1)
