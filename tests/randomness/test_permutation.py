import numpy as np
import pytest

from redeal.randomness import permute, unpermute
from tests.randomness import model

AROUND_POWERS = [2**k + offset for k in range(1, 63) for offset in (-1, 0, 1)][:-1]


def test_every_size_up_to_300_and_around_powers_of_two_is_a_bijection():
    for size in [*range(301), *(size for size in AROUND_POWERS if size <= 2**21 + 1)]:
        positions = np.arange(size)
        indices = permute(size * 77, size, positions)
        assert np.array_equal(np.sort(indices), positions), size
        assert np.array_equal(unpermute(size * 77, size, indices), positions), size


@pytest.mark.parametrize("size", [*AROUND_POWERS[63:], 10**12, 10**18 + 9])
def test_huge_sizes_round_trip_through_the_inverse(size):
    positions = np.array([0, size - 1, *np.random.default_rng(0).integers(0, size, 5000)])
    indices = permute(2**64 - 1, size, positions)
    assert 0 <= indices.min() <= indices.max() < size
    assert np.array_equal(unpermute(2**64 - 1, size, indices), positions)


@pytest.mark.parametrize("size", [1, 2, 64, 65, 66, 1000, 2**16, 2**16 + 1, 10**7, 2**32, 2**62])
def test_it_is_the_documented_algorithm_whether_asked_for_one_position_or_many(size):
    positions = np.random.default_rng(1).integers(0, size, 20_000)
    expected = [model.permute(12345, size, position) for position in positions[:60].tolist()]
    assert permute(12345, size, positions)[:60].tolist() == expected
    assert [permute(12345, size, positions[at : at + 1])[0] for at in range(60)] == expected


def test_every_position_may_have_its_own_key_and_size():
    rng = np.random.default_rng(2)
    sizes = rng.choice([1, 3, 64, 65, 70, 5000, 2**16 + 1, 10**15], 10_000)
    keys = rng.integers(2**63, 2**64, 4, dtype=np.uint64)[rng.integers(0, 4, 10_000)]
    positions = rng.integers(0, sizes)
    indices = permute(keys, sizes, positions)
    cases = list(zip(keys.tolist(), sizes.tolist(), positions.tolist(), strict=True))
    assert indices[::10].tolist() == [model.permute(*case) for case in cases[::10]]
    assert np.array_equal(unpermute(keys, sizes, indices), positions)
