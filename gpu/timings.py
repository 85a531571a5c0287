"""Times one backend beside stock SDPA and its own bare kernel, as `hotshoe bench` does."""

import torch

from gpu import models
from hotshoe.bench.contest import Bench
from hotshoe.bench.measuring import best_times
from hotshoe.bench.peers import PEERS
from hotshoe.bench.shapes import SHORT_SHAPES, parse_shape
from hotshoe.verify.results import Finding

_ROUNDS = 3

_FOR_ACCELERATORS = (
    "1,24,4608,128",  # a Flux image: cuDNN against FlashAttention
    "4,32/8,8192,128,causal",  # a prefill
    "1,32/8,1x32768,128",  # decoding one sequence, which fills a GPU only if the keys are split
    "holes",
    "4,32/8,1x4096,128",
    "64,32/8,1x2048,128",
    "1,24,4608x512,128",
    "1,16/8,4096,256,causal",
    "packed",
    "tiny",  # the cost of the call itself
    *SHORT_SHAPES,
    "64,32/8,1x2048,128,pages=16",
    "64,32/8,1x2048,128,pages=256",
    "prefill,alibi",
    *(f"1,12,32768,128,blocks={size}" for size in (64, 128, 256)),
)
_BACKWARD_FOR_ACCELERATORS = (
    *("1,24,4608,128", "1,32/8,8192,128,causal", "vit,dropout=0.125"),
    "1,12,32768,128,blocks=256",
)
# A rehearsal takes the same paths on shapes that a CPU can finish.
_PAGED = "2,8/2,1x512,128,alibi,pages=256"
_FOR_CPUS = ("1,4,256,128", "1,8/2,1x2048,128", "short-raw-pack", "short-padded", _PAGED)
_BACKWARD_FOR_CPUS = ("1,4/2,256,128,causal", "1,4,256,64,dropout=0.125", "1,2,512,64,blocks=64")


_STEPS = {f"Llama, padded {kind}": kind for kind in ("decoding", "prefill", "training")}
_BACKWARD = ", backward"


def cases(device: str) -> list[str]:
    forward = _FOR_CPUS if device == "cpu" else _FOR_ACCELERATORS
    backward = _BACKWARD_FOR_CPUS if device == "cpu" else _BACKWARD_FOR_ACCELERATORS
    return [*forward, *(it + _BACKWARD for it in backward), *_STEPS]


def timed(backend: str, device: str, case: str) -> Finding:
    if case in _STEPS:
        return _timed_step(backend, device, _STEPS[case])
    bench = Bench([backend], device, case.endswith(_BACKWARD), _ROUNDS, peers=PEERS[:1])
    outcome = bench.contest(parse_shape(case.removesuffix(_BACKWARD)), "bfloat16")
    return outcome.finding(outcome.providers[0])


@torch.no_grad()
def _timed_step(backend: str, device: str, kind: str) -> Finding:
    """An attached model beside the stock one."""
    workload = models.padded_step(kind, *((2, 40) if device == "cpu" else (8, 2048)))
    finding, pair = models.compared(backend, device, "transformers", workload)
    if pair is None or finding.status != "passed":
        return finding
    times = best_times({"stock": pair.stock, "attached": pair.attached}, _ROUNDS, device)
    detail = ", ".join(f"{name} {seconds * 1e3:.4g} ms" for name, seconds in times.items())
    seconds = {"seconds": times["attached"], "stock_seconds": times["stock"], "bare_seconds": None}
    return Finding("passed", detail, {**finding.data, **seconds, "operations": None})
