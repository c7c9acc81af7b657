import numpy as np
import pytest

from redeal import DistributedWrapper, PKSampler, RandomSampler, SamplerError, SampleTail
from tests.samplers.conformance import Conformance, torch
from tests.samplers.users import Growing, Shuffled, TorchStyle


class TestConformance(Conformance):
    make = DistributedWrapper
    arguments = {"sampler": RandomSampler(100, seed=1), "num_replicas": 3, "rank": 1, "tail": "pad"}
    changes = {"sampler": RandomSampler(100, seed=2), "num_replicas": 4, "rank": 2, "tail": "drop"}
    golden = {0: [92, 70, 39, 53, 52, 48, 3, 38], 5: [39, 92, 35, 19, 13, 51, 42, 98]}
    golden_fingerprint = "b7914af62ddb3e3dbc38c39e30156c73"
    is_shard = True


@pytest.mark.parametrize("size", [0, 1, 2, 3, 10, 57])
@pytest.mark.parametrize("world", [1, 2, 3, 7])
@pytest.mark.parametrize("tail", SampleTail)
def test_a_rank_gets_every_wth_index_of_the_order_with_its_tail(size, world, tail):
    sampler = RandomSampler(size, seed=1)
    order = list(sampler)
    whole = {
        "uneven": order,
        "drop": order[: size - size % world],
        "pad": (order * world)[: size + -size % world],
    }[tail.value]
    for rank in range(world):
        part = sampler.into_distributed(world, rank, tail)
        assert (list(part), len(part)) == (whole[rank::world], len(whole[rank::world]))


@pytest.mark.parametrize("count", [4, 20, 22, 45])
@pytest.mark.parametrize("world", [2, 3, 7])
def test_no_group_is_split_between_ranks(count, world):
    sampler = PKSampler(np.arange(90) % 9, 4, num_samples=count)
    order = list(sampler)
    groups = [order[at : at + 4] for at in range(0, count, 4)]
    filled = [(group + order)[:4] for group in groups]
    expected = {
        "uneven": groups,
        "drop": groups[: count // (4 * world) * world],
        "pad": (filled * world)[: len(groups) + -len(groups) % world],
    }
    for tail, whole in expected.items():
        for rank in range(world):
            part = sampler.into_distributed(world, rank, tail)
            assert list(part) == [index for group in whole[rank::world] for index in group]
            assert part.group_size == 4


@pytest.mark.parametrize(
    "make", [lambda: Shuffled(30), lambda: torch(".utils.data").RandomSampler(range(30))]
)
def test_ranks_agree_on_a_sampler_that_draws_from_the_global_generators(make):
    epochs = set()
    for epoch in range(2):
        parts = [DistributedWrapper(make(), 3, rank).take(range(10), epoch) for rank in range(3)]
        assert sorted(np.concatenate(parts)) == list(range(30))
        epochs.add(tuple(parts[0]))
    assert len(epochs) == 2


def test_the_length_follows_a_sampler_that_changes_it():
    part = Growing().into_distributed(2, 1)
    part.set_epoch(3)
    assert (len(part), list(part)) == (7, [1, 3, 5, 7, 9, 11, 0])


@pytest.mark.parametrize("make", [lambda: RandomSampler(30), TorchStyle])
def test_set_epoch_on_the_wrapped_sampler_is_not_lost(make):
    sampler = make()
    part = DistributedWrapper(sampler, 2, 0)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert list(part) == list(sampler)[::2]


def test_a_part_can_be_split_again():
    assert list(DistributedWrapper(range(12), 2, 1).into_distributed(3, 1)) == [3, 9]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 0), "num_replicas=0"),
        ((2, 2), "rank=2 is outside num_replicas=2"),
        ((2, 0, "wrap"), "tail='wrap' is not known"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(SamplerError, match=message):
        RandomSampler(5).into_distributed(*arguments)
