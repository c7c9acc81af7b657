"""From a share's indices to its batch: read, transform, mask what failed, collate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from redeal.environment import globals_restored, seed_globals
from redeal.errors import SamplerError, brief
from redeal.loader._plan import Share
from redeal.randomness import derive_key
from redeal.sources._collate import collate, column_lengths
from redeal.sources._readers import Reader

# Quoted, since naming it would import numpy.random along with redeal.
Transform = Callable[[Any, "np.random.Generator"], Any]
Collate = Callable[[Any], Any]


class Loaded(NamedTuple):
    """A share's data, and a message for each slot whose example could not be used.

    Such a slot holds a copy of the share's first good example.
    """

    data: Any
    failed: dict[int, str]


@dataclass(frozen=True)
class Job:
    """All that a worker needs. It holds no position, so a worker's old copy is as good as new."""

    reader: Reader
    seed: int
    mask: bool
    transform: Transform | None
    collate_fn: Collate | None
    default_collate: Collate = collate
    convert_columns: Collate | None = None
    seeds_globals: bool = False

    @cached_property
    def in_columns(self) -> bool:
        """Whether a batch goes from the dataset to the caller with no example taken out of it."""
        untouched = self.transform is None and self.collate_fn is None
        return untouched and self.reader.columnar and self.reader.batched

    def load(self, share: Share, fetched: Loaded | None = None) -> Loaded:
        """The share's batch. `fetched` is what `fetch` gave, if that was done elsewhere."""
        if not self.seeds_globals or (self.in_columns and self.reader.inert):
            return self._load(share, fetched)
        with globals_restored():
            return self._load(share, fetched)

    def _load(self, share: Share, fetched: Loaded | None) -> Loaded:
        if fetched is None and (self.reader.batched or self.reader.inert):
            fetched = self.fetch(share)
        if fetched is not None and self.in_columns:
            convert = self.convert_columns
            return Loaded(convert(fetched.data), fetched.failed) if convert else fetched
        if fetched is None or self.transform:
            fetched = self._each(share, fetched)
        self._seed("collate", share)
        return Loaded((self.collate_fn or self.default_collate)(fetched.data), fetched.failed)

    def fetch(self, share: Share) -> Loaded:
        """Read the share in one call."""
        read = self.reader.columns if self.in_columns else self.reader.examples
        if not self.reader.inert:
            self._seed("read", share)
        try:
            data = read(share.indices)
        except Exception as error:
            whole = error
        else:
            if not self.reader.inert:
                self._check_count(data, len(share.indices))
            return Loaded(data, {})
        # Only reading them one by one can tell which example it was.
        failed: dict[int, str] = {}
        for slot in range(len(share.indices)):
            try:
                read(share.indices[slot : slot + 1])
            except Exception as error:
                self._fail(share, slot, error, failed)
        if not failed and not self.mask:
            raise _named(whole, f"while loading indices {brief(share.indices.tolist(), 400)}")
        indices = share.indices.copy()
        indices[list(failed)] = indices[first_good(failed)]
        return Loaded(read(indices), failed)

    def _check_count(self, data: Any, count: int) -> None:
        if self.in_columns:
            lengths = column_lengths(data) or [count]
        else:  # torch lets `__getitems__` hand anything to a `collate_fn` that expects it
            lengths = [count if self.collate_fn and not self.transform else len(data)]
        if count not in lengths:
            raise SamplerError(
                f"the dataset returned {lengths[0]} examples for {count} indices: "
                "it must return one for each"
            )

    def _each(self, share: Share, fetched: Loaded | None) -> Loaded:
        """Go through the examples one by one, each with the generators of its position."""
        count = len(share.indices)
        examples = [None] * count if fetched is None else list(fetched.data)
        failed = {} if fetched is None else dict(fetched.failed)
        for slot in range(count):
            if slot in failed:
                continue
            self._seed("example", share, slot)
            try:
                if fetched is None:
                    examples[slot] = self.reader.examples(share.indices[slot : slot + 1])[0]
                if self.transform:
                    rng = np.random.default_rng(self._key("transform", share, slot))
                    examples[slot] = self.transform(examples[slot], rng)
            except Exception as error:
                self._fail(share, slot, error, failed)
        good = first_good(failed)
        for slot in failed:
            examples[slot] = examples[good]
        return Loaded(examples, failed)

    def _fail(self, share: Share, slot: int, error: Exception, failed: dict[int, str]) -> None:
        """Note a bad example, or raise if it may not be masked or nothing is left to mask it."""
        where = f"index {share.indices[slot]}"
        if not self.mask:
            raise _named(error, f"while loading {where}")
        failed[slot] = f"{where} was masked after {type(error).__name__}: {error}"
        if len(failed) == len(share.indices):
            raise _named(error, f"while loading {where}; no example of this share can stand in")

    def _key(self, purpose: str, share: Share, slot: int) -> int:
        return derive_key(self.seed, purpose, share.end.epoch, share.start + slot)

    def _seed(self, purpose: str, share: Share, slot: int = 0) -> None:
        if self.seeds_globals:
            seed_globals(self._key(purpose, share, slot))


def first_good(failed: dict[int, str]) -> int:
    """The slot whose example stands in for the failed ones."""
    return next(slot for slot in range(len(failed) + 1) if slot not in failed)


def _named(error: Exception, where: str) -> Exception:
    """The same error, saying where it arose: in its text if its type allows, else in a note."""
    if where in str(error):
        return error
    args = error.args
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror} ({where})"
    elif isinstance(error, UnicodeDecodeError | UnicodeEncodeError):
        error.reason = f"{error.reason} ({where})"
    elif len(args) == 1 and isinstance(args[0], str):
        error.args = (f"{args[0]} ({where})",)
    else:
        error.args = (*args, where)
    if where not in str(error):
        error.args = args
        vars(error).setdefault("__notes__", []).append(where)
    return error
