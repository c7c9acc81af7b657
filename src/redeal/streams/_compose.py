"""The "compose" transform: other transforms, one after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from redeal.errors import SamplerError, brief
from redeal.streams._iterable import IterableSource
from redeal.streams._node import BaseNode, is_node
from redeal.streams._registry import BaseTransform, build_transform, register_transform
from redeal.streams._shard import ShardTransform
from redeal.streams._shuffle import ShuffleTransform


@dataclass(frozen=True)
class ComposeConfig:
    transforms: Sequence[Mapping[str, Any]]

    def __post_init__(self) -> None:
        if not isinstance(self.transforms, Sequence) or isinstance(self.transforms, str):
            raise SamplerError(
                f"transforms={brief(self.transforms)} is not a list: pass a list of "
                "configurations, first stage first"
            )


@register_transform("compose", ComposeConfig)
class ComposeTransform(BaseTransform):
    def __init__(self, cfg: ComposeConfig, rank: int, seed: int) -> None:
        super().__init__(cfg, rank, seed)
        self._stages: list[BaseTransform] = []
        for config in cfg.transforms:
            stage = build_transform(config, rank, seed)
            self._stages += stage._stages if isinstance(stage, ComposeTransform) else [stage]
        shuffled = False
        for stage in self._stages:
            shuffled |= isinstance(stage, ShuffleTransform)
            if shuffled and isinstance(stage, ShardTransform) and stage._world_size > 1:
                raise SamplerError(
                    '"shard" comes after "shuffle", whose order differs on every rank, so items '
                    'would be lost and repeated: put "shard" first'
                )

    def build(self, source: Any) -> BaseNode[Any]:
        node: BaseNode[Any] = source if is_node(source) else IterableSource(source)
        for stage in self._stages:
            node = stage.build(node)
        return node
