"""The options of `hotshoe doctor`, and how its report is printed."""

from dataclasses import asdict
from typing import Annotated

import typer

from hotshoe.cli.output import JsonFlag, print_json, print_table
from hotshoe.core.errors import InputError
from hotshoe.diagnosis.report import Report


def doctor(
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Exit 1 unless this backend runs. Repeatable."),
    ] = None,
    source: Annotated[
        list[str] | None,
        typer.Option(
            "--from",
            metavar="FILE",
            help="Diagnose another machine from its log or report; - is stdin. Repeatable.",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Describe a machine, or amend --from: torch=2.13, cuda=13.0, kernels=0.14.1, ...",
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds allowed for each provider.")] = 300,
    as_json: JsonFlag = False,
) -> None:
    """Show which providers run, why the others do not, and what fixes them."""
    from hotshoe.diagnosis import live, machine, other_machine, paste

    if not 0 < timeout <= 86400:
        raise InputError(f"--timeout must be above 0 and at most 86400 seconds, got {timeout}")
    if source or settings:
        facts = machine.parse_settings(settings or ())
        text = "\n".join(map(paste.read, source)) if source else None
        report = other_machine.diagnose(text, facts, require or ())
    else:
        report = live.diagnose(require or (), timeout, _show_progress)
    if as_json:
        print_json(holds=report.holds, **asdict(report))
    else:
        _print(report)
    raise typer.Exit(0 if report.holds else 1)


def _show_progress(name: str) -> None:
    typer.echo(f"probing {name}", err=True)


def _print(report: Report) -> None:
    facts = ", ".join(f"{name} {value}" for name, value in report.host.items())
    typer.echo(f"host: {facts or 'nothing is known'}\n")
    # Print each fix once. A finding is the better place, since a table cell would wrap a command.
    given = {None, *(finding.fix for finding in report.findings)}
    rows = [
        (it.name, it.state, it.detail + ("" if it.fix in given else f"\nfix: {it.fix}"))
        for it in report.providers
    ]
    if rows:
        print_table(("provider", "state", "build or cause"), rows)
        typer.echo()
    for kind, provider in report.auto.items():
        typer.echo(f"auto, {kind}: {provider or 'raises'}")
    for backend, provider in report.required.items():
        typer.echo(f"required {backend}: {f'met by {provider}' if provider else 'NOT met'}")
    if report.auto or report.required:
        typer.echo()
    for finding in report.findings:
        subject = f"{finding.provider}: " if finding.provider else ""
        typer.echo(f"{finding.severity} [{finding.code}] {subject}{finding.message}")
        typer.echo(f"    fix: {finding.fix}")
    if all(finding.severity == "info" for finding in report.findings):
        typer.echo("no known fault of attention's was found")
