"""A machine as a value, so that any machine can be described and resolved on any other."""

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    """The device that a call runs on, and the torch that drives it."""

    device_type: str = "cpu"
    device_name: str = ""
    capability: tuple[int, int] | None = None  # NVIDIA's compute capability
    torch: str = ""
    cuda: str | None = None  # what torch was built for, not the driver's ceiling
    rocm: str | None = None
    amx: bool = False  # Intel's matrix tiles, in which torch's CPU kernel multiplies bfloat16


@functools.cache
def detect_host(device: str) -> Host:
    import torch

    device_type = torch.device(device).type
    name, capability = "", None
    if device_type == "cuda" and torch.cuda.is_available():
        name = torch.cuda.get_device_name(device)
        if torch.version.hip is None:
            capability = torch.cuda.get_device_capability(device)
    version = str(torch.__version__)
    amx = device_type == "cpu" and torch.cpu._is_amx_tile_supported()
    return Host(device_type, name, capability, version, torch.version.cuda, torch.version.hip, amx)
