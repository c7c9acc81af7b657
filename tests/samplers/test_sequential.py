import pytest

from redeal import SamplerError, SequentialSampler
from tests.samplers.conformance import Conformance


class TestSequential(Conformance):
    make = SequentialSampler
    arguments = {"size": 50, "start": 3, "num_samples": 40}
    changes = {"size": 51, "start": 4, "num_samples": 41}
    golden = {0: [3, 4, 5], 1: [3, 4, 5]}
    golden_fingerprint = "2b67ce53e26663060975ebdb83928755"
    shuffles = False


def test_num_samples_is_a_cap():
    assert list(SequentialSampler(5, start=3, num_samples=99)) == [3, 4]


def test_a_start_past_the_last_index_is_refused():
    with pytest.raises(SamplerError, match="start=5"):
        SequentialSampler(5, start=5)
