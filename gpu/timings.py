"""One backend beside stock SDPA and its own bare kernel, timed as `hotshoe bench` times them."""

from hotshoe.bench.contest import Bench
from hotshoe.bench.peers import PEERS
from hotshoe.bench.shapes import parse_shape
from hotshoe.checks.results import Finding

_BACKWARD = ", backward"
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
    f"1,24,4608,128{_BACKWARD}",
    f"1,32/8,8192,128,causal{_BACKWARD}",
)
# A rehearsal takes the same paths on shapes that a CPU can finish.
_FOR_CPUS = ("1,4,256,128", "1,8/2,1x2048,128", f"1,4/2,256,128,causal{_BACKWARD}")


def cases(device: str) -> tuple[str, ...]:
    return _FOR_CPUS if device == "cpu" else _FOR_ACCELERATORS


def timed(backend: str, device: str, case: str) -> Finding:
    bench = Bench([backend], device, case.endswith(_BACKWARD), _ROUNDS, peers=PEERS[:1])
    outcome = bench.contest(parse_shape(case.removesuffix(_BACKWARD)), "bfloat16")
    return outcome.finding(outcome.providers[0])
