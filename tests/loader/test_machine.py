"""Any mix of steps, commits, cuts and resizes, against a model that keeps two numbers."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from redeal import RandomSampler
from tests.loader.ranks import Ranks, joined

LAYOUT = {
    "batch": st.integers(1, 20),
    "world_size": st.integers(1, 7),
    "tail": st.sampled_from(["uneven", "drop", "pad"]),
}


class Machine(RuleBasedStateMachine):
    @initialize(size=st.sampled_from([1, 2, 3, 16, 57, 70]), **LAYOUT)
    def start(self, size, batch, world_size, tail):
        self.size, self.saved = size, (0, 0)
        self.build(None, batch, world_size, tail)

    def build(self, state, batch, world_size, tail):
        self.batch = min(batch, self.size) if tail == "drop" else batch
        self.tail, self.world_size = tail, min(world_size, self.batch)
        options = {"global_batch_size": self.batch, "tail": tail, "auto_commit": False}
        self.ranks = Ranks(range(self.size), self.world_size, state, **options)
        self.saved = self.place = self.settled(*self.saved)
        self.pending = []

    def settled(self, epoch, position):
        needed = self.batch if self.tail == "drop" else 1
        return (epoch, position) if self.size - position >= needed else (epoch + 1, 0)

    @rule(limit=st.integers(1, 6))
    def read(self, limit):
        epoch, steps = self.place[0], self.ranks.shares(limit)
        order = RandomSampler(self.size).take(range(self.size), epoch).tolist()
        for shares in steps:
            assert self.place[0] == epoch
            position = self.place[1]
            assert joined(shares) == order[position : position + self.batch]
            sizes = [len(step.data) for step in shares]
            assert sizes == sorted(sizes, reverse=True)
            assert 1 <= sizes[-1] >= sizes[0] - 1
            assert self.tail == "uneven" or sum(sizes) == self.batch
            self.place = self.settled(epoch, position + self.batch)
            self.pending.append(self.place)
        assert len(steps) == limit or self.place[0] > epoch
        assert {loader.epoch for loader in self.ranks.loaders} == {self.place[0]}

    @precondition(lambda self: self.pending)
    @rule(data=st.data())
    def commit(self, data):
        count = data.draw(st.integers(1, len(self.pending)))
        for loader in self.ranks.loaders:
            loader.commit(count)
        self.saved, self.pending = self.pending[count - 1], self.pending[count:]

    @rule()
    def rewind(self):
        for loader in self.ranks.loaders:
            loader.rewind()
        self.place, self.pending = self.saved, []

    @rule(**LAYOUT)
    def cut_and_resize(self, batch, world_size, tail):
        self.build(self.ranks.state(), batch, world_size, tail)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=80, stateful_step_count=30)
