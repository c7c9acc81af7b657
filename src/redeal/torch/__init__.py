"""The loader on torch's worker processes, and a sampler for torch's own loaders."""

from redeal.errors import needs_extra

with needs_extra("torch"):
    from redeal.torch._loader import DataLoader
    from redeal.torch._sampler import DistributedSampler

__all__ = ["DataLoader", "DistributedSampler"]
