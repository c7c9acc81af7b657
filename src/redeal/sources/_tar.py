"""Tar archives in WebDataset's convention: neighbours that share a key are one example.

Headers are read here because `tarfile` takes ten times as long over each, and passes over a cut
or damaged one in silence.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from redeal.errors import SamplerError, brief
from redeal.randomness import Ints
from redeal.sources._cache import Decoded, objects
from redeal.sources._scanned import ScannedSource
from redeal.sources._source import BLOCK_BYTES, too_long
from redeal.sources._storage import File, damaged

_RECORD = 512
_ZEROS = bytes(_RECORD)
# The type flags of a header.
_REGULAR, _HARD_LINK, _SPARSE, _BODILESS = b"0\x007", b"1", b"S", b"123456"
_LONG_NAME, _PAX, _DESCRIPTIONS = b"L", b"xX", b"LKxXg"
_LONGEST_DESCRIPTION = 16 * 2**20
_MEMBER_OVERHEAD = 256  # a bytes object and its share of a dict
_KIND = "a tar archive"
# A key runs to the first dot of the last part. Hidden files and `__meta__` entries match nothing.
_NAME = re.compile(r"(?!__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)


class TarSource(ScannedSource):
    """An example is a dict of `__key__` and the bytes under each extension, in lower case."""

    _format = "tar"
    _dtypes = (object,)

    def _runs(self, stream: BinaryIO, file: File) -> Iterator[tuple[int, int, int, int]]:
        size = start = stop = 0
        first_field: dict[str, str] = {}
        for example, stop in self._read(stream, file, whole=True):
            key = example.pop("__key__")
            # A key may return as a new example. With other extensions, it is a torn one.
            if first_field.setdefault(key, next(iter(example))) not in example:
                raise SamplerError(
                    f"{file} has the members of {key!r} apart, but those of an example must be "
                    "neighbours: make it again with `tar --sort=name`"
                )
            size += 1
            if stop - start >= BLOCK_BYTES:
                yield size, start, stop, 0
                size, start = 0, stop
        yield size, start, stop, 0

    def _parse(self, stream: BinaryIO, file: File, mark: int) -> Decoded:
        examples = [example for example, _ in self._read(stream, file, whole=False)]
        values = [len(value) for example in examples for value in example.values()]
        return Decoded([objects(examples)], sum(values) + _MEMBER_OVERHEAD * len(values))

    def _examples(self, indices: Ints) -> list[Any]:
        return list(map(dict.copy, self._gather(indices)[0]))

    def _read(
        self, stream: BinaryIO, file: File, whole: bool
    ) -> Iterator[tuple[dict[str, Any], int]]:
        """Each example, and the byte at which it ends."""
        example: dict[str, Any] = {}
        end = 0
        for name, body, stop in _members(stream, file, self._limit, whole):
            if not (match := _NAME.fullmatch(name)):
                continue
            key, field = match[1], match[2].lower()
            if key != example.get("__key__"):
                if example:
                    yield example, end
                example = {"__key__": key}
            if field in example:
                raise SamplerError(f"{file} has {name!r} twice in one example: remove one of them")
            example[field], end = body, stop
        if example:
            yield example, end


def _members(
    stream: BinaryIO, file: File, limit: int, whole: bool
) -> Iterator[tuple[str, bytes, int]]:
    """The name, bytes and end of each regular file. A `whole` archive has to end in zeros."""
    at, ended = 0, True
    extended: dict[bytes, bytes] = {}  # what earlier headers say of the next member
    while header := stream.read(_RECORD):
        at += _RECORD
        if ended := _ZEROS.startswith(header):  # archives joined with `cat` go on after it
            continue
        try:
            size, kind = _size(header), header[156]
            if not (describes := kind in _DESCRIPTIONS):
                size = 0 if kind in _BODILESS else int(extended.get(b"size", size))
            if size < 0 or (describes and size > _LONGEST_DESCRIPTION):
                raise ValueError
            if size > limit and not describes:
                raise too_long(f"{file}, member {_name(header, extended)!r},", limit)
            body, padding = stream.read(size), -size % _RECORD
            if len(body) + len(stream.read(padding)) < size + padding:
                raise damaged(file, _KIND, f"it ends inside {brief(_name(header, extended))}")
            if kind in _PAX:
                extended.update(_pax_records(body))
        except SamplerError:
            raise
        except ValueError:
            raise damaged(file, _KIND, "a header is not valid") from None
        at += size + padding
        if kind in _LONG_NAME:
            extended[b"path"] = body.rstrip(b"\0")
        elif not describes:
            name = _name(header, extended)
            if kind in _SPARSE or b"GNU.sparse.name" in extended or b"GNU.sparse.size" in extended:
                raise SamplerError(f"{file} has a sparse member: make it again without --sparse")
            if kind in _HARD_LINK:
                raise SamplerError(
                    f"{file} has {name!r} as a link to another member, not as its bytes: "
                    "make it again with `tar --hard-dereference`"
                )
            if kind in _REGULAR:
                yield name, body, at
            extended = {}
    if whole and not ended:
        raise damaged(file, _KIND, "it lacks the zeros that end one")


def _size(header: bytes) -> int:
    """The size in a header that passes its checksum."""
    # Adler-32's low half is 1 plus the sum of the bytes; the checksum's own field counts as blanks.
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 8 * ord(" ")
    if len(header) < _RECORD or (total - int(header[148:156].strip(b"\0 "), 8)) % 65521:
        raise ValueError
    if header[124] == 0x80:  # GNU's form for 8 GiB and more
        return int.from_bytes(header[125:136], "big")
    return int(header[124:136].strip(b"\0 ") or b"0", 8)


def _name(header: bytes, extended: dict[bytes, bytes]) -> str:
    name = extended.get(b"path")
    if name is None:
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
    return name.decode("utf-8", "surrogateescape")


def _pax_records(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each is its own length in digits, a blank, `key=value` and a newline."""
    at = 0
    while at < len(body) and body[at]:
        blank = body.index(b" ", at)
        end = at + int(body[at:blank])
        if end <= blank:
            raise ValueError
        key, _, value = body[blank + 1 : end - 1].partition(b"=")
        yield key, value
        at = end
