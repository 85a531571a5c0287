"""Parses the options of `hotshoe bench`, and prints its five kinds of report."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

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
from hotshoe.core.errors import InputError
from hotshoe.verify.results import Finding, Result, selected

if TYPE_CHECKING:
    from hotshoe.bench.contest import Entry, Outcome

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def bench(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help="A name such as dit, or your own: 1,32/8,512x4096,128,causal. "
            "Either may end with ,dropout=0.1 or ,alibi or ,pages=16 or ,blocks=64. Repeatable."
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
        bool, typer.Option("--models", help="Whole models: stock, attached and watched.")
    ] = False,
    overhead: Annotated[
        bool, typer.Option("--overhead", help="hotshoe's own time around a provider's function.")
    ] = False,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Ring and Ulysses on processes of one thread.")
    ] = False,
    ranks: Annotated[
        list[int] | None,
        typer.Option(min=2, max=64, help="For --distributed. Repeatable; 2 and 4 if absent."),
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=1024, help="Default: torch's.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of timing; the best counts.")] = 5,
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

    if overhead and (
        shape or backend or device != "cpu" or backward or growth or models or distributed
    ):
        raise InputError("--overhead times its own calls: keep only --dtype, --rounds, --threads")

    import torch

    from hotshoe.core.devices import checked_device

    if threads is not None:
        torch.set_num_threads(threads)
    settings = {"threads": torch.get_num_threads(), "backward": backward, "rounds": rounds}
    record = Recorder(output, checked_device(device), **settings)
    run = _Run(dtypes, device, backward, rounds, case, record, as_json)
    if growth:
        holds = _growth(run)
    elif overhead:
        holds = _overhead(run)
    elif distributed:
        holds = _distributed(run, shape, backend, ranks)
    elif models:
        holds = _models(run, backend)
    else:
        holds = _contests(run, shape, backend)
    raise typer.Exit(0 if holds else 1)


class _Run(NamedTuple):
    """The options that all kinds of benchmark share."""

    dtypes: list[str]
    device: str
    backward: bool
    rounds: int
    cases: list[str] | None
    record: Recorder
    as_json: bool

    def each(self, items: Sequence[Any], doing: str) -> Iterator[tuple[Any, str]]:
        """Yields each item in each dtype, and shows the progress."""
        for dtype in self.dtypes:
            yield from ((item, dtype) for item in with_progress(items, f"{doing} {dtype}"))

    def machine(self) -> dict[str, object]:
        from hotshoe.bench.machine import describe_machine

        return describe_machine(self.device)

    def print_rows(self, facts: dict[str, object], rows: Sequence[dict[str, str]]) -> None:
        """Prints a heading and a table. A column that is empty in every row is left out."""
        unit = "forward plus backward" if self.backward else "call"
        typer.echo(", ".join(f"{name}: {value}" for name, value in facts.items()))
        typer.echo(f"Milliseconds per {unit}, at best.\n")
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        print_table(columns, ([row[name] for name in columns] for row in rows))


def _dtype(name: str) -> str:
    if name.lower() not in (*_DTYPES, *_DTYPES.values()):
        raise InputError(f"--dtype must be one of {', '.join(_DTYPES)}, got {name!r}")
    return _DTYPES.get(name.lower(), name.lower())


def _contests(run: _Run, shape_names: list[str] | None, backends: list[str] | None) -> bool:
    from hotshoe.bench.contest import Bench
    from hotshoe.bench.machine import checked_backends
    from hotshoe.bench.shapes import SHAPES, parse_shape

    shapes = [parse_shape(name) for name in selected(shape_names or SHAPES, run.cases)]
    bench = Bench(checked_backends(backends, run.device), run.device, run.backward, run.rounds)
    outcomes = []
    for shape, dtype in run.each(shapes, "timing"):
        outcomes.append(outcome := bench.contest(shape, dtype))
        for entry in outcome.providers:
            finding = outcome.finding(entry)
            run.record(Result("bench", entry.name, f"{shape}, {dtype}", finding, entry.setting))
    if run.as_json:
        peers = {"peers": bench.versions, "missing": bench.missing}
        results = list(map(asdict, outcomes))
        print_json(machine=run.machine(), backward=run.backward, **peers, results=results)
    else:
        rows = [_row(outcome, entry) for outcome in outcomes for entry in outcome.providers]
        run.print_rows({**run.machine(), **bench.versions}, rows)
        typer.echo()
        for dtype in dict.fromkeys(run.dtypes):
            _print_summary(dtype, [outcome for outcome in outcomes if outcome.dtype == dtype])
        for outcome in outcomes:
            for entry in (*outcome.providers, *outcome.peers, *filter(None, [outcome.flex])):
                if entry.problem:
                    typer.echo(f"{entry.name}, {outcome.shape}, {outcome.dtype}: {entry.problem}")
        if any(shape.blocks for shape in shapes):
            typer.echo("With blocks, only flex skips them. Plain and the peers attend to all keys.")
        for name, why in bench.missing.items():
            typer.echo(f"{name} is missing (pip install 'hotshoe[bench]'): {why}")
    entries = [entry for outcome in outcomes for entry in outcome.providers]
    return any(it.seconds for it in entries) and all(it.status != "wrong" for it in entries)


def _row(outcome: "Outcome", entry: "Entry") -> dict[str, str]:
    def over_time(amount: float | None, form: str) -> str:
        return form.format(amount / entry.seconds) if amount and entry.seconds else ""

    shows_error = entry.error is not None and any(it.approximate for it in outcome.providers)
    name = entry.name if entry.provider in (None, entry.name) else f"{entry.name}: {entry.provider}"
    return {
        "shape": outcome.shape,
        "dtype": outcome.dtype,
        "provider": f"{name} ({entry.setting})" if entry.setting else name,
        "hotshoe": _milliseconds(entry.seconds),
        "error": f"{entry.error:.2%}" if shows_error else "",
        "x exact": over_time(outcome.best_exact if entry.approximate else None, "{:.2f}"),
        "bare": _milliseconds(entry.bare_seconds) if entry.bare_seconds else "",
        **{peer.name: _milliseconds(peer.seconds) for peer in outcome.peers},
        "flex": _milliseconds(outcome.flex.seconds) if outcome.flex else "",
        "x flex": over_time(outcome.flex.seconds if outcome.flex else None, "{:.2f}"),
        "x plain": over_time(entry.plain_seconds, "{:.2f}"),
        "x sdpa": over_time(outcome.peers[0].seconds, "{:.2f}"),
        "x best peer": over_time(outcome.best_peer, "{:.2f}") if len(outcome.peers) > 1 else "",
        "GFLOP/s": over_time(outcome.operations / 1e9, "{:.0f}"),
        "of limit": over_time(None if entry.approximate else outcome.limit_seconds, "{:.0%}"),
    }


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


def _growth(run: _Run) -> bool:
    from hotshoe.bench.growth import SHAPES, measure_growth

    names, found = selected(map(str, SHAPES), run.cases), []
    for shape, dtype in run.each([it for it in SHAPES if it.name in names], "growing"):
        found.append(growth := measure_growth(shape, dtype, run.backward, run.rounds))
        finding = Finding("passed", _shown(*growth.seconds), asdict(growth))
        run.record(Result("bench growth", "cpu", f"{shape}, {dtype}", finding))
    if run.as_json:
        print_json(machine=run.machine(), backward=run.backward, growth=list(map(asdict, found)))
    else:
        rows = [
            {
                "shape": it.shape,
                "dtype": it.dtype,
                "tokens": " -> ".join(map(str, it.lengths)),
                "time": " -> ".join(map(_milliseconds, it.seconds)),
                "time over work": f"{it.time_over_work:.2f}",
                "extra MB": " -> ".join(map(_megabytes, it.extra_bytes)),
                "K and V MB": " -> ".join(map(_megabytes, it.kv_bytes)),
            }
            for it in found
        ]
        run.print_rows(run.machine(), rows)
    return True


def _overhead(run: _Run) -> bool:
    from hotshoe.bench.overhead import CALLS, measure_overhead

    found = []
    for name, dtype in run.each(selected(CALLS, run.cases), "timing"):
        found.append(it := measure_overhead(name, dtype, run.rounds))
        finding = Finding("passed", _shown(it.seconds), asdict(it))
        run.record(Result("bench overhead", "stub", f"{name}, {dtype}", finding))
    if run.as_json:
        print_json(machine=run.machine(), overhead=list(map(asdict, found)))
    else:
        rows = [
            {
                "shape": it.shape,
                "dtype": it.dtype,
                "hotshoe adds": _milliseconds(it.seconds),
                "tiny sdpa": _milliseconds(it.tiny_sdpa_seconds),
                "share": f"{it.seconds / it.tiny_sdpa_seconds:.2f}",
            }
            for it in found
        ]
        run.print_rows(run.machine(), rows)
    return True


def _models(run: _Run, backends: list[str] | None) -> bool:
    from hotshoe.bench.machine import checked_backends
    from hotshoe.bench.models import SLOW_WORKLOADS, WORKLOADS, time_model

    default = "cpu" if run.device == "cpu" else "auto"
    (backend,), found = checked_backends(backends or [default], run.device), []
    names = selected(WORKLOADS | SLOW_WORKLOADS if run.cases else WORKLOADS, run.cases)
    for name, dtype in run.each(names, "timing"):
        found.append(times := time_model(name, dtype, backend, run.device, run.rounds))
        detail = _shown(times.stock_seconds, times.attached_seconds)
        finding = Finding("wrong" if times.is_wrong else "passed", detail, asdict(times))
        run.record(Result("bench models", backend, f"{name}, {dtype}", finding))
    if run.as_json:
        print_json(machine=run.machine(), models=list(map(asdict, found)))
    else:
        rows = [
            {
                "model": it.model,
                "dtype": it.dtype,
                "provider": it.provider,
                "stock": _milliseconds(it.stock_seconds),
                "attached": _milliseconds(it.attached_seconds),
                "x stock": f"{it.stock_seconds / it.attached_seconds:.2f}",
                "difference": f"{it.difference:.1e}{' wrong output' if it.is_wrong else ''}",
                "watched": f"{it.watched_speed:.2f}",
                "audited": f"{it.audited_speed:.2f}",
            }
            for it in found
        ]
        run.print_rows(run.machine(), rows)
    return not any(it.is_wrong for it in found)


def _distributed(
    run: _Run, shape_names: list[str] | None, backends: list[str] | None, sizes: list[int] | None
) -> bool:
    from hotshoe.bench.machine import checked_backends
    from hotshoe.bench.ranks import Ranks
    from hotshoe.bench.scaling import RANKS, SHAPES, measure_scaling
    from hotshoe.bench.shapes import parse_shape

    shapes = [parse_shape(name) for name in selected(shape_names or SHAPES, run.cases)]
    if any(it != it.plain for it in shapes):
        raise InputError("--distributed takes no shape with dropout, alibi, pages or blocks")
    (backend,) = checked_backends(backends, "cpu")
    sizes, found = sorted(set(sizes or RANKS)), []
    with Ranks(sizes[-1]) as ranks:
        for shape, dtype in run.each(shapes, "splitting"):
            for it in measure_scaling(
                ranks, sizes, shape, dtype, backend, run.backward, run.rounds
            ):
                found.append(it)
                case = f"{shape}, {dtype}, {it.method}, {it.layout}, on {it.ranks}"
                detail = _shown(it.seconds) if it.seconds else ""
                finding = Finding("wrong" if it.is_wrong else "passed", detail, asdict(it))
                run.record(Result("bench distributed", backend, case, finding))
    machine = run.machine() | {"threads": 1, "backend": backend}
    if run.as_json:
        print_json(machine=machine, backward=run.backward, distributed=list(map(asdict, found)))
    else:
        rows = [
            {
                "shape": it.shape,
                "dtype": it.dtype,
                "method": f"{it.method}, balanced" if it.layout == "balanced" else it.method,
                "ranks": str(it.ranks),
                "time": _milliseconds(it.seconds),
                "x alone": "-" if it.speedup is None else f"{it.speedup:.2f}",
                "MB a rank": _megabytes(it.peak_bytes),
                "difference": "wrong output" if it.is_wrong else f"{it.difference:.1e}",
            }
            for it in found
        ]
        run.print_rows(machine, rows)
        if any(it.seconds is None for it in found):
            typer.echo("\nRanks that would share a core are not timed.")
    return not any(it.is_wrong for it in found)


def _shown(*seconds: float) -> str:
    return f"{' -> '.join(map(_milliseconds, seconds))} ms"


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.{4 if seconds < 1e-4 else 2}f}"


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:.1f}"
