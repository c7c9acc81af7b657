"""Stop anywhere, resume on any number of ranks, and get the same global batches."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from redeal.errors import SamplerError, StateError
from redeal.layout import SampleTail
from redeal.loader._loader import Loader
from redeal.loader._step import Step
from redeal.progress._consolidate import consolidate
from redeal.progress._consolidated import ConsolidatedSamplerState
from redeal.progress._files import load_state, save_state
from redeal.progress._recorded import SamplerState
from redeal.progress._stateful import StatefulShardSampler
from redeal.samplers._base import Sampler
from redeal.samplers._batching import BatchingSampler
from redeal.samplers._block_shuffle import BlockShuffleSampler
from redeal.samplers._bucket import BucketSampler
from redeal.samplers._distributed import DistributedSampler
from redeal.samplers._mixture import MixtureSampler
from redeal.samplers._pk import PKSampler
from redeal.samplers._random import RandomSampler
from redeal.samplers._sequential import SequentialSampler
from redeal.samplers._sharded import DatasetShard, ShardedLoader
from redeal.samplers._subset import SubsetSampler
from redeal.samplers._subset_random import SubsetRandomSampler
from redeal.samplers._weighted import WeightedRandomSampler
from redeal.samplers._wrapper import DistributedWrapper
from redeal.sources._concat import ConcatSource
from redeal.sources._open import open

__version__ = "0.1.0"

__all__ = [
    "BatchingSampler",
    "BlockShuffleSampler",
    "BucketSampler",
    "ConcatSource",
    "ConsolidatedSamplerState",
    "DatasetShard",
    "DistributedSampler",
    "DistributedWrapper",
    "Loader",
    "MixtureSampler",
    "PKSampler",
    "RandomSampler",
    "SampleTail",
    "Sampler",
    "SamplerError",
    "SamplerState",
    "SequentialSampler",
    "ShardedLoader",
    "StateError",
    "StatefulShardSampler",
    "Step",
    "SubsetRandomSampler",
    "SubsetSampler",
    "WeightedRandomSampler",
    "consolidate",
    "load_state",
    "open",
    "save_state",
]

if not _TYPE_CHECKING:  # or type checkers would take any name to exist

    def __getattr__(name: str) -> object:
        """Import `redeal.torch` and the other optional modules when they are first used."""
        if name in ("compat", "lightning", "streams", "testing", "torch", "transformers"):
            return _import_module(f"redeal.{name}")
        raise AttributeError(f"module 'redeal' has no attribute {name!r}")
