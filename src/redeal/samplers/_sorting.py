"""A stable sort of many integers, at the speed of an unstable one."""

from __future__ import annotations

import numpy as np

from redeal.randomness import CHUNK, Ints, Words


def stable_order(keys: Words) -> Ints:
    """Exactly `np.argsort(keys, kind="stable")`, for at least one key.

    Each key's leading bits are packed with its place into one word. The words all differ, so
    every sorting algorithm gives the same result, and NumPy sorts values far faster than places.
    """
    least = keys.min()
    bits = (len(keys) - 1).bit_length()
    lost = max(int(keys.max() - least).bit_length() + bits - 64, 0)
    places = np.uint64((1 << bits) - 1)
    packed = np.empty_like(keys)
    for start in range(0, len(keys), CHUNK):
        part = (keys[start : start + CHUNK] - least) >> np.uint64(lost) << np.uint64(bits)
        packed[start : start + CHUNK] = part | np.arange(start, start + len(part), dtype=np.uint64)
    packed.sort()
    # Neighbours whose leading bits agree are put in order by their whole keys.
    tied = np.zeros(len(keys), dtype=bool)
    for start in range(0, len(keys) if lost else 0, CHUNK):
        part = packed[start : start + CHUNK + 1]
        pairs = np.flatnonzero(part[1:] ^ part[:-1] <= places) + start
        tied[pairs] = tied[pairs + 1] = True
    packed &= places
    order = packed.view(np.int64)
    unsettled = order[tied]
    order[tied] = unsettled[np.argsort(keys[unsettled], kind="stable")]
    return order
