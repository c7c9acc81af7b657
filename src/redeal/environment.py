"""The process around us: the launcher's rank and the global random generators.

Torch is looked at only if the program has imported it.
"""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from redeal.errors import SamplerError, check_rank
from redeal.randomness import derive_key

__all__: list[str] = []


def resolve_rank(
    rank: Any, world_size: Any, names: tuple[str, str] = ("rank", "world_size")
) -> tuple[int, int]:
    """Fill in what is None from torch.distributed, else RANK and WORLD_SIZE, else 0 and 1."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        rank = distributed.get_rank() if rank is None else rank
        world_size = distributed.get_world_size() if world_size is None else world_size
    if world_size is None:
        world_size = _variable("WORLD_SIZE", 1)
    if rank is None:
        rank = _variable("RANK", 0)
    return check_rank(rank, world_size, names)


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name)
    try:
        return int(text) if text else default
    except ValueError:
        raise SamplerError(
            f"the environment variable {name}={text!r} is not an integer: "
            f"correct it, or pass {name.lower()}="
        ) from None


def seed_globals(key: int) -> None:
    """Seed the global generators of `random`, NumPy and torch (its CPU one)."""
    # All three are the Mersenne Twister, so one seed for all would give them the same numbers.
    other = derive_key(key, "globals")
    random.seed(key)
    np.random.seed(other >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(other)


@contextmanager
def globals_restored() -> Iterator[None]:
    """Put the global generators back as they were, whatever the block does to them."""
    torch = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
