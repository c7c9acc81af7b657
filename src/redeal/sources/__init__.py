"""Datasets that are read by index."""

from typing import TYPE_CHECKING

from redeal.sources._concat import ConcatSource

if TYPE_CHECKING:
    from redeal.sources._cifar10 import Cifar10
else:

    def __getattr__(name: str) -> object:
        """`Cifar10` brings in the file readers, which a loader over arrays does not need."""
        if name != "Cifar10":
            raise AttributeError(f"module 'redeal.sources' has no attribute {name!r}")
        from redeal.sources._cifar10 import Cifar10

        return Cifar10


__all__ = ["Cifar10", "ConcatSource"]
