"""Datasets that are read by index."""

from redeal.sources._cifar10 import Cifar10
from redeal.sources._concat import ConcatSource

__all__ = ["Cifar10", "ConcatSource"]
