"""Prints all that programs may rely on: `python tests/surface.py > tests/data/surface.txt`."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer

import hotshoe
from hotshoe.cli import app

# The stand-in's functions are held to the originals' signatures, in tests/compat.
MODULES = ("hotshoe", "hotshoe.compat", "hotshoe.distributed", "hotshoe.gate", "hotshoe.hub")


def parameters(function):
    """The signature without its annotations."""
    signature = inspect.signature(function)
    bare = [it.replace(annotation=it.empty) for it in signature.parameters.values()]
    return str(inspect.Signature([it for it in bare if it.name != "self"]))


def members(kind):
    fields = [it.name for it in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = [base for base in kind.__mro__ if base.__module__.startswith("hotshoe.")]
    declared = [name for base in own for name in (*inspect.get_annotations(base), *vars(base))]
    for name in sorted({*fields, *declared}):
        member = getattr(kind, name, None)
        if not name.startswith("_"):
            yield name, parameters(member) if inspect.isfunction(member) else ""


def entries():
    """Each with its owner, its name, and what else is fixed about it."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, owner = getattr(module, name), f"{module.__name__}."
            if inspect.isclass(value):
                bases = [it.__name__ for it in value.__mro__[1:] if it.__module__ == "builtins"]
                yield owner, name, f": {bases[0]}" if issubclass(value, Exception) else ""
                yield from ((f"{owner}{name}.", *member) for member in members(value))
            else:
                yield owner, name, parameters(value)
    for name, command in typer.main.get_command(app).commands.items():
        flags = sorted(flag for it in command.params for flag in it.opts if flag.startswith("-"))
        yield from ((f"hotshoe {name} ", flag, "") for flag in flags)
    source = "".join(path.read_text() for path in Path(hotshoe.__file__).parent.rglob("*.py"))
    yield from (("$", name, "") for name in sorted(set(re.findall(r"\bHOTSHOE_[A-Z_]+", source))))


def listing():
    return "".join(f"{''.join(entry)}\n" for entry in entries())


if __name__ == "__main__":
    print(listing(), end="")
