"""The machine that a benchmark runs on: its name, its providers and its processor's limits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.utils.dlpack import to_dlpack

import hotshoe
from hotshoe.core.devices import checked_device, device_name
from hotshoe.core.errors import UnavailableError
from hotshoe.providers import cpu
from hotshoe.providers.registry import PROVIDERS

_ROUNDS = 100_000  # of multiply-adds, which take a few milliseconds
_BEYOND_CACHES = 512 * 2**20


def describe_machine(device: str) -> dict[str, object]:
    name = device_name(device)
    return {"processor": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def checked_backends(named: Sequence[str] | None, device: str) -> list[str]:
    """Named backends must load. The default is `cpu`, or on an accelerator all that load there."""
    checked_device(device)
    device_type = torch.device(device).type
    if not named and device_type != "cpu":
        return ["auto", *(name for name in PROVIDERS if _is_local_to(name, device_type))]
    for name in named or ["cpu"]:
        hotshoe.require(name)
    return list(dict.fromkeys(named or ["cpu"]))


def _is_local_to(name: str, device_type: str) -> bool:
    """Hub providers download code, and approximate ones quantise, so both have to be named."""
    provider = PROVIDERS[name]
    devices = provider.capabilities.devices or (device_type,)
    must_be_named = provider.remote or provider.capabilities.error is not None
    if must_be_named or name == "reference" or device_type not in devices:
        return False
    try:
        return hotshoe.require(name) == name
    except UnavailableError:
        return False


class Limit(NamedTuple):
    """Timing `run` shows how fast `amount` operations or bytes can go."""

    run: Callable[[], object]
    amount: float


def multiply_add_limit(dtype: torch.dtype) -> Limit:
    """Loops on registers alone, with the instruction that the `cpu` kernel uses for `dtype`."""
    native, threads = cpu.load().native, torch.get_num_threads()

    def run() -> float:
        return float(native.multiply_add(dtype == torch.bfloat16, _ROUNDS, threads))

    return Limit(run, run())


def bandwidth_limit() -> Limit:
    """Reads a buffer that is too large for any cache."""
    native, memory = cpu.load().native, torch.ones(_BEYOND_CACHES, dtype=torch.uint8)
    return Limit(lambda: native.read(to_dlpack(memory), torch.get_num_threads()), len(memory))
