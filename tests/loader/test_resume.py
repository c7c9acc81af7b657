"""A resumed run is the run that never stopped."""

import random
import threading

import numpy as np
import pytest

import redeal
from redeal import Loader, RandomSampler
from tests.loader.ranks import Ranks, flat


def test_another_world_and_batch_size_go_on_from_the_same_position():
    first = Ranks(range(16), 1, global_batch_size=4, shuffle=False)
    first.take(1)
    second = Ranks(range(16), 2, first.state(), global_batch_size=8, shuffle=False)
    assert second.one_pass() == [list(range(4, 12)), list(range(12, 16))]


@pytest.mark.parametrize("world_size", [16, 4])
def test_one_ranks_state_serves_any_world(world_size):
    reference = Ranks(range(1024), global_batch_size=32).one_pass()
    first = Ranks(range(1024), 8, global_batch_size=32)
    assert first.take(5) == reference[:5]
    rest = Ranks(range(1024), world_size, first.state(), global_batch_size=32).one_pass()
    assert len(rest) == 27
    assert rest == reference[5:]


def test_worlds_that_do_not_divide_the_batch_see_each_index_once():
    dataset, state, batches = range(364_672), None, []
    for world_size, limit in [(24, 700), (20, 900), (7, None)]:
        ranks = Ranks(dataset, world_size, state, global_batch_size=144)
        batches += ranks.one_pass(limit)
        state = ranks.state()
    assert batches == Ranks(dataset, global_batch_size=144).one_pass()
    assert sorted(flat(batches)) == list(dataset)


@pytest.mark.parametrize("workers", range(5))
def test_a_transform_draws_the_same_numbers_after_a_resume_and_new_ones_next_epoch(workers):
    def make(num_workers):
        return Loader(
            range(11),
            global_batch_size=1,
            transform=lambda index, rng: (index, rng.random()),
            collate_fn=lambda examples: examples[0],
            num_workers=num_workers,
        )

    uncut = make(0)
    reference, later = list(uncut), list(uncut)
    first, second = make(workers), make(4 - workers)
    batches = iter(first)
    pairs = [next(batches) for _ in range(5)]
    second.load_state_dict(first.state_dict())
    assert pairs + list(second) == reference
    assert len({number for _, number in reference + later}) == 22


@pytest.mark.parametrize("cut", range(16))
def test_every_cut_of_three_epochs_resumes(cut):
    reference = Ranks(range(100), global_batch_size=20).take(15)
    first = Ranks(range(100), 4, global_batch_size=20)
    prefix = first.take(cut)
    rest = Ranks(range(100), 4, first.state(), global_batch_size=20).take(15 - cut)
    assert prefix + rest == reference


def test_other_users_of_randomness_do_not_disturb_a_resume():
    reference = Ranks(range(50), global_batch_size=10).take(20)
    first = Ranks(range(50), global_batch_size=10)
    first.take(12)
    random.seed(9)
    np.random.seed(9)
    np.random.shuffle(list(Loader(range(50), global_batch_size=3)))
    assert Ranks(range(50), 2, first.state(), global_batch_size=10).take(8) == reference[12:]


@pytest.mark.parametrize("tail", ["uneven", "drop", "pad"])
@pytest.mark.parametrize("saved_inside", [True, False])
@pytest.mark.parametrize("loop", ["plain", "set_epoch", "set_epoch from the saved one"])
def test_a_save_at_an_epochs_end_loses_no_epoch_and_repeats_none(tail, saved_inside, loop):
    def make():
        return Loader(range(10), global_batch_size=4, tail=tail)

    uncut, first, second = make(), make(), make()
    reference = [batch.tolist() for _ in range(3) for batch in uncut]
    seen = []
    for batch in first:
        seen.append(batch.tolist())
        state = first.state_dict()
    state = state if saved_inside else first.state_dict()
    assert (state["epoch"], state["consumed"]) == (0, 10)
    second.load_state_dict(state)
    for epoch in range(0 if "saved" in loop else second.epoch, 3):
        if loop != "plain":
            second.set_epoch(epoch)
        seen += [batch.tolist() for batch in second]
    assert seen == reference


def test_the_first_pass_after_a_resume_is_short_and_later_ones_are_whole():
    first = Ranks(range(100), global_batch_size=4)
    first.take(21)
    second = Ranks(range(100), 1, first.state(), global_batch_size=4)
    assert [len(second.one_pass()) for _ in range(3)] == [4, 25, 25]


def test_prefetched_batches_are_not_committed():
    filled = threading.Event()

    def transform(index, rng):
        if index == 4 * 5 - 1:
            filled.set()
        return index

    loader = Loader(
        range(200), global_batch_size=4, shuffle=False, transform=transform, num_workers=2
    )
    batches = iter(loader)
    next(batches)
    assert filled.wait(30)
    assert loader.state_dict()["consumed"] == 4


def test_a_late_resume_reads_no_skipped_example():
    reads = []

    class Counted:
        def __len__(self):
            return 30_000_000

        def __getitem__(self, index):
            reads.append(index)
            return index

    first, second = (Loader(Counted(), global_batch_size=32) for _ in range(2))
    first.seek(0, 660_000 * 32)
    second.load_state_dict(first.state_dict())
    next(iter(second))
    assert reads == RandomSampler(30_000_000).take(660_000 * 32 + np.arange(32)).tolist()


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(("tail", "steps"), [("uneven", 2), ("drop", 2), ("drop", 3)])
def test_a_checkpoint_from_one_long_epoch_loads_into_a_longer_one(replacement, tail, steps):
    def ranks(num_samples, state=None):
        sampler = RandomSampler(10, replacement, num_samples)
        return Ranks(range(10), 2, state, sampler=sampler, global_batch_size=8, tail=tail)

    first = ranks(27)
    prefix = first.take(steps)
    assert prefix + ranks(80, first.state()).one_pass() == ranks(80).one_pass()


def test_a_finished_long_epoch_goes_on_when_it_is_made_longer():
    first = Ranks(range(10), sampler=RandomSampler(10, num_samples=27), global_batch_size=8)
    prefix = first.one_pass()
    longer = RandomSampler(10, num_samples=40)
    rest = Ranks(range(10), 3, first.state(), sampler=longer, global_batch_size=8).one_pass()
    assert flat(prefix + rest) == list(longer)


def test_an_epoch_whose_tail_was_dropped_stays_finished_under_a_smaller_batch():
    first = Ranks(range(10), global_batch_size=4, tail="drop")
    first.one_pass()
    second = Ranks(range(10), 1, first.state(), global_batch_size=2, tail="drop")
    assert second.loaders[0].epoch == 1
    assert second.state() == first.state()


def test_an_epoch_with_no_whole_step_left_is_finished():
    first = Ranks(range(10), global_batch_size=2)
    first.take(4)
    (loader,) = Ranks(range(10), 1, first.state(), global_batch_size=4, tail="drop").loaders
    assert (loader.epoch, loader.steps_left) == (1, 2)


def test_a_listed_order_may_have_another_length_in_each_epoch():
    class Growing(redeal.Sampler):
        def __iter__(self):
            return iter(range(3 + 2 * self.epoch))

    first = Ranks(range(9), 2, sampler=Growing(), global_batch_size=2)
    prefix = first.take(3)
    rest = Ranks(range(9), 1, first.state(), sampler=Growing(), global_batch_size=2).take(3)
    assert prefix + rest == [[0, 1], [2], [0, 1], [2, 3], [4], [0, 1]]
