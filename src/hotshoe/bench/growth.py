"""How the `cpu` kernel's time and memory grow with ten times the length."""

import functools
from dataclasses import dataclass, replace

import torch

from hotshoe.bench.measuring import KNOWS_MEMORY, best_times, peak_memory, reset_peak_memory
from hotshoe.bench.shapes import Shape
from hotshoe.child import Child

_LENGTHS = (3277, 32768)

SHAPES = (
    Shape("full", 1, 2, 2, 0, 0, 128),
    Shape("causal", 1, 2, 2, 0, 0, 128, causal=True),
    Shape("window", 1, 8, 2, 0, 0, 128, window=1024),
    Shape("blocks-64", 1, 2, 2, 0, 0, 128, blocks=64),
    Shape("blocks-128", 1, 2, 2, 0, 0, 128, blocks=128),
)


@dataclass(frozen=True)
class Growth:
    shape: str
    dtype: str
    lengths: tuple[int, int]
    seconds: list[float]
    time_over_work: float  # 1 where time grows as the work does
    extra_bytes: list[int | None]  # beyond inputs and results; known on Linux
    kv_bytes: list[int]


def measure_growth(shape: Shape, dtype: str, backward: bool, rounds: int) -> Growth:
    short, long = sized = [replace(shape, queries=length, keys=length) for length in _LENGTHS]
    times = best_times({s: _call(s, dtype, backward) for s in sized}, rounds)
    growth = times[long] / times[short] / (long.operations / short.operations)
    extra = [_in_new_process(s, dtype, backward) if KNOWS_MEMORY else None for s in sized]
    kv_bytes = [
        2 * s.keys * s.kv_heads * s.head_dim * getattr(torch, dtype).itemsize for s in sized
    ]
    return Growth(shape.name, dtype, _LENGTHS, list(times.values()), growth, extra, kv_bytes)


def _call(shape: Shape, dtype: str, backward: bool) -> functools.partial[list[torch.Tensor]]:
    inputs = shape.inputs(getattr(torch, dtype))
    tensors = [t.requires_grad_(backward) for t in (inputs.q, inputs.k, inputs.v)]

    def run(d_out: torch.Tensor) -> list[torch.Tensor]:
        out = inputs.bound("cpu")()
        return [out, *torch.autograd.grad(out, tensors, d_out)] if backward else [out]

    return functools.partial(run, torch.ones_like(inputs.q))


def _in_new_process(shape: Shape, dtype: str, backward: bool) -> int:
    """A process that has run the kernel before would reuse that memory, and so hide it."""
    with Child(reraises=(Exception,), shows_output=True) as child:
        return int(child.call(None, _extra_bytes, shape, dtype, backward, torch.get_num_threads()))


def _extra_bytes(shape: Shape, dtype: str, backward: bool, threads: int) -> int:
    torch.set_num_threads(threads)
    _call(replace(shape, queries=1, keys=1), dtype, backward)()  # so that imports do not count
    run = _call(shape, dtype, backward)
    before = reset_peak_memory()
    results = run()
    return max(peak_memory() - before - sum(t.nbytes for t in results), 0)
