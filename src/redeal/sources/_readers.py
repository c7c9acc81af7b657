"""One way to read by index from every kind of dataset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from redeal.errors import SamplerError, brief, columns_of, count_rows, is_collection, is_table
from redeal.randomness import Ints
from redeal.sources._collate import collate, like, uncollate

_WAYS = ("read_batch", "__getitems__", "__getitem__")


class Reader:
    """Reads a dataset's examples, as a list or in columns. This one asks for them one by one."""

    batched = False  # many examples are read in one call
    columnar = False  # `columns` does not go through `examples`
    inert = False  # reading runs none of the user's code, so it draws no random number
    reads_blocks = False  # neighbours share a read, so one process should do a rank's reading

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.length = len(dataset)

    def examples(self, indices: Ints) -> Sequence[Any]:
        return [self.dataset[index] for index in indices.tolist()]

    def columns(self, indices: Ints) -> Any:
        return collate(self.examples(indices))


class _Batches(Reader):
    """A dataset with `read_batch`, `__getitems__` or both."""

    batched = True

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._ways = _ways(dataset)
        self.columnar = "read_batch" in self._ways
        # The library's own sources say how they read. A user's subclass may do anything.
        if type(dataset).__module__.startswith("redeal."):
            self.batched = getattr(dataset, "_batched", True)
            self.inert = getattr(dataset, "_inert", True)
            self.reads_blocks = getattr(dataset, "_reads_blocks", False)

    def examples(self, indices: Ints) -> Sequence[Any]:
        if "__getitems__" in self._ways:
            examples: Sequence[Any] = self.dataset.__getitems__(indices.tolist())
            return examples
        return uncollate(self.columns(indices), len(indices))

    def columns(self, indices: Ints) -> Any:
        return (
            self.dataset.read_batch(indices.copy()) if self.columnar else super().columns(indices)
        )


class _Array(Reader):
    batched = columnar = inert = True

    def examples(self, indices: Ints) -> Sequence[Any]:
        return uncollate(self.columns(indices), len(indices))

    def columns(self, indices: Ints) -> Any:
        return self.dataset[indices]


class _Rows(_Array):
    """A contiguous NumPy array. `take` is quicker on those, and would copy any other whole."""

    def columns(self, indices: Ints) -> Any:
        return np.asarray(self.dataset).take(indices, axis=0)


class _Range(_Array):
    def examples(self, indices: Ints) -> Sequence[Any]:
        return list(self.columns(indices).tolist())

    def columns(self, indices: Ints) -> Any:
        return indices * self.dataset.step + self.dataset.start


class _Columns(Reader):
    """A tuple or dict of datasets of one length."""

    def __init__(self, dataset: Any, columns: Mapping[Any, Any], name: str) -> None:
        self.dataset = dataset
        self.length = count_rows(name, columns)
        self._parts = [as_reader(part, f"{name}[{key!r}]") for key, part in columns.items()]
        self.inert = all(part.inert for part in self._parts)
        self.batched = self.columnar = all(part.batched or part.inert for part in self._parts)
        self.reads_blocks = self.inert and any(part.reads_blocks for part in self._parts)

    def examples(self, indices: Ints) -> Sequence[Any]:
        rows = zip(*(part.examples(indices) for part in self._parts), strict=True)
        return [like(self.dataset, row) for row in rows]

    def columns(self, indices: Ints) -> Any:
        return like(self.dataset, [part.columns(indices) for part in self._parts])


class _List(Reader):
    inert = True


def as_reader(dataset: Any, name: str = "dataset") -> Reader:
    """The reader for an array, a table, a tuple or dict of columns, a range or a dataset object."""
    if (columns := columns_of(dataset)) is not None:
        return _Columns(dataset, columns, name)
    if not is_collection(dataset):
        raise SamplerError(
            f"{name}={brief(dataset)} is not a collection with a length: pass arrays, or an object "
            "with `__len__` and `__getitem__`. Open files with redeal.open; for a stream, "
            "see redeal.streams"
        )
    if "read_batch" in _ways(dataset) or _reads_whole_batches(dataset):
        return _Batches(dataset)
    if hasattr(dataset, "tensors") and all(
        _is_torchs(dataset, n) for n in ("__getitem__", "__len__")
    ):
        return as_reader(tuple(dataset.tensors), name)  # a `TensorDataset`
    if isinstance(dataset, range):
        return _Range(dataset)
    if type(dataset) in (list, tuple):
        return _List(dataset)
    if type(dataset) in (np.ndarray, np.memmap) and dataset.flags["C"] and dataset.flags.aligned:
        return _Rows(dataset)
    if isinstance(dataset, np.ndarray) or _has(dataset, "__dlpack__", "ndim"):
        return _Array(dataset)
    if is_table(dataset):
        if not hasattr(type(dataset), "columns"):
            return as_reader(_column(dataset), name)
        keys = getattr(type(dataset), "column_names", None) and dataset.column_names
        columns = {key: _column(dataset[key]) for key in keys or dataset.columns}
        return _Columns(columns, columns, name)
    if not _has(dataset, "__getitem__"):
        raise SamplerError(
            f"{name}={brief(dataset)} cannot be read by index: "
            "give it `__getitem__`, `__getitems__` or `read_batch`"
        )
    return Reader(dataset)


def _has(dataset: Any, *names: str) -> bool:
    """Look on the class: a wrapper's `__getattr__` would hand out the methods of what it wraps."""
    return all(getattr(type(dataset), name, None) is not None for name in names)


def _ways(dataset: Any) -> set[str]:
    """The reading methods of the last class to define any: its parents' know nothing of it."""
    for cls in type(dataset).__mro__:
        if ways := {name for name in _WAYS if vars(cls).get(name) is not None}:
            return ways
    return set()


def _column(values: Any) -> Any:
    """A table's column as an array, or as a list where an array would change its values."""
    if hasattr(values, "hasnans"):  # pandas, whose own dtypes tell a missing value from NaN
        if values.hasnans and not isinstance(values.dtype, np.dtype):
            return values.to_numpy(dtype=object, na_value=None).tolist()
    elif hasattr(values, "to_pylist"):
        if values.null_count:
            return values.to_pylist()
    elif values.null_count():
        return values.to_list()
    array = np.asarray(values)
    return array.tolist() if array.dtype.hasobject else array


def _is_torchs(dataset: Any, name: str) -> bool:
    """Whether a method is that of one of torch's own datasets, and not a subclass's."""
    method = getattr(type(dataset), name, None)
    return getattr(method, "__module__", None) == "torch.utils.data.dataset"


def _reads_whole_batches(dataset: Any) -> bool:
    """Torch's `Subset` and `StackDataset` have `__getitems__` even when all it does is loop."""
    if "__getitems__" not in _ways(dataset):
        return False
    if not _is_torchs(dataset, "__getitems__"):
        return True
    inner = dataset.datasets if hasattr(dataset, "datasets") else (dataset.dataset,)
    return any(map(_reads_whole_batches, inner.values() if isinstance(inner, dict) else inner))
