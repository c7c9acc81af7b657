import numpy as np
import pytest

from redeal import RandomSampler, SamplerError
from tests.randomness import model
from tests.samplers.conformance import Conformance


class TestShuffle(Conformance):
    make = RandomSampler
    arguments = {"size": 100, "seed": 7}
    changes = {"size": 101, "replacement": True, "num_samples": 99, "seed": 8}
    golden = {0: [37, 48, 53, 60, 28, 31, 38, 35], 1: [99, 56, 39, 42, 22, 21, 49, 0]}
    golden_fingerprint = "9916d032142ff0ac30a3aa84969be0d0"


class TestDraws(Conformance):
    make = RandomSampler
    arguments = {"size": 100, "replacement": True, "num_samples": 80, "seed": 7}
    changes = {"size": 101, "replacement": False, "num_samples": 81, "seed": 8}
    golden = {0: [33, 32, 26, 14, 14, 67, 50, 78], 1: [81, 47, 14, 47, 80, 45, 7, 16]}
    golden_fingerprint = "c3faa3c29177e77c740ceb098cb828dd"


class TestOneLongEpoch(Conformance):
    make = RandomSampler
    arguments = {"size": 30, "num_samples": 100, "seed": 7}
    changes = {"size": 31, "num_samples": 101, "seed": 8}
    golden = {0: [1, 29, 2, 20, 3, 13, 10, 6], 1: [10, 20, 12, 17, 19, 27, 25, 3]}
    golden_fingerprint = "62f0cca1b30ca2d07443b8e68aff72f4"


GOLDEN = {
    5: [4, 1, 3],
    64: [17, 31, 47],
    65: [61, 23, 27],
    65536: [40439, 58592, 57987],
    65537: [8615, 53781, 22713],
    1000000000: [724505280, 305568467, 197861842],
    4294967297: [2165483658, 3821597206, 469442366],
    4611686018427387904: [233564989440495154, 99526670114824056, 855480777532143794],
}


@pytest.mark.parametrize("size", GOLDEN)
def test_golden_vectors_of_every_construction(size):
    assert RandomSampler(size, seed=2**64 - 1).take([0, 1, size - 1], 3).tolist() == GOLDEN[size]


def test_it_is_the_documented_algorithm():
    positions, key = [0, 69, 70, 10**15], model.derive_key(9, "shuffle", 2)
    assert RandomSampler(70, False, 10**16, seed=9).take(positions, 2).tolist() == [
        model.permute(model.word(key, position // 70), 70, position % 70) for position in positions
    ]
    assert RandomSampler(70, True, 10**16, seed=9).take(positions, 2).tolist() == [
        model.below(model.derive_key(9, "draws", 2), position, 70) for position in positions
    ]


def test_fewer_samples_than_the_size_are_a_fresh_subset_each_epoch():
    subsets = [set(RandomSampler(1000, num_samples=50).take(range(50), e)) for e in range(20)]
    assert {len(subset) for subset in subsets} == {50}
    assert 600 < len(set().union(*subsets)) < 680  # 1000 * (1 - 0.95**20) is 642


def test_more_samples_than_the_size_run_through_fresh_permutations():
    passes = np.reshape(list(RandomSampler(20, num_samples=100_000)), (5000, 20))
    assert (np.sort(passes) == np.arange(20)).all()
    assert len(np.unique(passes, axis=0)) == 5000


def test_long_iteration_equals_take():
    sampler = RandomSampler(200_003)
    assert list(sampler) == sampler.take(np.arange(200_003)).tolist()


def test_the_size_may_be_a_dataset_or_nothing():
    assert len(RandomSampler(np.zeros((7, 2)))) == len(RandomSampler(np.int32(7))) == 7
    assert len(RandomSampler((range(7), [0] * 7))) == len(RandomSampler({"x": range(7)})) == 7
    assert RandomSampler(0).is_empty()
    assert list(RandomSampler([])) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1,), "size=-1"),
        ((2.5,), "size=2.5 is a float"),
        ((True,), "size=True"),
        (("100",), "size='100'"),
        ((2**62 + 1,), "too large"),
        ((10, 5), "replacement=5"),
        ((10, False, -1), "num_samples=-1"),
        ((0, True, 3), "size=0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(SamplerError, match=message):
        RandomSampler(*arguments)
