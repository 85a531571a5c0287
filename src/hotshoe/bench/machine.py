"""The machine that a benchmark runs on, and the providers that it has."""

from collections.abc import Sequence

import torch

import hotshoe
from hotshoe.checks.devices import checked_device, device_name
from hotshoe.core.errors import UnavailableError
from hotshoe.providers.registry import PROVIDERS


def describe_machine(device: str) -> dict[str, object]:
    name = device_name(device)
    return {"processor": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def checked_backends(named: Sequence[str] | None, device: str) -> list[str]:
    """Those named, each of which must load; else `cpu`, or `auto` and all of an accelerator's."""
    checked_device(device)
    device_type = torch.device(device).type
    if not named and device_type != "cpu":
        return ["auto", *(name for name in PROVIDERS if _is_local_to(name, device_type))]
    for name in named or ["cpu"]:
        hotshoe.require(name)
    return list(dict.fromkeys(named or ["cpu"]))


def _is_local_to(name: str, device_type: str) -> bool:
    """Hub providers download code, so they are timed only when named."""
    provider = PROVIDERS[name]
    devices = provider.capabilities.devices or (device_type,)
    if provider.remote or name == "reference" or device_type not in devices:
        return False
    try:
        return hotshoe.require(name) == name
    except UnavailableError:
        return False
