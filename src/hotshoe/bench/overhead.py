"""Times what hotshoe adds around a provider's function, beside the smallest SDPA call."""

import functools
from dataclasses import dataclass

import torch

from hotshoe.bench import stub
from hotshoe.bench.measuring import best_times
from hotshoe.bench.shapes import SHAPES, SHORT_SHAPES
from hotshoe.selection.dispatch import choice_for

CALLS = ("short", "short-lse", "short-pack")
_BACKEND = f"import:{stub.__name__}"


@dataclass(frozen=True)
class Overhead:
    shape: str
    dtype: str
    seconds: float  # of the public call, less those of the stub
    tiny_sdpa_seconds: float


def measure_overhead(name: str, dtype: str, rounds: int) -> Overhead:
    inputs, tiny = (it.inputs(getattr(torch, dtype)) for it in (SHORT_SHAPES[name], SHAPES["tiny"]))
    run, call = inputs.bound(_BACKEND), inputs.call()
    run()
    bare = choice_for(_BACKEND, call.request()).kernel.bare_call(call)
    assert bare is not None
    q, k, v = (it.transpose(1, 2).contiguous() for it in (tiny.q, tiny.k, tiny.v))
    sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, q, k, v)
    stub.answer = bare()
    try:
        times = best_times({"call": run, "bare": bare, "sdpa": sdpa}, rounds)
    finally:
        stub.answer = None
    return Overhead(name, dtype, times["call"] - times["bare"], times["sdpa"])
