"""UTF-8 files with an example a line: text and JSON Lines."""

from __future__ import annotations

import io
import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import compress
from operator import not_
from typing import Any, BinaryIO

import msgspec
import numpy as np

from redeal.errors import SamplerError, brief
from redeal.randomness import Ints
from redeal.sources._cache import Decoded, objects
from redeal.sources._scanned import ScannedSource
from redeal.sources._source import BLOCK_BYTES, too_long
from redeal.sources._storage import File

_LINE_OVERHEAD = 48  # of a bytes object


class TextSource(ScannedSource):
    """An example is a line without its ending. A block's mark is the count of lines before it."""

    _format = "text"
    _dtypes = (object, np.int64)  # a line stays encoded, so a bad one fails only its own reader

    def _runs(self, stream: BinaryIO, file: File) -> Iterator[tuple[int, int, int, int]]:
        start, checked = 0, False
        for size, before, lines in self._chunks(stream, file, 0, BLOCK_BYTES):
            filled = list(map(not_, map(bytes.isspace, lines)))
            if not checked and any(filled):
                checked, at = True, filled.index(True)
                self._check_first(lines[at], file, before + at + 1)
            yield sum(filled), start, start + size, before
            start += size

    def _parse(self, stream: BinaryIO, file: File, mark: int) -> Decoded:
        kept: list[bytes] = []
        numbers = [np.empty(0, np.int64)]
        for _, before, lines in self._chunks(stream, file, mark, 2 * BLOCK_BYTES):  # most in one
            filled = list(map(not_, map(bytes.isspace, lines)))
            kept += compress(lines, filled)
            numbers.append(np.flatnonzero(filled) + before + 1)
        size = sum(map(len, kept)) + _LINE_OVERHEAD * len(kept)
        return Decoded([objects(kept), np.concatenate(numbers)], size)

    def _chunks(
        self, stream: BinaryIO, file: File, before: int, least: int
    ) -> Iterator[tuple[int, int, list[bytes]]]:
        """Runs of lines: their bytes, the count of lines before, and each line with its ending."""
        most = self._limit + len(BOM_UTF8 + b"\r\n")
        while data := stream.read(least):
            rest = b"" if data.endswith(b"\n") else stream.readline(most + 1)
            if len(rest) > most:
                raise too_long(f"{file}, line {before + len(data.splitlines())},", self._limit)
            data += rest
            size = len(data)
            if BOM_UTF8[:1] in data:  # files joined with `cat` have the mark on later lines too
                data = data.removeprefix(BOM_UTF8).replace(b"\n" + BOM_UTF8, b"\n")
            # Only `splitlines` knows a lone carriage return, but `readlines` is far quicker.
            lines = data.splitlines(True) if b"\r" in data else io.BytesIO(data).readlines()
            for at, line in enumerate(lines if size > self._limit else ()):
                if len(line.rstrip(b"\r\n")) > self._limit:
                    raise too_long(f"{file}, line {before + at + 1},", self._limit)
            yield size, before, lines
            before += len(lines)

    def _check_first(self, line: bytes, file: File, number: int) -> None:
        """Refuse at once a file that is of another kind altogether."""
        if b"\0" in line or line.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise SamplerError(
                f"{file}, line {number}, is UTF-16 or binary, not UTF-8, {brief(line, 40)}: "
                "save the file as UTF-8 or, if it is compressed, give it that extension"
            )

    def _examples(self, indices: Ints) -> list[Any]:
        lines, numbers = self._gather(indices)
        try:
            return list(map(self._quickly, lines.tolist()))
        except (ValueError, RecursionError, msgspec.DecodeError):
            files = [self._files[at] for at in self._table[self._blocks_of(indices), 0]]
            return list(map(self._carefully, lines, files, numbers))

    @staticmethod
    def _quickly(line: bytes, /) -> Any:
        return line.rstrip(b"\r\n").decode()

    def _carefully(self, line: bytes, file: File, number: int) -> Any:
        try:
            return TextSource._quickly(line)
        except UnicodeDecodeError as error:
            raise SamplerError(
                f"{file}, line {number}, is not UTF-8 at byte {error.start + 1}, "
                f"{brief(line[error.start :], 40)}: save the file as UTF-8"
            ) from None


class JsonLinesSource(TextSource):
    """An example is a line's JSON value."""

    _format = "jsonl"
    _quickly = staticmethod(msgspec.json.Decoder().decode)

    def _check_first(self, line: bytes, file: File, number: int) -> None:
        super()._check_first(line, file, number)
        if line.strip() in (b"[", b"{") or (
            ".json." in f"{file.name.lower()}." and not line.lstrip().startswith(b"{")
        ):
            raise SamplerError(
                f"{file}, line {number}, starts a JSON document, {brief(line, 40)}, but JSON Lines "
                "has one example on each line: convert it, as with `jq -c '.[]'`"
            )

    def _carefully(self, line: bytes, file: File, number: int) -> Any:
        """Python's `json` also reads what it alone writes: NaN, Infinity and lone surrogates."""
        text = super()._carefully(line, file, number)
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            known = isinstance(error, json.JSONDecodeError)
            reason = f"{error.msg}: column {error.colno}" if known else error  # type: ignore[union-attr]
            raise SamplerError(
                f"{file}, line {number}, is not JSON ({reason}), {brief(text)}: mend or remove it"
            ) from None
