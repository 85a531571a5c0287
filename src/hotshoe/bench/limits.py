"""What this processor allows at best: its multiply-add peak and its memory bandwidth."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.dlpack import to_dlpack

from hotshoe.providers import cpu

_ROUNDS = 100_000  # a few milliseconds
_BEYOND_CACHES = 512 * 2**20


class Limit(NamedTuple):
    """Timing `run` shows how fast `amount` operations or bytes can go."""

    run: Callable[[], object]
    amount: float


def multiply_add_limit(dtype: torch.dtype) -> Limit:
    """A loop on registers alone, of the instruction that the `cpu` kernel uses for `dtype`."""
    native, threads = cpu.load().native, torch.get_num_threads()

    def run() -> float:
        return float(native.multiply_add(dtype == torch.bfloat16, _ROUNDS, threads))

    return Limit(run, run())


def bandwidth_limit() -> Limit:
    native, memory = cpu.load().native, torch.ones(_BEYOND_CACHES, dtype=torch.uint8)
    return Limit(lambda: native.read(to_dlpack(memory), torch.get_num_threads()), len(memory))
