"""A machine as a value, so that any machine can be described and resolved on any other."""

import functools
import os
from dataclasses import dataclass

from hotshoe import _torch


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
    cudnn: int | None = None  # 91501 is 9.15.1. An unknown version counts as the newest
    deprioritizes_cudnn: bool = False  # TORCH_CUDNN_SDPA_DEPRIORITIZED is set


@functools.cache
def detect_host(device: str) -> Host:
    import torch

    device_type = torch.device(device).type
    name, capability, cudnn = "", None, None
    if device_type == "cuda" and torch.cuda.is_available():
        name = torch.cuda.get_device_name(device)
        if torch.version.hip is None:
            capability = torch.cuda.get_device_capability(device)
            cudnn = _cudnn_version()
    version = str(torch.__version__)
    amx = device_type == "cpu" and _torch.has_amx()
    deprioritizes_cudnn = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"
    built_for = torch.version.cuda, torch.version.hip
    return Host(device_type, name, capability, version, *built_for, amx, cudnn, deprioritizes_cudnn)


def best_device() -> str:
    """The accelerator, or else the CPU. Asking starts the accelerator's driver."""
    import torch

    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def _cudnn_version() -> int | None:
    import torch

    try:
        version: int | None = torch.backends.cudnn.version()
    except RuntimeError:  # it does not match torch's, so nothing may rely on it
        return 0
    return version
