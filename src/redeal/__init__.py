"""Stop anywhere, resume on any number of ranks, and get the same global batches."""

import importlib
from typing import Any

_HOMES = {
    "SamplerError": "errors",
    "StateError": "errors",
    "SampleTail": "layout",
    "Sampler": "samplers._base",
    "SequentialSampler": "samplers._sequential",
    "RandomSampler": "samplers._random",
    "SubsetSampler": "samplers._subset",
    "SubsetRandomSampler": "samplers._subset_random",
    "WeightedRandomSampler": "samplers._weighted",
    "PKSampler": "samplers._pk",
    "DistributedSampler": "samplers._distributed",
    "DistributedWrapper": "samplers._wrapper",
    "BatchingSampler": "samplers._batching",
    "ShardedLoader": "samplers._sharded",
    "DatasetShard": "samplers._sharded",
    "MixtureSampler": "samplers._mixture",
    "BucketSampler": "samplers._bucket",
    "BlockShuffleSampler": "samplers._block_shuffle",
    "StatefulShardSampler": "progress._stateful",
    "SamplerState": "progress._recorded",
    "ConsolidatedSamplerState": "progress._consolidated",
    "consolidate": "progress._consolidate",
    "save_state": "progress._files",
    "load_state": "progress._files",
    "ConcatSource": "sources._concat",
    "open": "sources._open",
    "Loader": "loader._loader",
    "Step": "loader._step",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"redeal.{_HOMES[name]}"), name)
