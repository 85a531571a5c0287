"""The program that `hotshoe watch` or `hotshoe run` is told to start, checked before it starts."""

import os
import shutil
import sys
from dataclasses import asdict
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Annotated

import typer

from hotshoe.cli.output import JSON_VERSION
from hotshoe.core.errors import InputError
from hotshoe.observe.receipts import Receipt, to_json

SETTINGS = {"allow_interspersed_args": False}  # Options after the script belong to the script.

ModuleFlag = Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")]


def python_command(program: list[str], is_module: bool) -> list[str]:
    """The command line for a script, or for a module, and its arguments."""
    if is_module and not _has_module(program[0]):
        raise InputError(f"there is no module {program[0]!r}")
    if not is_module and not _exists(program[0]):
        raise InputError(f"there is no script {program[0]!r}; for a module, put -m before its name")
    return [sys.executable, "-m" if is_module else "--", *program]


def any_command(program: list[str], is_module: bool) -> list[str]:
    """After `--`, a name is looked for as a command first. Otherwise a script comes first."""
    follows_dashes = sys.argv[-len(program) - 1 :][:1] == ["--"]
    name = program[0]
    is_script = (
        not follows_dashes and _exists(name) and (name.endswith(".py") or os.sep not in name)
    )
    if not (is_module or is_script) and shutil.which(name):
        return program
    if follows_dashes and not (is_module or (name.endswith(".py") and _exists(name))):
        raise InputError(f"there is no command {name!r} that can be run")
    return python_command(program, is_module)


def receipts_json(status: int, receipts: list[Receipt]) -> str:
    return to_json(dict(version=JSON_VERSION, status=status, receipts=list(map(asdict, receipts))))


def _exists(script: str) -> bool:
    try:
        return script == "-" or (bool(script) and Path(script).exists())
    except (OSError, ValueError):  # The name is too long, or its folder cannot be read.
        return False


def _has_module(name: str) -> bool:
    """Look for it without importing the packages above it."""
    parts, path = name.split("."), None
    if not all(parts):
        return False
    for length in range(1, len(parts) + 1):
        wanted = ".".join(parts[:length])
        spec = PathFinder.find_spec(
            parts[length - 1], [str(Path.cwd()), *sys.path] if path is None else path
        )
        others = (it.find_spec(wanted, path) for it in sys.meta_path if it is not PathFinder)
        if (spec := spec or next(filter(None, others), None)) is None:
            return False
        path = list(spec.submodule_search_locations or ())
    return True
