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
from hotshoe.bench.measuring import KNOWS_MEMORY, best_times, peak_memory, reset_peak_memory
from hotshoe.bench.ranks import Ranks
from hotshoe.bench.shapes import Shape
from hotshoe.child import cores
from hotshoe.conformance.comparison import TOLERANCES
from hotshoe.core.host import Host
from hotshoe.distributed import gather, ring_attention, shard, ulysses_attention
from hotshoe.selection.names import candidates

SHAPES = ("1,4,16384,64", "1,4,16384,64,causal")
RANKS = (2, 4)

_METHODS = {"ring": ring_attention, "ulysses": ulysses_attention}
_TOKENS = -3  # the dimension of the tokens, in dense and in packed tensors
_COMPARED_TOKENS = 256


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


class _Setting(NamedTuple):
    shape: Shape
    dtype: str
    backend: str
    backward: bool
    method: str = "alone"
    layout: str = "contiguous"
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
    """Measures the plain call, and then each method on a group of each of the `sizes`."""
    alone = _Setting(shape, dtype, backend, backward)
    ways = [("ring", "contiguous"), ("ulysses", "contiguous")]
    if shape.causal:
        ways.insert(1, ("ring", "balanced"))
    settings = [alone]
    settings += [alone._replace(method=m, layout=how, ranks=n) for n in sizes for m, how in ways]
    first_runs = {setting: ranks.run(_first_run, setting)[: setting.ranks] for setting in settings}
    timed = [setting for setting in settings if setting.ranks <= cores()]
    times = best_times({it: functools.partial(ranks.run, _run, it) for it in timed}, rounds)
    ranks.run(_forget_inputs)
    # An approximate provider rounds each split in its own way.
    stated = max(it.capabilities.error or 0.0 for it in candidates(backend, Host()))

    def result(setting: _Setting) -> Scaling:
        peaks = [peak for peak, _ in first_runs[setting] if peak is not None]
        found, expected = (torch.tensor(first_runs[it][0][1]) for it in (setting, alone))
        difference = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-30))
        seconds = times.get(setting)
        return Scaling(
            *(shape.name, dtype, setting.method, setting.layout, setting.ranks),
            *(seconds, seconds and times[alone] / seconds, max(peaks, default=None)),
            difference if math.isfinite(difference) else None,
            not difference <= TOLERANCES[dtype].out + 2 * stated,
        )

    return [result(setting) for setting in settings]


# The rest runs in the ranks.


def _first_run(setting: _Setting) -> tuple[int | None, list[float]]:
    """Returns this rank's peak memory, and a sample of the whole output."""
    place = _place(setting)  # every rank has to take part in making a group
    if dist.get_rank() >= setting.ranks:
        return None, []
    tiny = Shape(
        "tiny", 1, setting.shape.heads, setting.shape.kv_heads, 16, 16, setting.shape.head_dim
    )
    _prepared(setting._replace(shape=tiny))()  # so that imports and connections do not count
    out, peak = _with_peak(setting) if KNOWS_MEMORY else (_prepared(setting)(), None)
    if setting.method != "alone":
        out = gather(out, dim=_TOKENS, **place)
    tokens = out.flatten(0, _TOKENS)
    return peak, tokens[:: max(1, len(tokens) // _COMPARED_TOKENS)].flatten().tolist()


def _with_peak(setting: _Setting) -> tuple[Tensor, int]:
    before = reset_peak_memory()
    call = _prepared(setting)
    reset_peak_memory()  # the whole inputs, which the slices were cut from, are gone
    return call(), peak_memory() - before


def _run(setting: _Setting) -> None:
    if dist.get_rank() < setting.ranks:
        _cached_call(setting)()


def _forget_inputs() -> None:
    _cached_call.cache_clear()


@functools.cache
def _group(size: int) -> Any:
    return dist.new_group(list(range(size)))


def _place(setting: _Setting) -> dict[str, Any]:
    return {"group": _group(setting.ranks), "layout": setting.layout}


def _prepared(setting: _Setting) -> Callable[[], Tensor]:
    """Makes this rank's share of the inputs, and returns the call on them."""
    inputs = setting.shape.inputs(getattr(torch, setting.dtype))
    tensors, options = (
        [inputs.q, inputs.k, inputs.v],
        {**inputs.options, "backend": setting.backend},
    )
    attention: Callable[..., Tensor]
    if setting.method == "alone":
        attention = hotshoe.varlen_attention if setting.shape.packed else hotshoe.attention
    else:
        place = _place(setting)
        attention = functools.partial(_METHODS[setting.method], **place)
        tensors = [shard(tensor, dim=_TOKENS, **place) for tensor in tensors]
        if "key_mask" in options:
            options["key_mask"] = shard(options["key_mask"], **place)
    for tensor in tensors:
        tensor.requires_grad_(setting.backward)

    def call() -> Tensor:
        out = attention(*tensors, **options)
        if setting.backward:
            torch.autograd.grad(out, tensors, tensors[0].detach())
        return out.detach()

    return call


_cached_call = functools.cache(_prepared)
