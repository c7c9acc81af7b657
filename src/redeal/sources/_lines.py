"""UTF-8 files with an example a line: text and JSON Lines."""

from __future__ import annotations

import json
from array import array
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, count
from typing import Any, BinaryIO

import msgspec

from redeal.errors import SamplerError, brief
from redeal.sources._scanned import ScannedSource
from redeal.sources._source import BLOCK_BYTES, too_long
from redeal.sources._storage import File

_LINE_OVERHEAD = 64  # a bytes object, its place in a list and its number


@dataclass(frozen=True, slots=True)
class _Lines:
    """Lines that are not blank, still encoded: a bad one fails only whoever reads it."""

    file: File
    lines: list[bytes]
    numbers: array[int]

    def __len__(self) -> int:
        return len(self.lines)


class TextSource(ScannedSource):
    """An example is a line without its ending. A block's mark is the count of lines before it."""

    _format = "text"
    _quickly = staticmethod(bytes.decode)

    def _runs(self, stream: BinaryIO, file: File) -> Iterator[tuple[int, int, int, int]]:
        start, checked = 0, False
        for size, before, lines in self._chunks(stream, file, 0):
            filled = list(map(bool, map(bytes.strip, lines)))
            if not checked and any(filled):
                checked, at = True, filled.index(True)
                self._check_first(lines[at], file, before + at + 1)
            yield sum(filled), start, start + size, before
            start += size

    def _parse(self, stream: BinaryIO, file: File, mark: int) -> tuple[Any, int]:
        block = _Lines(file, [], array("q"))
        for _, before, lines in self._chunks(stream, file, mark):
            filled = list(map(bytes.strip, lines))
            block.lines.extend(compress(lines, filled))
            block.numbers.extend(compress(count(before + 1), filled))
        return block, sum(map(len, block.lines)) + _LINE_OVERHEAD * len(block)

    def _chunks(
        self, stream: BinaryIO, file: File, before: int
    ) -> Iterator[tuple[int, int, list[bytes]]]:
        """Runs of whole lines: their bytes, the count of lines before them, and the lines."""
        most = self._limit + len(BOM_UTF8 + b"\r\n")
        while data := stream.read(BLOCK_BYTES):
            rest = b"" if data.endswith(b"\n") else stream.readline(most + 1)
            if len(rest) > most:
                raise too_long(f"{file}, line {before + len(data.splitlines())},", self._limit)
            data += rest
            size = len(data)
            if BOM_UTF8[:1] in data:  # files joined with `cat` have the mark on later lines too
                data = data.removeprefix(BOM_UTF8).replace(b"\n" + BOM_UTF8, b"\n")
            lines = _split(data)
            if size > self._limit and max(map(len, lines), default=0) > self._limit:
                at = next(at for at, line in enumerate(lines) if len(line) > self._limit)
                raise too_long(f"{file}, line {before + at + 1},", self._limit)
            yield size, before, lines
            before += len(lines)

    def _check_first(self, line: bytes, file: File, number: int) -> None:
        """Refuse at once a file that is of another kind altogether."""
        if b"\0" in line or line.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise SamplerError(
                f"{file}, line {number}, is not UTF-8 text but UTF-16 or binary, {brief(line, 40)}: "
                "save the file as UTF-8 or, if it is compressed, give it that extension"
            )

    def _pick(self, blocks: list[Any], rows: list[int]) -> list[Any]:
        lines = [block.lines[row] for block, row in zip(blocks, rows, strict=True)]
        try:
            return list(map(self._quickly, lines))
        except (ValueError, RecursionError, msgspec.DecodeError):
            return [
                self._carefully(line, block.file, block.numbers[row])
                for line, block, row in zip(lines, blocks, rows, strict=True)
            ]

    def _carefully(self, line: bytes, file: File, number: int) -> Any:
        try:
            return line.decode()
        except UnicodeDecodeError as error:
            raise SamplerError(
                f"{file}, line {number}, is not UTF-8 at byte {error.start + 1}, "
                f"{brief(line[error.start :], 40)}: save the file as UTF-8"
            ) from None


class JsonLinesSource(TextSource):
    """An example is a line's JSON value."""

    _format = "jsonl"
    _quickly = staticmethod(msgspec.json.decode)  # type: ignore[assignment]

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


def _split(data: bytes) -> list[bytes]:
    """`splitlines`, which is several times slower than a search for one byte."""
    if b"\r" in data:
        return data.splitlines()
    lines = data.split(b"\n")
    return lines if lines[-1] else lines[:-1]
