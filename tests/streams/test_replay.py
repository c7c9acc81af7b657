import json
import math
import random

import numpy as np
import pytest

from redeal import StateError
from tests.streams.model import Counter, Plain, restored, shuffle, shuffled, survive, take


@pytest.mark.parametrize(("count", "size"), [(330, 1), (330, 7), (256, 64), (500, 65)])
def test_every_cut_of_a_run_longer_than_the_replay_resumes(count, size):
    expected = shuffled(range(count), size)
    node = shuffle(range(count), size, "replay")
    for cut in range(count):
        resumed = restored(shuffle(range(count), size, "replay"), state := node.state_dict())
        assert resumed.state_dict() == state
        assert list(resumed) == expected[cut:]
        next(node)


def test_a_restore_reads_about_b_ln_b_items_however_far_the_run_has_got():
    node = shuffle(Counter(10**9), 200, "replay")
    for _ in range(10):
        take(node, 9_999)
        resumed = restored(shuffle(source := Counter(10**9), 200, "replay"), node.state_dict())
        assert 200 < source.reads < 3 * 200 * math.log(200)
        assert take(resumed, 2000) == take(node, 2000)


def test_a_finished_state_reads_nothing_again():
    list(node := shuffle(Counter(50), 8, "replay"))
    assert list(restored(shuffle(source := Counter(50), 8, "replay"), node.state_dict())) == []
    assert source.reads == 0


def test_the_state_holds_no_item():
    take(node := shuffle(["secret" * 200] * 5000, 1000, "replay"), 2000)
    text = json.dumps(node.state_dict())
    assert "secret" not in text
    assert len(text) < 2000


def test_an_error_leaves_the_state_once_the_replay_starts_after_it():
    node = shuffle(Counter(1000, bad=[1]), 4, "replay")
    with pytest.raises(OSError, match="1"):
        next(node)
    assert node.state_dict()["replay"] == [[0, {"at": 0}], [1, {"at": 2}]]
    take(node, 500)
    assert len(node.state_dict()["replay"]) == 1


class Summed(Counter):
    """Its state has a sum of the data so far."""

    def __init__(self, count, step):
        super().__init__(count)
        self.step = step

    def next(self):
        item = super().next() * self.step
        self.state["sum"] = self.state.get("sum", 0) + item
        return item


@pytest.mark.parametrize(
    ("saver", "cut", "message"),
    [
        (lambda: Summed(30, 2), 9, r"another state \(source.sum is 78, and was 156\)"),
        (lambda: Summed(90, 1), 40, "ended before the 44 items"),
        (lambda: Summed(20, 1), 18, "went on past the 20 items"),
    ],
)
@pytest.mark.parametrize("before", [0, 5])
def test_a_source_that_does_not_repeat_is_refused_and_nothing_changes(saver, cut, message, before):
    take(other := shuffle(saver(), 4, "replay"), cut)
    head = take(node := shuffle(Summed(30, 1), 4, "replay"), before)
    with pytest.raises(StateError, match=f"{message}.*repeats exactly"):
        node.reset(other.state_dict())
    assert head + list(node) == shuffled(range(30), 4)


def test_a_new_error_during_the_replay_passes_through_and_the_restore_can_be_tried_again():
    take(other := shuffle(Counter(40), 4, "replay"), 20)
    head = take(node := shuffle(Counter(40, flaky=[15]), 4, "replay"), 2)
    state = node.state_dict()
    with pytest.raises(OSError, match="15"):
        node.reset(other.state_dict())
    assert node.state_dict() == state
    assert head + take(node, 3) == shuffled(range(40), 4)[:5]
    assert survive(restored(node, other.state_dict())) == list(other)


def test_a_replay_that_starts_too_late_is_refused():
    take(node := shuffle(Counter(999), 50, "replay"), 590)
    with pytest.raises(StateError, match="damaged"):
        node.reset({**node.state_dict(), "replay": [[576, {"at": 576}]]})
    assert list(node) == shuffled(range(999), 50)[590:]


def test_a_source_state_is_recognised_after_json_has_changed_its_types():
    class Typed(Counter):
        def get_state(self):
            return {**self.state, "pair": (1, 2), "by_number": {3: math.nan}}

    take(node := shuffle(Typed(30), 4, "replay"), 9)
    assert list(restored(shuffle(Typed(30), 4, "replay"), node.state_dict())) == list(node)


def test_a_source_state_may_hold_arrays_and_generators():
    class Seeded(Counter):
        def get_state(self):
            generators = [random.Random(0), np.random.default_rng(0)]
            return {**self.state, "array": np.arange(3), "generators": generators}

    take(node := shuffle(Seeded(30), 4, "replay"), 9)
    (resumed := shuffle(Seeded(30), 4, "replay")).reset(node.state_dict())
    assert list(resumed) == list(node)


def test_a_shorter_iterable_is_refused_and_the_node_reads_on():
    take(other := shuffle(Plain(range(500)), 4, "replay"), 400)
    head = take(node := shuffle(Plain(range(390)), 4, "replay"), 100)
    with pytest.raises(StateError, match="ended"):
        node.reset(other.state_dict())
    assert head + list(node) == shuffled(range(390), 4)
