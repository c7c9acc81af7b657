import os
import subprocess
import sys

import numpy as np
import pytest

import redeal
from redeal.randomness import below, derive_key, digest, words
from tests.randomness import model


def test_the_model_gives_splitmix64s_published_first_outputs():
    assert [model.scramble(0, n) for n in (1, 2)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_keys_and_words_are_the_documented_algorithm():
    key = derive_key(2**64 - 1, "shüffle", 3)
    assert key == model.derive_key(2**64 - 1, "shüffle", 3)
    counters = [0, 1, 2**40, 2**62]
    assert words(key, np.array(counters)).tolist() == [model.word(key, n) for n in counters]


@pytest.mark.parametrize("bound", [1, 7, 2**32 + 1, 2**62, 2**64 * 2 // 9])
def test_bounded_draws_are_the_documented_algorithm(bound):
    assert below(5, np.arange(500), bound).tolist() == [
        model.below(5, n, bound) for n in range(500)
    ]


def test_draws_are_unbiased_where_a_plain_remainder_is_not():
    # 2**64 is four and a half of these, so a remainder lands in the lower half 5 times in 9.
    bound, counters = 2**64 * 2 // 9, np.arange(100_000)
    remainders = (words(1, counters) % np.uint64(bound)).astype(np.int64)
    assert np.mean(remainders < bound // 2) == pytest.approx(5 / 9, abs=0.007)
    assert np.mean(below(1, counters, bound) < bound // 2) == pytest.approx(1 / 2, abs=0.007)


def test_values_that_only_look_alike_have_different_digests():
    alike = [
        (1, 23), (12, 3), ("1", 23), ((1, 23),), (1.0, 23), (b"1", 23), (None, 23), ("", 23),
        (np.array([1, 23]),), (np.array([[1, 23]]),), (np.array([1, 23], dtype=np.uint64),),
    ]  # fmt: skip
    assert len({digest(*parts) for parts in alike}) == len(alike)


def test_a_digest_does_not_depend_on_byte_order_or_strides():
    assert digest(np.arange(6, dtype=">i8")[::2]) == digest(np.array([0, 2, 4], dtype="<i8"))


def test_another_process_with_another_hash_seed_gets_the_same_order():
    code = "import redeal; s = redeal.RandomSampler(99, seed=4); print(list(s), s.fingerprint)"
    environment = {**os.environ, "PYTHONHASHSEED": "123"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    sampler = redeal.RandomSampler(99, seed=4)
    assert output.strip() == f"{list(sampler)} {sampler.fingerprint}"
