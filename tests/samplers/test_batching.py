import pickle

import numpy as np
import pytest
from torch.utils import data

from redeal import BatchingSampler, RandomSampler, SamplerError
from tests.samplers.users import TorchStyle


@pytest.mark.parametrize("size", [0, 1, 6, 7, 57])
@pytest.mark.parametrize("batch_size", [1, 3, 100])
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_lists_are_those_of_torchs_batch_sampler(size, batch_size, drop_last):
    ours = RandomSampler(size).into_batch_sampler(batch_size, drop_last)
    theirs = list(data.BatchSampler(RandomSampler(size), batch_size, drop_last))
    assert (list(ours), len(ours), ours.is_empty()) == (theirs, len(theirs), not theirs)


@pytest.mark.parametrize("workers", [0, 1])
def test_it_is_a_batch_sampler_for_torch_and_passes_set_epoch_on(workers):
    batches = RandomSampler(20).into_distributed(2, 1).into_batch_sampler(4)
    loader = data.DataLoader(range(20), batch_sampler=batches, num_workers=workers)
    for epoch in range(2):
        batches.set_epoch(epoch)
        mine = RandomSampler(20).take(range(1, 20, 2), epoch).tolist()
        assert [batch.tolist() for batch in loader] == [mine[:4], mine[4:8], mine[8:]]


def test_it_takes_torch_style_samplers_and_arrays():
    sampler = TorchStyle()
    batches = BatchingSampler(sampler, 30)
    batches.set_epoch(2)
    assert (sampler.epoch, list(batches)) == (2, [list(sampler)])
    assert repr(list(BatchingSampler(np.array([5, 1, 9]), 2))) == "[[5, 1], [9]]"


def test_it_pickles_with_its_epoch():
    batches = RandomSampler(20).into_batch_sampler(3)
    batches.set_epoch(4)
    assert list(pickle.loads(pickle.dumps(batches))) == list(batches)


def test_a_batch_of_nothing_is_refused():
    with pytest.raises(SamplerError, match="batch_size=0 is too small"):
        RandomSampler(5).into_batch_sampler(0)
