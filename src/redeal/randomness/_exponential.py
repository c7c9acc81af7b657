"""Exponential variates from a logarithm of our own, since a library's differs between machines."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from redeal.randomness._words import Words

Floats: TypeAlias = NDArray[np.float64]

_LN_2 = 0.6931471805599453
_ROOT_HALF = 0.7071067811865476
_SERIES = [2 / odd for odd in range(19, 0, -2)]


def exponential(random_words: Words) -> Floats:
    """For each word, minus the logarithm of a uniform number strictly between 0 and 1.

    Every step is one IEEE operation in a call of its own, so no compiler can fuse or reorder them.
    """
    odd = (random_words >> np.uint64(11)).view(np.int64) | 1
    mantissa, exponent = np.frexp(odd.astype(np.float64))
    low = mantissa < _ROOT_HALF
    mantissa += mantissa * low
    # ln m = 2 atanh s, whose series is within a rounding error after ten terms, as |s| < 0.172.
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square, series = s * s, np.full(len(s), _SERIES[0])
    for coefficient in _SERIES[1:]:
        series *= square
        series += coefficient
    result: Floats = (53 - exponent + low) * _LN_2 - series * s
    return result
