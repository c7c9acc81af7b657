"""The public names and signatures. `python -m tests.frozen.test_names` prints today's list.

A line of names.txt may be added, or gain an optional argument. None may go.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import typer

import redeal
from redeal.cli import _app

HERE = Path(__file__).parent
MODULES = [
    "",
    ".sources",
    ".streams",
    ".testing",
    ".torch",
    ".lightning",
    ".transformers",
    ".compat.mindspore",
    ".compat.mindspore.config",
]
PUBLIC_BASES = (redeal.Sampler, redeal.DistributedSampler, redeal.Loader, redeal.streams.BaseNode)
PROTOCOLS = ("__len__", "__iter__", "__next__", "__getitem__", "__getitems__")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def members(cls):
    """What the library's own classes give it: a framework's are the framework's to change."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("redeal.")]
    # What it inherits from a public class is listed there.
    shared = next((base.__mro__ for base in ours[1:] if base in PUBLIC_BASES), ())
    ours = [base for base in ours if base not in shared]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def describe(path, value):
    if inspect.isclass(value):
        own_init = getattr(value.__init__, "__module__", "").startswith("redeal.")
        yield path + (
            signature(value.__init__) if own_init and not issubclass(value, enum.Enum) else ""
        )
        for name in members(value):
            member = getattr(value, name, None)
            yield f"{path}.{name}" + (
                signature(member) if inspect.isroutine(member) and callable(member) else ""
            )
    else:
        yield path + (signature(value) if inspect.isfunction(value) else "")


def flags(path, command):
    for name, child in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", child)
    if command.params:
        yield " ".join(
            [path, *(option for p in command.params for option in p.opts + p.secondary_opts)]
        )


def public_names():
    for suffix in MODULES:
        module = importlib.import_module(f"redeal{suffix}")
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from flags("redeal", typer.main.get_command(_app))


def test_the_public_names_and_signatures_are_the_listed_ones():
    assert list(public_names()) == (HERE / "names.txt").read_text().splitlines()


def test_the_api_reference_has_every_public_name():
    page = (HERE.parent.parent / "docs" / "api.md").read_text()
    documented = [pkgutil.resolve_name(n) for n in re.findall(r"^::: (\S+)", page, re.M)]
    for suffix in MODULES[:-2]:
        module = importlib.import_module(f"redeal{suffix}")
        assert [name for name in module.__all__ if getattr(module, name) not in documented] == []


if __name__ == "__main__":
    print(*public_names(), sep="\n")
