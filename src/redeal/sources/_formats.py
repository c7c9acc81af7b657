"""Which format files are in, by their names, and which of a folder's files are data."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace

from redeal.errors import SamplerError
from redeal.sources._cifar10 import BATCHES
from redeal.sources._compression import compression
from redeal.sources._listing import Found
from redeal.sources._storage import File

EXTENSIONS = {
    "parquet": ".parquet .parq .pq",
    "jsonl": ".jsonl .ndjson .json",
    "text": ".txt .text",
    "tar": ".tar .tgz",
    "npy": ".npy",
    "tokens": ".bin",
    "images": ".jpg .jpeg .jfif .png .webp .avif .heic .jxl .gif .bmp .tif .tiff .ppm .pgm",
    "cifar10": "",
}
_FORMATS = {extension: name for name, known in EXTENSIONS.items() for extension in known.split()}
_SIDE_EXTENSIONS = (".json", ".md", ".yaml", ".yml", ".idx", ".index", ".crc", ".db", ".ini")
_SIDE_NAMES = ("readme", "license", "licence", "notice")


def infer_format(listed: Sequence[Found]) -> str:
    """The one format that the names tell."""
    seen: dict[str | None, File] = {}
    for found in listed:
        files = _candidates(found)
        if any(file.name in BATCHES["all"] for file in files):
            return "cifar10"
        # A `.json` beside other data describes it, and so does a file of no known kind.
        known = [file for file in files if _format_of(file)]
        data = [file for file in files if not _is_side(file)]
        for file in [file for file in data if _format_of(file)] or known or data or files:
            seen.setdefault(_format_of(file), file)
    if None in seen:
        raise SamplerError(
            f"the name of {seen[None]} tells no format: pass format=, "
            f"one of {', '.join(map(repr, EXTENSIONS))}"
        )
    if len(seen) > 1:
        (one, first), (other, second), *_ = seen.items()
        raise SamplerError(
            f"{first} is {one} but {second} is {other}: "
            "pass format=, or a glob that matches one kind"
        )
    return str(next(iter(seen)))


def data_files(found: Found, format: str) -> Found:
    """The files named as that format or, if there are none, all but the descriptions."""
    files = _candidates(found)
    named = [file for file in files if _format_of(file) == format]
    data = [file for file in files if not _is_side(file)]
    chosen = (
        [file for file in named if not _is_side(file)]
        or [file for file in data if not _format_of(file) and not named]
        or named
        or data
        or files
    )
    taken = set(chosen)
    if unknown := [file for file in data if file not in taken and not _format_of(file)]:
        warnings.warn(
            f"{len(unknown)} files in {found.path} are left out, as their names do not say "
            f"{format}; the first is {unknown[0]}. A list of files is read whatever their names",
            stacklevel=4,
        )
    return replace(found, files=chosen)


def _candidates(found: Found) -> list[File]:
    """Leave out markers, such as `_SUCCESS` and `_temporary/`. Cameras name photos `_DSC1.JPG`."""
    files = [
        file
        for file in found.files
        if found.kind == "file"
        or _format_of(file) == "images"
        or not any(part.startswith("_") for part in found.parts(file))
    ]
    if not files:
        raise SamplerError(f"{found.path} holds only markers, such as {found.files[0]}: no data")
    return files


def _extension(file: File) -> str:
    name, packed = file.name.lower(), compression(file)
    return os.path.splitext(name if packed == ".tgz" else name.removesuffix(packed))[1]


def _format_of(file: File) -> str | None:
    return _FORMATS.get(_extension(file))


def _is_side(file: File) -> bool:
    """Whether it is a file that people keep beside their data."""
    stem, extension = file.name.lower().partition(".")[0], _extension(file)
    described = extension in _SIDE_EXTENSIONS and not compression(file)
    return described or (stem in _SIDE_NAMES and extension in ("", ".txt"))
