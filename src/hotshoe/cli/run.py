"""`hotshoe run` starts a program with the stand-in for FlashAttention, and prints its receipts."""

import os
from typing import Annotated

import typer

from hotshoe.cli.programs import ModuleFlag, python_command, receipts_json


def run(
    program: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="With -m, a module.")
    ],
    is_module: ModuleFlag = False,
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
    from hotshoe.compat._failures import explanations
    from hotshoe.compat._importing import python_path
    from hotshoe.observe import launch
    from hotshoe.observe.audit import checked_limit
    from hotshoe.observe.log import gaps

    command = python_command(program, is_module)
    environment = os.environ | {"PYTHONPATH": python_path(os.environ, only)}
    if backend is not None:
        from hotshoe.selection import names  # This imports torch, which is slow.

        names.parse(backend)
        environment["HOTSHOE_BACKEND"] = backend
    status, log = launch.run(command, environment, limit=checked_limit(False))
    remarks = list(log._remarks)
    for line in gaps(remarks) if as_json else str(log).splitlines():
        typer.echo(f"hotshoe: {line}", err=True)
    for cause in explanations(remarks) if status else ():
        typer.echo(f"hotshoe: the program failed at {cause}", err=True)
    if as_json:
        typer.echo(f"\n{receipts_json(status, log.receipts)}", err=True)
    raise typer.Exit(status)
