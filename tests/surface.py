"""Prints all that programs may rely on: `python tests/surface.py > tests/data/surface.txt`."""

import ast
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer

import hotshoe
from hotshoe.cli import app
from hotshoe.core.options import FEATURES

PACKAGE = Path(hotshoe.__file__).parent
TAKE_A_CODE = ("Reason", "Finding", "Cause", "VersionConflict")
CODE_FAMILIES = re.compile(r"(unsupported|wrong|build|hub)(-[a-z0-9]+)+")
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
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    yield from (("$", name, "") for name in sorted(set(re.findall(r"\bHOTSHOE_[A-Z_]+", source))))


def reason_codes():
    """Those that the source spells out, and those that it derives from the features."""
    features = [name.replace("_", "-") for name in (*FEATURES, "softmax_scale")]
    codes = {f"{kind}-{name}" for kind in ("unsupported", "wrong") for name in features}
    codes |= {"unsupported-call", "wrong-output"}  # a first-use failure that needs no feature
    for node in (
        it for path in PACKAGE.rglob("*.py") for it in ast.walk(ast.parse(path.read_text()))
    ):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in TAKE_A_CODE and node.args:
            codes |= {it for it in literals(node.args[0]) if "-" in it or it == "unrecognised"}
        elif (isinstance(node, ast.keyword) and node.arg == "code") or (
            isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "code"
        ):
            codes |= set(literals(node.value))
        elif isinstance(node, ast.Constant) and CODE_FAMILIES.fullmatch(str(node.value)):
            codes.add(node.value)
    return sorted(codes)


def literals(node):
    if isinstance(node, ast.IfExp):
        return [*literals(node.body), *literals(node.orelse)]
    return [node.value] if isinstance(node, ast.Constant) else []


def fields_of(value, path=""):
    """The path of each field in a JSON value, such as `findings[].code`."""
    if isinstance(value, list):
        return {field for item in value for field in fields_of(item, f"{path}[]")}
    if not isinstance(value, dict):
        return set()
    inner = (fields_of(item, f"{path}.{name}") for name, item in value.items())
    return {f"{path}.{name}" for name in value}.union(*inner)


def listing():
    codes = (("code ", code) for code in reason_codes())
    return "".join(f"{''.join(entry)}\n" for entry in (*entries(), *codes))


if __name__ == "__main__":
    print(listing(), end="")
