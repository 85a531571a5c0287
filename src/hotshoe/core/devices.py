"""Checks, names and waits for the device that a command was given with `--device`."""

import importlib
import platform
import re
from importlib.util import find_spec
from pathlib import Path

import torch

from hotshoe.core.causes import error_line
from hotshoe.core.errors import InputError

# torch knows these devices only once `torch_musa` or the like is imported, which it may not do.
_OUT_OF_TREE = ("musa", "npu", "mlu")


def checked_device(device: str | None) -> str:
    """Returns the device with its index. The default is the accelerator, if there is one."""
    device = device or _default_device()
    try:
        _import_backend(device.partition(":")[0])
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError, OSError) as error:
        raise InputError(f"--device {device!r} cannot be used: {error_line(error)}") from error
    return str(probe.device)


def _default_device() -> str:
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        return str(accelerator)
    for device_type in _OUT_OF_TREE:
        try:
            _import_backend(device_type)
        except (RuntimeError, ImportError, OSError):
            continue  # the package lacks its driver; naming the device shows the error
        if hasattr(torch, device_type) and getattr(torch, device_type).is_available():
            return device_type
    return "cpu"


def _import_backend(device_type: str) -> None:
    package = f"torch_{device_type}"
    if not hasattr(torch, device_type) and package.isidentifier() and find_spec(package):
        importlib.import_module(package)


def synchronize(device: str) -> None:
    """Waits for the device, and so raises the errors of the kernels that were launched on it."""
    device_type = torch.device(device).type
    if device_type in ("cpu", "mps"):  # each is one device, and Apple's takes no argument
        torch.get_device_module(device_type).synchronize()
    else:
        torch.get_device_module(device_type).synchronize(torch.device(device))


def device_name(device: str) -> str:
    if torch.device(device).type == "cpu":
        return _processor_name()
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(name_of(torch.device(device).index)) if name_of else device


def _processor_name() -> str:
    description = Path("/proc/cpuinfo")
    text = description.read_text() if description.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
