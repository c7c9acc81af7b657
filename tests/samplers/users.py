"""Samplers as users write them."""

import random

import numpy as np

from redeal import Sampler
from tests.samplers.conformance import torch


class Shuffled(Sampler):
    """Draws from all three global generators."""

    def __init__(self, size):
        self.size = size
        torch()  # only a torch that is already imported gets seeded

    def __iter__(self):
        order = np.random.permutation(self.size)[torch().randperm(self.size).numpy()].tolist()
        random.shuffle(order)
        return iter(order)


class Drifting(Sampler):
    """Its generator carries on between epochs, so an epoch cannot be reached directly."""

    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(self.size))


class Growing(Sampler):
    def __iter__(self):
        return iter(range(10 + self.epoch))


class TorchStyle:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(30).tolist())
