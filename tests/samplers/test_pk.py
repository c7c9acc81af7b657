from collections import Counter

import numpy as np
import pytest

import redeal
from redeal import PKSampler, SamplerError
from redeal.randomness import derive_key, words
from tests.samplers.conformance import Conformance
from tests.samplers.test_decks import specified_pass


def labels_of(sizes):
    """Classes of these sizes, interleaved."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return labels[np.argsort(np.arange(len(labels)) * 7919 % 1009, kind="stable")]


AWKWARD = labels_of(
    [1, 2, 3, 4, 5, 7, 8, 9, 13, 31, 32, 33, 63, 64, 65, 100, 5, 5, 6, 1, 11, 16, 57]
)
SMALL = labels_of([1, 3, 4, 5, 7, 8, 9, 23, 10, 6, 2])


class TestConformance(Conformance):
    make = PKSampler
    arguments = {"labels": SMALL, "k": 4, "p": 3, "shuffle": True, "num_samples": 72, "seed": 3}
    changes = {
        "labels": SMALL[::-1],
        "k": 2,
        "p": 6,
        "shuffle": False,
        "num_samples": 60,
        "seed": 4,
    }
    golden = {
        0: [18, 30, 73, 7, 22, 65, 77, 58, 0, 0, 0, 0],
        5: [7, 18, 73, 30, 29, 1, 55, 48, 23, 35, 23, 35],
    }
    golden_fingerprint = "8fd18b226f789830f18c1efcb2beabdc"


class TestConformanceWithAShortLastGroup(TestConformance):
    arguments = {**TestConformance.arguments, "num_samples": 61}
    golden = {
        0: [18, 30, 73, 7, 22, 65, 77, 58, 0, 0, 0, 0],
        5: [23, 35, 23, 35, 0, 0, 0, 0, 30, 73, 7, 18],
    }
    golden_fingerprint = "2934a847d8379594f82f2861371065e0"


class TestConformanceWithoutP(Conformance):
    make = PKSampler
    arguments = {"labels": SMALL, "k": 4}
    changes = {"labels": SMALL[1:], "k": 3, "p": 1}
    golden = {
        0: [42, 66, 54, 42, 61, 25, 49, 37, 73, 7, 30, 18],
        5: [53, 11, 41, 58, 20, 32, 68, 2, 18, 73, 30, 7],
    }
    golden_fingerprint = "a1a769ffa6315ccd4056e8fe5f8b66e2"


def assert_in_whole_passes(stream, members, from_the_start):
    """The stream can be cut into passes, of which only the first and last are not whole."""
    size = len(members)
    assert set(stream) <= set(members)
    assert any(
        all(
            len(set(part)) == len(part)
            for part in (
                stream[max(at, 0) : at + size] for at in range(cut - size, len(stream), size)
            )
        )
        for cut in ([0] if from_the_start else range(size))
    )


def assert_invariants(labels, k, p, first, epochs, **options):
    sampler = PKSampler(labels, k, p=p, **options)
    sizes, turns, drawn = np.bincount(labels), [], []
    for epoch in range(first, first + epochs):
        order = sampler.take(range(len(sampler)), epoch).tolist()
        groups = [order[at : at + k] for at in range(0, len(order), k)]
        classes = labels[[group[0] for group in groups]].tolist()
        assert labels[order].tolist() == np.repeat(classes, k)[: len(order)].tolist()
        for group, label in zip(groups, classes, strict=True):
            assert len(set(group)) == min(len(group), sizes[label])
        for at in range(0, len(classes), p or 1):
            batch = classes[at : at + (p or 1)]
            assert len(set(batch)) == len(batch)
        turns += classes
        drawn += order
    assert_in_whole_passes(turns, range(len(sizes)), first == 0)
    drawn = np.array(drawn)
    for label in range(len(sizes)):
        stream = drawn[labels[drawn] == label].tolist()
        assert_in_whole_passes(stream, np.flatnonzero(labels == label).tolist(), first == 0)


@pytest.mark.parametrize("k", [1, 3, 4, 32])
@pytest.mark.parametrize("p", [None, 1, 8, 12, 22, 23])
def test_the_invariants_hold_over_awkward_classes_and_lengths(k, p):
    batch = k * (p or 23)
    for count in (None, 5 * batch, 4 * batch + k, 4 * batch + 1, 5 * batch - 1):
        for first in (0, 2**62 - 8):
            assert_invariants(AWKWARD, k, p, first, 8, num_samples=count, seed=k)


@pytest.mark.parametrize("size", [5, 100])
@pytest.mark.parametrize("k", [4, 32])
def test_groups_and_batches_straddle_passes_without_repeats(size, k):
    assert_invariants(labels_of([size] * 23), k, 8, 0, 40, num_samples=8 * k * 7)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("count", [1, 3, 6, 13, 43])
def test_examples_that_a_short_group_leaves_out_come_next_in_their_class(count, shuffle):
    # With 11 classes, their turns start over at every multiple of 4,103 epochs.
    for first in (0, 4103 - 60, 4103 * 10**14 - 60):
        assert_invariants(SMALL, 4, 3, first, 120, num_samples=count, shuffle=shuffle)


def specified_epochs(labels, k, p, count, seed, epochs):
    """The order, by dealing one draw after another."""
    members = [np.flatnonzero(labels == label).tolist() for label in range(max(labels) + 1)]
    groups, drawn, turn = -(-count // k), Counter(), 0

    def card(key, size, hand, aligned, draw):
        return specified_pass(key, size, hand, aligned, draw // size)[draw % size]

    for _ in range(epochs):
        order = []
        while len(order) < count:
            label = card(derive_key(seed, "pk classes"), len(members), p, groups % p == 0, turn)
            key = int(words(derive_key(seed, "pk examples"), label)[0])
            for _ in range(min(k, count - len(order))):
                at = card(key, len(members[label]), k, count % k == 0, drawn[label])
                order.append(members[label][at])
                drawn[label] += 1
            turn += 1
        yield order


@pytest.mark.parametrize(("p", "count"), [(3, 48), (3, 52), (3, 47), (8, 64), (8, 50), (11, 45)])
def test_the_order_is_as_specified(p, count):
    sampler = PKSampler(SMALL, 4, p=p, num_samples=count, seed=9)
    for epoch, order in enumerate(specified_epochs(SMALL, 4, p, count, 9, 8)):
        assert sampler.take(range(count), epoch).tolist() == order


def test_far_epochs_never_change():
    whole, short = (PKSampler(SMALL, 4, p=3, num_samples=count) for count in (72, 61))
    assert whole.take(range(8), 2**62).tolist() == [10, 57, 76, 69, 37, 13, 49, 25]
    assert short.take(range(8), 2**62).tolist() == [0, 0, 0, 0, 7, 30, 18, 73]


def test_an_epoch_can_be_far_longer_than_the_dataset():
    sampler = PKSampler(SMALL, 4, p=3, num_samples=2**62 - 3)
    batch = SMALL[sampler.take(np.arange(12) + 12 * 2**58, epoch=5000)].reshape(3, 4)
    assert len(set(batch[:, 0])) == 3
    assert (batch == batch[:, :1]).all()


def test_without_p_an_epoch_is_one_group_of_each_class_and_unshuffled_it_ascends():
    labels = ["pear", "apple", "fig", "apple", "pear", "apple"]
    sampler = PKSampler(labels, 2, shuffle=False)
    assert list(sampler) == [1, 3, 2, 2, 0, 4]
    assert sampler.take(range(6), 1).tolist() == [5, 1, 2, 2, 0, 4]
    assert Counter(labels[index] for index in PKSampler(labels, 2)) == dict.fromkeys(labels, 2)


def test_with_p_an_epoch_is_the_whole_batches_that_the_dataset_would_fill():
    assert len(PKSampler(np.arange(100) % 10, 4, p=3)) == 96
    assert len(PKSampler([0, 1, 2], 4, p=3)) == 12
    assert list(PKSampler([0, 1, 2], 4, num_samples=0)) == []


def test_an_epoch_of_even_classes_is_every_example_once():
    sampler = PKSampler(np.arange(160) % 20, 4, p=4)
    for epoch in range(3):
        assert sorted(sampler.take(range(len(sampler)), epoch)) == list(range(160))


def test_every_step_is_p_by_k_with_no_group_split_across_a_change_of_world_size():
    labels = np.arange(1024) % 64
    sampler, state, steps = PKSampler(labels, 4, p=8), None, []
    for world, count in ((2, 11), (4, 21)):
        loaders = [
            redeal.Loader(
                labels, sampler=sampler, global_batch_size=32, rank=rank, world_size=world
            )
            for rank in range(world)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        steps += [[next(iter(loader)) for loader in loaders] for _ in range(count)]
        state = loaders[0].state_dict()
    for shares in steps:
        assert all(set(Counter(share.tolist()).values()) == {4} for share in shares)
        assert len(set(np.concatenate(shares))) == 8
    assert (
        np.concatenate([np.concatenate(s) for s in steps]).tolist()
        == labels[list(sampler)].tolist()
    )


def test_a_long_take_in_any_order_equals_its_parts():
    sampler = PKSampler(AWKWARD, 3, p=8, num_samples=70_001)
    positions = np.random.default_rng(0).permutation(70_001)
    sampler.set_epoch(2)
    assert np.array_equal(sampler.take(positions, 2), np.array(list(sampler))[positions])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k=0 is too small"),
        ({"k": 2**21}, "k=2097152 is too large"),
        ({"k": 2, "p": 0}, "p=0 is too small"),
        ({"k": 2, "p": 12}, "p=12 is more than the 11 classes"),
        ({"k": 2, "num_samples": -1}, "num_samples=-1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(SamplerError, match=message):
        PKSampler(SMALL, **arguments)
