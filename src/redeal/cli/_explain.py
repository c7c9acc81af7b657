"""What a loader does at a step or with an example, worked out without running it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from redeal.cli._output import Output, progress
from redeal.errors import check_int
from redeal.loader._loader import Loader
from redeal.loader._plan import plan as plan_shares
from redeal.progress._cursor import Mark

_MOST_FOUND, _LARGEST_BATCH = 100, 2**24
_LARGEST_SHOWN = 200


def _later(loader: Loader, steps: int) -> Mark:
    """Where the step starts that is so many after the loader's next."""
    at = loader._cursor.next
    while steps >= (left := loader._cursor.layout(at.epoch).count(at.position)):
        at, steps = Mark(at.epoch + 1, 0), steps - left
        if loader._run.sampler._bound is not None:  # then every epoch has the same length
            epochs, steps = divmod(steps, loader._cursor.layout(at.epoch).count())
            at = Mark(check_int("that step's epoch", at.epoch + epochs), 0)
    return Mark(at.epoch, at.position + steps * loader.global_batch_size)


def explain_step(
    output: Output, loader: Loader, step: int, world_size: int, show: bool
) -> dict[str, Any]:
    check_int("--batch", loader.global_batch_size, 1, _LARGEST_BATCH)
    at, run = _later(loader, step), loader._run
    layout, ranks = loader._cursor.layout(at.epoch), []
    for rank in range(world_size):
        share = next(plan_shares(run.sampler, layout, at, rank, world_size, run.length))
        real, fillers = share.indices[: share.real], share.indices[share.real :]
        ranks.append({"rank": rank, "indices": real.tolist(), "fillers": fillers.tolist()})
        if show:
            ranks[-1]["examples"] = _examples(loader, real.tolist())
    output.line(f"Step {step:,} starts at position {at.position:,} of epoch {at.epoch}.")
    if show:
        rows = [
            [share["rank"], index, example]
            for share in ranks
            for index, example in zip(share["indices"], share["examples"], strict=True)
        ]
        output.table(["Rank", "Index", "Example"], rows)
    else:
        cells = [
            [
                share["rank"],
                " ".join([*map(str, share["indices"]), *(f"({n})" for n in share["fillers"])]),
            ]
            for share in ranks
        ]
        output.table(["Rank", "Indices (fillers)"], cells)
    return {"step": step, "epoch": at.epoch, "position": at.position, "ranks": ranks}


def explain_index(
    output: Output, loader: Loader, index: int, world_size: int, show: bool
) -> dict[str, Any]:
    check_int("--find", index, 0, loader._run.length - 1)
    at = loader._cursor.next
    layout, found = loader._cursor.layout(at.epoch), []
    with progress("Searching the epoch", None):
        positions = list(islice(loader._run.sampler._find(index, at.epoch), _MOST_FOUND))
    for position in positions:
        step, rank = (position - at.position) // layout.batch, None
        where = f"Index {index} is at position {position:,} of epoch {at.epoch}"
        if 0 <= step < layout.count(at.position):
            rank = layout.rank_of(position, at.position + step * layout.batch, world_size)
            output.line(f"{where}: step {step:,}, rank {rank}.")
        else:
            output.line(f"{where}: {'before the state' if step < 0 else 'in the dropped tail'}.")
        found.append({"position": position, "step": None if rank is None else step, "rank": rank})
    if not found:
        output.line(f"Index {index} does not come in epoch {at.epoch}.")
    if len(found) == _MOST_FOUND:
        output.line(f"Those are its first {_MOST_FOUND} positions.")
    report = {"index": index, "epoch": at.epoch, "found": found}
    if show:
        (report["example"],) = _examples(loader, [index])
        output.line(str(report["example"]))
    return report


def _examples(loader: Loader, indices: list[int]) -> list[Any]:
    """The examples as they are stored, before any transform."""
    read = loader._job.reader.examples(np.array(indices, dtype=np.int64)) if indices else []
    return [_summary(example) for example in read]


def _summary(value: Any) -> Any:
    """A value in JSON's types. Text is kept whole; binary data and large arrays are described."""
    if isinstance(value, Mapping):
        return {str(key): _summary(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_summary(item) for item in value]
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        if len(value.shape) > 1 and math.prod(value.shape) > _LARGEST_SHOWN:
            return f"<{value.dtype} array of shape {tuple(value.shape)}>"
        return _summary(value.tolist())
    if isinstance(value, bytes):
        readable = len(value) <= _LARGEST_SHOWN and value.isascii()
        return value.decode() if readable else f"<{len(value):,} bytes>"
    plain = isinstance(value, str | int | None) or (
        isinstance(value, float) and math.isfinite(value)
    )
    return value if plain else str(value)
