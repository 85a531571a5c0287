"""`hotshoe bench`."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from hotshoe.checks.filters import selected
from hotshoe.checks.results import Finding, Result
from hotshoe.cli.output import (
    CaseOption,
    JsonFlag,
    OutputOption,
    Recorder,
    print_json,
    print_table,
    with_progress,
)
from hotshoe.core.errors import InputError

if TYPE_CHECKING:
    from hotshoe.bench.contest import Entry, Outcome

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def bench(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help="A name such as dit, or your own: 1,32/8,512x4096,128,causal. Repeatable."
        ),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(help="bf16, fp16 or fp32. Repeatable; bf16 and fp32 if absent."),
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(
            help="Repeatable. If absent: cpu, or on an accelerator auto and all that load."
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1, mps, ...")] = "cpu",
    backward: Annotated[bool, typer.Option("--backward", help="Forward plus backward.")] = False,
    growth: Annotated[
        bool, typer.Option("--growth", help="Time and memory of cpu at ten times the length.")
    ] = False,
    models: Annotated[
        bool, typer.Option("--models", help="Whole models, stock against attached.")
    ] = False,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Ring and Ulysses on processes of one thread.")
    ] = False,
    ranks: Annotated[
        list[int] | None,
        typer.Option(min=2, max=64, help="For --distributed. Repeatable; 2 and 4 if absent."),
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=1024, help="torch's if absent.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each; the best counts.")] = 5,
    case: CaseOption = None,
    output: OutputOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Time hotshoe beside SDPA and the installed peers, interleaved in one run."""
    usual = ("bf16", "fp32") if device == "cpu" and not distributed else ("bf16",)
    dtypes = [_dtype(name) for name in dtype or usual]
    if ranks and not distributed:
        raise InputError("--ranks belongs to --distributed")
    if distributed and (growth or models or threads or device != "cpu" or len(backend or ()) > 1):
        raise InputError(
            "--distributed times one backend on CPU processes of one thread: "
            "drop --growth, --models, --threads, --device"
        )
    if growth and (shape or backend or device != "cpu"):
        raise InputError(
            "--growth measures cpu on its own shapes: drop --shape, --backend, --device"
        )
    if models and (shape or growth or backward or len(backend or ()) > 1):
        raise InputError(
            "--models times forward passes on one backend: drop --shape, --growth, --backward"
        )

    import torch

    from hotshoe.checks.devices import checked_device

    if threads is not None:
        torch.set_num_threads(threads)
    settings = {"threads": torch.get_num_threads(), "backward": backward, "rounds": rounds}
    record = Recorder(output, checked_device(device), **settings)
    if growth:
        _growth(dtypes, backward, rounds, case, record, as_json)
    elif distributed:
        _distributed(shape, dtypes, backend, ranks, backward, rounds, case, record, as_json)
    elif models:
        _models(dtypes, backend, device, rounds, case, record, as_json)
    else:
        _contests(shape, dtypes, backend, device, backward, rounds, case, record, as_json)


def _dtype(name: str) -> str:
    if name.lower() not in (*_DTYPES, *_DTYPES.values()):
        raise InputError(f"--dtype must be one of {', '.join(_DTYPES)}, got {name!r}")
    return _DTYPES.get(name.lower(), name.lower())


def _contests(
    shape_names: list[str] | None,
    dtypes: list[str],
    backends: list[str] | None,
    device: str,
    backward: bool,
    rounds: int,
    cases: list[str] | None,
    record: Recorder,
    as_json: bool,
) -> None:
    from hotshoe.bench.contest import Bench
    from hotshoe.bench.machine import checked_backends, describe_machine
    from hotshoe.bench.shapes import SHAPES, parse_shape

    shapes = [parse_shape(name) for name in selected(shape_names or SHAPES, cases)]
    run = Bench(checked_backends(backends, device), device, backward, rounds)
    outcomes = []
    for dtype in dtypes:
        for shape in with_progress(shapes, f"timing {dtype}"):
            outcomes.append(outcome := run.contest(shape, dtype))
            for entry in outcome.providers:
                finding = outcome.finding(entry)
                record(Result("bench", entry.name, f"{shape}, {dtype}", finding, entry.setting))
    machine = describe_machine(device)
    if as_json:
        results = [asdict(outcome) for outcome in outcomes]
        peers = {"peers": run.versions, "missing": run.missing}
        print_json(machine=machine, backward=backward, **peers, results=results)
    else:
        _print_heading({**machine, **run.versions}, backward)
        _print_outcomes(outcomes, list(run.versions))
        for name, why in run.missing.items():
            typer.echo(f"{name} is missing (pip install 'hotshoe[bench]'): {why}")
    timed = [entry for outcome in outcomes for entry in outcome.providers]
    is_wrong = any(entry.status == "wrong" for entry in timed)
    if is_wrong or not any(entry.seconds for entry in timed):
        raise typer.Exit(1)


