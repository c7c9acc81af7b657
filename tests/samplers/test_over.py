import numpy as np
import pytest

import redeal
from redeal import (
    DistributedSampler,
    PKSampler,
    RandomSampler,
    SamplerError,
    SequentialSampler,
    StateError,
    SubsetSampler,
)
from tests.samplers.conformance import Conformance
from tests.samplers.users import Drifting, Growing, Shuffled

LABELS = np.arange(40) % 5


class TestOver(Conformance):
    make = staticmethod(lambda parent, child: parent.over(child))
    arguments = {"parent": RandomSampler(50, seed=1), "child": RandomSampler(900, seed=2)}
    changes = {"parent": RandomSampler(50, seed=3), "child": RandomSampler(900, seed=3)}
    golden = {
        0: [281, 153, 22, 250, 238, 709, 115, 205],
        5: [114, 509, 152, 816, 871, 877, 92, 464],
    }
    golden_fingerprint = "fb5720e3f0feb4d28491704a5edd7a03"


def test_the_parents_indices_are_positions_in_the_child_of_the_same_epoch():
    assert list(SubsetSampler([2, 0]).over([9, 8, 7])) == [7, 9]
    parent, child = RandomSampler(20, seed=1), Shuffled(30)
    expected = child.take(parent.take(range(20), 4), 4)
    assert parent.over(child).take(range(20), 4).tolist() == expected.tolist()


def test_a_parent_that_reaches_past_the_child_is_refused():
    with pytest.raises(SamplerError, match=r"gives 3, which is past the end of .* below 3"):
        SubsetSampler([0, 3]).over([9, 8, 7])
    with pytest.raises(SamplerError, match=r"Shuffled gives [3-9], which is past the end"):
        list(Shuffled(10).over([9, 8, 7]))


def test_the_length_follows_a_parent_that_changes_it():
    sampler = Growing().over(range(100, 200))
    sampler.set_epoch(2)
    assert (len(sampler), list(sampler)) == (12, list(range(100, 112)))


def test_groups_are_the_parents_or_those_of_a_child_that_is_read_in_order():
    groups = PKSampler(LABELS, 4)
    assert groups.over(range(100, 140)).group_size == 4
    assert SequentialSampler(20, start=4, num_samples=8).over(groups).group_size == 4
    assert SequentialSampler(20, start=1).over(groups).group_size == 1
    assert RandomSampler(20).over(groups).group_size == 1


def test_a_shard_that_would_split_the_childs_groups_is_refused():
    with pytest.raises(SamplerError, match=r"groups of 4 .* child\.into_distributed"):
        DistributedSampler(20, 2, 0).over(PKSampler(LABELS, 4))


def test_a_loader_sees_the_shard_the_seed_and_the_reach_of_the_parts():
    def loader(sampler, **options):
        return redeal.Loader(range(50), sampler=sampler, global_batch_size=2, **options)

    shard = DistributedSampler(20, 2, 0)
    for sampler in (shard.over(range(20)), RandomSampler(10).over(shard)):
        with pytest.raises(SamplerError, match="already one rank's"):
            loader(sampler)
    with pytest.raises(SamplerError, match="sampler's seed=7"):
        loader(SequentialSampler(5).over(RandomSampler(9, seed=7)), seed=8)
    with pytest.raises(SamplerError, match="reaches index 50"):
        loader(RandomSampler(2).over([0, 50]))


def test_a_child_whose_order_differs_at_resume_is_found_out():
    def loader():
        sampler = SequentialSampler(20).over(Drifting(20))
        return redeal.Loader(range(20), sampler=sampler, global_batch_size=4)

    first = loader()
    list(first), list(first)
    next(iter(first))
    with pytest.raises(StateError, match="Drifting yields another order"):
        loader().load_state_dict(first.state_dict())


def test_it_follows_the_epoch_of_its_parts_until_it_has_its_own():
    child = RandomSampler(30)
    sampler = SequentialSampler(30).over(child)
    child.set_epoch(2)
    assert list(sampler) == list(child)
    sampler.set_epoch(1)
    assert (list(sampler), child.epoch) == (child.take(range(30), 1).tolist(), 2)
