import math

import numpy as np

from redeal.randomness import words
from redeal.randomness._exponential import exponential

EDGES = [0, 2**64 - 1, 2**63, 2**63 - 1, int(2**63.5), int(2**63.5) - 2**13]
WORDS = np.concatenate([np.array(EDGES, dtype=np.uint64), words(1, np.arange(5000))])


def specified(word):
    mantissa, exponent = math.frexp(word >> 11 | 1)
    if mantissa < 0.7071067811865476:
        mantissa, exponent = 2 * mantissa, exponent - 1
    s, series = (mantissa - 1) / (mantissa + 1), 2 / 19
    for odd in range(17, 0, -2):
        series = series * (s * s) + 2 / odd
    return (53 - exponent) * 0.6931471805599453 - series * s


def test_every_bit_is_that_of_scalar_arithmetic():
    assert exponential(WORDS).tolist() == [specified(word) for word in WORDS.tolist()]


def test_it_is_minus_the_logarithm_to_within_rounding_and_never_zero():
    expected = [-math.log((word >> 11 | 1) / 2**53) for word in WORDS.tolist()]
    np.testing.assert_allclose(exponential(WORDS), expected, rtol=1e-15)
    assert exponential(WORDS).min() > 0
