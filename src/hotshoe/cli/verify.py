"""Parses the options of `hotshoe verify`, and prints its report."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from hotshoe.cli.output import (
    CaseOption,
    JsonFlag,
    OutputOption,
    Recorder,
    print_json,
    print_table,
    with_progress,
)

if TYPE_CHECKING:
    from hotshoe.conformance.matrix import Outcome
    from hotshoe.verify.runner import Report


def verify(
    backend: Annotated[
        list[str] | None,
        typer.Option(help="Repeatable. If absent: every provider that auto tries on the device."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, cuda:1, ...; the accelerator if absent.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, max=86400, help="Seconds per provider.")] = 1800,
    case: CaseOption = None,
    output: OutputOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure providers against the reference, feature by feature, forward and backward."""
    from hotshoe.core.devices import checked_device
    from hotshoe.verify import runner
    from hotshoe.verify.results import selected

    backends = backend or ["auto"]
    device = checked_device(device)
    providers = runner.providers_of(",".join(backends), device)
    cases, record = selected(runner.CASES_BY_NAME, case), Recorder(output, device)
    reports = [
        runner.verify(name, device, timeout, cases, record)
        for name in with_progress(providers, "verifying")
    ]
    holds = runner.holds(reports, backends, device)
    if as_json:
        print_json(device=device, holds=holds, providers=[asdict(report) for report in reports])
    else:
        _print_matrix([report for report in reports if report.outcomes])
        for report in reports:
            _print_summary(report)
    raise typer.Exit(0 if holds else 1)


def _print_matrix(reports: list["Report"]) -> None:
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for report in reports:
        for outcome in report.outcomes:
            row = cells.setdefault((report.provider, outcome.feature), {})
            row[outcome.direction] = _cell(outcome)
    if cells:
        print_table(
            ["provider", "feature", "forward", "backward"],
            ([*key, row.get("forward", ""), row.get("backward", "")] for key, row in cells.items()),
        )
        typer.echo()


def _cell(outcome: "Outcome") -> str:
    """Shows the errors of out and lse, or for a backward pass the largest among the gradients."""
    errors = {name: float("inf") if e is None else e for name, e in outcome.errors.items()}
    shown: dict[str, float] = {name: errors.pop(name) for name in ("out", "lse") if name in errors}
    if outcome.direction == "backward" and errors:
        shown = {"gradients": max(errors.values())}
    words = [outcome.status, *(f"{name} {error:.0e}" for name, error in shown.items())]
    if outcome.dtype not in (None, "bfloat16", outcome.feature):
        words.append(f"in {outcome.dtype}")
    return " ".join(words)


def _print_summary(report: "Report") -> None:
    for reason in report.unavailable:
        typer.echo(f"{report.provider} is unavailable: {reason}")
    if not report.outcomes:
        return
    counts = Counter(outcome.status for outcome in report.outcomes)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    typer.echo(f"{report.provider} ({report.build or 'not loaded'}): {tally}")
    faults: dict[str, list[str]] = {}
    for outcome in report.outcomes:
        if outcome.status in ("wrong", "crashed"):
            detail = outcome.detail + (" (not promised, so not counted)" if outcome.holds else "")
            faults.setdefault(detail, []).append(f"{outcome.feature}, {outcome.direction}")
    for detail, (first, *others) in faults.items():
        typer.echo(f"  {first}{f' and {len(others)} more' if others else ''}: {detail}")
