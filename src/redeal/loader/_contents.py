"""A digest of each example in a batch, the same whichever share the example came in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from redeal.errors import is_collection
from redeal.loader._step import Step
from redeal.randomness import digest


def contents(step: Step, axes: dict[str, bool]) -> list[str]:
    """The digests of a step's valid examples.

    `axes` notes which parts of a batch run over its examples. Each is decided where it is first
    seen, so start with a whole global batch: in a share of two, a pair of columns looks like a
    pair of examples.
    """
    count = len(step.indices)
    slots = np.flatnonzero(step.valid).tolist()
    return [digest(plain(_example(step.data, slot, count, axes, ""))) for slot in slots]


def _example(batch: Any, slot: int, count: int, axes: dict[str, bool], path: str) -> Any:
    if isinstance(batch, Mapping):
        return {key: _example(batch[key], slot, count, axes, f"{path}/{key}") for key in batch}
    is_sequence = isinstance(batch, tuple | list)
    if not is_sequence and not hasattr(batch, "ndim"):
        fields = getattr(batch, "__dict__", None)
        return _example(fields, slot, count, axes, path) if fields else None
    path = f"{path}:{type(batch).__name__}"
    if path not in axes:
        holds_columns = is_sequence and all(_fits(part, count) for part in batch)
        axes[path] = _fits(batch, count) and not holds_columns
    if axes[path] and _fits(batch, count):
        return batch[slot]
    if is_sequence:
        return [_example(part, slot, count, axes, f"{path}/{at}") for at, part in enumerate(batch)]
    return None


def _fits(part: Any, count: int) -> bool:
    return is_collection(part) and not isinstance(part, Mapping) and len(part) == count


def plain(value: Any) -> Any:
    """A value in the types that `digest` takes, without what collation adds or changes."""
    if isinstance(value, str | bytes | int | float) or value is None:
        return int(value) if isinstance(value, float) and value.is_integer() else value
    if isinstance(value, Mapping):
        fields = [(str(key), plain(value[key])) for key in sorted(value, key=str)]
        return [field for field in fields if field[1] is not None]
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        return array if array.ndim and array.dtype.kind in "biufc" else plain(array.tolist())
    return plain(vars(value)) if hasattr(value, "__dict__") else repr(value)
