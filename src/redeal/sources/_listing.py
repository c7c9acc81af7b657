"""Paths, folders, globs and URLs into files, in an order that is the same on every machine."""

from __future__ import annotations

import glob
import os
import re
import stat
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, Literal

from redeal.errors import SamplerError, brief
from redeal.sources._storage import File, MissingFileError, Storage
from redeal.sources._threads import REMOTE_THREADS, map_threads

_WILDCARD = re.compile(r"[*?\[]")
_CONTENT_TAGS = ("ETag", "etag", "md5Hash", "blob_id")
_TIMES = ("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "created")


@dataclass(frozen=True)
class Found:
    """What one of the user's paths stands for."""

    path: str
    kind: Literal["file", "folder", "glob"]
    root: str  # the folder, or the part of the glob before any wildcard, with its final slash
    files: list[File]

    def parts(self, file: File) -> list[str]:
        """The file's folders below the root, then its name. macOS decomposes accents in names."""
        below = file.path[len(self.root) :].replace(os.sep, "/").lstrip("/")
        return unicodedata.normalize("NFC", below).split("/")


def find_all(paths: Any, storage: Storage) -> list[Found]:
    """Each path's files. Those of a folder or glob are sorted, and hidden ones are left out."""
    if isinstance(paths, Set | Mapping):
        raise SamplerError(
            f"paths is a {type(paths).__name__}, which does not fix the order of the files: "
            "pass a list"
        )
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike)
    texts = [as_path(path) for path in (paths if several else [paths])]
    if not texts:
        raise SamplerError("paths=[] names no file: pass at least one file, folder, glob or URL")
    # The first one sets up the connection that the others share.
    threads = REMOTE_THREADS if "://" in texts[0] else 1
    return [find(texts[0], storage), *map_threads(lambda p: find(p, storage), texts[1:], threads)]


def as_path(path: Any) -> str:
    """A URL, or a local path that still holds after a change of directory."""
    if not isinstance(path, str | bytes | os.PathLike) or not (text := os.fsdecode(path)):
        raise SamplerError(f"{brief(path)} is not a path: pass a file, folder, glob or URL")
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def find(path: str, storage: Storage) -> Found:
    """The files at one result of `as_path`. A name that exists is never taken for a glob."""
    tree = _Remote(path, storage) if "://" in path else _Local(path)
    here = tree.path
    if (entry := tree.entry(here)) is not None:
        if isinstance(entry, File):
            return Found(path, "file", here[: here.rfind(tree.slash) + 1], [entry])
        root = here and here.rstrip(tree.slash) + tree.slash  # the top of a zip file is ""
        found = Found(path, "folder", root, list(tree.walk(here)))
    elif _WILDCARD.search(here):
        root = _fixed_part(here, tree)
        files: dict[str, File] = {}
        for match in tree.glob(root, here[len(root) :]):
            if isinstance(match, File):
                files[match.path] = match
            elif "**" not in here:
                files.update((file.path, file) for file in tree.walk(match))
        found = Found(path, "glob", root, list(files.values()))
    else:
        raise MissingFileError(f"{path} does not exist: check the path")
    named = sorted(((found.parts(file), file) for file in found.files), key=lambda pair: pair[0])
    found.files[:] = [file for parts, file in named if not any(p[:1] == "." for p in parts)]
    if not found.files:
        raise MissingFileError(f"{path} holds no files, hidden ones aside: check the path")
    return found


def _fixed_part(pattern: str, tree: _Local | _Remote) -> str:
    """The leading folders of a glob that have no wildcard, or that exist as they are spelled."""
    root = ""
    for folder in pattern.split(tree.slash)[:-1]:
        if _WILDCARD.search(folder) and tree.entry(root + folder) is None:
            break
        root += folder + tree.slash
    return root


class _Local:
    """A local disk. An entry is a `File`, or the path of a folder."""

    slash = os.sep

    def __init__(self, path: str) -> None:
        self.path = path

    def entry(self, path: str) -> File | str | None:
        return self._entry(path) if os.path.exists(path) else None

    def glob(self, root: str, pattern: str) -> Iterator[File | str]:
        return map(self._entry, glob.iglob(glob.escape(root) + pattern, recursive=True))

    def walk(self, folder: str, above: tuple[str, ...] = ()) -> Iterator[File]:
        """Links are followed, except back into a folder that is being walked."""
        if (real := os.path.realpath(folder)) in above:
            return
        for name in os.listdir(folder):
            if not name.startswith("."):
                entry = self._entry(os.path.join(folder, name))
                yield from [entry] if isinstance(entry, File) else self.walk(entry, (*above, real))

    def _entry(self, path: str) -> File | str:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return path
        if not stat.S_ISREG(status.st_mode):
            raise SamplerError(
                f"{path} is a pipe or a device, which cannot be read by index: "
                "save it as a file, or see redeal.streams"
            )
        return File(path, status.st_size, status.st_mtime_ns << 64 | status.st_ctime_ns)


class _Remote:
    """The same over an fsspec file system."""

    slash = "/"

    def __init__(self, url: str, storage: Storage) -> None:
        self._url = url
        self._system, self.path = storage.resolve(url)
        self._system.invalidate_cache()  # a listing from earlier in this process may be stale

    def entry(self, path: str) -> File | str | None:
        try:
            return self._entry(path, self._system.info(path))
        except FileNotFoundError:
            return None

    def glob(self, root: str, pattern: str) -> Iterator[File | str]:
        matches = self._system.glob(glob.escape(root) + pattern, detail=True)
        return (self._entry(*match) for match in matches.items())

    def walk(self, folder: str) -> Iterator[File]:
        entries = (self._entry(*item) for item in self._system.find(folder, detail=True).items())
        return (entry for entry in entries if isinstance(entry, File))

    def _entry(self, path: str, info: Mapping[str, Any]) -> File | str:
        if info["type"] == "directory" or path.endswith("/"):
            return path
        if info.get("size") is None:  # as in a web server's listing
            info = self._system.info(path)
        if info.get("size") is None:
            raise SamplerError(f"the server does not tell the size of {path}: download it first")
        key = next((key for key in (*_CONTENT_TAGS, *_TIMES) if info.get(key)), "size")
        return File(path, int(info["size"]), str(info[key]), self._url, key in _CONTENT_TAGS)
