"""`hotshoe watch` runs any program as it is, and reports which attention kernels it ran."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from hotshoe.cli.output import print_table
from hotshoe.cli.programs import ModuleFlag, any_command, receipts_json
from hotshoe.core.errors import InputError
from hotshoe.core.paths import real, user_path
from hotshoe.observe.audit import checked_limit, is_wrong
from hotshoe.observe.log import NO_KNOWN_KERNEL, folded, gaps, grouped
from hotshoe.observe.receipts import REASONS_APART, Receipt, Remark, counted

_NEVER_SEEN = (
    "watch cannot see other runtimes, python -I, or attention by hand in unknown libraries"
)
_NO_TORCH = (
    "no watched process imported torch. A Python that starts with -I, -E or -S, in a container or "
    "without this environment's variables is not watched"
)


def watch(
    program: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT [ARGS]...", help="With -m, a module. After --, any command."
        ),
    ],
    is_module: ModuleFlag = False,
    expect: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Exit 1 if another kernel runs, or none. Repeatable."),
    ] = None,
    audit: Annotated[
        bool, typer.Option("--audit", help="Compute a few rows of some calls again, in float64.")
    ] = False,
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the receipts to this file, as JSON.")
    ] = None,
) -> None:
    """Run a program unchanged, then report which attention kernels really ran in it."""
    from hotshoe.diagnosis.unused import unused_kernels
    from hotshoe.observe import expectation, launch

    command, names = any_command(program, is_module), expectation.names_of(expect) if expect else ()
    limit = checked_limit(False) or checked_limit(audit)
    file = None if output is None else _writable(output, program)
    status, log = launch.run(command, os.environ, names, limit)
    receipts, remarks = log.receipts, list(log._remarks)
    unmet = expectation.unmet(receipts, remarks, names) if names else None
    if limit is not None and any((it.error or 0.0) > limit for it in receipts):
        unmet = unmet or f"the audit found an error past {limit:g}"  # even if the program went on
    try:
        if file is not None:
            file.write_text(receipts_json(1 if unmet else status, receipts) + "\n")
    except OSError as error:
        raise InputError(f"--output {output} could not be written: {error.strerror}") from error
    finally:
        _print_kernels(receipts, is_audited=limit is not None)
        _print(_explanations(receipts, is_audited=limit is not None))
        _print(unused_kernels(receipts, remarks, names))
        _print(_blind_spots(receipts, remarks))
        if status:
            _print([f"the program exited with status {status}"])
        if unmet:
            _print([f"FAILED: {unmet}"])
        elif names:
            _print([f"as expected, every call that was counted ran {' or '.join(names)}"])
    raise typer.Exit(1 if unmet else status)


def _writable(output: str, program: list[str]) -> Path:
    file = user_path(output)
    if file.is_file() and real(file) in (real(Path(it)) for it in program if "\0" not in it):
        raise InputError(f"--output {output} would overwrite a file that the program is given")
    existed = os.path.lexists(file)
    try:
        if not file.is_fifo():
            file.open("a").close()
    except OSError as error:
        raise InputError(f"--output {output} cannot be written: {error.strerror}") from error
    if not existed:
        file.unlink()
    return file


def _print(lines: Iterator[str] | list[str]) -> None:
    for line in lines:
        typer.echo(line, err=True)


def _print_kernels(receipts: list[Receipt], is_audited: bool) -> None:
    total = sum(it.calls for it in receipts)
    more = "at least " if any(it.captured for it in receipts) else ""
    summary = f"{more}{counted(total, 'attention call')}" if receipts else NO_KNOWN_KERNEL
    _print(["", f"hotshoe watch: {summary}"])
    groups = grouped(receipts, lambda it: (it.provider, it.build, it.component, it.approximate))
    rows = []
    for group in sorted(groups, key=lambda group: -sum(it.calls for it in group)):
        one, is_floor = folded(group), any(it.captured for it in group)
        share = "?" if is_floor else _percent(one.calls / total)
        calls = f"{one.calls}{'+' if is_floor else ''}"
        error = "-" if one.error is None else f"{one.error:.1e}"
        kernel = one.provider + " (approximate)" * one.approximate
        rows.append([kernel, share, calls, *(it or "-" for it in _place(one)), one.build])
        rows[-1] += [error + (" WRONG" if is_wrong(one) else "")] * is_audited
    if rows:
        columns = ["kernel", "share", "calls", "component", "in", "build", *["error"] * is_audited]
        print_table(columns, rows, stderr=True)


def _explanations(receipts: list[Receipt], is_audited: bool) -> Iterator[str]:
    for group in grouped(receipts, lambda it: (it.provider, it.component, it.note)):
        if (one := folded(group)).note:
            yield f"{'note' if one.provider == 'cpu-int8' else 'slower path'}: {_named(one)}"
            for reason in one.note.split(REASONS_APART):
                yield "    " + "\n    fix: ".join(reason.split("; ", 1))
    for group in grouped(filter(is_wrong, receipts), lambda it: (it.provider, it.component)):
        one = folded(group)
        fault = f"is off by {one.error:.2g}, which rounding cannot explain"
        if one.error == math.inf:
            fault = "gave an output that is not finite, from finite inputs"
        yield f"wrong answer: {_named(one)} {fault}; use another kernel there"
        yield "    to make this fail the run, set HOTSHOE_AUDIT=0.05"
    if is_audited and (calls := sum(it.calls for it in receipts if it.error is None)):
        yield (
            f"not audited: {counted(calls, 'call')} that cannot be computed again, such as those "
            f"with dropout, written by hand, or compiled into generated code"
        )


def _blind_spots(receipts: list[Receipt], remarks: list[Remark]) -> Iterator[str]:
    for group in grouped([it for it in receipts if it.captured], lambda it: it.provider):
        yield (
            f"count unknown: {_named(folded(group))} was captured in a CUDA graph, "
            f"whose replays cannot be counted"
        )
    for group in grouped([it for it in receipts if it.compiled], lambda it: it.provider):
        yield (
            f"compiled in: {_named(folded(group))} is counted by the runs of its graph, "
            f"whatever loops and branches that has"
        )
    yield from gaps(remarks)
    yield _NEVER_SEEN if any(it.code in ("python", "fault") for it in remarks) else _NO_TORCH


def _percent(share: float) -> str:
    """A stray call must not round to nothing, nor the rest to everything."""
    return "<1%" if share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def _place(receipt: Receipt) -> tuple[str, str]:
    """The component, and the path within it. A pipeline's paths begin with the component."""
    component, module = receipt.component or "", receipt.module or ""
    return component, "" if module == component else module.removeprefix(f"{component}.")


def _named(receipt: Receipt) -> str:
    place = ", ".join(filter(None, _place(receipt)))
    return f"{receipt.provider} in {place}" if place else receipt.provider