def _print_heading(facts: dict[str, object], backward: bool) -> None:
    typer.echo(", ".join(f"{name}: {value}" for name, value in facts.items()))
    typer.echo(f"Milliseconds per {'forward plus backward' if backward else 'call'}, at best.\n")


def _print_outcomes(outcomes: Sequence["Outcome"], peers: list[str]) -> None:
    columns = ["shape", "dtype", "provider", "hotshoe", "bare", *peers]
    columns += ["x sdpa", "x best peer", "GFLOP/s", "of limit"]
    rows = [_row(outcome, entry) for outcome in outcomes for entry in outcome.providers]
    used = [n for n in range(len(columns)) if any(row[n] for row in rows)]
    print_table([columns[n] for n in used], [[row[n] for n in used] for row in rows])
    typer.echo()
    for dtype in dict.fromkeys(outcome.dtype for outcome in outcomes):
        _print_summary(dtype, [outcome for outcome in outcomes if outcome.dtype == dtype])
    for outcome in outcomes:
        for entry in (*outcome.providers, *outcome.peers):
            if entry.problem:
                typer.echo(f"{entry.name}, {outcome.shape}, {outcome.dtype}: {entry.problem}")


def _row(outcome: "Outcome", entry: "Entry") -> list[str]:
    def per_call(amount: float | None, form: str) -> str:
        return form.format(amount / entry.seconds) if amount and entry.seconds else ""

    name = entry.name if entry.provider in (None, entry.name) else f"{entry.name}: {entry.provider}"
    return [
        outcome.shape,
        outcome.dtype,
        f"{name} ({entry.setting})" if entry.setting else name,
        _milliseconds(entry.seconds),
        _milliseconds(entry.bare_seconds) if entry.bare_seconds else "",
        *(_milliseconds(peer.seconds) for peer in outcome.peers),
        per_call(outcome.peers[0].seconds, "{:.2f}"),
        per_call(outcome.best_peer, "{:.2f}") if len(outcome.peers) > 1 else "",
        per_call(outcome.operations / 1e9, "{:.0f}"),
        per_call(outcome.limit_seconds, "{:.0%}"),
    ]


def _print_summary(dtype: str, outcomes: Sequence["Outcome"]) -> None:
    from hotshoe.bench.shapes import HEADLINE

    peak = max(outcome.peak_flops or 0 for outcome in outcomes)
    bandwidth = max(outcome.bandwidth or 0 for outcome in outcomes)
    if peak:
        typer.echo(f"{dtype} limits: {peak / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s")
    ratios = {
        outcome.shape: outcome.best_peer / outcome.providers[0].seconds
        for outcome in outcomes
        if outcome.shape in HEADLINE and outcome.best_peer and outcome.providers[0].seconds
    }
    if len(ratios) == len(HEADLINE):
        mean = statistics.geometric_mean(ratios.values())
        typer.echo(f"{dtype} geometric mean over {', '.join(ratios)}: {mean:.2f} x best peer")


def _growth(
    dtypes: list[str],
    backward: bool,
    rounds: int,
    cases: list[str] | None,
    record: Recorder,
    as_json: bool,
) -> None:
    from hotshoe.bench.growth import SHAPES, measure_growth
    from hotshoe.bench.machine import describe_machine

    names, found = selected(map(str, SHAPES), cases), []
    for dtype in dtypes:
        for shape in with_progress([it for it in SHAPES if it.name in names], f"growing {dtype}"):
            found.append(growth := measure_growth(shape, dtype, backward, rounds))
            finding = Finding("passed", _shown(*growth.seconds), asdict(growth))
            record(Result("bench growth", "cpu", f"{shape}, {dtype}", finding))
    machine = describe_machine("cpu")
    if as_json:
        print_json(machine=machine, backward=backward, growth=[asdict(each) for each in found])
        return
    _print_heading(machine, backward)
    print_table(
        ["shape", "dtype", "tokens", "time", "time over work", "extra MB", "K and V MB"],
        (
            [
                each.shape,
                each.dtype,
                " -> ".join(map(str, each.lengths)),
                " -> ".join(map(_milliseconds, each.seconds)),
                f"{each.time_over_work:.2f}",
                " -> ".join(map(_megabytes, each.extra_bytes)),
                " -> ".join(map(_megabytes, each.kv_bytes)),
            ]
            for each in found
        ),
    )


