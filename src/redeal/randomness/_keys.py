"""Keys and digests: values hashed through one encoding that is the same on every machine."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np


def derive_key(seed: int, purpose: str, *parts: int | str) -> int:
    """A 64-bit key, unrelated to the key of any other seed, purpose or parts."""
    return int.from_bytes(_hash((seed, purpose, *parts))[:8], "little")


def digest(*parts: Any) -> str:
    """32 hex digits that stand for None, numbers, text, bytes, arrays and sequences of them."""
    return _hash(parts)[:16].hex()


def _hash(parts: tuple[Any, ...]) -> bytes:
    state = hashlib.sha256()
    for part in parts:
        tag, payload = _encode(part)
        state.update(b"%s%d:" % (tag, len(payload)))
        state.update(payload)
    return state.digest()


def _encode(part: Any) -> tuple[bytes, bytes | memoryview]:
    if part is None:
        return b"n", b""
    if isinstance(part, int | np.integer | np.bool_):
        return b"i", b"%d" % int(part)
    if isinstance(part, float | np.floating):
        return b"f", float(part).hex().encode()
    if isinstance(part, str):
        return b"s", part.encode("utf-8", "surrogatepass")
    if isinstance(part, bytes):
        return b"b", part
    if isinstance(part, tuple | list):
        return b"t", _hash(tuple(part))
    if isinstance(part, np.ndarray) and not part.dtype.hasobject:
        flat = np.ascontiguousarray(part, part.dtype.newbyteorder("<")).reshape(-1)
        return b"a" + _hash((flat.dtype.str, part.shape)), flat.view(np.uint8).data
    raise TypeError(f"a {type(part).__name__} has no stable encoding")
