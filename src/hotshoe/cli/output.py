"""How every command prints: a table or one JSON object on stdout, progress on stderr."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hotshoe.verify.results import Result, ResultFile, describe_setup

JSON_VERSION = 1

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
CaseOption = Annotated[
    list[str] | None,
    typer.Option(help="Only the cases with this in their name; * is any text. Repeatable."),
]
OutputOption = Annotated[
    Path | None, typer.Option(help="Add each result to this file as it arrives, as a line of JSON.")
]

_Item = TypeVar("_Item")


def print_json(**fields: object) -> None:
    typer.echo(json.dumps({"version": JSON_VERSION, **fields}, indent=2, allow_nan=False))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], stderr: bool = False
) -> None:
    """Prints cells as plain text, never as markup. Piped output is not wrapped."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(Text(column), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(stderr=stderr)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def with_progress(items: Sequence[_Item], doing: str) -> Iterator[_Item]:
    for number, item in enumerate(items, 1):
        typer.echo(f"[{number}/{len(items)}] {doing} {item}", err=True)
        yield item


class Recorder:
    """Shows each result on stderr as it arrives, and adds it to the `--output` file."""

    def __init__(self, output: Path | None, device: str, **settings: object) -> None:
        self._file = ResultFile(output, describe_setup(device) | settings) if output else None

    def __call__(self, result: Result) -> None:
        if self._file is not None:
            self._file.add(result)
        typer.echo(f"  {result}", err=True)