def _models(
    dtypes: list[str],
    backends: list[str] | None,
    device: str,
    rounds: int,
    cases: list[str] | None,
    record: Recorder,
    as_json: bool,
) -> None:
    from hotshoe.bench.machine import checked_backends, describe_machine
    from hotshoe.bench.models import WORKLOADS, time_model

    (backend,) = checked_backends(backends or ["cpu" if device == "cpu" else "auto"], device)
    found = []
    for dtype in dtypes:
        for name in with_progress(selected(WORKLOADS, cases), f"timing {dtype}"):
            found.append(times := time_model(name, dtype, backend, device, rounds))
            detail = _shown(times.stock_seconds, times.attached_seconds)
            finding = Finding("wrong" if times.is_wrong else "passed", detail, asdict(times))
            record(Result("bench models", backend, f"{name}, {dtype}", finding))
    machine = describe_machine(device)
    if as_json:
        print_json(machine=machine, models=[asdict(each) for each in found])
    else:
        _print_heading(machine, backward=False)
        print_table(
            ["model", "dtype", "provider", "stock", "attached", "x stock", "difference"],
            (
                [
                    each.model,
                    each.dtype,
                    each.provider,
                    _milliseconds(each.stock_seconds),
                    _milliseconds(each.attached_seconds),
                    f"{each.stock_seconds / each.attached_seconds:.2f}",
                    f"{each.difference:.1e}{' wrong output' if each.is_wrong else ''}",
                ]
                for each in found
            ),
        )
    if any(each.is_wrong for each in found):
        raise typer.Exit(1)


def _distributed(
    shape_names: list[str] | None,
    dtypes: list[str],
    backends: list[str] | None,
    sizes: list[int] | None,
    backward: bool,
    rounds: int,
    cases: list[str] | None,
    record: Recorder,
    as_json: bool,
) -> None:
    from hotshoe.bench.machine import checked_backends, describe_machine
    from hotshoe.bench.ranks import Ranks
    from hotshoe.bench.scaling import RANKS, SHAPES, measure_scaling
    from hotshoe.bench.shapes import parse_shape

    shapes = [parse_shape(name) for name in selected(shape_names or SHAPES, cases)]
    (backend,) = checked_backends(backends, "cpu")
    sizes = sorted(set(sizes or RANKS))
    found = []
    with Ranks(sizes[-1]) as ranks:
        for dtype in dtypes:
            for shape in with_progress(shapes, f"splitting {dtype}"):
                for it in measure_scaling(ranks, sizes, shape, dtype, backend, backward, rounds):
                    found.append(it)
                    case = f"{shape}, {dtype}, {it.method}, {it.layout}, on {it.ranks}"
                    detail = _shown(it.seconds) if it.seconds else ""
                    finding = Finding("wrong" if it.is_wrong else "passed", detail, asdict(it))
                    record(Result("bench distributed", backend, case, finding))
    machine = describe_machine("cpu") | {"threads": 1, "backend": backend}
    if as_json:
        print_json(machine=machine, backward=backward, distributed=[asdict(it) for it in found])
    else:
        _print_heading(machine, backward)
        print_table(
            ["shape", "dtype", "method", "ranks", "time", "x alone", "MB a rank", "difference"],
            (
                [
                    each.shape,
                    each.dtype,
                    each.method + ", balanced" * (each.layout == "balanced"),
                    str(each.ranks),
                    _milliseconds(each.seconds),
                    "-" if each.speedup is None else f"{each.speedup:.2f}",
                    _megabytes(each.peak_bytes),
                    "wrong output" if each.is_wrong else f"{each.difference:.1e}",
                ]
                for each in found
            ),
        )
        if any(each.seconds is None for each in found):
            typer.echo("\nRanks that would share a core are not timed.")
    if any(each.is_wrong for each in found):
        raise typer.Exit(1)


def _shown(*seconds: float) -> str:
    return f"{' -> '.join(map(_milliseconds, seconds))} ms"


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.{4 if seconds < 1e-4 else 2}f}"


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:.1f}"
