from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

from redeal import RandomSampler, SamplerError, SubsetRandomSampler, SubsetSampler
from tests.samplers.conformance import Conformance, torch

INDICES = [at * at % 97 for at in range(50)]


class TestSubsetSampler(Conformance):
    make = SubsetSampler
    arguments = {"indices": INDICES}
    changes = {"indices": INDICES[::-1]}
    golden = {0: [0, 1, 4, 9, 16], 1: [0, 1, 4, 9, 16]}
    golden_fingerprint = "4e0b664244adb5c782dc0cdde0481144"
    shuffles = False


class TestSubsetRandomSampler(Conformance):
    make = SubsetRandomSampler
    arguments = {"indices": INDICES, "num_samples": 40, "seed": 3}
    changes = {"indices": INDICES[::-1], "num_samples": 41, "seed": 4}
    golden = {0: [75, 89, 54, 65, 44, 1, 18, 73], 5: [22, 73, 65, 27, 73, 91, 50, 44]}
    golden_fingerprint = "8df4ea939e4013ac0b03eea02c081a7e"


@pytest.mark.parametrize(
    "convert",
    [list, tuple, iter, np.uint8, pd.Series, pa.array, lambda values: torch().tensor(values)],
)
def test_the_given_order_and_its_duplicates_are_kept(convert):
    assert list(SubsetSampler(convert([5, 1, 1, 9]))) == [5, 1, 1, 9]
    assert sorted(SubsetRandomSampler(convert([5, 1, 1, 9]))) == [1, 1, 5, 9]


def test_a_random_subset_is_a_shuffle_of_the_list():
    expected = [INDICES[place] for place in RandomSampler(50, num_samples=120, seed=2)]
    assert list(SubsetRandomSampler(INDICES, 120, seed=2)) == expected


def test_num_samples_are_drawn_from_the_whole_list():
    sampler = SubsetRandomSampler([10, 20, 30, 40, 50, 60], 3)
    epochs = [set(sampler.take(range(3), epoch).tolist()) for epoch in range(600)]
    assert {len(epoch) for epoch in epochs} == {3}
    counts = Counter(index for epoch in epochs for index in epoch)
    assert stats.chisquare([counts[index] for index in range(10, 70, 10)]).pvalue > 0.001


@pytest.mark.parametrize("make", [SubsetSampler, SubsetRandomSampler])
def test_the_indices_are_copied_and_may_be_none_at_all(make):
    indices = np.array([4, 4])
    sampler = make(indices)
    indices[:] = 0
    assert list(sampler) == [4, 4]
    assert make([]).is_empty()


def test_nothing_can_be_drawn_from_no_indices():
    with pytest.raises(SamplerError, match="num_samples=2 cannot be drawn from no indices"):
        SubsetRandomSampler([], 2)


@pytest.mark.parametrize("make", [SubsetSampler, SubsetRandomSampler])
@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([3, -1, -2], r"indices\[1\]=-1"),
        ([3, 2, 1.5], r"indices\[2\]=1.5"),
        ([3, None], r"indices\[1\]=None"),
        (np.array([True, False]), r"indices\[0\]=True"),
        ([[1, 2]], r"indices\[0\]=\[1, 2\]"),
        ({1, 2}, "is not a sequence"),
    ],
)
def test_bad_indices_are_refused_by_their_first_bad_entry(make, indices, message):
    with pytest.raises(SamplerError, match=message):
        make(indices)
