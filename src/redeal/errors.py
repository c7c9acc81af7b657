"""The library's errors, and the argument checks that raise them.

A message gives the value, the rule and the way out.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

__all__ = ["SamplerError", "StateError"]

MAX_SIZE = 2**62
MAX_SEED = 2**64 - 1

_T = TypeVar("_T")


class SamplerError(ValueError):
    """An argument, an order or a file that cannot be used."""


class StateError(SamplerError):
    """A saved state that is damaged, or that belongs to another run."""


def brief(value: object, limit: int = 80) -> str:
    """The value's `repr`, cut to a length that fits in a message."""
    text = repr(value.item() if isinstance(value, np.generic) else value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def check_int(name: str, value: Any, minimum: int = 0, maximum: int = MAX_SIZE) -> int:
    """Return `value` as a Python int. Floats and bools are refused, NumPy integers are not."""
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise SamplerError(
            f"{name}={brief(value)} is a {type(value).__name__}, not an integer: "
            f"pass an int of at least {minimum}"
        ) from None
    if number < minimum:
        raise SamplerError(f"{name}={number} is too small: it must be at least {minimum}")
    if number > maximum:
        raise SamplerError(f"{name}={number} is too large: it must be at most {maximum}")
    return number


def check_seed(value: Any, name: str = "seed") -> int:
    """Return a seed, which is any int from 0 to 2**64 - 1."""
    return check_int(name, value, 0, MAX_SEED)


def check_size(name: str, value: Any, minimum: int = 0) -> int:
    """Return a size that was given as an int or a dataset. Columns count by their rows."""
    if (columns := columns_of(value)) is None:
        sized = is_collection(value)
        return check_int(f"len({name})" if sized else name, len(value) if sized else value, minimum)
    return check_int(f"len({name})", count_rows(name, columns), minimum)


def count_rows(name: str, columns: Mapping[Any, Any]) -> int:
    """Return the length that all the columns must have."""
    lengths = {}
    for key, column in columns.items():
        if not is_collection(column):
            raise SamplerError(f"{name}[{key!r}]={brief(column)} is not a column: pass an array")
        lengths[key] = check_size(f"{name}[{key!r}]", column)
    if len(set(lengths.values())) > 1:
        raise SamplerError(
            f"the columns of {name} have unequal lengths, {brief(lengths, 300)}: "
            "every column needs one entry for each example"
        )
    return max(lengths.values(), default=0)


def is_collection(value: Any) -> bool:
    """Whether a value has entries, as text and an array of no dimensions do not."""
    sized = isinstance(value, Sized) and not isinstance(value, str | bytes)
    return sized and getattr(value, "ndim", 1) != 0


def columns_of(dataset: Any) -> Mapping[Any, Any] | None:
    """The columns of a dataset that is a dict or tuple of them, else None."""
    if isinstance(dataset, tuple) and all(map(is_collection, dataset)):
        return dict(enumerate(dataset))
    if not isinstance(dataset, Mapping) or (0 in dataset and len(dataset) - 1 in dataset):
        return None  # a dict that is keyed by index holds examples
    return dataset


def is_table(dataset: Any) -> bool:
    """Whether it is of pandas, Arrow or Polars, where an int looks up a label or a column."""
    packages = {cls.__module__.partition(".")[0] for cls in type(dataset).__mro__}
    return not packages.isdisjoint(("pandas", "pyarrow", "polars"))


def is_one_shot(iterable: Any) -> bool:
    """Whether it is an iterator that `iter` leaves where it stands."""
    if not isinstance(iterable, Iterator):
        return False
    # A class may rewind itself in `__iter__`, but not with a bare `return self`.
    code = getattr(type(iterable).__iter__, "__code__", None)
    return code is None or not code.co_names


def check_flag(name: str, value: Any) -> bool:
    """Return a bool. Anything else is most often a positional argument in the wrong place."""
    if not isinstance(value, bool | np.bool_):
        raise SamplerError(f"{name}={brief(value)} is not a bool: pass True or False")
    return bool(value)


def check_choice(name: str, value: Any, choices: tuple[_T, ...]) -> _T:
    """Return the one of `choices` that equals `value`."""
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise SamplerError(f"{name}={brief(value)} is not known: use one of {listed}")
    return choices[choices.index(value)]


def check_rank(
    rank: Any, world_size: Any, names: tuple[str, str] = ("rank", "world_size")
) -> tuple[int, int]:
    """Return a rank and the size of the world that it is in, under the caller's `names`."""
    world = check_int(names[1], world_size, 1)
    number = check_int(names[0], rank, -MAX_SIZE)
    if not 0 <= number < world:
        raise SamplerError(
            f"{names[0]}={number} is outside {names[1]}={world}: ranks are 0 to {world - 1}"
        )
    return number, world


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional dependency, so that a missing one names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error}. It comes with the "{extra}" extra: pip install "redeal[{extra}]", '
            f'or pip install ".[{extra}]" in a clone',
            name=error.name,
        ) from error
