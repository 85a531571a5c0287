"""Times one backend beside stock SDPA and its own bare kernel, as `hotshoe bench` does."""

from hotshoe.bench.contest import Bench
from hotshoe.bench.peers import PEERS
from hotshoe.bench.shapes import parse_shape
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
)
_BACKWARD_FOR_ACCELERATORS = ("1,24,4608,128", "1,32/8,8192,128,causal")
# A rehearsal takes the same paths on shapes that a CPU can finish.
_FOR_CPUS = ("1,4,256,128", "1,8/2,1x2048,128")
_BACKWARD_FOR_CPUS = ("1,4/2,256,128,causal",)


def cases(device: str) -> dict[str, tuple[str, bool]]:
    """Maps each case's name to its shape, and to whether its backward pass is timed too."""
    forward = _FOR_CPUS if device == "cpu" else _FOR_ACCELERATORS
    backward = _BACKWARD_FOR_CPUS if device == "cpu" else _BACKWARD_FOR_ACCELERATORS
    return {it: (it, False) for it in forward} | {f"{it}, backward": (it, True) for it in backward}


def timed(backend: str, device: str, case: str) -> Finding:
    shape, backward = cases(device)[case]
    bench = Bench([backend], device, backward, _ROUNDS, peers=PEERS[:1])
    outcome = bench.contest(parse_shape(shape), "bfloat16")
    return outcome.finding(outcome.providers[0])
