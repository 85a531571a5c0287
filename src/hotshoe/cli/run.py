"""`hotshoe run` starts a program with the stand-in for FlashAttention, and prints its receipts."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from hotshoe.cli.output import JSON_VERSION
from hotshoe.core.errors import InputError

SETTINGS = {"allow_interspersed_args": False}  # Options after the script belong to the script.


def run(
    program: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="With -m, a module.")
    ],
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="If absent: HOTSHOE_BACKEND, or auto.")
    ] = None,
    only: Annotated[
        str | None, typer.Option(metavar="fa2|fa3", help="Stand in for that generation alone.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the receipts as the last line of stderr.")
    ] = False,
) -> None:
    """Run a Python program whose flash_attn imports lead to hotshoe, then print its receipts."""
    from hotshoe.compat import _launch

    if not is_module and not _exists(program[0]):
        raise InputError(f"there is no script {program[0]!r}; for a module, put -m before its name")
    if backend is not None:
        from hotshoe.selection import names  # This imports torch, which is slow.

        names.parse(backend)
    outcome = _launch.run(["-m" if is_module else "--", *program], backend, only)
    for file in outcome.unreadable:
        typer.echo(f"hotshoe: {file} cannot be read as receipts", err=True)
    if as_json:
        receipts = [asdict(receipt) for receipt in outcome.receipts]
        report = dict(version=JSON_VERSION, status=outcome.status, receipts=receipts)
        typer.echo(f"\n{json.dumps(report)}", err=True)
    else:
        for line in [*map(str, outcome.receipts)] or ["no attention call went through hotshoe"]:
            typer.echo(f"hotshoe: {line}", err=True)
    raise typer.Exit(outcome.status)


def _exists(script: str) -> bool:
    try:
        return script == "-" or (bool(script) and Path(script).exists())
    except OSError:  # The name is too long, or its folder cannot be read.
        return False
