"""How every command prints: a table or one JSON object on stdout, progress on stderr."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

JSON_VERSION = 1

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_Item = TypeVar("_Item")


def print_json(**fields: object) -> None:
    typer.echo(json.dumps({"version": JSON_VERSION, **fields}, indent=2, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells are plain text, never markup. Piped output is not wrapped."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(Text(column), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def with_progress(items: Sequence[_Item], doing: str) -> Iterator[_Item]:
    for number, item in enumerate(items, 1):
        typer.echo(f"[{number}/{len(items)}] {doing} {item}", err=True)
        yield item
