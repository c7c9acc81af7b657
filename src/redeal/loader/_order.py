"""Which order and seed a loader's `sampler`, `shuffle` and `seed` arguments mean."""

from __future__ import annotations

from functools import partial
from typing import Any

from redeal.errors import SamplerError, brief, check_flag, check_seed
from redeal.loader._plan import check_reach, past_the_dataset
from redeal.samplers._base import Sampler
from redeal.samplers._custom import Listed, as_sampler, own_seed
from redeal.samplers._mixture import MixtureSampler
from redeal.samplers._random import RandomSampler
from redeal.samplers._sequential import SequentialSampler
from redeal.sources._concat import ConcatSource


def choose_order(
    dataset: Any, length: int, sampler: Any, shuffle: Any, seed: Any
) -> tuple[Sampler, int]:
    """The order over a dataset of `length` examples, and the run's seed."""
    shuffle = None if shuffle is None else check_flag("shuffle", shuffle)
    given = 0 if seed is None else check_seed(seed)
    if sampler is None:
        default = (
            SequentialSampler(length) if shuffle is False else RandomSampler(length, seed=given)
        )
        return default, given
    if shuffle:
        raise SamplerError(
            "shuffle=True cannot go with sampler=, which decides the order: leave one of them out"
        )
    order = as_sampler(sampler, given)
    own = own_seed(order)
    if order._is_shard:
        raise SamplerError(
            f"sampler={order!r} is already one rank's shard, and the loader would shard it again: "
            "pass the sampler of the whole dataset, or none"
        )
    if seed is not None and own not in (None, given):
        raise SamplerError(
            f"seed={given} differs from the sampler's seed={own}: give it to the sampler alone"
        )
    if order._bound is not None and order._bound > length:
        raise past_the_dataset(repr(order), order._bound - 1, length)
    if isinstance(order, MixtureSampler) and isinstance(dataset, ConcatSource):
        _check_parts(order, dataset)
    if isinstance(order, Listed):
        # Checked whole as it is listed, so that every rank raises, and before any step is taken.
        order.check = partial(check_reach, repr(order), length)
    return order, given if own is None else own


def _check_parts(mixture: MixtureSampler, joined: ConcatSource) -> None:
    """Sources that do not start where the parts do would be blended in other proportions."""
    lengths = [part.length for part in joined._parts]
    reordered = joined._names != mixture._names and set(joined._names) == set(mixture._names)
    shifted = len(lengths) == len(mixture._sizes) and lengths[:-1] != mixture._sizes[:-1]
    if reordered or shifted:
        sizes = dict(zip(mixture._names, mixture._sizes, strict=True))
        parts = dict(zip(joined._names, lengths, strict=True)) if joined._names else lengths
        raise SamplerError(
            f"the mixture's sizes are {brief(sizes, 200)}, but the ConcatSource joins "
            f"{brief(parts, 200)}: give both the same datasets in the same order"
        )
