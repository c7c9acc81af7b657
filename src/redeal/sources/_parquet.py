"""Parquet files, a row group at a time.

A shuffled batch takes a row or two from each of a hundred row groups, and a call into Arrow for
each would cost more than decoding them. So a row group is laid out for picking when it is read.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from redeal.errors import SamplerError, brief, needs_extra
from redeal.randomness import Ints
from redeal.sources._blocks import Block, BlockSource
from redeal.sources._cache import Cache
from redeal.sources._collate import collate
from redeal.sources._index import Scan
from redeal.sources._schemas import common_types, plain_schema
from redeal.sources._storage import File, Storage, Stream, changed, damaged

with needs_extra("files"):
    import pyarrow as pa
    import pyarrow.parquet as pq

_KIND = "a Parquet file"
_FOOTER_BYTES = 128 * 2**20
_FOOTER_GROWTH = 8  # parsed bytes for each stored byte, roughly
_PYTHON_TYPES = (np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.bool_))


class _Group(NamedTuple):
    """A decoded row group."""

    numbers: bytes  # a record a row: each column of numbers, then whether each is null
    flat: list[list[Any]]  # columns of text or bytes, as Python values
    other: list[Any]  # the rest, left in Arrow, as Python's lists and dicts are much larger


class ParquetSource(BlockSource):
    """An example is a dict of columns. A block's mark is its number among its file's row groups."""

    _format = "parquet"
    _has_index = True

    def __init__(
        self, files: Sequence[File], storage: Storage, columns: Any = None, **shared: Any
    ) -> None:
        self._wanted = None if columns is None else _column_names(columns)
        self._footers = Cache(_FOOTER_BYTES)
        super().__init__(files, storage, **shared)

    def _scan(self, file: File) -> Scan:
        footer, _ = self._footer(file)
        blocks = []
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            if group.num_rows:
                spans = [_span(group.column(at)) for at in range(group.num_columns)]
                start, stop = min(spans, default=(0, 0))[0], max(spans, default=(0, 0))[1]
                if not 0 <= start <= stop <= file.size:
                    raise damaged(file, _KIND, f"row group {number} lies outside it")
                blocks.append((group.num_rows, start, stop, number))
        with _naming(file):
            schema = plain_schema(footer.schema.to_arrow_schema())
        return Scan.of(blocks, schema.serialize().to_pybytes() if blocks else b"")

    def _adopt(self, details: list[bytes]) -> None:
        distinct: dict[bytes, File] = {}
        for detail, file in zip(details, self._files, strict=True):
            distinct.setdefault(detail, file)
        schemas = {f: pa.ipc.read_schema(pa.py_buffer(raw)) for raw, f in distinct.items() if raw}
        types = common_types(schemas, self._wanted)
        self._names = list(types)
        self._narrowed = any(len(schema) > len(types) for schema in schemas.values())
        self._numbers = {name: kind for name, kind in types.items() if _is_number(kind)}
        self._flat = [name for name, kind in types.items() if kind in (pa.string(), pa.binary())]
        self._other = [n for n in types if n not in self._numbers and n not in self._flat]
        fields = [
            (str(at), kind.to_pandas_dtype()) for at, kind in enumerate(self._numbers.values())
        ]
        self._record = np.dtype([*fields, ("null", np.bool_, (len(fields),))])

    def _footer(self, file: File) -> tuple[Any, int]:
        """Read just the footer: pyarrow would take 64 KiB, which is all of a small file."""
        tail = self._storage.read(file, max(file.size - 8, 0))
        length = int.from_bytes(tail[:4], "little") + 8
        if tail[4:] != b"PAR1" or length > file.size:
            raise damaged(file, _KIND, "it does not end in a footer that can be read")
        data = self._storage.read(file, file.size - length)
        with _naming(file):
            return pq.read_metadata(pa.BufferReader(b"PAR1" + data)), _FOOTER_GROWTH * length

    def _decode(self, block: Block) -> tuple[Any, int]:
        file = self._files[block.file]
        footer = self._footers.get(block.file, lambda _: self._footer(file))
        held = range(0) if self._narrowed else range(block.start, block.stop)
        stream = Stream(self._storage, file, held)
        with _naming(file, stream):
            # Arrow's own threads do not survive a fork, and may call `stream` as Python exits.
            reader = pq.ParquetFile(stream, metadata=footer, pre_buffer=False)
            table = reader.read_row_group(block.mark, self._names, use_threads=False)
            if len(table) != block.size:
                raise changed(file, f"a row group had {block.size} rows and has {len(table)}")
            return self._arrange(table)

    def _arrange(self, table: Any) -> tuple[_Group, int]:
        records = np.zeros(len(table), self._record)
        for at, (name, kind) in enumerate(self._numbers.items()):
            column, present = table[name].cast(kind), slice(None)
            if column.null_count:
                records["null"][:, at] = column.is_null().to_numpy()
                column, present = column.drop_null(), ~records["null"][:, at]
            records[str(at)][present] = column.to_numpy()
        flat = [_values(table[name]) for name in self._flat]
        other = [table[name] for name in self._other]
        size = records.nbytes + sum(column.nbytes for column in other)
        size += sum(sum(map(sys.getsizeof, values)) + sys.getsizeof(values) for values in flat)
        return _Group(records.tobytes(), flat, other), size

    def _pick(self, blocks: list[Any], rows: list[int]) -> list[Any]:
        pairs, width = list(zip(blocks, rows, strict=True)), self._record.itemsize
        columns = [[group.numbers[row * width : (row + 1) * width] for group, row in pairs]]
        for at in range(len(self._flat)):
            columns.append([group.flat[at][row] for group, row in pairs])
        for at in range(len(self._other)):
            columns.append([group.other[at][row].as_py() for group, row in pairs])
        return list(zip(*columns, strict=True))

    def _examples(self, indices: Ints) -> list[Any]:
        columns = [_listed(column) for column in self._read(indices).values()]
        return [dict(zip(self._names, row, strict=True)) for row in zip(*columns, strict=True)]

    def _columns(self, indices: Ints) -> Any:
        batch = self._read(indices)
        return batch | {name: collate(batch[name]) for name in self._other if len(indices)}

    def _read(self, indices: Ints) -> dict[str, Any]:
        """An array for each column of numbers with no null here, and a list for the others."""
        names = [*self._flat, *self._other]
        packed, *rest = [*zip(*self._gather(indices), strict=True)] or [()] * (1 + len(names))
        batch: dict[str, Any] = dict(zip(names, map(list, rest), strict=True))
        if self._numbers:
            records = np.frombuffer(b"".join(packed), self._record)
            for at, name in enumerate(self._numbers):
                batch[name] = records[str(at)].copy()
            if (nulls := records["null"]).any():
                for name, null in zip(self._numbers, nulls.T.tolist(), strict=True):
                    if any(null):
                        values = zip(_listed(batch[name]), null, strict=True)
                        batch[name] = [None if absent else value for value, absent in values]
        return {name: batch[name] for name in self._names}


def _column_names(columns: Any) -> list[str]:
    names = [*columns] if isinstance(columns, Iterable) and not isinstance(columns, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise SamplerError(f'columns={brief(columns)} is not a list of names: pass one like ["x"]')
    return names


def _span(chunk: Any) -> tuple[int, int]:
    """The bytes of one column of a row group. Some writers put 0 for a page that is not there."""
    pages = (chunk.dictionary_page_offset, chunk.data_page_offset)
    start = min((offset for offset in pages if offset), default=0)
    return start, start + chunk.total_compressed_size


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _values(column: Any) -> list[Any]:
    """Before pyarrow 25, `to_pylist` makes an Arrow scalar of each value on the way."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    values: list[Any] = column.to_pylist()
    return values


def _listed(column: Any) -> list[Any]:
    """Numbers that stack to the column's own type again: Python's where those do, else NumPy's."""
    plain = isinstance(column, np.ndarray) and column.dtype in _PYTHON_TYPES
    return list(column.tolist() if plain else column)


@contextmanager
def _naming(file: File, stream: Stream | None = None) -> Iterator[None]:
    """Put the file's name to Arrow's complaints. A failure of the storage passes as it is."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or (stream and stream.failed):
            raise
        raise damaged(file, _KIND, str(error).strip()) from error
