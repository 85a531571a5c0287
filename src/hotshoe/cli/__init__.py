"""The `hotshoe` command: parsing and printing only. Nothing here imports torch until it runs."""

import sys
from typing import Annotated

import typer

import hotshoe
from hotshoe.cli import bench, doctor, gate, programs, run, verify, watch
from hotshoe.core.errors import HotshoeError, InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(bench.bench)
app.command()(gate.compare)
app.command()(doctor.doctor)
app.command()(gate.gate)
app.command(context_settings=programs.SETTINGS)(run.run)
app.command()(verify.verify)
app.command(context_settings=programs.SETTINGS)(watch.watch)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"hotshoe {hotshoe.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """One strict attention call over every FlashAttention provider."""


def main() -> None:
    """Exit status: 0 holds, 1 does not hold, 2 wrong usage or unreadable input."""
    try:
        app(prog_name="hotshoe")
    except HotshoeError as error:
        typer.echo(f"hotshoe: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
