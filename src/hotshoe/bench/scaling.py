"""How a distributed call's time and memory change with the number of ranks, one thread each."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import hotshoe
from hotshoe.bench import memory
from hotshoe.bench.ranks import Ranks
from hotshoe.bench.shapes import Shape
from hotshoe.bench.timing import best_times
from hotshoe.checks.workers import cores
from hotshoe.distributed import gather, ring_attention, shard, ulysses_attention
from hotshoe.distributed.layout import Layout

SHAPES = ("1,4,16384,64", "1,4,16384,64,causal")
RANKS = (2, 4)

_METHODS = {"ring": ring_attention, "ulysses": ulysses_attention}
_TOKENS = -3  # their dimension, dense or packed
_COMPARED_TOKENS = 256
_ALLOWED_DIFFERENCE = {"bfloat16": 2e-2, "float16": 4e-3, "float32": 1e-4}


@dataclass(frozen=True)
class Scaling:
    shape: str
    dtype: str
    method: str  # "alone" is the plain call in one process
    layout: str
    ranks: int
    seconds: float | None  # of the slowest rank; not timed where ranks would share a core
    speedup: float | None
    peak_bytes: int | None  # of the largest rank, with inputs and results; known on Linux
    difference: float | None  # from the output of one process, over its largest value; None is NaN
    is_wrong: bool


class _Trial(NamedTuple):
    shape: Shape
    dtype: str
    backend: str
    backward: bool
    method: str = "alone"
    layout: Layout = "contiguous"
    ranks: int = 1


def measure_scaling(
    ranks: Ranks,
    sizes: Sequence[int],
    shape: Shape,
    dtype: str,
    backend: str,
    backward: bool,
    rounds: int,
) -> list[Scaling]:
    """One process, and then each method on the first so many of `ranks`, for each of `sizes`."""
    alone = _Trial(shape, dtype, backend, backward)
    ways: list[tuple[str, Layout]] = [("ring", "contiguous"), ("ulysses", "contiguous")]
    if shape.causal:
        ways.insert(1, ("ring", "balanced"))
    trials = [alone]
    trials += [alone._replace(method=m, layout=how, ranks=n) for n in sizes for m, how in ways]
    first_runs = {trial: ranks.run(_first_run, trial)[: trial.ranks] for trial in trials}
    timed = [trial for trial in trials if trial.ranks <= cores()]
    times = best_times({it: functools.partial(ranks.run, _run, it) for it in timed}, rounds)
    ranks.run(_forget_inputs)

    def result(trial: _Trial) -> Scaling:
        peaks = [peak for peak, _ in first_runs[trial] if peak is not None]
        found, expected = (torch.tensor(first_runs[it][0][1]) for it in (trial, alone))
        difference = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-30))
        seconds = times.get(trial)
        return Scaling(
            *(shape.name, dtype, trial.method, trial.layout, trial.ranks),
            *(seconds, seconds and times[alone] / seconds, max(peaks, default=None)),
            difference if math.isfinite(difference) else None,
            not difference <= _ALLOWED_DIFFERENCE[dtype],
        )

    return [result(trial) for trial in trials]


# The rest runs in the ranks.


def _first_run(trial: _Trial) -> tuple[int | None, list[float]]:
    """This rank's peak memory, and a sample of the whole output."""
    group = _group(trial.ranks)
    if dist.get_rank() >= trial.ranks:
        return None, []
    tiny = Shape("tiny", 1, trial.shape.heads, trial.shape.kv_heads, 16, 16, trial.shape.head_dim)
    _prepared(trial._replace(shape=tiny))()  # imports and connections are not the call's
    out, peak = _with_peak(trial) if memory.IS_KNOWN else (_prepared(trial)(), None)
    if trial.method != "alone":
        out = gather(out, dim=_TOKENS, group=group, layout=trial.layout)
    tokens = out.flatten(0, _TOKENS)
    return peak, tokens[:: max(1, len(tokens) // _COMPARED_TOKENS)].flatten().tolist()


def _with_peak(trial: _Trial) -> tuple[Tensor, int]:
    before = memory.reset_peak()
    call = _prepared(trial)
    memory.reset_peak()  # the whole inputs, which the slices were cut from, are gone
    return call(), memory.peak() - before


def _run(trial: _Trial) -> None:
    if dist.get_rank() < trial.ranks:
        _kept(trial)()


def _forget_inputs() -> None:
    _kept.cache_clear()


@functools.cache
def _group(size: int) -> Any:
    return dist.new_group(list(range(size)))


def _prepared(trial: _Trial) -> Callable[[], Tensor]:
    inputs = trial.shape.inputs(getattr(torch, trial.dtype))
    tensors, options = [inputs.q, inputs.k, inputs.v], {**inputs.options, "backend": trial.backend}
    attention: Callable[..., Tensor]
    if trial.method == "alone":
        attention = hotshoe.varlen_attention if trial.shape.packed else hotshoe.attention
    else:
        place: dict[str, Any] = {"group": _group(trial.ranks), "layout": trial.layout}
        attention = functools.partial(_METHODS[trial.method], **place)
        tensors = [shard(tensor, dim=_TOKENS, **place) for tensor in tensors]
        if "key_mask" in options:
            options["key_mask"] = shard(options["key_mask"], **place)
    for tensor in tensors:
        tensor.requires_grad_(trial.backward)

    def call() -> Tensor:
        out = attention(*tensors, **options)
        if trial.backward:
            torch.autograd.grad(out, tensors, tensors[0].detach())
        return out.detach()

    return call


_kept = functools.cache(_prepared)
