"""All the ranks of a job, played in one process."""

import json
from itertools import islice

import numpy as np

import redeal


class Ranks:
    def __init__(self, dataset, world_size=1, state=None, make=None, **options):
        make = make or redeal.Loader
        self.loaders = [
            make(dataset, rank=rank, world_size=world_size, **options) for rank in range(world_size)
        ]
        if state is not None:
            for loader in self.loaders:
                loader.load_state_dict(json.loads(json.dumps(state)))

    def shares(self, limit=None):
        """One pass, or its first steps: a tuple of every rank's `Step` for each."""
        return list(islice(zip(*(loader.steps() for loader in self.loaders), strict=True), limit))

    def one_pass(self, limit=None):
        """The same, as each step's valid indices in rank order."""
        return [joined(shares) for shares in self.shares(limit)]

    def take(self, count):
        """The next global batches, over as many passes as that needs."""
        batches = []
        while len(batches) < count:
            batches += self.one_pass(count - len(batches))
        return batches

    def state(self):
        states = [loader.state_dict() for loader in self.loaders]
        assert all(state == states[0] for state in states)
        return states[0]


def joined(shares):
    return np.concatenate([step.indices[step.valid] for step in shares]).tolist()


def flat(batches):
    return [index for batch in batches for index in batch]
