import subprocess
import sys

import pytest

from redeal.streams import BaseNode, IterableSource, ShuffleTransformConfig, ShuffleTransformNode
from tests.streams.model import Counter, assert_exact_at_every_cut, shuffle, shuffled


def test_a_node_is_its_own_iterator_and_resets_itself_on_first_use():
    node = Counter(3)
    assert iter(node) is node
    assert list(node) == [0, 1, 2]
    assert list(node) == []
    assert Counter(3).state_dict() == {"at": 0}


def test_first_use_keeps_a_restored_state_though_the_subclass_never_calls_super():
    node = Counter(5)
    node.reset(initial_state={"at": 3})
    assert list(node) == [3, 4]


def test_a_subclass_written_for_torchdata_may_call_super():
    class Polite(BaseNode[int]):
        def __init__(self):
            super().__init__()

        def reset(self, initial_state=None):
            super().reset(initial_state)
            self.left = iter([1, 2])

        def next(self):
            return next(self.left)

    assert list(Polite()) == [1, 2]
    with pytest.raises(NotImplementedError, match="Polite must define get_state"):
        Polite().state_dict()


def test_a_new_node_whose_restore_failed_still_resets_itself():
    node = Counter(2)
    with pytest.raises(KeyError):
        node.reset({"other": 1})
    assert list(node) == [0, 1]


def test_next_and_get_state_work_on_a_new_node_of_the_library():
    assert IterableSource([7]).next() == shuffle([7]).next() == 7
    assert IterableSource([7]).get_state()["read"] == shuffle([7]).get_state()["read"] == 0


def test_an_override_of_next_is_not_bypassed():
    class Negated(ShuffleTransformNode):
        def next(self):
            return -super().next()

    class Doubled(IterableSource):
        def next(self):
            return 2 * super().next()

    node = Negated(Doubled(range(20)), ShuffleTransformConfig(4), 0, 0)
    assert list(node) == [-2 * item for item in shuffled(range(20), 4)]


def test_a_source_needs_the_protocol_and_no_base_class():
    class Duck:
        __init__, reset = Counter.__init__, Counter.reset.__wrapped__
        __next__, state_dict = Counter.next, Counter.get_state

    assert assert_exact_at_every_cut(lambda: shuffle(Duck(9)))[0] == shuffled(range(9), 4)


def test_importing_streams_loads_no_framework():
    frameworks = "{'torch', 'torchdata', 'datasets'}"
    code = f"import sys, redeal.streams; assert not {frameworks} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
