"""Stop anywhere, resume on any number of ranks, and get the same global batches."""

import importlib
from typing import TYPE_CHECKING

from redeal.errors import SamplerError, StateError

if TYPE_CHECKING:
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

# A name's module is imported when the name is first used, so a program pays only for its parts.
_HOMES = {
    "SampleTail": "layout",
    "Loader": "loader._loader",
    "Step": "loader._step",
    "consolidate": "progress._consolidate",
    "ConsolidatedSamplerState": "progress._consolidated",
    "load_state": "progress._files",
    "save_state": "progress._files",
    "SamplerState": "progress._recorded",
    "StatefulShardSampler": "progress._stateful",
    "Sampler": "samplers._base",
    "BatchingSampler": "samplers._batching",
    "BlockShuffleSampler": "samplers._block_shuffle",
    "BucketSampler": "samplers._bucket",
    "DistributedSampler": "samplers._distributed",
    "MixtureSampler": "samplers._mixture",
    "PKSampler": "samplers._pk",
    "RandomSampler": "samplers._random",
    "SequentialSampler": "samplers._sequential",
    "DatasetShard": "samplers._sharded",
    "ShardedLoader": "samplers._sharded",
    "SubsetSampler": "samplers._subset",
    "SubsetRandomSampler": "samplers._subset_random",
    "WeightedRandomSampler": "samplers._weighted",
    "DistributedWrapper": "samplers._wrapper",
    "ConcatSource": "sources._concat",
    "open": "sources._open",
}
_MODULES = ("compat", "lightning", "sources", "streams", "testing", "torch", "transformers")

if not TYPE_CHECKING:  # or type checkers would take any name to exist

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"redeal.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'redeal' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"redeal.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
