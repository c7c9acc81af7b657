"""The loader on torch's worker processes."""

from redeal.errors import needs_extra

with needs_extra("torch"):
    from redeal.torch._loader import DataLoader

__all__ = ["DataLoader"]
