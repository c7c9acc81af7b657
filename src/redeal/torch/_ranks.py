"""A loader among torch.distributed's processes: its data rank, and whether they all agree."""

from __future__ import annotations

from collections import Counter
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Subset

from redeal.errors import SamplerError, brief
from redeal.loader._contents import plain
from redeal.loader._loader import Loader
from redeal.randomness import digest
from redeal.sources._readers import as_reader

_MODEL_DIMENSIONS = {"tp", "pp", "cp", "sp", "tensor_parallel", "pipeline_parallel"}
_SUMMARY_BYTES = 2048  # a state is under 1 kB
_PROBES = 16


def data_rank(group: Any) -> tuple[int, int]:
    """This process's rank in a process group or a `DeviceMesh`, and the size of that."""
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    if not isinstance(group, DeviceMesh) or (place := group.get_coordinate()) is None:
        raise SamplerError(
            f"group={brief(group)} is not a process group or DeviceMesh that holds this process: "
            "pass the data-parallel one that it is in"
        )
    for name in sorted(_MODEL_DIMENSIONS.intersection(group.mesh_dim_names or ())):
        raise SamplerError(
            f"group= is a mesh with the dimension {name!r}, along which peers need the same "
            'batch: pass only its data dimensions, as in mesh["dp"]'
        )
    return int(np.ravel_multi_index(tuple(place), group.shape)), group.size()


def check_ranks(loader: Loader, group: dist.ProcessGroup | None) -> None:
    """Raise on every process of `group` unless their loaders deal out one and the same order."""
    if not (dist.is_available() and dist.is_initialized()):
        if loader.world_size == 1:
            return
        raise SamplerError(
            f"the loader has world_size={loader.world_size}, and there is no process group to "
            "compare its ranks in: call torch.distributed.init_process_group first"
        )
    processes = dist.get_process_group_ranks(group or dist.group.WORLD)
    ranks, summaries = zip(*_gather((loader.rank, _summary(loader)), group), strict=True)
    for field in summaries[0]:
        values = [summary[field] for summary in summaries]
        usual = Counter(values).most_common(1)[0][0]
        if odd := [at for at, value in enumerate(values) if value != usual]:
            others = f" (as do {len(odd) - 1} more)" if len(odd) > 1 else ""
            raise SamplerError(
                f"rank {processes[odd[0]]} differs{others}: its {field} is {values[odd[0]]!r} and "
                f"rank {processes[values.index(usual)]}'s is {usual!r}, so their shares would "
                "overlap. Give every rank the same data, arguments and state"
            )
    counts = np.bincount(ranks, minlength=loader.world_size)
    if counts.min() != counts.max():
        crowded = int(counts.argmax())
        holders = [
            process for process, rank in zip(processes, ranks, strict=True) if rank == crowded
        ]
        raise SamplerError(
            f"share {crowded} of world_size={loader.world_size} goes to ranks {brief(holders)}, "
            f"and share {counts.argmin()} to {counts.min()} ranks: each share needs as many. "
            "Correct rank= and world_size=, or pass group="
        )


def _summary(loader: Loader) -> dict[str, Any]:
    """All that decides a step, causes before effects. The first that differs is reported."""
    at = loader._cursor.next
    state = loader._run.save(at)
    return {
        "dataset length": state["dataset_length"],
        "source_id": state["source_id"],
        "digest of the data": "" if state["source_id"] else _probe(loader.dataset),
        "seed": state["seed"],
        "position": f"{at.position} of epoch {at.epoch}",
        "sampler": f"{state['sampler']}, fingerprint {loader._run.sampler.fingerprint[:32]}",
        "global_batch_size": loader.global_batch_size,
        "tail": loader._tail.value,
        "world_size": loader.world_size,
    }


def _probe(dataset: Any) -> str:
    """A digest of a few rows, where reading them runs none of the user's code.

    It catches a split or a shuffle that each rank made with a seed of its own.
    """
    if isinstance(dataset, Subset):
        return digest(_probe(np.asarray(dataset.indices)), _probe(dataset.dataset))
    reader = as_reader(dataset)
    if not (reader.inert and reader.columnar):
        return ""
    rows = np.array([at * (reader.length - 1) // (_PROBES - 1) for at in range(_PROBES)])
    return digest(plain(reader.columns(rows)))


def _gather(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Every process's value. JSON of a fixed size needs one collective, and no unpickling."""
    devices = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    text = bytearray(msgspec.json.encode(value).ljust(_SUMMARY_BYTES))
    mine = torch.frombuffer(text, dtype=torch.uint8).to("cpu" if "cpu" in devices else devices[0])
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, mine, group)
    return [msgspec.json.decode(row.tobytes()) for row in torch.stack(everyone).cpu().numpy()]
