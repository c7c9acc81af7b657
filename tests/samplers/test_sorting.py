import numpy as np
import pytest

from redeal.samplers._sorting import stable_order


@pytest.mark.parametrize("size", [1, 2, 3, 8192, 8193, 20_000])
@pytest.mark.parametrize(("high_bits", "low_bits"), [(0, 0), (0, 3), (2, 2), (12, 20), (32, 32)])
def test_it_is_a_stable_argsort_however_many_keys_tie_or_nearly_tie(size, high_bits, low_bits):
    rng = np.random.default_rng(size)
    keys = rng.integers(0, 2**high_bits, size, dtype=np.uint64) * np.uint64(2**64 - 1 >> high_bits)
    keys ^= rng.integers(0, 2**low_bits, size, dtype=np.uint64)
    assert stable_order(keys).tolist() == sorted(range(size), key=keys.tolist().__getitem__)
