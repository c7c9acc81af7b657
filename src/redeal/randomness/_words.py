"""Counter-based random numbers: the n-th is computed directly, with no state to carry."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Words: TypeAlias = NDArray[np.uint64]
Operand: TypeAlias = int | Ints | Words

# Temporaries of this many items stay in the processor's cache. It never shapes an order.
CHUNK = 8192

# Every constant is a uint64, because NumPy 1 and 2 promote Python ints differently.
_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_27, _30, _31 = np.uint64(27), np.uint64(30), np.uint64(31)
_32, _LOW_HALF = np.uint64(32), np.uint64(2**32 - 1)


def as_words(values: Operand) -> Words:
    """The values as uint64, in an array of at least one dimension: only scalars warn on wrap."""
    if isinstance(values, np.ndarray) and values.ndim:
        return values.view(np.uint64) if values.dtype == np.int64 else np.asarray(values, np.uint64)
    return np.array([values], dtype=np.uint64)


def scramble(keys: Words, counters: Words) -> Words:
    """SplitMix64's output at each counter, on the stream that starts at each key."""
    return _mix(counters * _GAMMA + keys)


def words(key: Operand, counters: Operand) -> Words:
    """A uniform 64-bit word for each key and counter, which broadcast.

    One key's words are all different. A word serves as a key in its turn, which gives a whole
    array of keys at once where `derive_key` would take a hash for each.
    """
    keys = as_words(key)
    value = scramble(keys, as_words(counters))
    value ^= keys
    return _mix(value)


def below(key: Operand, counters: Operand, bound: Operand) -> Ints:
    """An exactly uniform integer from 0 to `bound` - 1 for each key, counter and bound."""
    bounds = as_words(bound)
    value = words(key, counters)
    # The lowest 2**64 mod bound words would favour small results, so those are drawn again.
    unfair = (np.uint64(0) - bounds) % bounds
    attempt = 0
    while (again := value < unfair).any():
        attempt += 1
        value = np.where(again, words(words(key, counters), attempt), value)
    return (value % bounds).view(np.int64)


def multiply(left: Words, right: Words) -> tuple[Words, Words]:
    """The high and the low word of each 128-bit product."""
    right_high, right_low = right >> _32, right & _LOW_HALF
    if left.max() <= _LOW_HALF:
        return (left * right_high + (left * right_low >> _32)) >> _32, left * right
    left_high, left_low = left >> _32, left & _LOW_HALF
    first = left_high * right_low + (left_low * right_low >> _32)
    second = left_low * right_high + (first & _LOW_HALF)
    return left_high * right_high + (first >> _32) + (second >> _32), left * right


def _mix(value: Words) -> Words:
    """A bijection in which every input bit moves every output bit. Works in place."""
    value ^= value >> _30
    value *= _FIRST
    value ^= value >> _27
    value *= _SECOND
    value ^= value >> _31
    return value
