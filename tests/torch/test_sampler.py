import copy
import pickle

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import redeal
from redeal.torch import DistributedSampler

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


def stateful(size=21, rank=1, ranks=2, seed=3, batch_size=4, **options):
    sampler = DistributedSampler(range(size), ranks, rank, seed=seed)
    return StatefulDataLoader(range(size), batch_size, sampler=sampler, **options)


def order(epoch, size=21, rank=1):
    sampler = redeal.DistributedSampler(size, 2, rank, seed=3)
    sampler.set_epoch(epoch)
    return list(sampler)


def indices(loader, epoch=None):
    if epoch is not None:
        loader.sampler.set_epoch(epoch)
    return [index for batch in loader for index in torch.as_tensor(batch).reshape(-1).tolist()]


def states(loader, epoch):
    """The state after each batch of an epoch, and the one after its loop."""
    loader.sampler.set_epoch(epoch)
    return [loader.state_dict() for _ in loader] + [loader.state_dict()]


def test_it_is_ours_and_torchs_and_has_our_order():
    dataset = range(20_001)
    sampler = DistributedSampler(dataset, 2, 1, seed=3)
    assert isinstance(sampler, torch.utils.data.DistributedSampler)
    assert isinstance(sampler, redeal.DistributedSampler)
    assert (sampler.dataset, sampler.num_samples, sampler.total_size) == (dataset, 10_001, 20_002)
    sampler.set_epoch(2)
    for twin in (sampler, copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        assert list(twin) == order(2, 20_001)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]
)
def test_it_resumes_from_every_batch_in_the_right_epoch(options):
    *inside, after = states(stateful(**options), 2)
    for done, state in enumerate(inside, 1):
        for epoch in (None, 2):
            loader = stateful(**options)
            loader.load_state_dict(state)
            assert indices(loader, epoch) == order(2)[4 * done :]
            assert indices(loader, loader.sampler.epoch + 1) == order(3)
    for state in (inside[-1], after):
        loader = stateful(**options)
        loader.load_state_dict(state)
        assert indices(loader, 3) == order(3)


def test_it_resumes_twice_and_without_batching_and_from_another_ranks_state():
    second, third = stateful(batch_size=None), stateful(batch_size=None, rank=0)
    second.load_state_dict(states(stateful(batch_size=None), 1)[2])
    third.load_state_dict(states(second, 1)[1])
    assert indices(third) == order(1, rank=0)[5:]


def test_resuming_computes_no_index_before_the_position(monkeypatch):
    first = stateful(400_000, batch_size=50_000)
    next(iter(first))
    second, asked, take = stateful(400_000), [], DistributedSampler.take
    monkeypatch.setattr(
        DistributedSampler, "take", lambda *args: (asked.extend(args[1]), take(*args))[1]
    )
    second.load_state_dict(first.state_dict())
    assert next(iter(second)).tolist() == order(0, 400_000)[50_000:50_004]
    assert min(asked) == 50_000


@pytest.mark.parametrize(
    ("options", "epoch", "message"),
    [
        ({"ranks": 3}, 2, "num_replicas=2.*num_replicas=3.*redeal.torch.DataLoader"),
        ({"seed": 4}, 2, "seed=3.*seed=4"),
        ({"size": 22}, 2, "size=21.*size=22"),
        ({}, 0, r"set_epoch\(0\) would go back from the state's epoch 2"),
    ],
)
def test_a_state_that_would_lose_or_repeat_examples_is_refused(options, epoch, message):
    loader = stateful(**options)
    loader.load_state_dict(states(stateful(), 2)[0])
    with pytest.raises(redeal.StateError, match=message):
        indices(loader, epoch)


@pytest.mark.parametrize("change", [{"consumed": 12}, {"consumed": -1}, {"version": 2}])
def test_a_damaged_state_is_refused(change):
    one_pass = iter(DistributedSampler(21, 2, 1))
    with pytest.raises(redeal.StateError, match=r"damaged|upgrade"):
        one_pass.load_state_dict({**one_pass.state_dict(), **change})
